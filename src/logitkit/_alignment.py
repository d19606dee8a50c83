"""Lining arguments up with the rows of the logits."""

import math
from collections.abc import Callable
from typing import Any

from ._arguments import LARGEST, describe_range, fits
from ._backends.split import Across
from ._faults import poison, reject
from ._types import Array, Axes, PerRow, Rows


def align(rows: Rows) -> Rows:
    """Give accepted arguments the form that `Rows` describes."""
    backend, x, axis, temperature, where = rows
    rows = Rows(backend, backend.as_float(x), one_axis(axis, x.shape), temperature, where)
    if where is not None and where.ndim < x.ndim:
        rows = rows._replace(where=where[(None,) * (x.ndim - where.ndim) + (...,)])
    if temperature is not None and not isinstance(temperature, float):
        rows = rows._replace(temperature=bounded(rows, "temperature", temperature))
    return rows


def one_axis(axis: Any, shape: tuple[int, ...]) -> int:
    if type(axis) is not int:
        raise TypeError(f"axis is {axis!r}, but must be an integer")
    rank = len(shape)
    if not -rank <= axis < rank:
        right = f"from {-rank} to {rank - 1}" if rank else "an axis, and a scalar has none"
        raise ValueError(f"axis is {axis}, but for shape {tuple(shape)} it must be {right}")
    return axis % rank


def many_axes(axes: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(len(shape)))
    found = [one_axis(axis, shape) for axis in (axes if isinstance(axes, tuple) else (axes,))]
    if len(set(found)) < len(found):
        raise ValueError(f"axis is {axes}, but must name each axis once")
    return tuple(sorted(found))


def batch_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def row_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one value a row."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def per_row(name: str, value: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Give an array with one value a row the logits' rank."""
    batch = batch_shape(shape, axes)
    if value.ndim == 0:
        return value[(None,) * len(shape) + (...,)]
    if value.ndim == len(batch) and fits(value.shape, batch):
        return value[tuple(None if axis in axes else slice(None) for axis in range(len(shape)))]
    if value.ndim == len(shape) and fits(value.shape, row_shape(shape, axes)):
        return value
    message = (
        f"{name} has shape {tuple(value.shape)}, but one value a row of logits shaped "
        f"{tuple(shape)} needs shape {batch} or {row_shape(shape, axes)}, or 1 for any of its sizes"
    )
    if value.ndim < len(batch):
        kept, added = [":"] * value.ndim, ["None"] * (len(batch) - value.ndim)
        message += (
            f"; use {name}[{', '.join(kept + added)}] for the leading axes "
            f"or {name}[{', '.join(added + kept)}] for the trailing ones"
        )
    raise ValueError(message)


def bounded(rows: Rows, name: str, value: PerRow, most: float = LARGEST) -> Array:
    """Return a parameter as one float a row, in the compute dtype and within [0, most]."""
    backend, xp = rows.backend, rows.backend.xp
    dtype = backend.compute_dtype(rows.x.dtype)
    if isinstance(value, float):
        return backend.scalar(min(value, backend.limits(dtype).largest), dtype, rows.x)
    value = backend.as_float(per_row(name, value, rows.x.shape, (rows.axis,)))
    value = xp.astype(value, backend.compute_dtype(value.dtype), copy=False)
    good = (value >= 0) & (xp.isfinite(value) if most == LARGEST else value <= most)
    bad = reject(rows, ~good, name, value, describe_range(most))
    return poison(backend, xp.astype(value, dtype, copy=False), bad)


def merge_axes(rows: Rows) -> tuple[Rows, Callable[[Array], Array]]:
    """Move several axes last and make them one. Also return what undoes that."""
    backend, x, _, temperature, where = rows
    xp, shape = backend.xp, tuple(x.shape)
    axes = many_axes(rows.axis, shape)
    if len(axes) == 1:
        return rows._replace(axis=axes[0]), lambda result: result
    if temperature is not None and not isinstance(temperature, float):
        temperature = per_row("temperature", temperature, shape, axes)
    if axes and 0 not in shape and backend.may_be_split(x):
        across: Any = Across(backend, axes)
        return Rows(across, x, axes[-1], temperature, where), lambda result: result
    order = tuple(axis for axis in range(x.ndim) if axis not in axes) + axes
    kept = x.ndim - len(axes)

    def merged(array: Array) -> Array:
        moved = xp.permute_dims(array, order)
        return xp.reshape(moved, (*moved.shape[:kept], math.prod(moved.shape[kept:])))

    def restore(result: Array) -> Array:
        split = xp.reshape(result, tuple(shape[axis] for axis in order))
        return xp.permute_dims(split, tuple(order.index(axis) for axis in range(x.ndim)))

    if temperature is not None and not isinstance(temperature, float):
        temperature = merged(temperature)
    if where is not None:
        where = merged(xp.broadcast_to(where, shape))
    return Rows(backend, merged(x), kept, temperature, where), restore
