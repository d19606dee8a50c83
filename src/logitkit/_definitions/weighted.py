"""logsumexp with weights, which may be negative. A weight of 0 hides its entry.

The row is shifted by the logit of its largest term, the entry with the largest x + log|w|. Another
entry's exp(z) may then overflow or underflow although w exp(z) does not, so each term is formed as

    (w r) r,  with r = s exp(z / 2)

where s is a power of two that brings a huge or tiny largest term nearer to 1.
"""

from math import inf, nan

from .._core.dtypes import cast
from .._core.errors import may_hold
from .._core.operation import LIKE_X, PER_ROW, Operand, Operation, Result, saved_columns
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names
from .shift import live_logits, moving_maximum, pack, row_maximum, shift_by, unpack

RESCALE = 2.0**32
"""s is 1, unless the largest term's weight is beyond this or its reciprocal."""


def weighted_logsumexp(rows: Rows, want: Names, *, weights: Array) -> Arrays:
    """log|sum(w exp(x))|, and the sum's sign. If that is not wanted, a negative sum gives NaN."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    x = live_logits(rows)
    weights = xp.where(x == -inf, 0.0, cast(backend, weights, x.dtype))
    shown = xp.where(weights == 0, -inf, x)
    origin, scale = _largest_term(rows, *[backend.stop_gradient(a) for a in (shown, weights)])
    if backend.differentiating(weights):
        # A weight of 0 still has derivatives, where its exp(z) is a number.
        reachable = xp.isfinite(xp.exp(backend.stop_gradient(x) - origin))
        shown = xp.where(reachable, x, shown)
    shifted = shift_by(rows, shown, origin)
    root = xp.exp(shifted / 2) * scale
    terms, top = (weights * root) * root, shifted == 0

    # log(lead + rest) = log(lead) + log1p(rest / lead), where `lead` sums the terms with z = 0.
    lead = backend.reduce.sum(xp.where(top, terms, 0.0), axis)
    rest = backend.reduce.sum(xp.where(top, 0.0, terms), axis)
    total, leads = lead + rest, xp.abs(lead) > 2 * xp.abs(rest)
    size = xp.where(leads, lead, xp.where(total == 0, 1.0, total))
    log_total = (
        xp.log(xp.abs(size)) - 2 * xp.log(scale) + xp.log1p(xp.where(leads, rest, 0.0) / size)
    )
    if backend.differentiating(x) and x.shape[axis] and may_hold(backend, origin == inf):
        log_total = log_total + moving_maximum(rows, shown, origin, xp.zeros_like(origin))
    else:
        log_total = log_total + origin
    result = xp.where(
        total == 0, xp.where(origin == inf, nan, xp.full_like(total, -inf)), log_total
    )
    if "sign" in want:
        sign = xp.astype(total > 0, total.dtype) - xp.astype(total < 0, total.dtype)
        results = {"logsumexp": result, "sign": xp.where(xp.isnan(total), nan, sign)}
    else:
        results, total = (
            {"logsumexp": xp.where(total < 0, nan, result)},
            xp.where(total < 0, 0.0, total),
        )
    return {**results, "stats": pack(rows, origin, total, scale)} if "stats" in want else results


def _largest_term(rows: Rows, x: Array, weights: Array) -> tuple[Array, Array]:
    """Its logit, and s."""
    xp = rows.backend.xp

    def largest(values: Array) -> Array:
        return row_maximum(rows.replace(x=values, where=None), values)

    sizes = x + xp.log(xp.where(weights == 0, 1.0, xp.abs(weights)))
    origin = largest(xp.where(sizes == largest(sizes), x, -inf))
    weight = largest(xp.where(x == origin, xp.abs(weights), 0.0))
    scale = xp.where(weight < 1 / RESCALE, RESCALE, xp.ones_like(origin))
    return origin, xp.where(weight > RESCALE, 1 / RESCALE, scale)


def weighted_logsumexp_grad(
    rows: Rows, want: Names, *, weights: Array, stats: Array, grad_logsumexp: Array
) -> Arrays:
    """grad_w = g exp(z) / sum(w exp(z)), and grad_x = w grad_w. A sum of 0 passes none."""
    xp, x, (origin, total, scale) = rows.backend.xp, live_logits(rows), unpack(rows, stats)
    root, dead = xp.exp(shift_by(rows, x, origin) / 2) * scale, x == -inf
    factor, weights = (
        xp.where(total == 0, 0.0, grad_logsumexp / total),
        cast(rows.backend, weights, x.dtype),
    )
    results = {}
    if "grad_x" in want:
        results["grad_x"] = xp.where(dead | (weights == 0), 0.0, (weights * root) * root * factor)
    if "grad_weights" in want:
        exps = root * root
        results["grad_weights"] = xp.where(dead, 0.0, xp.where(exps < inf, exps, 0.0) * factor)
    return results


_GRADIENTS = {"grad_x": LIKE_X, "grad_weights": Result("x")}
WEIGHTED_LOGSUMEXP = Operation(
    "weighted_logsumexp",
    weighted_logsumexp,
    {
        "logsumexp": PER_ROW,
        "sign": Result(1, saved_for="sign"),  # It has no gradient of its own.
        "stats": saved_columns("origin", "total", "scale"),
    },
    operands={"weights": Operand("entry", "real")},
    gradients=[Operation("weighted_logsumexp_grad", weighted_logsumexp_grad, _GRADIENTS)],
)
