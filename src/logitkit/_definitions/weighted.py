"""logsumexp with weights, which may be negative. A weight of 0 hides its entry."""

from math import inf, nan

from .._core.operation import LIKE_X, PER_ROW, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names
from .shift import live_logits, pack, shift, shift_by, unpack


def weighted_logsumexp(rows: Rows, want: Names, *, weights: Array) -> Arrays:
    """log|sum(w exp(x))| and the sign of that sum."""
    backend, xp = rows.backend, rows.backend.xp
    x, shown = live_logits(rows), weights != 0
    shifted, row_max = shift(rows.replace(x=x, where=shown), moving_max=True)
    weights, exps = xp.where(x == -inf, 0.0, weights), xp.exp(shifted)
    if backend.differentiating(weights):
        # A weight of 0 still has the gradient exp(x) / sum, where that is a number.
        hidden = xp.exp(backend.stop_gradient(x) - backend.stop_gradient(row_max))
        exps = xp.where(shown | ~xp.isfinite(hidden), exps, hidden)
    terms, top = weights * exps, shifted == 0
    # sum = lead + rest, where the maxima lead. While they outweigh it, log1p keeps the rest.
    lead = backend.reduce.sum(xp.where(top, terms, 0.0), rows.axis)
    rest = backend.reduce.sum(xp.where(top, 0.0, terms), rows.axis)
    total, leads = lead + rest, xp.abs(lead) > 2 * xp.abs(rest)
    size = xp.where(leads, lead, xp.where(total == 0, 1.0, total))
    log_total = xp.log(xp.abs(size)) + xp.log1p(xp.where(leads, rest, 0.0) / size)
    vanishes = xp.where(row_max == inf, nan, xp.full_like(total, -inf))
    sign = xp.astype(total > 0, total.dtype) - xp.astype(total < 0, total.dtype)
    results = {
        "logsumexp": xp.where(total == 0, vanishes, row_max + log_total),
        "sign": xp.where(xp.isnan(total), nan, sign),
    }
    return {**results, "stats": pack(rows, row_max, total)} if "stats" in want else results


def weighted_logsumexp_grad(
    rows: Rows, want: Names, *, weights: Array, stats: Array, grad_logsumexp: Array
) -> Arrays:
    """grad_w = g exp(z) / sum(w exp(z)), and grad_x = w grad_w. A sum of 0 passes none."""
    xp, x, (row_max, total) = rows.backend.xp, live_logits(rows), unpack(rows, stats)
    exps, dead = xp.exp(shift_by(rows, x, row_max)), x == -inf
    factor = xp.where(total == 0, 0.0, grad_logsumexp / total)
    results = {}
    if "grad_x" in want:
        results["grad_x"] = xp.where(dead | (weights == 0), 0.0, weights * (exps * factor))
    if "grad_weights" in want:
        results["grad_weights"] = xp.where(dead, 0.0, xp.where(exps < inf, exps, 0.0) * factor)
    return results


_GRADIENTS = {"grad_x": LIKE_X, "grad_weights": Result("x")}
WEIGHTED_LOGSUMEXP = Operation(
    "weighted_logsumexp",
    weighted_logsumexp,
    {"logsumexp": PER_ROW, "sign": Result(1, saved_for="any"), "stats": Result(2, saved_for="any")},
    gradients=[Operation("weighted_logsumexp_grad", weighted_logsumexp_grad, _GRADIENTS)],
)
