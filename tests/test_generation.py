"""apply_penalties, top_log_probs, and log_prob of several entries a row."""

import ml_dtypes
import numpy as np
import oracle
import pytest
from cases import SHAPE
from harness import assert_close, dtypes, f32, normal
from numpy import inf, nan
from test_gradients import check_derivatives

import logitkit as lk

X = normal(*SHAPE)
TOKENS = np.int32([[1, 1, 4, 1], [0, 2, -100, -100], [-100] * 4, [3, 4, 4, 0]])
PROMPT = np.int32([[1, 2, 2], [-100] * 3, [4, 0, -100], [2, 4, 1]])
SETTINGS = {
    "numbers": {"repetition": 1.3, "presence": 0.5, "frequency": -0.25},
    "by_row": {"repetition": f32([2, 0.5, 3, 1]), "presence": f32([0, -1, 2, 3]), "frequency": 1.0},
    "prompt": {"prompt": PROMPT, "repetition": 1.3, "presence": 0.5, "frequency": 0.25},
}


@dtypes()
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("axis", [-1, 0])
def test_penalties(backend, settings, dtype, axis):
    x = X.astype(dtype)
    x[0, 4], x[3, 0], x[3, 1] = -inf, inf, nan
    arrays = [np.moveaxis(array, -1, axis).copy() for array in (x, TOKENS)]
    laid = {k: np.moveaxis(v, -1, axis) if k == "prompt" else v for k, v in settings.items()}
    result = backend.run(lk.apply_penalties, *arrays, axis, **laid)
    assert result.dtype == ("float64" if dtype == "float64" else "float32")
    expected = oracle.apply_penalties(x, TOKENS, **settings)
    assert_close(np.moveaxis(result, axis, -1), expected, atol=1e-6)


@pytest.mark.large
@pytest.mark.parametrize("history", [0, 2048])
def test_penalties_at_a_real_size(backend, history):
    x, tokens = normal(2, 32_000), np.random.default_rng(0).zipf(1.2, (2, history)) % 32_000
    counts = np.stack([np.bincount(row, minlength=32_000) for row in tokens])
    expected = np.where(counts, np.where(x > 0, x / 2, x * 2) - 0.5 - counts / 4, x)
    settings = {"repetition": 2, "presence": 0.5, "frequency": 0.25}
    assert_close(
        backend.run(lk.apply_penalties, x, np.int32(tokens), **settings), expected, atol=1e-6
    )


@pytest.mark.needs("grad")
def test_penalties_have_gradients(backend):
    def function(m, x, repetition, frequency):
        return m.apply_penalties(x, TOKENS, repetition=repetition, frequency=frequency) ** 2

    check_derivatives(backend, function, X, f32([2, 0.5, 3, 1]), f32(0.25))


@pytest.mark.needs("grad")
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_penalties_scale_the_gradient_of_the_logits(backend, settings):
    check_derivatives(backend, lambda m, x: m.apply_penalties(x, TOKENS, **settings) ** 2, X)


@pytest.mark.needs("grad")
@pytest.mark.parametrize("tokens", [[0, 1], [0, 1, 2]], ids=["unseen", "seen"])
def test_the_gradient_of_repetition_beside_the_extreme_floats(backend, tokens):
    def function(x, repetition):
        return lk.apply_penalties(x, tokens, repetition=repetition)

    x, upstream = f32([2, -1, np.finfo("f4").min, np.finfo("f4").max]), f32([1, 1, 0, 0])
    grad_x, grad_repetition = backend.grad(function, x, f32(0.5), upstream=upstream)
    assert_close(grad_x, [2, 0.5, 0, 0])
    assert_close(grad_repetition, -2 / 0.5**2 - 1)


@pytest.mark.needs("grad")
def test_no_penalty_scales_the_gradient_of_an_infinite_logit(backend):
    x = f32([inf, -inf, 1, -1])
    (gradient,) = backend.grad(lambda x: lk.apply_penalties(x, [0, 1, 2, 3], repetition=2.0), x)
    assert_close(gradient, [1, 1, 0.5, 2])


def test_one_prompt_serves_every_row_before_the_first_token(backend):
    found = backend.run(
        lk.apply_penalties, X, TOKENS[:, :0], prompt=PROMPT[:1], **SETTINGS["numbers"]
    )
    assert_close(found, oracle.apply_penalties(X, PROMPT[[0] * 4], repetition=1.3))


@pytest.mark.parametrize(
    ("name", "value"),
    [("tokens", 5), ("prompt", 5), ("tokens", -1), ("repetition", 0), ("presence", inf)],
)
def test_a_bad_token_or_penalty_raises_or_marks_its_row(backend, name, value):
    arguments = {"tokens": TOKENS.copy(), "repetition": f32([2] * 4), "presence": f32([1] * 4)}
    arguments["prompt"] = PROMPT.copy()
    arguments[name][1] = value
    if backend.has("raises"):
        with pytest.raises(ValueError, match=f"{name} is .* in row 1"):
            backend.run(lk.apply_penalties, X, **arguments)
    if backend.has("marks"):
        result = backend.run(backend.traced(lk.apply_penalties), X, **arguments)
        assert np.isnan(result).tolist() == [[row == 1] * 5 for row in range(4)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lk.apply_penalties(x, [0, 1]), r"tokens has shape \(2,\).*\(4, 5\)"),
        (lambda x: lk.apply_penalties(x, TOKENS, repetition=0), "repetition is 0.*above 0"),
        (lambda x: lk.top_log_probs(x, 6), "k is 6.*5"),
        (lambda x: lk.top_log_probs(x, -1), "k is -1"),
        (lambda x: lk.log_prob(x, TOKENS[:3]), r"indices has shape \(3, 4\)"),
    ],
    ids=["tokens", "repetition", "large k", "negative k", "indices"],
)
def test_wrong_arguments(backend, call, message):
    with pytest.raises(ValueError, match=message):
        backend.run(call, X)


def top(backend, x, *args, **options):
    parts = lk.top_log_probs(backend.asarray(x), *args, **options)
    return backend.to_numpy(parts.log_probs), backend.to_numpy(parts.indices)


@dtypes()
@pytest.mark.parametrize("k", [0, 3, 5])
@pytest.mark.parametrize("axis", [-1, 0])
def test_top_log_probs_rank_as_the_filters_do(backend, k, axis, dtype):
    x = np.array([[1, 3, 3, 0, 3], [-inf, 2, -inf, 9, -inf], [-inf] * 5, [0, inf, -0.0, inf, 0]])
    x, keep, temperature = x.astype(dtype), np.arange(20).reshape(SHAPE) != 8, [0.5, 1, 2, 3]
    options = {"temperature": temperature, "where": np.moveaxis(keep, -1, axis)}
    found = top(backend, np.moveaxis(x, -1, axis), k, axis, **options)
    log_probs, indices = (np.moveaxis(array, axis, -1) for array in found)
    order = np.array([[1, 2, 4, 0, 3], [1, 0, 2, 3, 4], [0, 1, 2, 3, 4], [1, 3, 0, 2, 4]])[:, :k]
    assert indices.tolist() == order.tolist()
    expected = oracle.log_softmax(x, temperature=temperature, where=keep)
    assert_close(log_probs, np.take_along_axis(expected, order, -1))


@pytest.mark.parametrize(
    ("length", "k"), [(8, 2), (32, 32), (60, 6), (60, 30), (700, 1), (700, 40)]
)
def test_top_log_probs_of_many_tied_rows(backend, length, k):
    x = np.round(normal(19 if length < 100 else 4, length, scale=1), 1)
    x[0], x[1, 1:], x[2, 5], x[3, 1] = 0, -inf, 50, nan
    order = np.argsort(-x, stable=True)[:, :k]
    log_probs, indices = top(backend, x, k)
    assert np.delete(indices, 3, 0).tolist() == np.delete(order, 3, 0).tolist()
    assert_close(log_probs, np.take_along_axis(oracle.log_softmax(x), order, -1), rtol=1e-5)


@pytest.mark.large
def test_top_log_probs_at_a_real_size(backend):
    x = np.round(normal(2, 32_000), 1)
    order = np.argsort(-x, stable=True)[:, :20]
    log_probs, indices = top(backend, x, 20)
    assert indices.tolist() == order.tolist()
    assert_close(log_probs, np.take_along_axis(oracle.log_softmax(x), order, -1))


def picked(x, **options):
    log_p = np.take_along_axis(oracle.log_softmax(x, **options), np.maximum(TOKENS, 0), -1)
    return np.where(TOKENS == -100, 0, log_p)


@pytest.mark.parametrize("count", [1, 4])
def test_log_prob_of_several_entries(backend, count):
    x, options = X.copy(), {"temperature": f32([0.5, 1, 2, 3]), "where": np.arange(5) != 3}
    x[2] = nan
    result = backend.run(lk.log_prob, x, TOKENS[:, :count], **options)
    assert_close(result, picked(X, **options)[:, :count])


@pytest.mark.needs("grad")
@pytest.mark.parametrize("count", [1, 4])
def test_an_ignored_index_passes_no_gradient(backend, count):
    x = X.copy()
    x[2] = nan
    (gradient,) = backend.grad(backend.traced(lambda x: lk.log_prob(x, TOKENS[:, :count])), x)
    assert_close(gradient, oracle.grad(lambda x: picked(x)[:, :count], X)[0], atol=1e-6)


@pytest.mark.needs("grad")
@pytest.mark.large
@pytest.mark.parametrize("axis", [-1, 0])
def test_the_gradient_of_several_entries_at_a_real_size(backend, axis):
    rng = np.random.default_rng(5)
    x, g = f32(rng.normal(size=(8, 10_000)).round(1)), f32(rng.uniform(1, 2, (8, 4)))
    indices = rng.integers(10, 10_000, (8, 4))
    indices[0], indices[1], indices[5, 1:] = [7, 7, 9, 9], 7, -100
    x[1, 7] = x[2, 7] = 40  # Confident rows, with and without their maximum among the indices.
    x[3, indices[3, 0]], x[4, 7] = -np.inf, np.inf
    where, temperature = np.arange(10_000) != indices[6, 2], f32(np.linspace(0.8, 2, 8))

    def laid(array):
        return array if axis else np.atleast_2d(array).T

    def function(x):
        return lk.log_prob(x, laid(indices), axis=axis, temperature=temperature, where=laid(where))

    log_p = oracle.log_softmax(x, temperature=temperature, where=where).astype(float)
    counted = (indices >= 0) & (np.take_along_axis(log_p, np.maximum(indices, 0), -1) > -np.inf)
    spread = np.zeros(x.shape)
    np.add.at(spread, (np.arange(8)[:, None], np.maximum(indices, 0)), g * counted)
    total = spread.sum(-1, keepdims=True)
    expected = (spread - total - total * np.expm1(log_p)) / temperature[:, None]
    expected = np.where(spread == 0, -total * np.exp(log_p) / temperature[:, None], expected)
    expected[4] = 0
    (gradient,) = backend.grad(backend.traced(function), laid(x), upstream=laid(g))
    assert_close(gradient, laid(expected), rtol=2e-5)


@pytest.mark.needs("grad")
@dtypes("float32", "float16", "bfloat16")
@pytest.mark.parametrize("count", [48, pytest.param(4096, marks=pytest.mark.large)])
def test_a_repeated_index_is_rounded_once(backend, dtype, count):
    x, indices = np.array([1, 0, 0, 0], dtype), np.arange(count) % 4
    (gradient,) = backend.grad(lambda x: lk.log_prob(x, indices), x)
    expected = count / 4 - count * oracle.softmax(x).astype(float)
    assert_close(gradient, expected, rtol=max(float(ml_dtypes.finfo(dtype).eps), 1e-6))


@pytest.mark.needs("grad")
def test_no_index_passes_no_gradient(backend):
    (gradient,) = backend.grad(lambda x: lk.log_prob(x, np.int32([])), f32([nan, 0, 1]))
    assert_close(gradient, [0, 0, 0])


@pytest.mark.needs("jax")
def test_jax_exports_a_symbolic_batch(backend):
    jax = backend.jax

    def both(x, tokens):
        gradient = jax.grad(lambda x: lk.log_prob(x, tokens).sum())(x)
        return gradient + lk.apply_penalties(x, tokens, frequency=0.5)

    (batch,) = jax.export.symbolic_shape("batch")
    arrays = backend.asarray(X), backend.asarray(TOKENS)
    shapes = [jax.ShapeDtypeStruct((batch, a.shape[1]), a.dtype) for a in arrays]
    assert_close(jax.export.export(jax.jit(both))(*shapes).call(*arrays), both(*arrays), rtol=1e-5)


@pytest.mark.needs("grad")
def test_top_log_probs_have_gradients(backend):
    def function(m, x, temperature):
        if m is lk:
            return lk.top_log_probs(x, 2, temperature=temperature).log_probs
        log_p = oracle.log_softmax(x, temperature=temperature)
        return np.take_along_axis(log_p, np.argsort(-X)[:, :2], -1)

    check_derivatives(backend, function, X, f32([0.5, 1, 2, 3]))
    check_derivatives(backend, lambda m, x: function(m, x, 0.5), X)
