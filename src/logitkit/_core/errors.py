"""Bad values inside arrays: an error where they can be read, NaN where they cannot."""

import math
from collections.abc import Callable
from typing import Any

from .operation import Extent
from .protocols import Backend, Rows
from .types import Array, Shape


def may_hold(backend: Backend, flags: Array) -> bool:
    """False only if no flag is set, so that a pass for a rare case can be left out."""
    if not backend.is_concrete_on_cpu(flags):
        return True
    method: Any = getattr(flags, "any", None)  # Far quicker than the standard's wrappers.
    return bool(method() if method else backend.xp.any(flags))


def known_finite(backend: Backend, values: Array) -> bool:
    """True only if the values can be read and are all finite."""
    if not backend.is_concrete_on_cpu(values):
        return False
    total = backend.reduce.total(backend.stop_gradient(values)) if values.ndim else values
    return math.isfinite(number(total))


def within(backend: Backend, values: Array, least: float, most: float) -> bool:
    """True only if the values can be read and all lie in the range. Quicker than comparing."""
    return backend.is_concrete_on_cpu(values) and backend.reduce.all_within(values, least, most)


def number(value: Any) -> Any:
    """The one value of a concrete array. PyTorch's `float` warns, and its `int` has no uint64."""
    return value.item() if hasattr(value, "item") else float(value)


def first_bad(backend: Backend, bad: Array) -> Shape | None:
    """The index of the first True in a concrete array."""
    if not may_hold(backend, bad):
        return None
    xp, index = backend.xp, []
    flat = xp.astype(xp.reshape(bad, (-1,)), xp.int8)
    position = int(xp.argsort(-flat, stable=True)[0])
    for size in reversed(bad.shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))


def name_row(index: Shape, axis: int) -> str:
    row = index[:axis] + index[axis + 1 :]
    return f"row {row if len(row) > 1 else sum(row)}"


def reject(
    rows: Rows,
    bad: Array,
    name: str,
    values: Array,
    right: str | Callable[[], str],
    extent: Extent = "row",
) -> Array | None:
    """Raise for the first bad value. Where that cannot be done, return `bad` for `nan_where`.

    A text that shows a size comes as a function, since formatting would fix a symbolic one.
    """
    backend = rows.backend
    if not rows.raises:
        return bad if may_hold(backend, bad) else None
    if not backend.is_concrete_on_cpu(bad):
        backend.defer(lambda: bad)
        return bad
    index = first_bad(backend, bad)
    if index is None:
        return None
    value = backend.stop_gradient(backend.xp.broadcast_to(values, bad.shape))[index]
    floating = backend.dtypes.kind(value.dtype) == "float"
    shown = f"{float(value):g}" if floating else int(number(value))
    if extent == "class":
        place = f"for class {sum(index)}"
    else:
        place = f"in {name_row(index, len(index) if extent == 'entry' else rows.axis)}"
    raise ValueError(
        f"{name} is {shown} {place}, but must be {right if isinstance(right, str) else right()}"
    )


def either(first: Array | None, second: Array | None) -> Array | None:
    return first if second is None else second if first is None else first | second


def nan_where(backend: Backend, bad: Array | None, values: Array) -> Array:
    """Make bad rows NaN. A product, since selecting NaN would leave a harmless-looking gradient."""
    if bad is None:
        return values
    return values * backend.xp.where(bad, math.nan, backend.scalar(1.0, values.dtype, values))
