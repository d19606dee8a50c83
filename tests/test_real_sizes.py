"""The special values at sizes where compilers and kernels take other paths."""

import functools

import numpy as np
import oracle
import pytest
from cases import each
from harness import NO_DRAW, assert_close, normal
from numpy import inf, nan

import logitkit as lk

shapes = pytest.mark.parametrize("shape", [(64, 64), (2, 32_000)], ids=str)
CALLS = {
    "softmax": lambda m, x, **o: m.softmax(x, **o),
    "log_softmax": lambda m, x, **o: m.log_softmax(x, **o),
    "logsumexp": lambda m, x, **o: m.logsumexp(x),
    "loss": lambda m, x, **o: m.cross_entropy(
        x, np.full(x.shape[0], 7, np.int32), reduction="none", **o
    ),
    "entropy": lambda m, x, **o: m.entropy(x, **o),
    "kl_divergence": lambda m, x, **o: m.kl_divergence(x, np.zeros(x.shape, np.float32), **o),
}


@functools.cache
def special(kind, length):
    """Few distinct values keep the oracle quick."""
    row = np.round(normal(length, scale=1))
    row[length // 2 + 1] = {"nan": nan, "inf": inf, "confident": 30}.get(kind, -inf)
    return np.full_like(row, -inf) if kind == "dead" else row


def batches(shape):
    """Arrays of this shape that hold every kind of row between them, with the kinds."""
    kinds = ["nan", "masked", "inf", "confident", "dead", "nan"]
    for start in range(0, len(kinds), shape[0]):
        names = np.resize(kinds[start:], shape[0])
        yield np.stack([special(name, shape[1]) for name in names]), names


@functools.cache
def expected(name, kind, length, temperature):
    return CALLS[name](oracle, special(kind, length)[None], temperature=temperature)[0]


@shapes
@each(CALLS)
@pytest.mark.parametrize("temperature", [1.0, 0.0])
def test_special_rows(backend, name, shape, temperature):
    for x, kinds in batches(shape):
        result = backend.run(functools.partial(CALLS[name], lk), x, temperature=temperature)
        right = [expected(name, kind, shape[1], temperature) for kind in kinds]
        assert_close(result, right, rtol=1e-5)


FILTERS = [{}, {"temperature": 0}, {"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.1}]
filters = pytest.mark.parametrize("options", FILTERS, ids=str)


def with_one_nan(shape):
    x = normal(*shape)
    x[0, shape[1] // 3] = nan
    return x


@shapes
@filters
def test_a_nan_row_is_never_drawn_from(backend, shape, options):
    x, draw = with_one_nan(shape), functools.partial(lk.sample, seed=0, **options)
    if backend.has("raises"):
        with pytest.raises(ValueError, match="row 0 of logits holds NaN"):
            backend.run(draw, x)
    if backend.has("marks"):
        assert (backend.run(backend.traced(draw), x) == NO_DRAW).tolist() == np.isnan(x).any(
            1
        ).tolist()


@shapes
@filters
def test_a_nan_row_is_all_nan_after_the_filters(backend, shape, options):
    result = backend.run(lk.filter_logits, with_one_nan(shape), **options)
    assert np.isnan(result[0]).all()
    assert not np.isnan(result[1:]).any()


@shapes
def test_a_nan_row_has_no_top_log_probs(backend, shape):
    result = backend.run(lambda x: lk.top_log_probs(x, 3).log_probs, with_one_nan(shape))
    assert np.isnan(result[0]).all()
    assert np.isfinite(result[1:]).all()


@pytest.mark.needs("grad")
@shapes
@each(CALLS)
def test_gradients_of_special_rows(backend, name, shape):
    for x, kinds in batches(shape):
        (gradient,) = backend.grad(functools.partial(CALLS[name], lk), x)
        assert np.isnan(gradient[kinds == "nan"]).all()
        assert np.isfinite(gradient[kinds != "nan"]).all()
        assert not gradient[x == -inf].any()
        assert name == "logsumexp" or not gradient[kinds == "inf"].any()


@pytest.mark.large
@pytest.mark.needs("portable", "quick")
@pytest.mark.parametrize(
    ("shape", "axis"), [((2048, 600), 0), ((40, 40, 700), 1), ((1100, 1100), 1)]
)
def test_the_definitions_take_a_large_array_in_blocks_of_whole_rows(backend, shape, axis):
    """Equal sizes tempt an operand that lies along the classes to be cut as the rows are."""
    x = normal(*shape, dtype="float64")
    temperature = np.random.default_rng(0).uniform(0.5, 2, x.sum(axis, keepdims=True).shape)
    where = np.arange(shape[-1]) % 7 != 0 if axis == len(shape) - 1 else np.ones(shape[-1], bool)
    exps = np.exp(x / temperature) * where
    found = backend.run(lk.softmax, x, axis, temperature=temperature, where=where)
    assert_close(found, exps / exps.sum(axis, keepdims=True), rtol=1e-12)
