"""binary_cross_entropy, fit_temperature, and the weights of logsumexp."""

import functools

import numpy as np
import oracle
import pytest
from cases import SHAPE
from harness import assert_close, dtypes, f32, normal
from numpy import inf, nan
from test_gradients import check_derivatives

import logitkit as lk

X = normal(*SHAPE)
SOFT = f32(np.arange(20).reshape(SHAPE) % 7 / 6)
TARGETS = {"soft": SOFT, "integers": np.int32(SOFT > 0.4), "booleans": SOFT > 0.4}
OPTIONS = {
    "mean": {},
    "weighted": {"sample_weight": f32([[2], [0], [1], [0.5]]), "pos_weight": f32([1, 2, 3, 4, 0])},
    "sum": {"reduction": "sum", "sample_weight": 2.0, "pos_weight": 3.0},
    "none": {"reduction": "none", "sample_weight": SOFT > 0.2},
}


@dtypes()
@pytest.mark.parametrize("targets", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_binary_loss(backend, targets, options, dtype):
    x = X.astype(dtype)
    loss = backend.run(lk.binary_cross_entropy, x, targets, **options)
    assert loss.dtype == ("float64" if dtype == "float64" else "float32")
    expected = oracle.binary_cross_entropy(x, targets, **options)
    assert_close(loss, expected, rtol=8 * np.finfo(loss.dtype).eps)


def test_binary_loss_of_extreme_logits(backend):
    loss = functools.partial(lk.binary_cross_entropy, reduction="none")
    x, y = f32([40, -40, 3e38, 20, inf, -inf, inf, nan]), f32([1, 0, 0, 0.999, 1, 0, 0.5, 1])
    for count in (4, 8):
        expected = oracle.binary_cross_entropy(x[:count], y[:count], reduction="none")
        assert_close(backend.run(loss, x[:count], y[:count]), expected)
    if backend.has("grad"):
        (gradient,) = backend.grad(lambda x: loss(x, y), x)
        assert_close(gradient, [-np.exp(-40), np.exp(-40), 1, 1 - y[3], 0, 0, 0, nan], rtol=1e-5)


def test_an_entry_with_no_weight_may_hold_anything(backend):
    x, y, weight = f32([nan, 0, inf]), f32([0, 1, 7]), f32([0, 3, 0])
    assert_close(backend.run(lk.binary_cross_entropy, x, y, sample_weight=weight), np.log(2))
    if backend.has("grad"):
        (gradient,) = backend.grad(lambda x: lk.binary_cross_entropy(x, y, sample_weight=weight), x)
        assert_close(gradient, [0, -0.5, 0])


@pytest.mark.needs("grad")
@pytest.mark.parametrize("count", [1, 3])
def test_binary_loss_derivatives(backend, count):
    def function(m, x, targets=SOFT / 2, pos_weight=2.0):
        return m.binary_cross_entropy(x, targets, pos_weight=pos_weight)

    arrays = np.round(X), SOFT / 2 + 0.25, f32([1, 2, 3, 4, 0.5])
    check_derivatives(backend, function, *arrays[:count])


@pytest.mark.parametrize(("name", "value"), [("targets", 1.5), ("sample_weight", -1)])
def test_a_bad_binary_target_or_weight_raises_or_marks_its_entry(backend, name, value):
    arguments = {"targets": SOFT.copy(), "sample_weight": SOFT + 1, "reduction": "none"}
    arguments[name][2, 1] = value
    if backend.has("raises"):
        with pytest.raises(ValueError, match=rf"{name} is {value} in row \(2, 1\)"):
            backend.run(lk.binary_cross_entropy, X, **arguments)
    if backend.has("marks"):
        result = backend.run(backend.traced(lk.binary_cross_entropy), X, **arguments)
        assert np.argwhere(np.isnan(result)).tolist() == [[2, 1]]


@pytest.mark.parametrize("scale", [1e-8, 1, 300, 1e30])
def test_fit_temperature_finds_the_minimum(backend, scale):
    x, rng = normal(24, 5, scale=2), np.random.default_rng(1)
    labels, weight = np.int32((x + 2 * rng.gumbel(size=x.shape)).argmax(-1)), f32(rng.random(24))
    x = x * f32(scale)
    labels[0], x[0] = -100, nan
    found = lk.fit_temperature(backend.asarray(x.T), labels, axis=0, sample_weight=weight)
    assert type(found) is float
    below, at, above = (
        oracle.cross_entropy(x, labels, sample_weight=weight, temperature=found * factor)
        for factor in (1 - 1e-4, 1, 1 + 1e-4)
    )
    assert at < min(below, above)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "is 0: .* no mistakes"),
        ([1, 0], "infinite: .* no signal"),
        ([0, 0], "infinite: .* no signal"),
        ([0, 2], "not finite"),
        ([-100, -100], "no row counts"),
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [1.0, 1e-8])
def test_fit_temperature_says_why_there_is_no_minimum(backend, labels, message, scale):
    with pytest.raises(ValueError, match=message):
        lk.fit_temperature(backend.asarray([[scale, 0, -inf], [0, scale, -inf]]), labels)


def test_constant_logits_hold_no_signal(backend):
    with pytest.raises(ValueError, match="no signal"):
        lk.fit_temperature(backend.asarray([[2.0, 2, -inf], [0, 0, 0]]), [0, 1])


@pytest.mark.parametrize("row", [[0.9, 0.1], [0.1], 0.1], ids=str)
def test_fit_temperature_refuses_probabilities_unless_declared(backend, row):
    p, labels = f32([row] * 12), np.int32([0, 0, 0, 1, *[7] * 8])
    p[4:] = -5
    fit = functools.partial(lk.fit_temperature, backend.asarray(p), labels, ignore_index=7)
    with pytest.raises(ValueError, match="look like probabilities"):
        fit()
    assert fit(probabilities=True) == pytest.approx(2, rel=1e-4)  # log(9) / log(3)
    with pytest.raises(ValueError, match="4 of the rows are no probabilities"):
        lk.fit_temperature(backend.asarray(p * 20), labels, ignore_index=7, probabilities=True)


@pytest.mark.parametrize(("shape", "of_labels"), [(-1, -1), ((-1, 1), -1), ((-1, 1), (-1, 1))])
def test_one_logit_an_example_is_a_binary_classifier(backend, shape, of_labels):
    x, labels = f32([0.5] * 4 + [inf]), np.array([True, False, True, True, True])
    x, labels = backend.asarray(x.reshape(shape)), backend.asarray(labels.reshape(of_labels))
    found = lk.fit_temperature(x, labels, sample_weight=f32([1, 1, 1, 1, 0]), probabilities=False)
    assert found == pytest.approx(0.5 / np.log(3), rel=1e-4)
    assert lk.fit_temperature(x, labels) == pytest.approx(found, rel=1e-4)


WEIGHTS = f32([[1, 2, 0, 4, 0.5], [-1, 2, 0, -3, 1], [-1, -1, 0, -2, -1], [3, 0, 0, 0, -1]])


def signed_sum(x, weights):
    exps = np.frompyfunc(oracle.mp.exp, 1, 1)(oracle.exact(x))
    return (oracle.exact(weights) * exps).sum(-1)


def log_of_size(values):
    return np.frompyfunc(lambda value: oracle.mp.log(abs(value)), 1, 1)(values)


def test_weighted_logsumexp(backend):
    x, total = np.where(WEIGHTS == 0, nan, X + 1000), signed_sum(X + 1000, WEIGHTS)
    size, sign = lk.logsumexp(backend.asarray(x), weights=WEIGHTS, return_sign=True)
    assert_close(backend.to_numpy(size), log_of_size(total))
    assert backend.to_numpy(sign).tolist() == np.where(total > 0, 1, -1).tolist()
    unsigned = backend.run(lk.logsumexp, x, weights=WEIGHTS)
    assert_close(unsigned, np.where(total > 0, log_of_size(total), nan))


def test_weighted_logsumexp_of_special_rows(backend):
    x = f32([[1, 1], [5, 6], [-inf, -inf], [inf, 0], [inf, inf], [nan, 0], [0, -40]])
    weights = f32([[1, -1], [0, 0], [1, 1], [-2, 1], [1, -1], [1, 1], [1, -1]])
    size, sign = lk.logsumexp(backend.asarray(x), weights=weights, return_sign=True)
    assert_close(backend.to_numpy(size), [-inf, -inf, -inf, inf, nan, nan, -np.exp(-40)])
    assert_close(backend.to_numpy(sign)[[0, 1, 2, 3, 5, 6]], [0, 0, 0, -1, nan, 1])
    sign = backend.run(lambda x: lk.logsumexp(x, return_sign=True)[1], x)
    assert_close(sign, [1, 1, 0, 1, 1, nan, 1])


def test_weights_broadcast_over_several_axes(backend):
    result = backend.run(lk.logsumexp, X, None, weights=WEIGHTS[0], keepdims=True)
    assert_close(result, [[log_of_size(signed_sum(X, WEIGHTS[0]).sum())]])


@pytest.mark.needs("grad")
def test_the_weights_of_logsumexp_have_a_gradient(backend):
    def function(m, x, weights):
        if m is lk:
            return lk.logsumexp(x, weights=weights, return_sign=True)[0]
        return log_of_size(signed_sum(x, weights))

    for ours, right in zip(
        backend.grad(functools.partial(function, lk), X, WEIGHTS),
        oracle.grad(functools.partial(function, oracle), X, WEIGHTS),
        strict=True,
    ):
        assert_close(ours, right, rtol=1e-5, atol=1e-6)


@pytest.mark.needs("grad")
def test_the_binary_loss_of_a_scalar_under_vmap(backend):
    vmap = backend.jax.vmap if backend.has("jax") else backend.xp.vmap
    expected = oracle.binary_cross_entropy(X[0], SOFT[0], reduction="none")
    assert_close(backend.run(vmap(lk.binary_cross_entropy), X[0], SOFT[0]), expected)
