"""Every backend and code path of the run gives the same values and draws."""

import itertools

import numpy as np
import pytest
from cases import CALLS, SHAPE, each, options_on
from harness import assert_close, normal

import logitkit as lk

FILTERS = {
    "unfiltered": {},
    "top_p": {"top_p": 0.9},
    "all": {"top_k": 50, "top_p": 0.9, "min_p": 0.01},
}


def everywhere(backends, call):
    assert len({backend.library for backend in backends}) > 1, "pass --backend for each library"
    results = {}
    for backend in backends:
        with backend.active():
            results[str(backend)] = call(backend)
    return results


@each(CALLS)
def test_values(backends, name):
    def call(backend):
        return backend.run(lambda x: CALLS[name](x, options_on(backend.asarray)), normal(*SHAPE))

    for first, second in itertools.pairwise(everywhere(backends, call).values()):
        assert_close(first, second, rtol=1e-5, atol=1e-7)


@each(FILTERS)
@pytest.mark.parametrize("vocabulary", [50_257, 128_256])
def test_at_most_one_draw_in_ten_thousand_differs(backends, name, vocabulary, pytestconfig):
    # The quick version draws often from few rows; the full one draws 20,480 times from 2,560.
    batches, rows, samples = (80, 32, 8) if pytestconfig.getoption("--full") else (1, 4, 640)
    options = FILTERS[name] | {"temperature": 0.8, "seed": 2026, "num_samples": samples}
    scales = np.linspace(0.5, 4, rows, dtype=np.float32)[:, None]

    def call(backend):
        logits = (normal(rows, vocabulary, scale=1, seed=i) * scales for i in range(batches))
        return np.stack(
            [backend.run(lk.sample, x, step=i, **options) for i, x in enumerate(logits)]
        )

    draws = everywhere(backends, call)
    for first, second in itertools.combinations(draws, 2):
        assert np.mean(draws[first] != draws[second]) <= 1e-4, (first, second)


def test_mixing_libraries_is_an_error_that_names_both(backends):
    x = everywhere(backends, lambda backend: backend.asarray(normal(*SHAPE)))
    by_library = {backend.library: x[str(backend)] for backend in backends}
    for first, second in itertools.permutations(by_library, 2):
        if second != "numpy":
            with pytest.raises(TypeError, match=f"(?is)(?=.*{first})(?=.*{second})"):
                lk.kl_divergence(by_library[first], by_library[second])


@pytest.mark.needs("torch", "jax")
def test_every_kind_of_seed_serves_every_library(backends):
    import jax
    import torch

    def call(backend):
        seeds = [np.random.default_rng(1), torch.Generator().manual_seed(1), jax.random.key(1)]
        return [backend.run(lk.sample, normal(6, 600, scale=1), seed=s).tolist() for s in seeds]

    for first, second in itertools.pairwise(everywhere(backends, call).values()):
        assert first == second
