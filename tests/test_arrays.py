"""What goes in and what comes out: dtypes, axes, shapes and kinds of array."""

import json

import numpy as np
import oracle
import pytest
from cases import (
    CALLS,
    FUNCTIONS,
    LABELS,
    OPTIONS,
    SHAPE,
    each,
    options_on,
)
from harness import assert_close, dtypes, f32, normal

import logitkit as lk

FAMILY = {name: FUNCTIONS[name] for name in ("softmax", "log_softmax", "logsumexp")}
X = normal(*SHAPE)


@dtypes()
@each(FUNCTIONS)
def test_result_dtype(backend, name, dtype):
    if name == "sample":
        expected = "int64" if backend.has("int64") else "int32"
    else:
        expected = dtype if "softmax" in name or dtype == "float64" else "float32"
    assert backend.run(FUNCTIONS[name], X.astype(dtype)).dtype == expected


@dtypes()
@each(FAMILY, without=["logsumexp"])
def test_dtype_argument(backend, name, dtype):
    result = backend.run(FAMILY[name], X, dtype=backend.dtype(dtype))
    assert result.dtype == dtype
    assert_close(result, getattr(oracle, name)(X).astype(float).astype(dtype), rtol=5e-6)


@each(FAMILY)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32"])
def test_integers_become_the_default_float(backend, name, dtype):
    x = np.array([[0, 100, 3], [1, 0, 1]]).astype(dtype)
    result = backend.run(FAMILY[name], x)
    wide = backend.has("float64") and not backend.has("torch")
    assert result.dtype == ("float64" if wide else "float32")
    assert_close(result, getattr(oracle, name)(x), atol=1e-37)


@each(CALLS)
def test_numpy_arguments_follow_the_logits(backend, name):
    moved = backend.run(lambda x: CALLS[name](x, options_on(backend.asarray)), X)
    assert_close(backend.run(lambda x: CALLS[name](x, OPTIONS), X), moved)
    assert_close(moved, CALLS[name](X, OPTIONS), rtol=1e-5, atol=1e-7)


def test_lists_follow_the_logits_without_widening_them(backend):
    options = {
        "class_weight": (1.0, 2.0, 3.0, 4.0, 5.0),
        "sample_weight": [1.0, 0.5, 0.0, 2.0],
        "temperature": [1, 2, 3, 4],
        "where": [True, True, True, False, True],
    }
    loss = backend.run(lk.cross_entropy, X, LABELS, **options)
    assert loss.dtype == "float32"
    assert_close(loss, oracle.cross_entropy(X, LABELS, **options))


@pytest.mark.parametrize(
    "temperature", [np.float64(0.5), np.float32(0.5), np.array(0.5), np.full(4, 0.5)], ids=str
)
def test_a_float64_temperature_does_not_widen_the_result(backend, temperature):
    result = backend.run(lambda x: lk.softmax(x, temperature=temperature), X)
    assert result.dtype == "float32"
    assert_close(result, oracle.softmax(X, temperature=0.5), rtol=1e-5)


@each(FUNCTIONS)
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_any_axis_with_options(backend, name, axis):
    x, keep = normal(3, 4, 5), normal(3, 4, 5, seed=1) > -2
    x, keep = np.moveaxis(x, -1, axis).copy(), np.moveaxis(keep | (np.arange(5) == 0), -1, axis)
    options = {} if name == "logsumexp" else {"temperature": 1 + np.abs(normal(3, 4))}
    result = backend.run(FUNCTIONS[name], x, axis, where=keep, **options)
    last = [np.moveaxis(array, axis, -1).copy() for array in (x, keep)]
    expected = backend.run(FUNCTIONS[name], last[0], where=last[1], **options)
    assert_close(np.moveaxis(result, axis, -1) if result.ndim == 3 else result, expected)


@each(FAMILY)
@pytest.mark.parametrize(("axis", "rows"), [((0, 2), (4, 15)), ((-1, 0), (4, 15)), (None, (60,))])
def test_several_axes(backend, name, axis, rows):
    x, keep = normal(3, 4, 5), np.arange(5) != 2
    flat = np.where(keep, x, -np.inf).transpose(1, 0, 2).reshape(rows)
    result = backend.run(FAMILY[name], x, axis, where=keep)
    result = result.transpose(1, 0, 2).reshape(rows) if result.ndim == 3 else result
    assert_close(result, getattr(oracle, name)(flat), rtol=1e-5)


@pytest.mark.parametrize("shape", [(4,), (1, 4, 1)])
def test_one_temperature_a_row_over_several_axes(backend, shape):
    x, temperature = normal(3, 4, 5), f32([1, 2, 3, 4])
    result = backend.run(lk.softmax, x, (0, 2), temperature=temperature.reshape(shape))
    expected = oracle.softmax(x.transpose(1, 0, 2).reshape(4, 15), temperature=temperature)
    assert_close(result.transpose(1, 0, 2).reshape(4, 15), expected, rtol=1e-5)


@pytest.mark.parametrize(("axis", "shape"), [(1, (3, 1, 5)), ((0, 2), (1, 4, 1)), (None, (1,) * 3)])
def test_keepdims(backend, axis, shape):
    x = normal(3, 4, 5)
    kept = backend.run(lk.logsumexp, x, axis, keepdims=True)
    assert_close(kept, backend.run(lk.logsumexp, x, axis).reshape(shape))


@pytest.mark.parametrize("shape", [(), (3, 3), (3, 1), (1, 3), (3, 3, 1), (3, 1, 1), (1, 1, 1)])
def test_shapes_with_one_value_a_row(backend, shape):
    x, temperature = normal(3, 3, 3), np.asarray(1 + np.abs(normal(*shape)))
    result = backend.run(lk.softmax, x, temperature=temperature)
    assert_close(result, oracle.softmax(x, temperature=temperature))


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_one_element_of_any_rank_serves_all_rows(backend, shape):
    x, temperature = normal(2, 2, 3, 3), np.full(shape, 2, np.float32)
    result = backend.run(lk.softmax, x, temperature=temperature)
    assert_close(result, oracle.softmax(x, temperature=2))


@pytest.mark.parametrize("prior", ["p", "q"])
def test_kl_divergence_broadcasts_over_the_batch(backend, prior):
    pair = (X[0], X) if prior == "p" else (X, X[:1])
    keep = np.arange(20).reshape(SHAPE) % 7 != 3
    expected = oracle.kl_divergence(*np.broadcast_arrays(*pair), where=keep)
    assert_close(backend.run(lk.kl_divergence, *pair, where=keep), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(), (5,), (4, 1), (3, 1, 5), (3, 4, 5)])
def test_where_broadcasts(backend, shape):
    x, keep = normal(3, 4, 5), np.asarray(normal(*shape, seed=2) > -1)
    assert_close(backend.run(lk.softmax, x, where=keep), oracle.softmax(x, where=keep), rtol=1e-5)


@pytest.mark.needs("native")
@each(FUNCTIONS, without=["sample"])
def test_one_flag_masks_a_whole_long_row(backend, name):
    x, keep = normal(3, 300), np.array([[True], [False], [True]])
    expected = backend.run(FUNCTIONS[name], np.where(keep, x, -np.inf).astype(x.dtype))
    result = backend.run(FUNCTIONS[name], x, where=keep)
    assert_close(result[::2], expected[::2])
    assert_close(result[1], 0 if name == "cross_entropy" else expected[1])


@pytest.mark.needs("native")
@pytest.mark.parametrize("inner", [2, 7])
@each(FUNCTIONS)
def test_short_rows_with_few_neighbours(backend, name, inner):
    x = normal(37, 9, inner)
    result = backend.run(FUNCTIONS[name], x, 1)
    expected = backend.run(FUNCTIONS[name], np.ascontiguousarray(x.swapaxes(1, 2)))
    assert_close(result.swapaxes(1, 2) if result.ndim == 3 else result, expected, atol=1e-6)


@each(FUNCTIONS)
@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5)])
def test_no_rows(backend, name, shape):
    keeps_axis = name in ("softmax", "log_softmax", "filter_logits")
    result = backend.run(FUNCTIONS[name], np.zeros(shape, np.float32))
    assert result.shape == (shape if keeps_axis else shape[:-1])


def test_rows_without_entries_are_dead(backend):
    x = np.zeros((2, 0), np.float32)
    assert backend.run(lk.softmax, x).shape == backend.run(lk.log_softmax, x).shape == (2, 0)
    assert_close(backend.run(lk.logsumexp, x), [-np.inf] * 2)
    assert_close(backend.run(lk.entropy, x), [0, 0])


@pytest.mark.needs("strides")
@each(FUNCTIONS)
def test_views(backend, name):
    x = backend.asarray(normal(8, 11))
    for view in (
        x.T,
        x[::2, 1::2],
        x[1:, 3:],
        x[:, None, :],
        backend.xp.broadcast_to(x[0], x.shape),
    ):
        expected = backend.run(FUNCTIONS[name], backend.to_numpy(view).copy())
        assert_close(backend.run(FUNCTIONS[name], view), expected)


@pytest.mark.needs("numpy")
class TestNumpy:
    @each(FAMILY)
    @pytest.mark.parametrize("kind", [list, tuple])
    def test_sequences_become_arrays(self, backend, name, kind):
        result = FAMILY[name](kind(map(kind, X.tolist())))
        assert (type(result), result.dtype) == (np.ndarray, np.float64)
        assert_close(result, getattr(oracle, name)(X), rtol=1e-14)

    @each(FUNCTIONS, without=["softmax", "log_softmax", "filter_logits"])
    def test_a_result_with_no_axes_is_a_scalar(self, backend, name):
        assert isinstance(FUNCTIONS[name](X[0]), np.int64 if name == "sample" else np.float32)

    def test_scalars_serve_as_python_numbers(self, backend):
        assert round(lk.logsumexp([1.0, 2.0]), 3) == 2.313
        assert json.dumps(lk.cross_entropy([[0.0, -np.inf]], [0])) == "0.0"
        assert {1: "drawn"}[lk.sample([0.0, 50.0], seed=0)] == "drawn"

    @each(FUNCTIONS)
    def test_odd_memory(self, backend, name, tmp_path):
        np.save(tmp_path / "x.npy", X)
        unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(SHAPE)
        mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
        backwards = X[::-1, ::-1].copy()[::-1, ::-1]
        for x in (X.astype(X.dtype.newbyteorder()), unaligned, mapped, backwards):
            assert_close(FUNCTIONS[name](x), FUNCTIONS[name](X))

    @each(CALLS)
    def test_swapped_bytes_in_secondary_arguments(self, backend, name):
        swapped = options_on(lambda array: array.astype(array.dtype.newbyteorder()))
        assert_close(CALLS[name](X, swapped), CALLS[name](X, OPTIONS))

    @each(FUNCTIONS)
    def test_a_masked_array_acts_as_where(self, backend, name):
        keep, also = np.broadcast_to(np.arange(5) != 1, SHAPE), np.arange(5) != 3
        masked = np.ma.array(np.where(keep, X, np.nan), mask=~keep)
        assert_close(FUNCTIONS[name](masked), FUNCTIONS[name](X, where=keep))
        assert_close(FUNCTIONS[name](masked, where=also), FUNCTIONS[name](X, where=keep & also))

    @each(OPTIONS)
    def test_the_mask_of_a_secondary_argument_is_not_dropped(self, backend, name):
        def results(options):
            return np.concatenate([np.ravel(call(X, options)) for call in CALLS.values()])

        first = np.arange(OPTIONS[name].size).reshape(OPTIONS[name].shape) == 0
        try:
            masked = results(OPTIONS | {name: np.ma.array(OPTIONS[name], mask=first)})
        except (TypeError, ValueError) as error:
            masked = error
        refused = isinstance(masked, Exception) and "mask" in str(masked)
        assert refused or not np.array_equal(masked, results(OPTIONS))

    @each(FUNCTIONS)
    def test_the_result_is_new_memory(self, backend, name):
        x = np.zeros((4, 1), np.float32)
        assert not np.shares_memory(FUNCTIONS[name](x), x)


def test_an_integer_mask_hides_where_it_is_0(backend):
    x, mask = normal(4, 5), np.int32([1, 0, 2, -1, 0])
    for function in (lk.softmax, lk.logsumexp, lambda x, **o: lk.kl_divergence(x, x + x, **o)):
        expected = backend.run(function, x, where=mask != 0)
        np.testing.assert_array_equal(backend.run(function, x, where=mask), expected)


@pytest.mark.needs("jax")
def test_a_wrapper_with_jax_array_is_any_argument(backend):
    class Parameter:
        """Like Flax's, it passes other attributes on to its array."""

        def __init__(self, value):
            self.value = backend.asarray(value)

        def __jax_array__(self):
            return self.value

        def __getattr__(self, name):
            return getattr(self.value, name)

        def __truediv__(self, other):
            return self.value / other

    for name in ("label_loss_options", "kl_divergence", "sample_options", "linear_loss"):
        expected = CALLS[name](backend.asarray(OPTIONS["other"]), options_on(backend.asarray))
        found = CALLS[name](Parameter(OPTIONS["other"]), options_on(Parameter))
        np.testing.assert_array_equal(found, expected)
