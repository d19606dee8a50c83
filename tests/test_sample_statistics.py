"""Draws have the right distribution and are independent. Seeds are fixed, so nothing is flaky."""

import numpy as np
import oracle
import pytest
from cases import each
from harness import normal, peak_bytes
from numpy import inf

import logitkit as lk

pytestmark = pytest.mark.large

COUNT = 8_000
FILTERS = {
    "none": {},
    "hot": {"temperature": 3.0},
    "top_k": {"top_k": 40},
    "top_p": {"top_p": 0.8, "temperature": 0.8},
    "min_p": {"min_p": 0.02},
}


def assert_distributed(draws, probabilities):
    """Pearson's chi-square test at 1 in 10,000 on each side, with rare outcomes pooled."""
    counts, expected = np.bincount(draws, minlength=len(probabilities)), probabilities * len(draws)
    assert not counts[probabilities == 0].any()
    cell = np.where(expected < 10, expected.argmin(), np.arange(len(expected)))
    counts, expected = np.bincount(cell, counts), np.bincount(cell, expected)
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic = ((counts - expected) ** 2 / expected).sum()
    below = oracle.mp.gammainc((len(counts) - 1) / 2, 0, statistic / 2, regularized=True)
    assert 1e-4 < below < 1 - 1e-4


@each(FILTERS)
def test_draws_follow_the_softmax_of_the_filtered_row(backend, name):
    x = normal(700, scale=2)
    x[::7] = -inf
    draws = backend.run(lk.sample, x, seed=1, num_samples=COUNT, **FILTERS[name])
    assert_distributed(
        draws, oracle.softmax(oracle.filter_logits(x, **FILTERS[name])).astype(float)
    )


def test_a_far_tail_is_drawn_evenly_and_at_its_true_rate(backend, pytestconfig):
    count = 100_000 if backend.has("native") or pytestconfig.getoption("--full") else 8_000
    x = np.full(2**18, -17, np.float32)
    x[0] = 0
    draws = backend.run(lk.sample, x, seed=2, num_samples=count)
    tail = 1 - 0.98926396
    assert abs(np.count_nonzero(draws) - count * tail) < 4 * (count * tail) ** 0.5
    assert_distributed(-(-draws // 2**15), np.array([1 - tail, *[tail / 8] * 8]))


def test_an_entry_of_one_in_ten_thousand_is_drawn_at_its_true_rate(backend):
    x = np.log(np.float32([1e-4, 1, 2e-4, 1e-12]))
    draws = backend.run(lk.sample, x, seed=3, num_samples=300_000)
    assert_distributed(draws, oracle.softmax(x).astype(float))


NUMBERS = np.arange(COUNT, dtype=np.int32)
SEQUENCES = {
    "rows": {"seed": 5},
    "steps": {"seed": np.full(COUNT, 5, np.int32), "step": NUMBERS},
    "seeds": {"seed": NUMBERS, "step": 0},
    "seeds_against_steps": {"seed": NUMBERS, "step": NUMBERS[::-1]},
    "draws": {"seed": 5, "num_samples": COUNT},
}
EIGHT = np.zeros((COUNT, 8), np.float32)


@each(SEQUENCES)
def test_neighbouring_draws_are_independent(backend, name):
    draws = backend.run(lk.sample, EIGHT[0] if name == "draws" else EIGHT, **SEQUENCES[name])
    for lag in (1, 2, 16):
        first, second = draws.reshape(-1, 2, lag).swapaxes(0, 1).reshape(2, -1)
        assert_distributed(8 * first + second, np.full(64, 1 / 64))


@pytest.mark.parametrize(
    "other", [{"seed": 6}, {"seed": 5 + 2**32}, {"seed": 5, "step": 1}], ids=str
)
def test_neighbouring_calls_are_independent(backend, other):
    first, second = (backend.run(lk.sample, EIGHT, **keys) for keys in ({"seed": 5}, other))
    assert_distributed(8 * first + second, np.full(64, 1 / 64))


def test_the_block_and_the_entry_in_it_are_independent(backend):
    x = np.where(np.arange(1024) % 256 < 4, np.float32(0), -inf)
    draws = backend.run(lk.sample, x, seed=4, num_samples=COUNT)
    assert_distributed(draws, np.isfinite(x) / 16)


@pytest.mark.needs("numpy")
def test_many_samples_need_no_samples_by_vocabulary_memory(backend):
    x, draws = normal(128_256), []
    used = peak_bytes(lambda: draws.append(lk.sample(x, seed=0, num_samples=100_000)))
    assert used < 100_000 * x.nbytes / 100
    blocks = np.exp(x, dtype=float).reshape(-1, 256).sum(-1)
    assert_distributed(draws[0] // 256, blocks / blocks.sum())
