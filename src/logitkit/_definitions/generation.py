"""Penalties for repeated tokens, and the log-probabilities of chosen or top entries."""

import math
from math import inf
from typing import NamedTuple

from .._core.alignment import LARGEST, align, as_array, bounded, cast, fits, limits, per_row
from .._core.errors import known_finite, may_hold, nan_where
from .._core.operation import LIKE_X, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names, Operands, PerRow
from .filters import KEEP_MASK
from .losses import check_labels, require_classes
from .score import SCORE, SCORE_GRAD, differs
from .shift import is_saturated, live_logits, over_temperature, pack, shift_by, unpack
from .softmax import LOG_SOFTMAX, WIDE_LOG_SOFTMAX, is_unrounded

_LEAST_PICKED_FROM = 2**16


class Penalties(NamedTuple):
    repetition: PerRow
    presence: PerRow
    frequency: PerRow


def log_prob(rows: Rows, indices: Array, ignore_index: int) -> Array:
    rows = align(rows)
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    several = indices.ndim == rows.x.ndim
    if several:
        indices = _along_rows(rows, "indices", indices)
    else:
        indices = per_row("indices", indices, rows.x.shape, (axis,))
    require_classes(rows, "indices")
    if indices.shape[axis] == 1:
        result = backend.apply(SCORE, rows, labels=indices, ignore_index=ignore_index)["log_prob"]
    else:
        counts = differs(backend, indices, ignore_index)
        labels = cast(backend, indices, backend.dtypes.index(indices))
        outside = (labels < 0) | (labels >= rows.x.shape[axis])
        if may_hold(backend, ~counts):  # A row with no index at all may hold anything.
            used = backend.reduce.any(counts, axis)
            rows = rows._replace(where=used if rows.where is None else rows.where & used)
        result = backend.apply(PICK, rows, indices=xp.where(outside, 0, labels))["log_probs"]
        result = nan_where(backend, backend.reduce.any(outside & counts, axis), result)
        result = xp.where(counts, result, 0.0)
    if not known_finite(backend, result):
        check_labels(rows, "indices", indices, lambda: differs(backend, indices, ignore_index))
    return result if several else xp.squeeze(result, axis=axis)


def top_log_probs(rows: Rows, k: int) -> tuple[Array, Array]:
    rows = align(rows)
    backend, length = rows.backend, rows.x.shape[rows.axis]
    if k > length:
        raise ValueError(f"k is {k}, but must be at most the number of classes, {length}")
    if k == 0 or 0 in tuple(rows.x.shape):
        empty = live_logits(rows)[(slice(None),) * rows.axis + (slice(0, k), ...)]
        return empty, backend.xp.zeros_like(empty, dtype=backend.dtypes.index(empty))
    indices = backend.apply(TOP_K, rows._replace(temperature=None), k=k)["indices"]
    return backend.apply(PICK, rows, indices=indices)["log_probs"], indices


def apply_penalties(rows: Rows, tokens: Array, penalties: Penalties, ignore_index: int) -> Array:
    rows = align(rows)
    backend, tokens = rows.backend, _along_rows(rows, "tokens", tokens)
    operands: Operands = {}
    tiny = limits(backend, rows.x.dtype).tiny
    for name, value in penalties._asdict().items():
        least = tiny if name == "repetition" else -LARGEST
        operands[name] = value if isinstance(value, float) else bounded(rows, name, value, least)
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


def pick(rows: Rows, want: Names, *, indices: Array) -> Arrays:
    """`log_softmax` at valid indices. Only a derivative needs the whole of it."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    stepwise, results = backend.differentiating(rows.x, rows.temperature), {}
    if "stats" in want or not stepwise:
        results = backend.apply(SCORE, rows, ("stats",))
    if stepwise:
        unrounded = rows.x.dtype == backend.dtypes.compute(rows.x.dtype)
        log_p = backend.apply(LOG_SOFTMAX if unrounded else WIDE_LOG_SOFTMAX, rows)["output"]
        return results | {"log_probs": backend.reduce.pick(log_p, indices, axis)}
    row_max, sum_exp_m1, _ = unpack(rows, results["stats"])
    shifted = shift_by(rows, _picked_logits(rows, indices), row_max)
    return results | {"log_probs": shifted - xp.log1p(sum_exp_m1)}


def _picked_logits(rows: Rows, indices: Array) -> Array:
    backend, where = rows.backend, rows.where
    if where is not None:
        where = backend.xp.broadcast_to(where, rows.x.shape)
        where = backend.reduce.pick(where, indices, rows.axis)
    x = backend.reduce.pick(rows.x, indices, rows.axis)
    return live_logits(rows._replace(x=x, where=where))


def pick_grad(
    rows: Rows, want: Names, *, indices: Array, stats: Array, grad_log_probs: Array
) -> Arrays:
    """grad_z = (g, added at its indices) - p sum(g).

    That cancels at a confident maximum, so the likeliest index is treated as `score`'s label.
    """
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    row_max, sum_exp_m1, _ = unpack(rows, stats)
    x = _picked_logits(rows, indices)
    shifted = shift_by(rows, x, row_max)
    still = (x == -inf) | (shifted == -inf) | is_saturated(rows, row_max)
    g, best = xp.where(still, 0.0, grad_log_probs), xp.argmax(x, axis=axis, keepdims=True)
    labels = backend.reduce.pick(indices, best, axis)
    others = xp.where(indices == labels, 0.0, g)
    given = {
        "stats": pack(rows, row_max, sum_exp_m1, backend.reduce.pick(shifted, best, axis)),
        "grad_log_prob": backend.reduce.sum(g - others, axis),
        "grad_logsumexp": -backend.reduce.sum(others, axis),
    }
    grad_x = backend.apply(SCORE_GRAD, rows, labels=labels, **given)["grad_x"]
    return {"grad_x": backend.reduce.add_at(grad_x, indices, over_temperature(rows, others), axis)}


def _suits_pick_grad(operands: Operands, moving: Names) -> bool:
    """Half precision would be rounded twice, and a small array is not worth the steps."""
    x = operands["x"]
    size = math.prod(x.shape)
    return is_unrounded(operands, moving) and isinstance(size, int) and size >= _LEAST_PICKED_FROM


def top_k(rows: Rows, want: Names, *, k: int) -> Arrays:
    """The indices of the `k` largest in order: the lower first among equals, and the dead last."""
    backend, xp, length = rows.backend, rows.backend.xp, rows.x.shape[rows.axis]
    rows = rows.map(lambda a: backend.reduce.move_axis(backend.stop_gradient(a), rows.axis, -1))
    axis, rows = rows.axis, rows._replace(axis=rows.x.ndim - 1)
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
    x, counts = live_logits(rows), differs(backend, tokens, ignore_index)
    tokens, length = cast(backend, tokens, backend.dtypes.index(tokens)), x.shape[axis]
    outside = (tokens < 0) | (tokens >= length)
    tokens = backend.reduce.move_axis(xp.where(outside | ~counts, length, tokens), axis, -1)
    n = backend.reduce.histogram(tokens, length + 1, x.dtype)[..., :length]
    n = backend.reduce.move_axis(n, -1, axis)
    scale, flat, each = [as_array(rows, v, x.dtype) for v in (repetition, presence, frequency)]
    seen, value = n > 0, x
    if backend.differentiating(scale):  # No setting moves an infinite logit.
        seen, value = seen & xp.isfinite(x), xp.where(xp.isfinite(x), x, 0.0)
    output = xp.where(seen, xp.where(x > 0, value / scale, value * scale) - (flat + n * each), x)
    invalid = backend.reduce.any(outside & counts, axis) | xp.isnan(scale + flat + each)
    return {"output": nan_where(backend, invalid if may_hold(backend, invalid) else None, output)}


_PICK_GRAD = Operation("pick_grad", pick_grad, {"grad_x": LIKE_X}, suits=_suits_pick_grad)
PICK = Operation(
    "pick",
    pick,
    {"log_probs": Result("indices"), "stats": Result(3, saved_for="any")},
    gradients=[_PICK_GRAD],
    whole_rows=True,
)
TOP_K = Operation("top_k", top_k, {"indices": Result("k", "index")}, flags=("k",), whole_rows=True)
PENALISE = Operation(
    "penalise", penalise, {"output": Result("x")}, flags=("ignore_index",), whole_rows=True
)
