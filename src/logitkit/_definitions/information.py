"""entropy and kl_divergence.

With r = log q - log p, KL = sum(q - p - p r), since the q - p sum to 0. No such term is negative,
so nothing cancels. Near r = 0 a term is p (expm1(r) - r), by a series, and r comes from the exact
difference of the logits. An error in the constant part of r shows as u = sum(q - p), and adds
u^2 / 2 to the sum, which is taken out again.
"""

from __future__ import annotations

import math
from math import inf, nan
from typing import NamedTuple

from .._core.alignment import align
from .._core.dtypes import as_float, cast
from .._core.errors import known_finite, may_hold
from .._core.operation import LOGITS, PER_ROW, Operation, Result, saved_columns
from .._core.protocols import Backend, Rows
from .._core.types import Array, Arrays, Names
from .score import SCORE
from .shift import (
    CONFIDENT,
    is_saturated,
    live_logits,
    logit_gradients,
    over_temperature,
    pack,
    pack_stats,
    shift,
    shift_by,
    sum_exp_minus_1,
    unpack,
    with_derivative_of,
)
from .softmax import GRADIENTS, log_softmax

_NEAR = 2.0


def entropy(rows: Rows) -> Array:
    rows = align(rows)
    result = rows.backend.apply(SCORE, rows, ("entropy",))["entropy"]
    return rows.backend.reduce.squeeze(result, rows.axis)


def kl_divergence(rows: Rows, q: Array) -> Array:
    backend, xp = rows.backend, rows.backend.xp
    pair = [as_float(backend, rows.x), as_float(backend, q)]
    dtypes = [backend.dtypes.compute(logits.dtype) for logits in pair]
    if dtypes[0] != dtypes[1]:
        pair = [cast(backend, logits, xp.float64) for logits in pair]
    p, q = pair if tuple(q.shape) == tuple(rows.x.shape) else xp.broadcast_arrays(*pair)
    rows = align(rows.replace(x=p))
    return backend.reduce.squeeze(backend.apply(KL, rows, q=q)["kl"], rows.axis)


class _Side(NamedTuple):
    """One of the two distributions."""

    rows: Rows
    x: Array
    shifted: Array
    row_max: Array
    sum_exp_m1: Array

    def is_dead(self) -> Array:
        """Masked or -inf. A finite logit is live even if its shift overflowed to -inf."""
        saturated = is_saturated(self.rows, self.row_max)
        return self.rows.backend.xp.where(saturated, self.shifted, self.x) == -inf


class _Entries(NamedTuple):
    p: Array
    q: Array
    near: Array
    small: Array
    """r at the near entries, and 0 elsewhere."""
    p_times_r: Array


def kl(rows: Rows, want: Names, *, q: Array) -> Arrays:
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    both = rows, rows.replace(x=q)
    p_side, q_side = [_summarise(side.map(backend.stop_gradient)) for side in both]
    offset = xp.log1p(q_side.sum_exp_m1) - xp.log1p(p_side.sum_exp_m1)
    entries = _compare(p_side, q_side, offset)
    excess = entries.p * _expm1_minus_r(backend, entries.small)
    moved = xp.where(entries.near, excess + entries.p_times_r, entries.q - entries.p)
    total = backend.reduce.sum(xp.where(entries.near, excess, moved - entries.p_times_r), axis)
    error = backend.reduce.sum(moved, axis)
    value = total - error * error / 2
    value = xp.where((value < 0) | (p_side.row_max == -inf), 0.0, value)
    value = xp.where(xp.isnan(offset), nan, value)

    results = {"kl": value}
    if "stats" in want:
        rest = backend.reduce.sum(xp.where(p_side.shifted == 0, 0.0, entries.p_times_r), axis)
        rest = rest - error * p_side.sum_exp_m1 / (1 + p_side.sum_exp_m1)
        sides = [pack_stats(rows, side.row_max, side.sum_exp_m1) for side in (p_side, q_side)]
        results["stats"] = pack(rows, *sides, offset + error, value, rest)
    if backend.differentiating(rows.x, q, rows.temperature):
        smooth = _smooth_kl(*both, entries.near, entries.small - error)
        constant = (value == inf) | (p_side.row_max == -inf)
        results["kl"] = with_derivative_of(backend, xp.where(constant, 0.0, smooth), value)
    return results


def _summarise(rows: Rows) -> _Side:
    shifted, row_max = shift(rows)
    sum_exp_m1 = sum_exp_minus_1(rows, rows.backend.xp.exp(shifted))
    return _Side(rows, live_logits(rows), shifted, row_max, sum_exp_m1)


def _compare(p_side: _Side, q_side: _Side, offset: Array) -> _Entries:
    """`offset` is the log of q's sum of exponentials over p's."""
    rows, backend, xp = p_side.rows, p_side.rows.backend, p_side.rows.backend.xp
    high, low = _exact_difference(q_side.x, p_side.x)
    max_high, max_low = _exact_difference(q_side.row_max, p_side.row_max)
    fine = over_temperature(rows, (high - max_high) + (low - max_low)) - offset
    rough = q_side.shifted - p_side.shifted - offset
    saturated = is_saturated(rows, p_side.row_max) | is_saturated(rows, q_side.row_max)
    inexact = saturated | ~xp.isfinite(max_high)
    fine = xp.where(inexact, rough, fine) if may_hold(backend, inexact) else fine
    near = xp.abs(fine) < _NEAR  # False wherever a logit is infinite.
    r = xp.where(near, fine, rough)

    # p r = sqrt(p) (sqrt(p) r), since p alone can underflow where the product does not.
    root = xp.exp(p_side.shifted / 2)
    rest = root / (1 + p_side.sum_exp_m1)
    p_times_r = root * (rest * r)
    if not known_finite(backend, p_times_r):
        halved = root * (rest * (q_side.x / 2 - q_side.row_max / 2))
        overflowed = xp.where(q_side.shifted == -inf, 2 * over_temperature(rows, halved), p_times_r)
        p_times_r = xp.where(q_side.is_dead(), -inf, xp.where(root == 0, 0.0, overflowed))
        p_times_r = xp.where(p_side.is_dead(), 0.0, p_times_r)
    q = xp.exp(q_side.shifted) / (1 + q_side.sum_exp_m1)
    return _Entries(root * rest, q, near, xp.where(near, fine, 0.0), p_times_r)


def _exact_difference(a: Array, b: Array) -> tuple[Array, Array]:
    """`a - b`, and what its rounding left out (Knuth's two-sum)."""
    difference = a - b
    b_part = a - difference
    return difference, (a - (difference + b_part)) + (b_part - b)


def _expm1_minus_r(backend: Backend, r: Array) -> Array:
    """f(r) for |r| < 2: a series for f(r / 2), then f(2 s) = (f(s) + s)^2 + 2 f(s)."""
    last = 10 if r.dtype == backend.xp.float32 else 19
    s = r / 2
    series = s * (1 / math.factorial(last))
    for power in range(last - 1, 1, -1):
        series = s * (series + 1 / math.factorial(power))
    half = s * series
    expm1 = half + s
    return expm1 * expm1 + 2 * half


def _smooth_kl(p_rows: Rows, q_rows: Rows, near: Array, small: Array) -> Array:
    """The same sum, by steps whose derivatives are finite and accurate."""
    backend, xp = p_rows.backend, p_rows.backend.xp
    log_p, log_q = [log_softmax(rows, ())["output"] for rows in (p_rows, q_rows)]
    p, q, dead = xp.exp(log_p), xp.exp(log_q), (log_p == -inf) | (log_q == -inf)
    r = xp.where(dead, 0.0, log_q) - xp.where(dead, 0.0, log_p)
    small = xp.where(near, with_derivative_of(backend, r, small), 0.0)
    terms = xp.where(near, p * _expm1_minus_r(backend, small), q - p - p * r)
    return backend.reduce.sum(terms, p_rows.axis)


def kl_grad(rows: Rows, want: Names, *, q: Array, stats: Array, grad_kl: Array) -> Arrays:
    """grad_z is -p (r + KL) for p and q - p for q: entry by entry, given the saved values.

    At a confident maximum of p, r + KL = r (1 - p) - the sum of p r over the other entries.
    """
    backend, xp = rows.backend, rows.backend.xp
    p_max, p_sum, q_max, q_sum, offset, value, rest = unpack(rows, stats)

    def restored(rows: Rows, row_max: Array, sum_exp_m1: Array) -> _Side:
        x = live_logits(rows)
        return _Side(rows, x, shift_by(rows, x, row_max), row_max, sum_exp_m1)

    def through(side: _Side, gradient: Array) -> Arrays:
        constant = (value == inf) | (p_max == -inf) | is_saturated(rows, side.row_max)
        row_max = xp.where(xp.isnan(value), nan, xp.where(constant, -inf, side.row_max))
        return logit_gradients(side.rows, want, row_max, side.shifted, gradient * grad_kl)

    p_side, q_side = restored(rows, p_max, p_sum), restored(rows.replace(x=q), q_max, q_sum)
    p, q, near, small, p_times_r = _compare(p_side, q_side, offset)
    results: Arrays = {}
    if want != ("grad_q",):
        gradient, confident = -(p_times_r + p * value), p_sum < CONFIDENT - 1
        if may_hold(backend, confident):
            at_top = p * rest - p_times_r * (p_sum / (1 + p_sum))
            gradient = xp.where((p_side.shifted == 0) & confident, at_top, gradient)
        results = through(p_side, gradient)
    if want != ("grad_x",):
        of_q = through(q_side, xp.where(near, p * xp.expm1(small), q - p))
        results["grad_q"] = of_q["grad_x"]
        if "grad_temperature" in want:
            results["grad_temperature"] = results["grad_temperature"] + of_q["grad_temperature"]
    return results


KL_GRAD = Operation("kl_grad", kl_grad, GRADIENTS | {"grad_q": Result("q", "q")})
_STATS = saved_columns("p_max", "p_sum", "q_max", "q_sum", "offset", "value", "rest")
KL = Operation(
    "kl", kl, {"kl": PER_ROW, "stats": _STATS}, operands={"q": LOGITS}, gradients=[KL_GRAD]
)
