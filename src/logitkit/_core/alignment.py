"""Lining arguments up with the rows of the logits. It takes views, and computes nothing."""

import operator
from typing import Any

from .dtypes import as_float, cast
from .operation import SETTING, Extent, Operand
from .protocols import Rows
from .ranges import check_range, narrowed
from .types import Array, Axes, Shape


def align(rows: Rows) -> Rows:
    """Give accepted arguments the form that `Rows` describes."""
    backend, x, temperature, where = rows.backend, rows.x, rows.temperature, rows.where
    axis = one_axis(rows.axis, x.shape)
    if where is not None:
        where = with_full_rank(where, "entry", x.ndim, axis)
    rows = Rows(backend, as_float(backend, x), axis, temperature, where, rows.raises)
    if temperature is None or isinstance(temperature, float):
        return rows
    _refuse_ambiguous(temperature.shape, x.ndim, axis)
    return rows.replace(temperature=align_operand(rows, "temperature", temperature, SETTING))


def _refuse_ambiguous(shape: Shape, rank: int, axis: int) -> None:
    """(heads, 1, 1) divides attention scores head by head, but as a batch shape it is the batch."""
    of_batch_rank = rank >= 4 and axis == rank - 1 and len(shape) == rank - 1
    if of_batch_rank and shape[-1] == 1 and any(size != 1 for size in shape):
        raise ValueError(
            f"temperature has shape {tuple(shape)}, which could mean two things for logits with "
            f"{rank} axes; use temperature[None] to line it up with the trailing axes, as "
            "logits / temperature does, or temperature[..., None] for the leading ones"
        )


def align_operand(rows: Rows, name: str, value: Any, record: Operand) -> Any:
    """An argument as its operation takes it: with the logits' rank, and with its range checked.

    It keeps its dtype, which the operation converts, unless its gradient is needed.
    """
    backend, shape = rows.backend, rows.x.shape
    if isinstance(value, float) and record.range is not None:
        least, most = narrowed(backend, record.range, rows.x.dtype)
        return most if value > most else least if value < least else value
    if value is None or isinstance(value, (int, float)):
        return value
    if record.extent == "class" and tuple(value.shape) != (shape[rows.axis],):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must have one weight a class: "
            f"shape {(shape[rows.axis],)}"
        )
    if record.extent == "row":
        value = per_row(name, value, shape, (rows.axis,))
    else:
        value = with_full_rank(value, record.extent, len(shape), rows.axis)
    if record.range is None:
        return value
    check_range(rows, name, value, record)
    if backend.differentiating(value):
        return cast(backend, value, backend.dtypes.compute(rows.x.dtype))
    return value


def missing_axes(extent: Extent, ndim: int, rank: int, axis: int) -> Shape:
    """Where an operand with `ndim` axes, as the user gives it, lacks axes of the logits."""
    if ndim == rank or extent == "one":
        return ()
    if extent == "class" and ndim == 1:
        return tuple([other for other in range(rank) if other != axis])
    return (axis,) if extent in ("row", "list") and ndim == rank - 1 else tuple(range(rank - ndim))


def with_full_rank(array: Array, extent: Extent, rank: int, axis: int) -> Array:
    missing = missing_axes(extent, array.ndim, rank, axis)
    if not missing:
        return array
    return array[(*[None if at in missing else slice(None) for at in range(rank)], ...)]


def one_axis(axis: Any, shape: Shape) -> int:
    if type(axis) is not int:
        raise TypeError(f"axis is {axis!r}, but must be an integer")
    rank = len(shape)
    if not -rank <= axis < rank:
        right = f"from {-rank} to {rank - 1}" if rank else "an axis, and a scalar has none"
        raise ValueError(f"axis is {axis}, but for shape {tuple(shape)} it must be {right}")
    return operator.index(axis) % rank  # Under torch.compile, `index` fixes a symbolic axis.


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
    return with_full_rank(vector, "class", rank, axis)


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
