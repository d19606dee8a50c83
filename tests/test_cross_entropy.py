"""Every option of cross_entropy, for class indices and for probabilities."""

import numpy as np
import oracle
import pytest
from cases import LABELS, SHAPE, each
from harness import assert_close, dtypes, f32, normal
from numpy import inf, nan

import logitkit as lk

X = normal(*SHAPE)
ONE_HOT = np.eye(5, dtype=np.float32)[LABELS]
SOFT = f32([[0.25, 0.5, 0.25, 0, 0], [0.2] * 5, [0] * 5, [0, 0, 1, 0, 0]])
TARGETS = {"indices": np.array([1, 0, -100, 2]), "probabilities": SOFT}
OPTIONS = {
    "plain": {},
    "class_weight": {"class_weight": f32([1, 0, 3, 0.5, 2])},
    "sample_weight": {"sample_weight": f32([2, 0.5, 1, 0])},
    "boolean_weight": {"sample_weight": np.array([True, False, True, True])},
    "smoothing": {"label_smoothing": 0.1},
    "full_smoothing": {"label_smoothing": 1.0},
    "z_loss": {"z_loss": 0.01, "temperature": 2.0},
    "by_row": {"label_smoothing": f32([0, 0.1, 0.2, 1]), "z_loss": f32([[0.5], [0], [1], [0.1]])},
    "dead_class": {"where": np.arange(5) != 4, "label_smoothing": 0.2},
    "everything": {
        "class_weight": f32([1, 0, 3, 0.5, 2]),
        "sample_weight": f32([2, 0.5, 1, 3]),
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "temperature": f32([0.5, 1, 2, 3]),
        "where": np.arange(20).reshape(SHAPE) % 15 != 4,
    },
}
kinds = pytest.mark.parametrize("kind", list(TARGETS))
reductions = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


@kinds
@reductions
@each(OPTIONS)
def test_options(backend, kind, reduction, name):
    options = OPTIONS[name] | {"reduction": reduction}
    loss = backend.run(lk.cross_entropy, X, TARGETS[kind], **options)
    assert_close(loss, oracle.cross_entropy(X, TARGETS[kind], **options))


@dtypes()
@kinds
def test_every_option_in_every_dtype(backend, kind, dtype):
    x, options = X.astype(dtype), OPTIONS["everything"]
    loss = backend.run(lk.cross_entropy, x, TARGETS[kind], **options)
    assert loss.dtype == ("float64" if dtype == "float64" else "float32")
    expected = oracle.cross_entropy(x, TARGETS[kind], **options)
    assert_close(loss, expected, rtol=16 * np.finfo(loss.dtype).eps)


@kinds
def test_classes_on_a_middle_axis(backend, kind):
    x, weights = normal(2, 4, 5), {"class_weight": f32([1, 2, 3, 4, 5]), "label_smoothing": 0.1}
    targets = np.stack([TARGETS[kind]] * 2)
    moved = targets.swapaxes(1, 2) if kind == "probabilities" else targets
    loss = backend.run(lk.cross_entropy, x.swapaxes(1, 2), moved, axis=1, **weights)
    assert_close(loss, oracle.cross_entropy(x, targets, **weights))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64"])
def test_indices_of_any_integer_dtype(backend, dtype):
    # 156 is -100 as a byte, and 300 classes overflow one.
    x, labels = normal(2, 300), np.array([127 if dtype == "int8" else 156, 0], dtype)
    assert_close(backend.run(lk.cross_entropy, x, labels), oracle.cross_entropy(x, labels))


@pytest.mark.parametrize("ignore_index", [0, -1, 255])
def test_ignore_index(backend, ignore_index):
    labels = np.array([1, ignore_index, 4, 2])
    loss = backend.run(lk.cross_entropy, X, labels, ignore_index=ignore_index)
    assert_close(loss, oracle.cross_entropy(X[[0, 2, 3]], [1, 4, 2]))


def removals(rows):
    """Each way to remove these rows, as (targets, options)."""
    keep = ~np.isin(np.arange(4), rows)
    return {
        "ignored": (np.where(keep, LABELS, -100), {}),
        "zero_probabilities": (ONE_HOT * keep[:, None], {}),
        "zero_weight": (np.array(LABELS), {"sample_weight": f32(keep)}),
        "soft_zero_weight": (ONE_HOT, {"sample_weight": keep}),
        "masked": (np.array(LABELS), {"where": keep[:, None]}),
        "soft_masked": (ONE_HOT, {"where": keep[:, None]}),
    }


JUNK = np.concatenate([X[:1], f32([[nan] * 5, [-inf] * 5, [inf, 0, -inf, 3e38, inf]])])
extras = pytest.mark.parametrize("extra", [{}, {"label_smoothing": 0.1, "z_loss": 0.1}], ids=str)


@extras
@each(removals([]))
def test_removed_rows_count_for_nothing(backend, name, extra):
    targets, options = removals([1, 2, 3])[name]
    expected = oracle.cross_entropy(X[0], LABELS[0], **extra)
    assert_close(backend.run(lk.cross_entropy, JUNK, targets, **options, **extra), expected)
    rows = backend.run(lk.cross_entropy, JUNK, targets, reduction="none", **options, **extra)
    assert_close(rows, [expected, 0, 0, 0])


@pytest.mark.needs("grad")
@extras
@each(removals([]))
@pytest.mark.parametrize("rows", [[1, 2, 3], [0, 1, 2, 3]], ids=["some", "all"])
def test_removed_rows_have_no_gradient(backend, name, extra, rows):
    targets, options = removals(rows)[name]
    expected = np.zeros(SHAPE)
    expected[0] = oracle.grad(lambda x: oracle.cross_entropy(x, LABELS[0], **extra), X[0])[0]
    expected[rows] = 0
    (gradient,) = backend.grad(lambda x: lk.cross_entropy(x, targets, **options, **extra), JUNK)
    assert_close(gradient, expected, rtol=1e-5)


@each(removals([]))
def test_the_mean_of_no_rows_is_zero(backend, name):
    targets, options = removals([0, 1, 2, 3])[name]
    assert backend.run(lk.cross_entropy, JUNK, targets, **options) == 0


def test_the_mean_of_an_empty_batch_is_zero(backend):
    assert backend.run(lk.cross_entropy, X[:0], np.zeros(0, int)) == 0


@pytest.mark.parametrize("targets", [0, [0.5, 0.5, 0.0]], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_target_on_a_dead_class_is_infinite(backend, targets, smoothing):
    assert (
        backend.run(lk.cross_entropy, f32([-inf, 0, 1]), targets, label_smoothing=smoothing) == inf
    )


def test_zero_times_an_infinite_loss_is_zero(backend):
    x = f32([[-inf, 0, 1], [0, 0, 0]])
    assert_close(backend.run(lk.cross_entropy, x, [0, 1], class_weight=[0, 1, 1]), np.log(3))


@pytest.mark.parametrize("name", ["sample_weight", "class_weight"])
@pytest.mark.parametrize("weight", [1e-46, 1e-25, 1e37, 3e38, 1e39])
def test_a_mean_does_not_depend_on_the_scale_of_its_weights(backend, name, weight):
    def loss(x):
        return lk.cross_entropy(x, [0, 1], **{name: np.full(2, weight)})

    x = f32([[0, 1], [0, 1]])
    if 1e-30 < weight < 4e37:
        assert_close(backend.run(loss, x), 0.8132617)
    elif backend.has("raises"):
        with pytest.raises(ValueError, match=name):
            backend.run(loss, x)
    else:
        assert np.isnan(backend.run(loss, x))


def test_probabilities_may_be_off_by_a_hundredth(backend):
    targets = ONE_HOT * f32([[0.992], [1.008], [1], [1]])
    assert_close(backend.run(lk.cross_entropy, X, targets), oracle.cross_entropy(X, targets))


def test_one_class_with_indices_has_no_loss(backend):
    assert backend.run(lk.cross_entropy, X[:, :1], [0, 0, 0, 0]) == 0


@pytest.mark.needs("torch")
@kinds
@reductions
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_values_and_gradients_match_pytorch(backend, kind, reduction, smoothing):
    # PyTorch's mean over probability rows divides by their number, whatever the weights.
    weighted = (kind, reduction) != ("probabilities", "mean")
    weight = backend.asarray([1.0, 0.0, 3.0, 0.5, 2.0]) if weighted else None
    targets = backend.asarray(TARGETS[kind] if kind == "indices" else SOFT[[0, 1, 3, 0]])
    options = {"reduction": reduction, "label_smoothing": smoothing}

    def ours(x):
        return lk.cross_entropy(x, targets, class_weight=weight, **options)

    def theirs(x):
        return backend.xp.nn.functional.cross_entropy(x, targets, weight, **options)

    assert_close(backend.run(ours, X), backend.run(theirs, X), atol=1e-6)
    assert_close(backend.grad(ours, X), backend.grad(theirs, X), atol=1e-6)
