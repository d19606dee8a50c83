"""softmax, log_softmax and logsumexp. `shift` settles masks, infinities and temperature."""

from math import inf

from .._core.dtypes import cast
from .._core.errors import known_finite, may_hold
from .._core.operation import LIKE_X, PER_ROW, Operation, Result, saved_columns
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names, Operands
from .shift import (
    CONFIDENT,
    at_least,
    constant_at,
    is_saturated,
    live_logits,
    logit_gradients,
    over_temperature,
    pack_stats,
    shift,
    shift_by,
    sum_exp_minus_1,
    unpack,
)

_LONG_ROW = 2**14


def softmax(rows: Rows, want: Names) -> Arrays:
    """p = exp(z) / sum(exp(z)), where z = (x - max(x)) / temperature."""
    backend, xp = rows.backend, rows.backend.xp
    shifted, row_max = shift(rows)
    exps = xp.exp(shifted)
    # The maximum adds exp(0) = 1, so this changes only a row with no live entry, which is all 0.
    total = at_least(backend, backend.reduce.sum(exps, rows.axis), 1.0)
    return _results(rows, want, constant_at(backend, 0.0, exps / total), row_max, total - 1)


def log_softmax(rows: Rows, want: Names) -> Arrays:
    """log p = z - log1p(sum(exp(z)) - 1), which keeps the small part of a confident row."""
    backend, xp = rows.backend, rows.backend.xp
    shifted, row_max = shift(rows)
    sum_exp_m1 = sum_exp_minus_1(rows, xp.exp(shifted))
    log_p = shifted - xp.log1p(sum_exp_m1)
    return _results(rows, want, constant_at(backend, -inf, log_p), row_max, sum_exp_m1)


def logsumexp(rows: Rows, want: Names) -> Arrays:
    """log(sum(exp(x))) = max(x) + log1p(sum(exp(z)) - 1)."""
    backend, xp = rows.backend, rows.backend.xp
    shifted, row_max = shift(rows, moving_max=True)
    sum_exp_m1 = sum_exp_minus_1(rows, xp.exp(shifted))
    results = {"logsumexp": constant_at(backend, -inf, row_max + xp.log1p(sum_exp_m1))}
    if "stats" in want:
        results["stats"] = pack_stats(rows, row_max, sum_exp_m1, xp.zeros_like(row_max))
    return results


def _results(rows: Rows, want: Names, output: Array, row_max: Array, sum_exp_m1: Array) -> Arrays:
    results = {"output": output}
    if "stats" in want:
        results["stats"] = pack_stats(rows, row_max, sum_exp_m1)
    return results


# Gradients. g is the gradient of the result, and a saturated row passes none on.


def softmax_output_grad(rows: Rows, want: Names, *, stats: Array, grad_output: Array) -> Arrays:
    """`rows.x` holds the saved probabilities: grad_x = p (g - sum(p g)) / T."""
    grad_shifted = _softmax_pullback(rows, rows.x, unpack(rows, stats)[0], grad_output)
    return {"grad_x": over_temperature(rows, grad_shifted)}


def _softmax_pullback(rows: Rows, p: Array, row_max: Array, g: Array) -> Array:
    """p (g - sum(p g)). That cancels at a confident maximum, so first shift g to be 0 there."""
    backend, xp = rows.backend, rows.backend.xp
    saturated = is_saturated(rows, row_max)
    if may_hold(backend, saturated) or not known_finite(backend, g):
        g = xp.where((p == 0) | saturated, 0.0, g)
    top, length = xp.round(backend.stop_gradient(p)), p.shape[rows.axis]
    at_top = xp.sum(g * top, axis=rows.axis, keepdims=True)
    if backend.reduce.fuses_rows and isinstance(length, int) and length >= _LONG_ROW:
        # Sums that do not wait for each other share one pass over a row that the cache cannot hold.
        others = p * (1 - top)
        mass, mean = [backend.reduce.sum(terms, rows.axis) for terms in (others, others * g)]
        return p * ((g - at_top) - (mean - at_top * mass))
    g = g - at_top
    return p * (g - backend.reduce.sum(p * g, rows.axis))


def softmax_grad(rows: Rows, want: Names, *, stats: Array, grad_output: Array) -> Arrays:
    """The same from the logits, whose probabilities are not rounded to half precision."""
    row_max, sum_exp_m1, shifted, g = _restore(rows, stats, grad_output)
    p = rows.backend.xp.exp(shifted) / (1 + sum_exp_m1)
    return logit_gradients(rows, want, row_max, shifted, _softmax_pullback(rows, p, row_max, g))


def log_softmax_grad(rows: Rows, want: Names, *, stats: Array, grad_output: Array) -> Arrays:
    """grad_z = g - p sum(g), where g counts as 0 at a log-probability of -inf."""
    backend, xp = rows.backend, rows.backend.xp
    row_max, sum_exp_m1, shifted, g = _restore(rows, stats, grad_output)
    saturated, exps = is_saturated(rows, row_max), xp.exp(shifted)
    if may_hold(backend, saturated) or not known_finite(backend, shifted):
        g = xp.where((shifted == -inf) | saturated, 0.0, g)
    if may_hold(backend, sum_exp_m1 < CONFIDENT - 1):
        on_top = g * xp.floor(exps)
        top = xp.sum(on_top, axis=rows.axis, keepdims=True)
        rest = backend.reduce.sum(g - on_top, rows.axis)
    else:
        top, rest = xp.zeros_like(row_max), backend.reduce.sum(g, rows.axis)
    grad_shifted = log_prob_pullback(rows, shifted, exps, sum_exp_m1, g, rest, top)
    return logit_gradients(rows, want, row_max, shifted, grad_shifted)


def log_prob_pullback(
    rows: Rows, shifted: Array, exps: Array, sum_exp_m1: Array, g: Array, rest: Array, top: Array
) -> Array:
    """g - p sum(g), given the sums of g off and on the maxima.

    At a confident maximum that cancels, and (top E - rest) / (1 + E) does not; E is `sum_exp_m1`.
    """
    xp, share, confident = rows.backend.xp, 1 / (1 + sum_exp_m1), sum_exp_m1 < CONFIDENT - 1
    gradient = g - exps * ((rest + top) * share)
    if not may_hold(rows.backend, confident):
        return gradient
    return xp.where((shifted == 0) & confident, (top * sum_exp_m1 - rest) * share, gradient)


def logsumexp_grad(rows: Rows, want: Names, *, stats: Array, grad_logsumexp: Array) -> Arrays:
    """grad_x = g p, in a saturated row too."""
    row_max, sum_exp_m1, _ = unpack(rows, stats)
    shifted = shift_by(rows, live_logits(rows), row_max)
    grad_shifted = rows.backend.xp.exp(shifted) * (grad_logsumexp / (1 + sum_exp_m1))
    return logit_gradients(rows, want, row_max, shifted, grad_shifted)


def _restore(rows: Rows, stats: Array, g: Array) -> tuple[Array, Array, Array, Array]:
    row_max, sum_exp_m1 = unpack(rows, stats)
    shifted = shift_by(rows, live_logits(rows), row_max)
    return row_max, sum_exp_m1, shifted, cast(rows.backend, g, shifted.dtype)


def _is_unrounded(operands: Operands, requires_grad: Names) -> bool:
    return bool(operands["x"].dtype.itemsize >= 4)


STATS = saved_columns("row_max", "sum_exp_m1")
SCORE_STATS = saved_columns("row_max", "sum_exp_m1", "at_label")
GRADIENTS = {"grad_x": LIKE_X, "grad_temperature": PER_ROW}
_FROM_OUTPUT = Operation(
    "softmax_output_grad",
    softmax_output_grad,
    {"grad_x": LIKE_X},
    rows_from="output",
    suits=_is_unrounded,
)
_SOFTMAX_GRADS = [_FROM_OUTPUT, Operation("softmax_grad", softmax_grad, GRADIENTS)]
LOG_SOFTMAX_GRAD = Operation("log_softmax_grad", log_softmax_grad, GRADIENTS)
_ROUNDED = {"output": LIKE_X, "stats": STATS}
_WIDE = _ROUNDED | {"output": Result("x")}  # Half precision gives float32.

SOFTMAX = Operation("softmax", softmax, _ROUNDED, gradients=_SOFTMAX_GRADS)
WIDE_SOFTMAX = Operation("wide_softmax", softmax, _WIDE, gradients=_SOFTMAX_GRADS, kernel="softmax")
LOG_SOFTMAX = Operation("log_softmax", log_softmax, _ROUNDED, gradients=[LOG_SOFTMAX_GRAD])
WIDE_LOG_SOFTMAX = Operation(
    "wide_log_softmax", log_softmax, _WIDE, gradients=[LOG_SOFTMAX_GRAD], kernel="log_softmax"
)
LOGSUMEXP = Operation(
    "logsumexp",
    logsumexp,
    {"logsumexp": PER_ROW, "stats": SCORE_STATS},
    kernel="score",
    gradients=[
        Operation("logsumexp_grad", logsumexp_grad, {"grad_x": LIKE_X}, kernel="score_grad")
    ],
)
