"""A step of generation is a few of our kernels, and no other work on the card."""

import pytest
import torch
from launches import stand_in
from test_launcher import Operations

import logitkit as lk

ROWS, LENGTH = 4, 128_256
SHARES, COUNTS = torch.full((ROWS,), 0.9), torch.arange(ROWS)
TOKENS = torch.zeros(ROWS, 100, dtype=torch.int32)
BY_ROW = {"temperature": SHARES.double(), "top_p": SHARES, "min_p": SHARES.half()}
STREAM = {"seed": COUNTS, "step": COUNTS.int()}
PENALTIES = {"prompt": TOKENS[:1], "repetition": SHARES, "presence": COUNTS, "frequency": 0.5}
# The function, its other arguments, and its launches without and with the gradient.
CALLS = {
    "unfiltered": (lk.sample, {"seed": 2**64 - 1, "step": 7}, 2, None),
    "greedy": (lk.sample, {"temperature": 0, "seed": 1}, 2, None),
    "by_row": (lk.sample, {"temperature": SHARES, "return_log_prob": True, **STREAM}, 2, None),
    "top_k": (lk.sample, {"top_k": 256, "num_samples": 4, **BY_ROW, **STREAM}, 2, None),
    "top_p": (lk.sample, {"top_p": 0.9, "seed": 5}, 4, None),
    "top_k_by_row": (lk.sample, {"top_k": COUNTS.short(), **BY_ROW, **STREAM}, 4, None),
    "filter_logits": (lk.filter_logits, {"top_k": 50, **BY_ROW}, 3, 7),
    "top_log_probs": (lk.top_log_probs, {"k": 256, "temperature": SHARES}, 2, 4),
    "apply_penalties": (lk.apply_penalties, {"tokens": TOKENS, **PENALTIES}, 3, 6),
}


@pytest.mark.parametrize("name", CALLS)
def test_launches(name):
    function, options, forward, both = CALLS[name]
    x = torch.empty(ROWS, LENGTH, dtype=torch.bfloat16, requires_grad=True)
    with stand_in() as started, Operations() as seen:
        for _ in range(2):  # The second call has a plan.
            started.clear()
            result = function(x, **options)
            assert len(started) == forward
            if both:
                result = result[0] if isinstance(result, tuple) else result
                torch.autograd.grad(result, x, torch.empty_like(result))
                assert len(started) == both
    assert seen.names == []


@pytest.mark.parametrize("seed", [None, 2**64 - 1, COUNTS], ids=["none", "number", "tensor"])
def test_a_new_seed_or_step_finds_the_old_plan(seed, monkeypatch):
    x = torch.empty(ROWS, 300)
    with stand_in() as started:
        lk.sample(x, top_p=0.9, seed=seed, step=2)
        monkeypatch.setattr("logitkit._api.sampling.accept", None)
        lk.sample(x, top_p=0.8, seed=None if seed is None else seed // 2, step=2**63)
    assert len(started) == 4
