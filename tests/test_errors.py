"""Wrong arguments raise at once; bad values inside arrays raise or mark their row."""

import sys
import types

import numpy as np
import oracle
import pytest
from cases import FUNCTIONS, LABELS, SHAPE, each
from harness import NO_DRAW, assert_close, f32, normal
from numpy import inf, nan

import logitkit as lk

X = normal(*SHAPE)
CUBE = normal(4, 4, 5)
ROW_SEEDS = np.int32([1, 2, 3, 4])


def loss(x, targets=LABELS, **options):
    return lk.cross_entropy(x, targets, **{"reduction": "none", **options})


def sample(x, **options):
    return lk.sample(x, **{"seed": 0, **options})


def log_prob(x, indices):
    return lk.log_prob(x, indices)


# The function, its logits, its options, and what the message must show.
WRONG_ARGUMENTS = [
    (lk.softmax, X, {"axis": 2}, ["axis", "2"]),
    (lk.softmax, X, {"axis": -3}, ["axis", "-3"]),
    (lk.softmax, X, {"axis": (0, -2)}, ["axis"]),
    (lk.softmax, X, {"axis": 1.5}, ["axis", "1.5"]),
    (lk.softmax, np.array(1, np.float32), {}, ["axis"]),
    (sample, X, {"axis": (0, 1)}, ["axis"]),
    (sample, X, {"axis": None}, ["axis", "None"]),
    (lk.softmax, X, {"temperature": -0.5}, ["temperature", "-0.5"]),
    (lk.softmax, X, {"temperature": nan}, ["temperature", "nan"]),
    (lk.softmax, X, {"temperature": inf}, ["temperature", "inf"]),
    (lk.softmax, X, {"temperature": np.float32(inf)}, ["temperature", "inf", "finite"]),
    (lk.softmax, X, {"temperature": "hot"}, ["temperature"]),
    (lk.softmax, X, {"temperature": np.ones(5, np.float32)}, ["temperature", "(5,)"]),
    (lk.softmax, X, {"temperature": np.ones(SHAPE, np.float32)}, ["temperature", "(4, 5)"]),
    (lk.softmax, CUBE, {"temperature": np.ones(4, np.float32)}, ["temperature", "[:, None]"]),
    (lk.softmax, X, {"where": np.ones(SHAPE, np.float32)}, ["where", "bool"]),
    (lk.softmax, X, {"where": np.ones(4, bool)}, ["where", "(4,)", "(4, 5)"]),
    (lk.softmax, X, {"where": np.ones((2, 4, 5), bool)}, ["where", "(2, 4, 5)"]),
    (loss, X, {"targets": [0, 1, 2]}, ["targets", "(3,)", "(4, 5)"]),
    (loss, X, {"targets": f32(LABELS)}, ["targets", "(4,)", "(4, 5)"]),
    (loss, X, {"targets": np.eye(4, 4, dtype=np.int32)}, ["targets", "(4, 5)"]),
    (loss, X, {"targets": np.int32(LABELS)[:, None]}, ["targets", "(4, 1)", "(4, 5)"]),
    (loss, X, {"targets": np.ones(5, bool)}, ["targets", "(4,)"]),
    (loss, normal(2, 3, 5), {"targets": np.zeros((2, 5), np.int32)}, ["(2, 3, 5)", "axis=1"]),
    (loss, X[:, :1], {"targets": np.ones((4, 1), np.float32)}, ["binary_cross_entropy"]),
    (loss, X, {"reduction": "average"}, ["reduction", "average", "mean", "sum", "none"]),
    (loss, X, {"ignore_index": 1.5}, ["ignore_index", "1.5"]),
    (loss, X, {"label_smoothing": 1.5}, ["label_smoothing", "1.5"]),
    (loss, X, {"label_smoothing": -0.1}, ["label_smoothing", "-0.1"]),
    (loss, X, {"z_loss": -1.0}, ["z_loss", "-1"]),
    (loss, X, {"class_weight": np.ones(4, np.float32)}, ["class_weight", "(4,)", "5"]),
    (loss, X, {"sample_weight": np.ones(5, np.float32)}, ["sample_weight", "(5,)"]),
    (loss, X, {"sample_weight": -1.0}, ["sample_weight", "-1"]),
    (log_prob, X, {"indices": f32(LABELS)}, ["indices", "float32"]),
    (log_prob, X, {"indices": [0, 1]}, ["indices", "(2,)"]),
    (lambda p, q: lk.kl_divergence(p, q), X, {"q": X[:, :4]}, ["q_logits", "(4, 4)", "(4, 5)"]),
    (sample, X, {"top_k": -2}, ["top_k", "-2"]),
    (sample, X, {"top_k": 2.5}, ["top_k", "2.5"]),
    (sample, X, {"top_k": np.ones(4, np.float32)}, ["top_k", "integer"]),
    (sample, X, {"top_p": 1.5}, ["top_p", "1.5"]),
    (sample, X, {"top_p": nan}, ["top_p", "nan"]),
    (lk.filter_logits, X, {"min_p": -0.1}, ["min_p", "-0.1"]),
    (sample, CUBE, {"top_p": np.ones(4, np.float32)}, ["top_p", "[:, None]"]),
    (sample, X, {"seed": -1}, ["seed", "-1"]),
    (sample, X, {"seed": 2**64}, ["seed", str(2**64)]),
    (sample, X, {"seed": 1.5}, ["seed", "1.5"]),
    (sample, X, {"seed": f32(LABELS), "step": 0}, ["seed", "integer"]),
    (sample, X, {"seed": ROW_SEEDS[:1], "step": 0}, ["seed", "(1,)", "(4,)"]),
    (sample, X, {"seed": ROW_SEEDS}, ["step"]),
    (sample, X, {"step": -1}, ["step", "-1"]),
    (sample, X, {"step": 0.5}, ["step", "0.5"]),
    (sample, X, {"num_samples": -1}, ["num_samples", "-1"]),
    (sample, X, {"num_samples": 2.5}, ["num_samples", "2.5"]),
    (sample, X[:, :0], {}, ["logits"]),
]


@pytest.mark.parametrize(
    ("function", "x", "options", "shown"),
    WRONG_ARGUMENTS,
    ids=[" ".join(case[-1]) for case in WRONG_ARGUMENTS],
)
def test_wrong_argument(backend, function, x, options, shown):
    with pytest.raises((TypeError, ValueError)) as error:
        backend.run(function, x, **options)
    assert [text for text in shown if text not in str(error.value)] == [], error.value


@pytest.mark.needs("complex")
@each(FUNCTIONS)
def test_complex_logits(backend, name):
    with pytest.raises(TypeError, match="complex"):
        backend.run(FUNCTIONS[name], X.astype(np.complex64))


def test_integer_result_dtype(backend):
    with pytest.raises((TypeError, ValueError), match=r"(?i)dtype.*int32"):
        backend.run(lk.softmax, X, dtype=backend.dtype("int32"))


@pytest.mark.needs("numpy")
@pytest.mark.parametrize("x", [["1", "2"], np.array(["1", "2"]), "12", [None, 1.0], [1j]], ids=str)
def test_logits_that_are_not_real_numbers(backend, x):
    with pytest.raises(TypeError):
        lk.softmax(x)


SOFT = np.full(SHAPE, 0.2, np.float32)
ONES = np.ones(4, np.float32)
# The function, its good arguments, the argument to spoil and what to put in its row 2.
BAD_VALUES = [
    *[(loss, {"targets": np.int32(LABELS)}, "targets", value) for value in (-1, 5, 2**31 - 1)],
    *[(log_prob, {"indices": np.int32(LABELS)}, "indices", value) for value in (-1, 5)],
    *[(loss, {"targets": SOFT}, "targets", row) for row in (0.19, 0.21, nan, [-1, 2, 0, 0, 0])],
    (loss, {"targets": SOFT}, "targets", [-1, 1, 0, 0, 0]),
    *[(loss, {"sample_weight": ONES}, "sample_weight", value) for value in (-1, nan)],
    (loss, {"label_smoothing": ONES / 8}, "label_smoothing", 1.5),
    (loss, {"z_loss": ONES}, "z_loss", -1),
    *[(lk.softmax, {"temperature": ONES}, "temperature", value) for value in (nan, inf)],
    *[
        (function, {"temperature": ONES}, "temperature", -1)
        for name, function in FUNCTIONS.items()
        if name not in ("logsumexp", "sample")
    ],
    (lk.filter_logits, {"top_k": ROW_SEEDS}, "top_k", -2),
    (lk.filter_logits, {"top_p": ONES}, "top_p", 1.5),
    (lk.filter_logits, {"min_p": ONES / 8}, "min_p", nan),
]
BAD_DRAWS = [
    *[(sample, {}, "logits", row) for row in (-inf, [0, nan, 1, 2, 3])],
    *[(sample, {"temperature": 0}, "logits", row) for row in (-inf, [0, nan, 1, 2, 3])],
    (sample, {"top_k": 2, "top_p": 0.5, "num_samples": 3}, "logits", [0, nan, 1, 2, 3]),
    (sample, {"where": np.ones(SHAPE, bool)}, "where", False),
    (sample, {"temperature": ONES}, "temperature", -1),
    (sample, {"top_k": ROW_SEEDS}, "top_k", -2),
    (sample, {"top_p": ONES}, "top_p", nan),
    (sample, {"min_p": ONES / 8}, "min_p", 2),
    (sample, {"seed": ROW_SEEDS, "step": 0}, "seed", -1),
    (sample, {"step": ROW_SEEDS}, "step", -1),
]


def bad_values(table):
    ids = [f"{name}={value}" for _, _, name, value in table]
    return pytest.mark.parametrize(("function", "good", "name", "value"), table, ids=ids)


def spoil(good, name, value):
    arguments = {"logits": X} | good
    arguments[name] = arguments[name].copy()
    arguments[name][2] = value
    return arguments.pop("logits"), arguments


@pytest.mark.needs("raises")
@bad_values(BAD_VALUES + BAD_DRAWS)
def test_a_bad_value_raises_and_names_its_row(backend, function, good, name, value):
    x, options = spoil(good, name, value)
    with pytest.raises(ValueError, match=r"row \(?2\b") as error:
        backend.run(function, x, **options)
    assert name in str(error.value) or name == "where"


@pytest.mark.costly
@pytest.mark.needs("marks")
@bad_values(BAD_VALUES + BAD_DRAWS)
def test_a_bad_value_marks_its_row_where_it_cannot_raise(backend, function, good, name, value):
    x, options = spoil(good, name, value)
    expected = backend.run(function, X, **good).copy()
    expected[2] = NO_DRAW if function is sample else nan
    assert_close(backend.run(backend.traced(function), x, **options), expected, rtol=1e-5)


@pytest.mark.costly
@pytest.mark.needs("marks", "grad")
@bad_values(BAD_VALUES)
def test_a_marked_row_has_a_nan_gradient(backend, function, good, name, value):
    x, options = spoil(good, name, value)
    moved = {key: backend.asarray(array) for key, array in options.items()}
    (gradient,) = backend.grad(lambda x: backend.traced(function)(x, **moved), x)
    assert np.isnan(gradient[2]).all()
    assert np.isfinite(gradient[[0, 1, 3]]).all()


@pytest.mark.needs("marks")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "options",
    [
        {"targets": np.int32([1, 0, 5, 2])},
        {"targets": np.int32(LABELS), "sample_weight": f32([1, 0, -1, 0])},
        {"targets": np.int32(LABELS), "class_weight": f32([1, 1, -1, 1, 1])},
    ],
    ids=["label", "weights that cancel", "class_weight"],
)
def test_a_marked_row_reaches_the_reduced_loss(backend, options, reduction):
    assert np.isnan(backend.run(backend.traced(loss), X, reduction=reduction, **options))


@pytest.mark.needs("raises")
def test_a_negative_class_weight_raises(backend):
    with pytest.raises(ValueError, match=r"class_weight.*-1.*3"):
        backend.run(loss, X, class_weight=f32([1, 1, 1, -1, 1]))


@pytest.mark.needs("raises")
def test_a_row_of_a_batch_with_two_axes_is_named_by_both(backend):
    labels = np.zeros((4, 4), np.int32)
    labels[1, 3] = 7
    with pytest.raises(ValueError, match=r"targets.*7.*row \(1, 3\)"):
        backend.run(loss, CUBE, labels)


@pytest.mark.needs("raises", "int64")
@pytest.mark.parametrize("label", [np.int64(2**32 + 1), np.uint64(2**64 - 100)], ids=str)
def test_a_huge_label_does_not_wrap(backend, label):
    with pytest.raises(ValueError, match="row"):
        backend.run(loss, X, np.full(4, label))


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 2, 1), (1, 2, 1)], ids=str)
def test_a_temperature_that_could_be_a_heads_or_a_batchs_is_refused(backend, shape):
    scores, temperature = normal(2, 2, 2, 3), np.arange(1, 1 + np.prod(shape), dtype="f4")
    temperature = temperature.reshape(shape)
    with pytest.raises(ValueError, match=r"temperature\[None\].*temperature\[\.\.\., None\]"):
        backend.run(lk.softmax, scores, temperature=temperature)
    by_head = backend.run(lk.softmax, scores, temperature=temperature[None])
    np.testing.assert_allclose(
        by_head, oracle.softmax(np.float64(scores) / temperature).astype(float), 1e-5
    )


@pytest.mark.parametrize("argument", ["logits", "targets"])
@pytest.mark.parametrize("kind", ["Tensor", "Variable"])
def test_a_tensorflow_tensor_is_refused(backend, monkeypatch, argument, kind):
    """It converts to NumPy, which would give a loss with no gradient."""
    tensor = type(kind, (), {"__array__": lambda self, *_, **__: SOFT})
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(**{kind: tensor}))
    arguments = {"logits": backend.asarray(X), "targets": SOFT, argument: tensor()}
    with pytest.raises(TypeError, match=rf"{argument} is a TensorFlow tensor.*{argument}.numpy"):
        lk.cross_entropy(**arguments)
