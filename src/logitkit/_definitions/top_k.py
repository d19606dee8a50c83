"""Each row's likeliest classes, in order."""

from math import inf

from .._core.alignment import align
from .._core.operation import FLAG, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names
from .filters import KEEP_MASK
from .labels import SKIP
from .pick import PICK, PICK_GRAD
from .shift import live_logits
from .softmax import STATS


def top_log_probs(rows: Rows, k: int) -> tuple[Array, Array]:
    rows = align(rows)
    backend, length = rows.backend, rows.x.shape[rows.axis]
    if k > length:
        raise ValueError(f"k is {k}, but must be at most the number of classes, {length}")
    if k == 0 or 0 in tuple(rows.x.shape):
        empty = live_logits(rows)[(slice(None),) * rows.axis + (slice(0, k), ...)]
        return empty, backend.xp.zeros_like(empty, dtype=backend.dtypes.index(empty))
    found = backend.apply(TOP_K, rows, ("log_probs", "tokens"), k=k, ignore_index=SKIP)
    return found["log_probs"], found["tokens"]


def top_k(rows: Rows, want: Names, *, k: int, ignore_index: int = SKIP) -> Arrays:
    """The `k` likeliest `tokens`, and `pick` of them. `ignore_index` is for `pick`'s gradient."""
    backend, scores = rows.backend, tuple([name for name in want if name != "tokens"])
    if not scores:
        return {"tokens": _ranked_indices(rows, k)}
    fixed = rows.replace(temperature=None).map(backend.stop_gradient)
    tokens = backend.apply(TOP_K, fixed, k=k)["tokens"]
    found = backend.apply(PICK, rows, scores, tokens=tokens, ignore_index=ignore_index)
    return {**found, "tokens": tokens}


def _ranked_indices(rows: Rows, k: int) -> Array:
    """The indices of the `k` largest in order: the lower first among equals, and the dead last."""
    backend, xp, length = rows.backend, rows.backend.xp, rows.x.shape[rows.axis]
    rows = rows.map(lambda a: backend.reduce.move_axis(backend.stop_gradient(a), rows.axis, -1))
    axis, rows = rows.axis, rows.replace(axis=rows.x.ndim - 1)
    x = live_logits(rows)
    keep = x > -inf
    if k < length:
        keep = keep & backend.apply(KEEP_MASK, rows, top_k=k)["keep"]
    # Libraries' top-k is not stable. So select by keys with no ties: the kept entries in the order
    # of their positions, then the others. Only those k need a stable sort by logit.
    dtype = xp.float32 if length <= 2**23 else backend.dtypes.index(x)
    positions = xp.astype(backend.reduce.positions(x, rows.axis), dtype)
    keys = backend.reduce.largest(xp.where(keep, length - positions, -positions), k)
    indices = xp.astype(xp.where(keys > 0, length - keys, -keys), backend.dtypes.index(x))
    order = xp.argsort(-backend.reduce.pick(x, indices, rows.axis), axis=-1, stable=True)
    indices = backend.reduce.pick(indices, order, rows.axis)
    return backend.reduce.move_axis(indices, -1, axis)


TOP_K = Operation(
    "top_k",
    top_k,
    {"tokens": Result("k", "index"), "log_probs": Result("k"), "stats": STATS},
    operands={"k": FLAG, "ignore_index": FLAG},
    gradients=[PICK_GRAD],
    whole_rows=True,
)
