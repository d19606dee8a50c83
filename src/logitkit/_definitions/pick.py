"""The log-probabilities of chosen classes: `log_softmax`, then a gather."""

from .._core.alignment import align, per_row
from .._core.errors import known_finite, may_hold, nan_where
from .._core.operation import FLAG, LIKE_X, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names
from .labels import TOKENS, along_rows, as_indices, check_labels, differs, require_classes
from .score import SCORE
from .shift import live_logits, pack, shift_by, unpack
from .softmax import LOG_SOFTMAX, LOG_SOFTMAX_GRAD, STATS, WIDE_LOG_SOFTMAX


def log_prob(rows: Rows, indices: Array, ignore_index: int) -> Array:
    rows = align(rows)
    backend, axis = rows.backend, rows.axis
    several = indices.ndim == rows.x.ndim
    if several:
        indices = along_rows(rows, "indices", indices)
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


PICK_GRAD = Operation("pick_grad", pick_grad, {"grad_x": LIKE_X}, whole_rows=True)
PICK = Operation(
    "pick",
    pick,
    {"log_probs": Result("tokens"), "stats": STATS},
    operands={"tokens": TOKENS, "ignore_index": FLAG},
    gradients=[PICK_GRAD],
    whole_rows=True,
)
