"""The softmax family over one axis, several or all."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._core.alignment import align, batch_shape, many_axes, per_row, row_shape, with_full_rank
from .._core.dtypes import cast
from .._core.protocols import Rows
from .._core.types import Array, DType
from .softmax import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX, WIDE_LOG_SOFTMAX, WIDE_SOFTMAX
from .weighted import WEIGHTED_LOGSUMEXP


def softmax(rows: Rows, log: bool, dtype: DType | None) -> Array:
    if type(rows.axis) is not int:
        rows, _, restore = _merge_axes(rows)
        return restore(softmax(rows, log, dtype))
    backend = rows.backend
    if dtype is not None and backend.dtypes.compute(dtype) == backend.xp.float64:
        rows = rows.replace(x=cast(backend, rows.x, dtype))
    rows = align(rows)
    if dtype is None or dtype == rows.x.dtype:
        return backend.apply(LOG_SOFTMAX if log else SOFTMAX, rows)["output"]
    output = backend.apply(WIDE_LOG_SOFTMAX if log else WIDE_SOFTMAX, rows)["output"]
    return cast(backend, output, dtype)


def logsumexp(
    rows: Rows, weights: Array | None, keepdims: bool, return_sign: bool
) -> Array | tuple[Array, Array]:
    backend, xp, shape = rows.backend, rows.backend.xp, rows.x.shape
    axes = many_axes(rows.axis, shape)
    if weights is not None and weights.dtype == xp.float64:
        rows = rows.replace(x=cast(backend, rows.x, xp.float64))
    rows, merge, _ = _merge_axes(rows)
    rows = align(rows)

    def shaped(values: Array) -> Array:
        if keepdims or len(axes) != 1:
            return xp.reshape(values, (row_shape if keepdims else batch_shape)(shape, axes))
        return backend.reduce.squeeze(values, rows.axis)

    if weights is None:
        result = rows.backend.apply(LOGSUMEXP, rows)["logsumexp"]
        if not return_sign:
            return shaped(result)
        sign = xp.where(xp.isnan(result), math.nan, xp.astype(result > -math.inf, result.dtype))
        return shaped(result), shaped(sign)
    if len(axes) != 1:
        weights = merge(xp.broadcast_to(weights, shape))
    weights = with_full_rank(weights, "entry", rows.x.ndim, rows.axis)
    if backend.differentiating(weights):
        weights = cast(backend, weights, backend.dtypes.compute(rows.x.dtype))
    want = ("logsumexp", "sign") if return_sign else ("logsumexp",)
    found = rows.backend.apply(WEIGHTED_LOGSUMEXP, rows, want, weights=weights)
    if return_sign:
        return shaped(found["logsumexp"]), shaped(found["sign"])
    return shaped(found["logsumexp"])


def _merge_axes(rows: Rows) -> tuple[Rows, Callable[[Array], Array], Callable[[Array], Array]]:
    """Move several axes last and make them one. Also return what does that, and what undoes it."""
    backend, xp, shape = rows.backend, rows.backend.xp, tuple(rows.x.shape)
    axes = many_axes(rows.axis, shape)
    if len(axes) == 1:
        return rows.replace(axis=axes[0]), _unchanged, _unchanged
    if rows.temperature is not None and not isinstance(rows.temperature, float):
        rows = rows.replace(temperature=per_row("temperature", rows.temperature, shape, axes))
    if axes and 0 not in shape and backend.is_split(rows.x):
        return rows.replace(backend=backend.across(axes), axis=axes[-1]), _unchanged, _unchanged
    order = tuple(axis for axis in range(len(shape)) if axis not in axes) + axes
    kept = len(shape) - len(axes)

    def merge(array: Array) -> Array:
        moved = xp.permute_dims(array, order)
        return xp.reshape(moved, (*moved.shape[:kept], math.prod(moved.shape[kept:])))

    def restore(result: Array) -> Array:
        split = xp.reshape(result, tuple(shape[axis] for axis in order))
        return xp.permute_dims(split, tuple(order.index(axis) for axis in range(len(shape))))

    if rows.where is not None:
        rows = rows.replace(where=xp.broadcast_to(rows.where, shape))
    return rows.map(merge, kept), merge, restore


def _unchanged(array: Array) -> Array:
    return array
