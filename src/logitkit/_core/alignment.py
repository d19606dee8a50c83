"""Lining arguments up with the rows of the logits."""

import math
import sys
from typing import Any, NamedTuple

from .errors import nan_where, number, reject
from .protocols import Backend, Rows
from .types import Array, Axes, DType, PerRow, Shape

SMALLEST, LARGEST = sys.float_info.min, sys.float_info.max


class FloatLimits(NamedTuple):
    tiny: float
    largest: float


_SINGLE = FloatLimits(2.0**-126, (2 - 2.0**-23) * 2.0**127)
_DOUBLE = FloatLimits(SMALLEST, LARGEST)


def limits(backend: Backend, dtype: DType) -> FloatLimits:
    return _SINGLE if backend.dtypes.compute(dtype) == backend.xp.float32 else _DOUBLE


def cast(backend: Backend, array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else backend.xp.astype(array, dtype)


def as_float(backend: Backend, array: Array) -> Array:
    if backend.dtypes.kind(array.dtype) == "float":
        return array
    return backend.xp.astype(array, backend.dtypes.default_float(array))


def as_array(rows: Rows, value: PerRow, dtype: DType) -> Array:
    if isinstance(value, (int, float)):
        return rows.backend.scalar(value, dtype, rows.x)
    return cast(rows.backend, value, dtype)


def align(rows: Rows) -> Rows:
    """Give accepted arguments the form that `Rows` describes."""
    backend, x, temperature, where = rows.backend, rows.x, rows.temperature, rows.where
    if where is not None and where.ndim < x.ndim:
        where = where[(None,) * (x.ndim - where.ndim) + (...,)]
    rows = Rows(backend, as_float(backend, x), one_axis(rows.axis, x.shape), temperature, where)
    if temperature is None or isinstance(temperature, float):
        return rows
    return rows.replace(temperature=bounded(rows, "temperature", temperature))


def one_axis(axis: Any, shape: Shape) -> int:
    if type(axis) is not int:
        raise TypeError(f"axis is {axis!r}, but must be an integer")
    rank = len(shape)
    if not -rank <= axis < rank:
        right = f"from {-rank} to {rank - 1}" if rank else "an axis, and a scalar has none"
        raise ValueError(f"axis is {axis}, but for shape {tuple(shape)} it must be {right}")
    return axis % rank


def many_axes(axes: Axes, shape: Shape) -> Shape:
    if axes is None:
        return tuple(range(len(shape)))
    found = [one_axis(axis, shape) for axis in (axes if isinstance(axes, tuple) else (axes,))]
    if len(set(found)) < len(found):
        raise ValueError(f"axis is {axes}, but must name each axis once")
    return tuple(sorted(found))


def batch_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def row_shape(shape: Shape, axes: Shape) -> Shape:
    """The shape of one value a row."""
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def along(vector: Array, axis: int, rank: int) -> Array:
    """Lay a vector along one axis of several."""
    return vector[tuple([slice(None) if other == axis else None for other in range(rank)])]


def fits(sizes: Shape, shape: Shape) -> bool:
    """Whether `sizes` broadcasts to a shape of the same rank."""
    return all(size == full or size == 1 for size, full in zip(sizes, shape, strict=True))


def per_row(name: str, value: Array, shape: Shape, axes: Shape) -> Array:
    """Give an array with one value a row the logits' rank."""
    batch, rank = batch_shape(shape, axes), len(shape)
    if value.ndim == len(batch) and fits(value.shape, batch):
        index = [None if axis in axes else slice(None) for axis in range(rank)]
        return value[(*index, ...)]
    if value.ndim == rank and fits(value.shape, row_shape(shape, axes)):
        return value
    if value.ndim < rank and all(size == 1 for size in value.shape):
        return value[(None,) * (rank - value.ndim) + (...,)]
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


def describe_range(least: float, most: float) -> str:
    if most != LARGEST:
        return f"between {least:g} and {most:g}"
    return "finite" if least < 0 else "finite and above 0" if least else "finite and at least 0"


def within(backend: Backend, values: Array, least: float, most: float) -> bool:
    """True only if the values can be read and all lie in the range. Quicker than comparing."""
    if not backend.is_concrete_on_cpu(values) or not hasattr(values, "min"):
        return False
    if (size := math.prod(values.shape)) <= 1:
        return size == 1 and least <= number(values) <= most
    fixed: Any = backend.stop_gradient(values)
    return least <= fixed.min().item() and (most == math.inf or fixed.max().item() <= most)


def bounded(
    rows: Rows, name: str, value: PerRow, least: float = 0.0, most: float = LARGEST
) -> Array:
    """Return a parameter as one float a row, in the compute dtype and within its range."""
    backend = rows.backend
    dtype = backend.dtypes.compute(rows.x.dtype)
    largest = limits(backend, dtype).largest
    low, high = max(least, -largest), min(most, largest)
    if isinstance(value, float):
        value = backend.scalar(max(min(value, high), low), dtype, rows.x)
        return value[(None,) * rows.x.ndim + (...,)]
    given = per_row(name, value, rows.x.shape, (rows.axis,))
    value = cast(backend, given, dtype)
    if within(backend, value, low, high):
        return value
    good = (value > 0 if least > 0 else value >= low) & (value <= high)
    bad = reject(rows, ~good, name, given, lambda: describe_range(least, most) + f" in {dtype}")
    return nan_where(backend, bad, value)
