"""Weights at their edges: 0, tiny and huge, in the losses and in logsumexp."""

import numpy as np
import oracle
import pytest
from harness import assert_close, f32, normal
from numpy import inf, nan

import logitkit as lk

X = normal(4, 5, scale=1)
LABELS = np.int32([1, 0, 4, 2])
kinds = pytest.mark.parametrize(
    "targets", [LABELS, np.eye(5, dtype="f4")[LABELS]], ids=["labels", "rows"]
)


@kinds
@pytest.mark.parametrize("scale", [1, 0.01, 1e20])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_scaling_every_class_weight_leaves_a_mean_with_z_loss_alone(
    backend, targets, scale, temperature
):
    options = {"z_loss": 0.25, "sample_weight": f32([1, 2, 0, 3]), "temperature": temperature}
    weights = f32([1, 2, 3, 4, 0.5])

    def loss(m, x, weights):
        return m.cross_entropy(x, targets, class_weight=weights, **options)

    assert_close(
        backend.run(lambda x: loss(lk, x, weights * f32(scale)), X), loss(oracle, X, weights)
    )
    if backend.has("grad"):
        (found,) = backend.grad(lambda x: loss(lk, x, weights * f32(scale)), X)
        assert_close(found, oracle.grad(lambda x: loss(oracle, x, weights), X)[0], 1e-5, 1e-7)


def test_the_z_loss_of_a_known_row(backend):
    found = backend.run(
        lk.cross_entropy, f32([[10, 10]]), [0], class_weight=[0.01] * 2, z_loss=1e-4
    )
    assert_close(found, np.log(2) + 1e-4 * (10 + np.log(2)) ** 2)


@pytest.mark.needs("grad")
@kinds
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_sample_weight_of_0_has_its_gradient_where_the_loss_is_finite(
    backend, targets, reduction
):
    weight, x = f32([0, 2, 0, 0]), X.copy()
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "reduction": reduction}

    def kept(x, weight):
        return oracle.cross_entropy(x, targets[:2], sample_weight=weight, **options)

    x[2, 0], x[3, 2] = nan, -inf
    expected = oracle.grad(kept, x[:2], weight[:2])
    found = backend.grad(
        lambda x, w: lk.cross_entropy(x, targets, sample_weight=w, **options), x, weight
    )
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours, np.concatenate([right, 0 * right]), rtol=1e-5, atol=1e-6)


@pytest.mark.needs("grad")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_so_has_that_of_a_binary_loss(backend, reduction):
    x, y, weight = f32([-1, 2, nan, -inf, 1]), f32([1, 0.25, 0, 1, 7]), f32([0, 2, 0, 0, 0])

    def loss(m, x, weight):
        return m.binary_cross_entropy(x, y[: len(x)], sample_weight=weight, reduction=reduction)

    expected = oracle.grad(lambda *arrays: loss(oracle, *arrays), x[:2], weight[:2])
    for ours, right in zip(backend.grad(lambda *a: loss(lk, *a), x, weight), expected, strict=True):
        assert_close(ours, [*right, 0, 0, 0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(2,), (2, 1), (3, 200)], ids=str)
def test_a_mean_does_not_overflow_where_its_sum_would(backend, shape):
    x = np.full(shape, 3e38, np.float32)
    assert_close(backend.run(lk.binary_cross_entropy, x, np.zeros_like(x)), 3e38)
    weight = np.full_like(x, 100)
    assert_close(
        backend.run(lk.binary_cross_entropy, x, np.zeros_like(x), sample_weight=weight), 3e38
    )
    logits, labels = np.stack([x, 0 * x], -1), np.ones(shape, np.int32)
    assert_close(backend.run(lk.cross_entropy, logits, labels), 3e38)
    assert_close(backend.run(lk.cross_entropy, logits, labels, class_weight=f32([1, 50])), 3e38)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool"])
def test_one_hot_targets_may_be_integers_or_booleans(backend, dtype):
    targets = np.eye(5, dtype=dtype)[LABELS]
    targets[2] = 0
    expected = oracle.cross_entropy(X, np.where([1, 1, 0, 1], LABELS, -100), label_smoothing=0.1)
    assert_close(backend.run(lk.cross_entropy, X, targets, label_smoothing=0.1), expected)


def test_boolean_labels_name_classes_0_and_1(backend):
    labels = np.array([True, False, False, True])
    assert_close(
        backend.run(lk.cross_entropy, X, labels), oracle.cross_entropy(X, np.int32(labels))
    )
    assert_close(backend.run(lk.log_prob, X, labels), oracle.log_prob(X, np.int32(labels)))


def weighted_logsumexp(x, weights):
    terms = np.frompyfunc(oracle.mp.exp, 1, 1)(oracle.exact(x)) * oracle.exact(weights)
    return np.frompyfunc(oracle.mp.log, 1, 1)(terms.sum(-1))


@pytest.mark.parametrize("padding", [0, 200])
def test_logsumexp_loses_no_term_to_its_weights(backend, padding):
    x = f32([[0, -90], [0, -150], [0, 0], [-5, 80], [0, -1], [0, -30]])
    weights = f32([[1e-20, 1e20], [1e-30, 1e35], [3e38, 3e38], [1, 1e-37], [2e-38, 5e-38], [1, 2]])
    x, weights = (np.pad(array, ((0, 0), (padding, 0))) for array in (x, weights))
    found, expected = backend.run(lk.logsumexp, x, weights=weights), weighted_logsumexp(x, weights)
    assert_close(
        found[:-1], expected[:-1], atol=80 * 2.0**-23
    )  # Of the largest logit or log weight.
    assert_close(found[-1], expected[-1], rtol=1e-5)
    if backend.has("grad"):
        (gradient,) = backend.grad(lambda x: lk.logsumexp(x, weights=weights), x)
        (right,) = oracle.grad(lambda x: weighted_logsumexp(x, weights[:, -2:]), x[:, -2:])
        assert_close(gradient[:, -2:], right, rtol=3e-5)


def test_weights_that_cancel_give_a_sum_of_exactly_0(backend):
    x, weights = f32([[7.3] * 3, [1000] * 3]), f32([[3, -1, -2], [1, -0.999, 0]])
    assert_close(
        backend.run(lk.logsumexp, x, weights=weights), [-inf, weighted_logsumexp(x, weights)[1]]
    )


@pytest.mark.needs("grad")
def test_a_weight_of_0_has_a_mixed_second_derivative(backend):
    x, weights = f32([0, 0]), f32([1, 0])
    for direction, expected in zip(np.eye(2, dtype="f4"), [[0, 0], [-1, 1]], strict=True):
        found, _ = backend.hvp(
            lambda x, w: lk.logsumexp(x, weights=w), x, weights, directions=[0 * x, direction]
        )
        assert_close(found, expected, atol=1e-6)


@pytest.mark.needs("float64")
def test_logsumexp_promotes_its_logits_and_weights_together(backend):
    found = backend.run(lk.logsumexp, f32([0, 1]), weights=np.array([1e-60, 1e60]))
    assert found.dtype == np.float64
    assert_close(found, 1 + 60 * np.log(10), rtol=1e-14)
    assert backend.run(lk.logsumexp, f32([0, 1]), weights=2.0).dtype == np.float32
    assert backend.run(lk.logsumexp, f32([0, 1]), weights=np.int32([1, 2])).dtype == np.float32


def test_a_mean_keeps_a_small_loss_under_tiny_weights(backend):
    x, weight = f32([[-40, -40], [-30, -31]]), np.full((2, 2), 1e-28, np.float32)
    expected = oracle.binary_cross_entropy(x, 0 * x)
    assert_close(
        backend.run(lk.binary_cross_entropy, x, 0 * x, sample_weight=weight), expected, 1e-5
    )
    logits, labels = np.stack([0 * x, x], -1), np.zeros((2, 2), np.int32)
    assert_close(
        backend.run(lk.cross_entropy, logits, labels, sample_weight=weight), expected, 1e-5
    )
    assert_close(
        backend.run(lk.cross_entropy, logits, labels, class_weight=weight[0]), expected, 1e-5
    )


@pytest.mark.needs("grad")
def test_a_row_with_no_z_loss_may_have_any_logsumexp(backend):
    x, options = f32([[np.finfo("f4").min] * 3, [0, 1, 2]]), {"z_loss": f32([0, 0.1])}
    (found,) = backend.grad(lambda x: lk.cross_entropy(x, [0, 1], **options), x)
    assert_close(found[0], [-1 / 3, 1 / 6, 1 / 6])
