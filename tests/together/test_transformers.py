"""The filters and penalties against Transformers' own, and speculative decoding."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from harness import assert_close, normal

import logitkit as lk

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 50},
        {"top_p": 0.9},
        {"min_p": 0.05},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 400, "top_p": 0.95, "min_p": 0.02},
    ],
    ids=str,
)
def test_without_ties_the_same_entries_survive(backend, options):
    x = normal(8, 1000, scale=1, seed=1) * np.linspace(0.5, 5, 8, dtype=np.float32)[:, None]
    assert all(len(set(row)) == len(row) for row in x)
    scores = torch.from_numpy(x).double()
    for name, value in options.items():
        scores = WARPERS[name](value)(None, scores)
    assert_close(backend.run(lk.filter_logits, x, **options), scores - scores.amax(-1, True))


def test_the_repetition_penalty_is_the_same(backend):
    x, history = normal(8, 1000), np.random.default_rng(0).integers(1000, size=(8, 300))
    processor = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    expected = processor(torch.from_numpy(history), torch.from_numpy(x).double())
    assert_close(backend.run(lk.apply_penalties, x, np.int32(history), repetition=1.3), expected)


def test_speculation_gives_the_same_tokens_with_any_draft_or_none():
    generate = runpy.run_path(Path(__file__).parents[2] / "examples/speculate.py")["generate"]

    def model(seed, noise=0.0):
        torch.manual_seed(seed)
        sizes = {"vocab_size": 600, "n_embd": 16, "n_layer": 1, "n_head": 2}
        made = transformers.GPT2LMHeadModel(transformers.GPT2Config(initializer_range=0.5, **sizes))
        for parameter in made.parameters():
            parameter.data += noise * torch.randn_like(parameter)
        return made.eval()

    target, drafts = model(0), {"none": None, "close": model(0, 0.01), "unrelated": model(1)}
    found = {name: generate(target, draft, [1, 2], 30, seed=5) for name, draft in drafts.items()}
    assert found["none"][0] == found["close"][0] == found["unrelated"][0]
    assert len(set(found["none"][0])) > 10
    assert found["close"][1] < found["unrelated"][1] <= found["none"][1] == 30
