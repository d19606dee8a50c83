"""Bad values inside arrays: an error where they can be read, NaN where they cannot."""

import math

from ._backends.base import Backend
from ._types import Array, Rows


def first_fault(backend: Backend, bad: Array) -> tuple[int, ...] | None:
    """The index of the first True in a readable array."""
    xp = backend.xp
    if not xp.any(bad):
        return None
    return tuple(int(indices[0]) for indices in xp.nonzero(bad))


def name_row(index: tuple[int, ...], axis: int) -> str:
    row = index[:axis] + index[axis + 1 :]
    return f"row {row if len(row) > 1 else sum(row)}"


def reject(rows: Rows, bad: Array, name: str, values: Array, right: str) -> Array | None:
    """Raise for the first bad row. Where that would take a sync, return `bad` for `poison`.

    `right` may name the `{last}` class. Formatted any earlier, a symbolic size would be fixed.
    """
    backend = rows.backend
    if not backend.readable(bad):
        return backend.defer(bad)
    index = first_fault(backend, bad)
    if index is None:
        return None
    value = backend.stop_gradient(backend.xp.broadcast_to(values, bad.shape))[index]
    shown = f"{float(value):g}" if backend.kind(value.dtype) == "float" else backend.integer(value)
    right = right.format(last=rows.x.shape[rows.axis] - 1)
    raise ValueError(f"{name} is {shown} in {name_row(index, rows.axis)}, but must be {right}")


def poison(backend: Backend, values: Array, bad: Array | None) -> Array:
    """Make bad rows NaN. A product, since selecting NaN would leave a harmless-looking gradient."""
    if bad is None:
        return values
    return values * backend.xp.where(bad, math.nan, backend.scalar(1.0, values.dtype, values))
