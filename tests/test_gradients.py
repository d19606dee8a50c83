"""First and second derivatives against central differences of the oracle."""

import functools

import numpy as np
import oracle
import pytest
from cases import DIFFERENTIABLE, LABELS, OTHER, SHAPE, each
from harness import assert_close, dtypes, f32, normal
from numpy import inf, nan

import logitkit as lk

pytestmark = pytest.mark.needs("grad")

X = normal(*SHAPE, scale=2)
KEEP = np.arange(20).reshape(SHAPE) % 5 != 3
TIES = f32([[1, 1, 0, -1, 1], [2, 2, 2, 2, 2], [0, 3, 1, -2, 3], [0, 0, 0, -1, -1]])
# Logits and options.
SITUATIONS = {
    "ordinary": (X, {}),
    "ties": (TIES, {}),
    "mask_over_nan": (np.where(KEEP, X, nan), {"where": KEEP}),
    "minus_infinity": (np.where(KEEP, X, -inf), {}),
    "masked_row": (np.where([[1], [0], [1], [1]], X, nan), {"where": np.arange(4)[:, None] != 1}),
}
TEMPERATURE = f32([0.5, 1, 2, 3])
SOFT = f32([[0.1, 0.2, 0.3, 0.15, 0.25]] * 4)


def check_derivatives(backend, function, *args, tolerance=1e-5):
    """`function(m, *args)` under an uneven upstream gradient, with m as logitkit and the oracle."""
    ours, exact = functools.partial(function, lk), functools.partial(function, oracle)
    upstream = np.asarray(normal(*np.shape(exact(*args)), scale=1, seed=1))
    directions = [
        np.asarray(normal(*a.shape, scale=1, seed=seed), a.dtype) for seed, a in enumerate(args, 2)
    ]
    for order, options in [("grad", {}), ("hvp", {"directions": directions})]:
        actual = getattr(backend, order)(ours, *args, upstream=upstream, **options)
        expected = getattr(oracle, order)(exact, *args, upstream=upstream, **options)
        # Terms cancel in a derivative, so its error scales with the largest of them.
        largest = max(oracle.NOISE, *(np.abs(truth).max() for truth in expected))
        for result, truth in zip(actual, expected, strict=True):
            assert_close(result, truth, rtol=tolerance, atol=tolerance * largest)
        assert not actual[0][~np.isfinite(args[0])].any()


@pytest.mark.parametrize("situation", list(SITUATIONS))
@each(DIFFERENTIABLE, without=["filter_logits"])
def test_logits(backend, name, situation):
    x, options = SITUATIONS[situation]
    check_derivatives(backend, functools.partial(DIFFERENTIABLE[name], **options), x)


@pytest.mark.parametrize("situation", ["ordinary", "mask_over_nan", "masked_row"])
def test_filter_logits_passes_gradients_through_what_it_keeps(backend, situation):
    x, options = SITUATIONS[situation]

    def function(m, x, temperature):
        kept = m.filter_logits(x, temperature=temperature, top_k=3, top_p=0.95, **options)
        return m.log_softmax(kept)

    check_derivatives(backend, function, x, TEMPERATURE)


@dtypes("float64")
@each(DIFFERENTIABLE, without=["filter_logits"])
def test_float64(backend, name, dtype):
    check_derivatives(backend, DIFFERENTIABLE[name], X.astype(dtype), tolerance=1e-13)


@dtypes("float16", "bfloat16")
@each(DIFFERENTIABLE, without=["filter_logits"])
def test_half_precision(backend, name, dtype):
    x, call = X.astype(dtype), DIFFERENTIABLE[name]
    upstream = np.asarray(normal(*np.shape(call(oracle, x)), scale=1, dtype=dtype))
    (gradient,) = backend.grad(functools.partial(call, lk), x, upstream=upstream)
    (expected,) = oracle.grad(functools.partial(call, oracle), x, upstream=upstream)
    assert gradient.dtype == dtype
    eps = 2.0**-10 if dtype == "float16" else 2.0**-7
    assert_close(gradient, expected, rtol=eps, atol=eps * np.abs(expected).max())


@pytest.mark.parametrize("temperature", [TEMPERATURE, f32(0.7)], ids=["by_row", "shared"])
@each(DIFFERENTIABLE, without=["logsumexp", "filter_logits"])
def test_temperature(backend, name, temperature):
    def function(m, x, temperature):
        return DIFFERENTIABLE[name](m, x, temperature=temperature, where=KEEP)

    check_derivatives(backend, function, np.where(KEEP, TIES, nan), temperature)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("targets", [[1, 0, -100, 2], SOFT], ids=["indices", "probabilities"])
def test_weights_smoothing_and_z_loss(backend, targets, reduction):
    def function(m, x, *values):
        names = ("class_weight", "sample_weight", "label_smoothing", "z_loss")
        options = dict(zip(names, values, strict=True))
        return m.cross_entropy(x, targets, reduction=reduction, **options)

    values = f32([1, 2, 3, 4, 0.5]), TEMPERATURE, TEMPERATURE / 4, TEMPERATURE / 8
    check_derivatives(backend, function, X, *values)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("targets", [SOFT, np.eye(5, dtype="float32")[LABELS]], ids=["soft", "hot"])
def test_probability_targets(backend, targets, reduction):
    def function(m, x, targets):
        return m.cross_entropy(x, targets, reduction=reduction, class_weight=[1, 2, 3, 4, 0.5])

    check_derivatives(backend, function, X, targets)


@pytest.mark.parametrize(
    "q", [OTHER, X, X + OTHER / 1024, OTHER * 30], ids=["other", "equal", "near", "far"]
)
def test_kl_divergence_reaches_both_arguments(backend, q):
    def function(m, p, q):
        return m.kl_divergence(p, q, temperature=2.0, where=KEEP)

    check_derivatives(backend, function, np.where(KEEP, X, nan), np.where(KEEP, q, nan))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.cross_entropy(x, LABELS),
        lambda m, x: m.cross_entropy(x, np.eye(5, dtype="float32")[LABELS]),
        lambda m, x: m.log_prob(x, LABELS),
        lambda m, x: m.log_softmax(x)[np.arange(4), np.array(LABELS)],
        lambda m, x: m.softmax(x)[np.arange(4), np.array(LABELS)],
        lambda m, x: m.entropy(x),
        lambda m, x: m.kl_divergence(x, OTHER),
    ],
    ids=["label_loss", "soft_loss", "log_prob", "log_softmax", "softmax", "entropy", "kl"],
)
def test_confident_rows_keep_their_small_derivatives(backend, function):
    check_derivatives(backend, function, X + 30 * np.eye(5, dtype="float32")[LABELS])


@pytest.mark.parametrize("axis", [0, (0, 1)], ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_other_axes(backend, name, axis):
    def function(m, x):
        if m is lk:
            return getattr(lk, name)(x, axis)
        rows = getattr(oracle, name)(x.T if axis == 0 else x.ravel())
        return rows if name == "logsumexp" else rows.T if axis == 0 else rows.reshape(SHAPE)

    check_derivatives(backend, function, X)


@pytest.mark.parametrize("length", [33, 1025, pytest.param(70_001, marks=pytest.mark.large)])
def test_longer_rows(backend, length):
    x, upstream = np.round(normal(2, length), 1), normal(2, length, seed=1)
    p, label = oracle.softmax(x).astype(float), np.arange(length) == length - 1
    for function, given, expected in [
        (lk.softmax, upstream, p * (upstream - (p * upstream).sum(-1, keepdims=True))),
        (lk.log_softmax, upstream, upstream - p * upstream.sum(-1, float, keepdims=True)),
        (lk.logsumexp, f32([2, -3]), p * [[2], [-3]]),
        (lambda x: lk.cross_entropy(x, [length - 1] * 2), None, (p - label) / 2),
    ]:
        (gradient,) = backend.grad(function, x, upstream=given)
        assert_close(gradient, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())


@each(DIFFERENTIABLE, without=["smoothed_loss", "soft_loss"])
def test_dead_rows_have_no_gradient(backend, name):
    x = np.full(SHAPE, -inf, np.float32)
    assert not backend.grad(functools.partial(DIFFERENTIABLE[name], lk), x)[0].any()


@each(DIFFERENTIABLE, without=["logsumexp", "smoothed_loss"])
def test_rows_at_a_limit_have_no_gradient(backend, name):
    x = np.where(np.arange(20).reshape(SHAPE) % 7 == 1, inf, X)
    function = DIFFERENTIABLE[name]
    gradients = backend.grad(functools.partial(function, lk), x[[0, 1, 3, 0]])
    gradients += backend.grad(lambda x, t: function(lk, x, temperature=t), x, f32([0] * 4))
    assert not any(gradient.any() for gradient in gradients)


def test_logsumexp_of_infinities_has_the_softmax_as_its_gradient(backend):
    assert_close(backend.grad(lk.logsumexp, f32([inf, 1, inf]))[0], [0.5, 0, 0.5])


@pytest.mark.parametrize("junk", [nan, inf, 1.0])
def test_upstream_gradient_on_a_dead_entry_reaches_nothing(backend, junk):
    x, upstream = np.where(KEEP, X, -inf), np.where(KEEP, OTHER, junk)
    (expected,) = oracle.grad(oracle.log_softmax, x, upstream=upstream)
    assert_close(backend.grad(lk.log_softmax, x, upstream=upstream)[0], expected, atol=1e-5)


def test_an_index_target_on_a_dead_class_has_no_gradient(backend):
    assert not backend.grad(lambda x: lk.cross_entropy(x, 0), f32([-inf, 0, 1]))[0].any()


@each(DIFFERENTIABLE, without=["smoothed_loss"])
def test_a_nan_row_leaves_the_gradients_of_the_others(backend, name):
    function, x = functools.partial(DIFFERENTIABLE[name], lk), X.copy()
    x[2, 3] = nan
    (gradient,), (clean,) = backend.grad(function, x), backend.grad(function, X)
    assert_close(gradient[[0, 1, 3]], clean[[0, 1, 3]])
