"""Class indices: which are ignored, and which name no class."""

from collections.abc import Callable

from .._core.alignment import batch_shape, fits, row_shape
from .._core.dtypes import cast
from .._core.errors import reject
from .._core.operation import Operand
from .._core.protocols import Backend, Rows
from .._core.types import Array

SKIP, INVALID_LABEL = -1, -2
LABELS, TOKENS = Operand("row", "index"), Operand("list", "index")


def differs(backend: Backend, integers: Array, number: int) -> Array:
    """`integers != number`, for a number that their dtype may not hold."""
    xp, dtype = backend.xp, backend.dtypes.index(integers)
    most = 2**63 if dtype == xp.int64 else 2**31
    if not (-most if backend.dtypes.is_signed(integers.dtype) else 0) <= number < most:
        return xp.ones_like(integers, dtype=xp.bool)
    return cast(backend, integers, dtype) != number


def as_indices(rows: Rows, labels: Array) -> tuple[Array, Array]:
    """The labels in the index dtype, and which of them name no class."""
    labels = cast(rows.backend, labels, rows.backend.dtypes.index(labels))
    return labels, (labels < 0) | (labels >= rows.x.shape[rows.axis])


def canonical_labels(rows: Rows, labels: Array, active: Array) -> Array:
    """For every row a class, `INVALID_LABEL`, or `SKIP` if the row is not `active`."""
    xp, (labels, outside) = rows.backend.xp, as_indices(rows, labels)
    labels = xp.where(active, xp.where(outside, INVALID_LABEL, labels), SKIP)
    shape = row_shape(rows.x.shape, (rows.axis,))
    return labels if tuple(labels.shape) == shape else xp.broadcast_to(labels, shape)


def along_rows(rows: Rows, name: str, indices: Array) -> Array:
    """Any number of indices a row, broadcast over the batch as in `take_along_axis`."""
    shape, axis = tuple(rows.x.shape), rows.axis
    if indices.ndim == len(shape):
        wanted = (*shape[:axis], indices.shape[axis], *shape[axis + 1 :])
        if tuple(indices.shape) == wanted:
            return indices
        if fits(indices.shape, wanted):
            return rows.backend.xp.broadcast_to(indices, wanted)
    raise ValueError(
        f"{name} has shape {tuple(indices.shape)}, but must have the logits' shape {shape}, "
        f"with any size on axis {axis}"
    )


def require_classes(rows: Rows, name: str) -> None:
    shape = rows.x.shape
    if shape[rows.axis] == 0 and 0 not in batch_shape(shape, (rows.axis,)):
        raise ValueError(f"logits has shape {tuple(shape)}, with no class for {name} to name")


def check_labels(rows: Rows, name: str, given: Array, active: Callable[[], Array]) -> None:
    """Raise for a label that names no class, if it can be read. Its row is NaN in any case."""
    backend = rows.backend

    def bad() -> Array:
        return as_indices(rows, given)[1] & active()

    def right() -> str:
        return f"a class index from 0 to {rows.x.shape[rows.axis] - 1}, or ignore_index"

    if not rows.raises:
        return
    if backend.is_concrete_on_cpu(given) and backend.is_concrete_on_cpu(rows.x):
        reject(rows, bad(), name, given, right)
    else:
        backend.defer(bad)
