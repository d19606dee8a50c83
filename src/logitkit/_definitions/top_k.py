"""Each row's likeliest classes, in order."""

from math import inf

from .._core.alignment import align
from .._core.operation import FLAG, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names
from .filters import KEEP_MASK
from .labels import SKIP
from .pick import PICK
from .shift import live_logits


def top_log_probs(rows: Rows, k: int) -> tuple[Array, Array]:
    rows = align(rows)
    backend, length = rows.backend, rows.x.shape[rows.axis]
    if k > length:
        raise ValueError(f"k is {k}, but must be at most the number of classes, {length}")
    if k == 0 or 0 in tuple(rows.x.shape):
        empty = live_logits(rows)[(slice(None),) * rows.axis + (slice(0, k), ...)]
        return empty, backend.xp.zeros_like(empty, dtype=backend.dtypes.index(empty))
    indices = backend.apply(TOP_K, rows.replace(temperature=None), k=k)["indices"]
    return backend.apply(PICK, rows, tokens=indices, ignore_index=SKIP)["log_probs"], indices


def top_k(rows: Rows, want: Names, *, k: int) -> Arrays:
    """The indices of the `k` largest in order: the lower first among equals, and the dead last."""
    backend, xp, length = rows.backend, rows.backend.xp, rows.x.shape[rows.axis]
    rows = rows.map(lambda a: backend.reduce.move_axis(backend.stop_gradient(a), rows.axis, -1))
    axis, rows = rows.axis, rows.replace(axis=rows.x.ndim - 1)
    x = live_logits(rows)
    keep = x > -inf
    if k < length:
        keep = keep & backend.apply(KEEP_MASK, rows, top_k=k)["keep"]
    # Distinct keys that put the kept entries first, so no sort of the whole row need be stable.
    dtype = xp.float32 if length <= 2**23 else backend.dtypes.index(x)
    positions = xp.astype(backend.reduce.positions(x, rows.axis), dtype)
    keys = backend.reduce.largest(xp.where(keep, length - positions, -positions), k)
    indices = xp.astype(xp.where(keys > 0, length - keys, -keys), backend.dtypes.index(x))
    order = xp.argsort(-backend.reduce.pick(x, indices, rows.axis), axis=-1, stable=True)
    indices = backend.reduce.pick(indices, order, rows.axis)
    return {"indices": backend.reduce.move_axis(indices, -1, axis)}


TOP_K = Operation(
    "top_k", top_k, {"indices": Result("k", "index")}, operands={"k": FLAG}, whole_rows=True
)
