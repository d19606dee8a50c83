"""Penalties for repeated tokens, and the log-probabilities of chosen or top entries."""

from math import inf
from typing import NamedTuple

from .._core.alignment import align, align_operand, fits, per_row
from .._core.dtypes import as_array
from .._core.errors import known_finite, may_hold, nan_where
from .._core.operation import FLAG, LIKE_X, Operand, Operation, Result
from .._core.protocols import Rows, as_dict
from .._core.ranges import FINITE, POSITIVE
from .._core.types import Array, Arrays, Names, PerRow
from .filters import KEEP_MASK
from .labels import SKIP, TOKENS, as_indices, check_labels, differs, require_classes
from .score import SCORE
from .shift import live_logits, pack, shift_by, unpack
from .softmax import LOG_SOFTMAX, LOG_SOFTMAX_GRAD, STATS, WIDE_LOG_SOFTMAX


class Penalties(NamedTuple):
    repetition: PerRow
    presence: PerRow
    frequency: PerRow


def log_prob(rows: Rows, indices: Array, ignore_index: int) -> Array:
    rows = align(rows)
    backend, axis = rows.backend, rows.axis
    several = indices.ndim == rows.x.ndim
    if several:
        indices = _along_rows(rows, "indices", indices)
    else:
        indices = per_row("indices", indices, rows.x.shape, (axis,))
    require_classes(rows, "indices")
    if indices.shape[axis] == 1:
        result = backend.apply(SCORE, rows, labels=indices, ignore_index=ignore_index)["log_prob"]
    else:
        result = backend.apply(PICK, rows, tokens=indices, ignore_index=ignore_index)["log_probs"]
    if not known_finite(backend, result):
        check_labels(rows, "indices", indices, lambda: differs(backend, indices, ignore_index))
    return result if several else backend.reduce.squeeze(result, axis)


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


def apply_penalties(rows: Rows, tokens: Array, penalties: Penalties, ignore_index: int) -> Array:
    rows = align(rows)
    backend, tokens = rows.backend, _along_rows(rows, "tokens", tokens)
    operands = {n: align_operand(rows, n, v, _PENALTIES[n]) for n, v in as_dict(penalties).items()}
    result = backend.apply(PENALISE, rows, tokens=tokens, ignore_index=ignore_index, **operands)
    # A bad token makes all of its row NaN, so one entry a row tells.
    first = (slice(None),) * rows.axis + (slice(0, 1), ...)
    readable = backend.is_concrete_on_cpu(rows.x) and rows.x.shape[rows.axis] > 0
    if not (readable and known_finite(backend, result["output"][first])):
        check_labels(rows, "tokens", tokens, lambda: differs(backend, tokens, ignore_index))
    return result["output"]


def _along_rows(rows: Rows, name: str, indices: Array) -> Array:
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


def pick(rows: Rows, want: Names, *, tokens: Array, ignore_index: int) -> Arrays:
    """`log_softmax` at the tokens, and 0 at ignored ones. Only a derivative needs all of it."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    rows, indices, active, invalid = _listed(rows, tokens, ignore_index)
    stepwise, results = backend.differentiating(rows.x, rows.temperature), {}
    if "stats" in want or not stepwise:
        row_max, sum_exp_m1, _ = unpack(rows, backend.apply(SCORE, rows, ("stats",))["stats"])
        results["stats"] = nan_where(backend, invalid, pack(rows, row_max, sum_exp_m1))
    if stepwise:
        unrounded = rows.x.dtype == backend.dtypes.compute(rows.x.dtype)
        log_p = backend.apply(LOG_SOFTMAX if unrounded else WIDE_LOG_SOFTMAX, rows)["output"]
        log_p = backend.reduce.pick(log_p, indices, axis)
    else:
        picked = rows.replace(x=backend.reduce.pick(rows.x, indices, axis))
        if rows.where is not None:
            where = backend.reduce.pick(xp.broadcast_to(rows.where, rows.x.shape), indices, axis)
            picked = picked.replace(where=where)
        log_p = shift_by(rows, live_logits(picked), row_max) - xp.log1p(sum_exp_m1)
    return {**results, "log_probs": xp.where(active, nan_where(backend, invalid, log_p), 0.0)}


def pick_grad(
    rows: Rows,
    want: Names,
    *,
    tokens: Array,
    ignore_index: int,
    stats: Array,
    grad_log_probs: Array,
) -> Arrays:
    """That of `log_softmax`, for a gradient that is 0 but at the tokens."""
    backend, xp = rows.backend, rows.backend.xp
    rows, indices, active, _ = _listed(rows, tokens, ignore_index)
    g = xp.zeros_like(rows.x, dtype=stats.dtype)
    g = backend.reduce.add_at(g, indices, xp.where(active, grad_log_probs, 0.0), rows.axis)
    return backend.apply(LOG_SOFTMAX_GRAD, rows, stats=stats, grad_output=g)


def _listed(rows: Rows, tokens: Array, ignore_index: int) -> tuple[Rows, Array, Array, Array]:
    """The rows, indices that are safe to read, which tokens count, and the rows with a bad one."""
    backend, active = rows.backend, differs(rows.backend, tokens, ignore_index)
    tokens, outside = as_indices(rows, tokens)
    # A row with no token at all may hold anything.
    if tokens.shape[rows.axis] == 0 or may_hold(backend, ~active):
        used = backend.reduce.any(active, rows.axis)
        rows = rows.replace(where=used if rows.where is None else rows.where & used)
    invalid = backend.reduce.any(outside & active, rows.axis)
    return rows, backend.xp.where(outside, 0, tokens), active, invalid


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


def penalise(
    rows: Rows,
    want: Names,
    *,
    tokens: Array,
    ignore_index: int,
    repetition: PerRow,
    presence: PerRow,
    frequency: PerRow,
) -> Arrays:
    """A class that occurs n > 0 times is scaled towards -inf, then loses presence + n frequency."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    x, active = live_logits(rows), differs(backend, tokens, ignore_index)
    (tokens, outside), length = as_indices(rows, tokens), x.shape[axis]
    n, counted = xp.zeros_like(x), active & ~outside
    if length:
        n = backend.reduce.add_at(
            n, xp.where(counted, tokens, 0), xp.astype(counted, x.dtype), axis
        )
    scale, flat, each = [as_array(rows, v, x.dtype) for v in (repetition, presence, frequency)]
    seen, value = n > 0, x
    if backend.differentiating(scale):  # No setting moves an infinite logit.
        seen, value = seen & xp.isfinite(x), xp.where(xp.isfinite(x), x, 0.0)
    output = xp.where(seen, xp.where(x > 0, value / scale, value * scale) - (flat + n * each), x)
    invalid = backend.reduce.any(outside & active, axis) | xp.isnan(scale + flat + each)
    return {"output": nan_where(backend, invalid if may_hold(backend, invalid) else None, output)}


_LISTED = {"tokens": TOKENS, "ignore_index": FLAG}
_PENALTIES = {
    "repetition": Operand("row", "real", POSITIVE),
    **dict.fromkeys(("presence", "frequency"), Operand("row", "real", FINITE)),
}
PICK = Operation(
    "pick",
    pick,
    {"log_probs": Result("tokens"), "stats": STATS},
    operands=_LISTED,
    gradients=[Operation("pick_grad", pick_grad, {"grad_x": LIKE_X}, whole_rows=True)],
    whole_rows=True,
)
TOP_K = Operation(
    "top_k", top_k, {"indices": Result("k", "index")}, operands={"k": FLAG}, whole_rows=True
)
PENALISE = Operation(
    "penalise", penalise, {"output": Result("x")}, operands=_LISTED | _PENALTIES, whole_rows=True
)
