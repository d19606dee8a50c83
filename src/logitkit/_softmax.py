"""softmax, log_softmax and logsumexp."""

from collections.abc import Sequence
from typing import Any

from ._alignment import align, batch_shape, many_axes, merge_axes, row_shape
from ._arguments import accept
from ._backends import backend_of
from ._backends.base import settings
from ._types import Array, ArrayT, Axes, DType, PerRow, Rows


def softmax(
    x: ArrayT | Sequence[Any],
    axis: Axes = -1,
    *,
    temperature: PerRow = 1.0,
    where: Array = None,
    dtype: DType = None,
) -> ArrayT:
    """Turn logits into probabilities: `exp(x / temperature)`, scaled to sum to 1 along `axis`.

    An entry that is `-inf` or masked gets 0, and a row with no other entry is all 0. In a row with
    `+inf`, or at temperature 0, the maxima share the mass.

    Args:
        x: Logits, in any array library.
        axis: The axis of the classes, a tuple of axes, or None for all.
        temperature: A number, or one value a row. Lower is sharper.
        where: Booleans that broadcast to `x`. False removes a class.
        dtype: The result's dtype, if not that of `x`.

    Examples:
        >>> lk.softmax([1000, 1001, 1002])
        array([0.09003057, 0.24472847, 0.66524096])
        >>> lk.softmax([2.0, 1.0, 0.1], temperature=0.5)
        array([0.86377712, 0.11689952, 0.01932336])
    """
    return _normalised(x, axis, temperature, where, dtype, False)


def log_softmax(
    x: ArrayT | Sequence[Any],
    axis: Axes = -1,
    *,
    temperature: PerRow = 1.0,
    where: Array = None,
    dtype: DType = None,
) -> ArrayT:
    """Turn logits into log-probabilities: the logarithm of `softmax`, with the same arguments.

    It keeps both the very negative values and the ones very near 0.

    Examples:
        >>> lk.log_softmax([0.0, -50.0])
        array([-1.92874985e-22, -5.00000000e+01])
    """
    return _normalised(x, axis, temperature, where, dtype, True)


def logsumexp(
    x: ArrayT | Sequence[Any], axis: Axes = -1, *, where: Array = None, keepdims: bool = False
) -> ArrayT:
    """Compute `log(sum(exp(x)))` along `axis` without overflow. Its gradient is the softmax.

    Args:
        x: Logits, in any array library.
        axis: The axis of the classes, a tuple of axes, or None for all.
        where: Booleans that broadcast to `x`. False removes a class.
        keepdims: Keep the summed axes, with size 1.

    Returns:
        One value a row: `-inf` for a row with no live entry, and float32 for half precision.

    Examples:
        >>> lk.logsumexp([[1000.0, 1000.0]])
        array([1000.69314718])
    """
    rows = accept("x", x, axis, 1.0, where)
    return rows.backend.run(_logsumexp, rows, bool(keepdims))


def _normalised(
    x: Any, axis: Axes, temperature: PerRow, where: Array, dtype: DType, log: bool
) -> Array:
    # With no option there is nothing to check or align, which is most of a small call's time.
    bare = where is None and dtype is None and type(temperature) is float and temperature == 1.0
    if bare and type(axis) is int and not getattr(settings, "portable", False):
        backend = backend_of(x)
        if backend is not None and -(rank := x.ndim) <= axis < rank:
            result = backend.normalise_bare(x, axis % rank, log)
            if result is not None:
                return result
    rows = accept("x", x, axis, temperature, where)
    if dtype is not None:
        dtype = rows.backend.float_dtype(dtype)
    return rows.backend.run(_normalise, rows, log, dtype)


def _normalise(rows: Rows, log: bool, dtype: DType) -> Array:
    if rows.axis is None or isinstance(rows.axis, tuple):
        rows, restore = merge_axes(rows)
        return restore(_normalise(rows, log, dtype))
    backend = rows.backend
    if dtype is not None and backend.compute_dtype(dtype) == backend.xp.float64:
        rows = rows._replace(x=backend.xp.astype(rows.x, dtype, copy=False))
    rows = align(rows)
    return backend.primitives(rows).normalise(rows, log, rows.x.dtype if dtype is None else dtype)


def _logsumexp(rows: Rows, keepdims: bool) -> Array:
    xp, shape = rows.backend.xp, rows.x.shape
    axes = many_axes(rows.axis, shape)
    rows = align(merge_axes(rows)[0])
    result = rows.backend.primitives(rows).score(rows, None, True, False).logsumexp
    if keepdims or len(axes) > 1:
        return xp.reshape(result, (row_shape if keepdims else batch_shape)(shape, axes))
    return xp.squeeze(result, axis=rows.axis)
