"""What top-k, top-p and min-p keep, against exact arithmetic."""

import functools

import numpy as np
import oracle
import pytest
from cases import each
from harness import assert_close, dtypes, f32, normal
from numpy import inf, log, nan

import logitkit as lk

FILTERS = {
    "top_k": {"top_k": 50},
    "top_p": {"top_p": 0.9},
    "low_top_p": {"top_p": 0.125, "temperature": 2.0},
    "min_p": {"min_p": 0.05},
    "all": {"temperature": 0.8, "top_k": 200, "top_p": 0.9, "min_p": 0.01},
    "by_row": {
        "temperature": f32([1, 0.5, 0, 2, 1, 0.7, 1, 3]),
        "top_k": np.int32([-1, 7, 5, 10**6, 1, 299, 40, 0]),
        "top_p": f32([0.5, 1, 0.3, 0.99, 1, 0.75, 0, 1]),
        "min_p": f32([0, 0.1, 0, 0, 0.5, 0, 0, 1]),
    },
}


@functools.cache
def rows(length):
    """Flat, ordinary, peaked, tied, all-equal, ascending, signed-zero and half-dead rows."""
    x = normal(8, length, scale=1) * f32([[0.01], [2], [10], [2], [0], [1], [0.3], [2]])
    x[3], x[5], x[6], x[7, ::2] = np.round(x[3]), np.sort(x[5]) - 50, np.round(x[6]), -inf
    return x


@functools.cache
def case(name, length, dtype):
    x = rows(length).astype(dtype)
    return x, oracle.filter_logits(x, **FILTERS[name]).astype(float)


@dtypes()
@each(FILTERS)
def test_the_kept_set_is_exact(backend, name, dtype):
    x, expected = case(name, 700, dtype)
    assert_close(backend.run(lk.filter_logits, x, **FILTERS[name]), expected)


@pytest.mark.large
@pytest.mark.parametrize("name", ["all", "by_row"])
def test_the_kept_set_is_exact_on_long_rows(backend, name):
    x, expected = case(name, 32_003, "bfloat16")  # few distinct values keep the oracle quick
    assert_close(backend.run(lk.filter_logits, f32(x), **FILTERS[name]), expected)


@pytest.mark.large
@pytest.mark.parametrize("name", ["top_p", "by_row"])
def test_the_kept_set_is_exact_in_a_large_batch(backend, name):
    x, expected = (np.tile(array, (61, 1, 1)) for array in case(name, 700, "float32"))
    options = {option: np.reshape(value, (1, -1)) for option, value in FILTERS[name].items()}
    assert_close(backend.run(lk.filter_logits, x, **options), expected)


@pytest.mark.large
@pytest.mark.parametrize("top_k", [0, 12, 400])
def test_the_kept_set_on_thousands_of_different_rows(backend, top_k):
    """A selection's rarer turns depend on the data. The reference is a sort in float64."""
    rng, count = np.random.default_rng(0), 3000
    x = normal(count, 1000, scale=1) * f32(rng.uniform(0.1, 6, (count, 1)))
    x[::4], top_p = np.round(x[::4] * 8) / 8, f32(rng.uniform(0.05, 0.999, (count, 1)))
    kept = backend.run(lk.filter_logits, x, top_k=top_k, top_p=top_p) > -inf

    order = np.argsort(-x, stable=True)
    masses = np.exp(np.take_along_axis(x, order[:, : top_k or None], -1).astype(float))
    short_by = top_p * (1 - 2.0**-22) - (masses.cumsum(-1) - masses) / masses.sum(-1)[:, None]
    expected = np.argsort(order) < (short_by > 0).sum(-1, keepdims=True)
    decided = np.abs(short_by).min(-1) > 2.0**-22  # Nearer than that, float32 rounding decides.
    assert decided.mean() > 0.99
    np.testing.assert_array_equal(kept[decided], expected[decided])


HALVES = log(f32([0.125, 0.5, 0.125, 0.25]))


@pytest.mark.parametrize(
    ("logits", "options", "kept"),
    [
        ([1, 2, 2, 2], {"top_k": 2}, [1, 2]),
        ([1, 2, 2, 2], {"temperature": 0}, [1]),
        ([1, 2, 2, 2], {"temperature": 1e-40}, [1]),
        ([1, 2, 2, 2], {"top_p": 0.0}, [1]),
        ([1, 2, 2, 2], {"min_p": 1.0}, [1, 2, 3]),
        ([0, -50, -200, -1e30], {"top_k": 0, "top_p": 1.0, "min_p": 0.0}, [0, 1, 2, 3]),
        ([0, -50, -200, -1e30], {"top_k": 4, "top_p": f32(1), "min_p": f32(0)}, [0, 1, 2, 3]),
        ([0, -50, -200, -1e30], {"top_k": 2**40}, [0, 1, 2, 3]),
        ([0, -50, -200, -1e30], {"top_k": -1}, [0, 1, 2, 3]),
        ([0, -50, -200, -1e30], {"top_k": np.int8([-1])}, [0, 1, 2, 3]),
        ([-300, -200, 0, -400], {"top_k": 2}, [1, 2]),
        ([1e8, 0, 1, 2], {"top_k": 2}, [0, 3]),  # the ranking is by logit, before the shift rounds
        ([0, -inf, 1, -inf], {"top_k": 3}, [0, 2]),
        ([9, 1, nan, 2], {"top_k": 1, "where": np.array([False, True, False, True])}, [3]),
        ([inf, 1, inf, inf], {"top_p": 0.5}, [0, 2]),
        ([-inf] * 4, {"top_k": 2, "top_p": 0.5, "min_p": 0.1}, []),
        ([0, 0, 0, 0], {"top_p": 0.5}, [0, 1]),
        ([0, 0, 0, 0], {"top_p": 0.5 * (1 + 2**-23)}, [0, 1]),
        ([0, 0, 0, 0], {"top_p": 0.5 * (1 + 2**-20)}, [0, 1, 2]),
        (HALVES, {"top_p": 0.75}, [1, 3]),
        (HALVES, {"top_p": 0.8}, [0, 1, 3]),
        (HALVES, {"min_p": 0.5}, [1, 3]),
        (HALVES, {"top_k": 2, "top_p": 0.6}, [1]),  # top-p sees what top-k left, renormalised
        (HALVES, {"top_p": 0.6, "temperature": 0.5}, [1]),
        (HALVES, {"top_p": 0.6, "min_p": 0.4}, [1, 3]),  # min-p comes after top-p
    ],
    ids=str,
)
def test_rules(backend, logits, options, kept):
    result = backend.run(lk.filter_logits, f32(logits), **options)
    assert np.flatnonzero(result != -inf).tolist() == kept
    assert not np.isnan(result).any()


@pytest.mark.parametrize("length", [3, 300])
@pytest.mark.parametrize("min_p", [0.5, f32([0.5])], ids=["number", "array"])
def test_min_p_has_its_allowance_and_no_more(backend, min_p, length):
    """Floats near log(0.5) are 2**-24 apart, so the allowance is four of them."""
    x = np.full(length, -inf, np.float32)
    x[-3:] = 0, log(0.5) - 2 * 2.0**-24, log(0.5) - 7 * 2.0**-24
    kept = backend.run(lk.filter_logits, x, min_p=min_p) > -inf
    assert kept[-3:].tolist() == [True, True, False]


@pytest.mark.needs("grad")
@pytest.mark.parametrize("length", [7, 700])
def test_the_gradient_of_ordinary_and_special_rows(backend, length):
    x, g = rows(700)[:, :length].copy(), normal(8, length, scale=1, seed=1)
    x[1, 3], x[4], x[5, 2], x[5, 4] = inf, -inf, nan, -inf  # Row 2 is at temperature 0.
    options = dict(FILTERS["by_row"])
    temperature = options.pop("temperature")
    ordinary = np.isin(np.arange(8), [0, 3, 6, 7])[:, None]
    z = oracle.filter_logits(np.where(ordinary, x, 0), temperature=temperature, **options)
    kept = ordinary & (z.astype(float) > -inf)
    expected = np.where(kept, g.astype(float) / np.where(kept, temperature[:, None], 1), 0)
    expected[np.arange(8), x.argmax(-1)] -= expected.sum(-1)
    expected[5] = np.where(x[5] == -inf, 0, nan)
    found = backend.grad(
        lambda x, t: lk.filter_logits(x, temperature=t, **options), x, temperature, upstream=g
    )
    assert_close(found[0], expected, rtol=1e-5, atol=1e-5)
    of_temperature = -(expected * np.where(kept, z, 0).astype(float)).sum(-1)
    assert_close(found[1], of_temperature, rtol=1e-5, atol=1e-5)
