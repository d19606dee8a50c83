"""KL divergence and its gradient, by the method of `_definitions/information.py`.

With r = log q - log p, KL = sum(q - p - p r), whose terms are never negative. An error in the
constant part of r shows as u = sum(q - p), and adds u^2 / 2, which is taken out again.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import tiling
from .recorder import Recorder, Slots
from .score import row_stats
from .shift import (
    CONFIDENT,
    LOG2_E,
    ROW_MAX,
    SUM_EXP_M1,
    exp_shifted,
    is_saturated,
    live_logits,
    log1p,
    nan_where,
    reciprocal,
    row_operands,
    scale_of,
    shift,
    summarise,
    temperature_gradient,
)
from .sums import added, start_gradient
from .tiles import INF, Operand, Tile, Values, get, locate, put, reduce_sum, write

# The columns of `stats`. `_P` and `_Q` start two each, as softmax's are.
_P, _Q, _OFFSET, _VALUE, _REST = map(tl.constexpr, (0, 2, 4, 5, 6))
_NEAR = tl.constexpr(2.0)
_SERIES = tl.constexpr(tuple(1 / math.factorial(power) for power in range(10, 1, -1)))


class _Side(NamedTuple):
    """One of the two distributions."""

    x: Values
    shifted: Values
    row_max: Values
    sum_exp_m1: Values


@triton.jit
def _side(
    logits: Operand, where: Operand, stats: Operand, FIRST: tl.constexpr, tile: Tile,
    scale: Values, SHAPE: tl.constexpr,
) -> _Side:  # fmt: skip
    """With no `stats`, the tile holds whole rows."""
    x = live_logits(logits, where, tile)
    if stats is None:
        row_max, sum_exp_m1 = summarise(x, 0.0, scale, SHAPE)
    else:
        row_max = get(stats, tile, FIRST + ROW_MAX)
        sum_exp_m1 = get(stats, tile, FIRST + SUM_EXP_M1)
    return _Side(x, shift(x, row_max, scale), row_max, sum_exp_m1)


@triton.jit
def _is_dead(side: _Side, scale: Values) -> Values:
    """An entry whose shift only overflowed is live."""
    return tl.where(is_saturated(side.row_max, scale), side.shifted, side.x) == -INF


@triton.jit
def _exact_difference(a: Values, b: Values) -> tuple[Values, Values]:
    """`a - b`, and what its rounding left out (Knuth's two-sum).

    Triton never reorders additions, but it does fuse a product into one: pass it no product.
    """
    difference = a - b
    b_part = a - difference
    return difference, (a - (difference + b_part)) + (b_part - b)


@triton.jit
def _expm1_minus_r(r: Values) -> Values:
    """f(r) for |r| < 2: a series for f(r / 2), then f(2 s) = (f(s) + s)^2 + 2 f(s)."""
    s = r * 0.5
    series = s * _SERIES[0]
    for at in tl.static_range(1, 9):
        series = s * (series + _SERIES[at])
    half = s * series
    expm1 = half + s
    return expm1 * expm1 + 2 * half


@triton.jit
def _compare(
    p_side: _Side, q_side: _Side, offset: Values, scale: Values
) -> tuple[Values, Values, Values, Values, Values]:
    """p, q, where r is near 0, r there and 0 elsewhere, and p r.

    `offset` is the log of q's sum of exponentials over p's.
    """
    high, low = _exact_difference(q_side.x, p_side.x)
    max_high, max_low = _exact_difference(q_side.row_max, p_side.row_max)
    fine = ((high - max_high) + (low - max_low)) * scale - offset
    rough = q_side.shifted - p_side.shifted - offset
    fine = tl.where((tl.abs(max_high) < INF) & (scale < INF), fine, rough)
    near = tl.abs(fine) < _NEAR  # Not where anything is infinite.
    r = tl.where(near, fine, rough)

    # p r is formed from the root of exp(z), as p can underflow where the product does not.
    root, share = tl.exp2(p_side.shifted * (LOG2_E / 2)), reciprocal(1 + p_side.sum_exp_m1)
    overflowed = root * (root * (q_side.x * 0.5 - q_side.row_max * 0.5)) * share * scale * 2
    p_times_r = tl.where(q_side.shifted == -INF, overflowed, root * (root * r) * share)
    p_times_r = tl.where(_is_dead(q_side, scale), -INF, tl.where(root == 0, 0.0, p_times_r))
    p_times_r = tl.where(_is_dead(p_side, scale), 0.0, p_times_r)
    q = exp_shifted(q_side.x, q_side.row_max, scale) * reciprocal(1 + q_side.sum_exp_m1)
    return root * root * share, q, near, tl.where(near, fine, 0.0), p_times_r


@triton.jit
def _sums(
    p_side: _Side, q_side: _Side, scale: Values, SHAPE: tl.constexpr
) -> tuple[Values, Values, Values]:
    """sum(q - p - p r), u, and the sum of p r off p's maxima."""
    offset = log1p(q_side.sum_exp_m1) - log1p(p_side.sum_exp_m1)
    p, q, near, small, p_times_r = _compare(p_side, q_side, offset, scale)
    near_terms = p * _expm1_minus_r(small)
    q_minus_p = tl.where(near, near_terms + p_times_r, q - p)
    return (
        reduce_sum(tl.where(near, near_terms, q_minus_p - p_times_r), SHAPE),
        reduce_sum(q_minus_p, SHAPE),
        reduce_sum(tl.where(p_side.shifted == 0, 0.0, p_times_r), SHAPE),
    )


@triton.jit
def kl_parts(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, q: Operand,
    p_stats: Operand, q_stats: Operand, totals: Operand, errors: Operand, rests: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """The three sums, for each part of long rows."""
    tile = locate(extent, SHAPE)
    scale = scale_of(temperature, tile)
    p_side = _side(x, where, p_stats, 0, tile, scale, SHAPE)
    q_side = _side(q, where, q_stats, 0, tile, scale, SHAPE)
    total, error, rest = _sums(p_side, q_side, scale, SHAPE)
    put(totals, tile, total, tile.part)
    put(errors, tile, error, tile.part)
    put(rests, tile, rest, tile.part)


@triton.jit
def kl(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, q: Operand,
    p_stats: Operand, q_stats: Operand, totals: Operand, errors: Operand, rests: Operand,
    out: Operand, stats: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """From whole rows, or from their sums if given."""
    tile = locate(extent, SHAPE)
    if totals is None:
        scale = scale_of(temperature, tile)
        p_side = _side(x, where, None, 0, tile, scale, SHAPE)
        q_side = _side(q, where, None, 0, tile, scale, SHAPE)
        p_max, p_sum = p_side.row_max, p_side.sum_exp_m1
        q_max, q_sum = q_side.row_max, q_side.sum_exp_m1
        total, error, rest = _sums(p_side, q_side, scale, SHAPE)
    else:
        p_max, p_sum = get(p_stats, tile, ROW_MAX), get(p_stats, tile, SUM_EXP_M1)
        q_max, q_sum = get(q_stats, tile, ROW_MAX), get(q_stats, tile, SUM_EXP_M1)
        total, error, rest = get(totals, tile), get(errors, tile), get(rests, tile)
    offset, value = log1p(q_sum) - log1p(p_sum), total - error * error * 0.5
    value = nan_where(offset != offset, tl.where((value < 0) | (p_max == -INF), 0.0, value))
    put(out, tile, value)
    put(stats, tile, nan_where(p_sum != p_sum, p_max), _P + ROW_MAX)
    put(stats, tile, p_sum, _P + SUM_EXP_M1)
    put(stats, tile, nan_where(q_sum != q_sum, q_max), _Q + ROW_MAX)
    put(stats, tile, q_sum, _Q + SUM_EXP_M1)
    put(stats, tile, offset + error, _OFFSET)
    put(stats, tile, value, _VALUE)
    put(stats, tile, rest - error * p_sum * reciprocal(1 + p_sum), _REST)


# KL = -sum(p r), and d log p[j] / dz[i] = [i = j] - p[i] on either side. So grad_z is
#
#     for q    q - p, which is p expm1(r) where the two are near
#     for p    -p (r + KL)
#
# At a confident maximum of p that sum cancels. There KL = -p r - rest, with `rest` the saved sum
# of p r over the other entries, and so grad_z = p rest - p r (1 - p), where 1 - p = E / (1 + E).


@triton.jit
def _logit_gradient(
    grad_shifted: Values, side: _Side, constant: Values, value: Values, scale: Values
) -> Values:
    constant = (constant | is_saturated(side.row_max, scale)) & (value == value)
    return tl.where(constant | (side.x == -INF), 0.0, grad_shifted * scale)


@triton.jit
def kl_grad(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, q: Operand,
    stats: Operand, grad_kl: Operand, grad_x: Operand, grad_q: Operand, grad_temperature: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    scale, g, value = scale_of(temperature, tile), get(grad_kl, tile), get(stats, tile, _VALUE)
    p_side = _side(x, where, stats, _P, tile, scale, SHAPE)
    q_side = _side(q, where, stats, _Q, tile, scale, SHAPE)
    p, q_probs, near, small, p_times_r = _compare(p_side, q_side, get(stats, tile, _OFFSET), scale)
    constant, p_sum = (value == INF) | (p_side.row_max == -INF), p_side.sum_exp_m1

    at_max = p * get(stats, tile, _REST) - p_times_r * (p_sum * reciprocal(1 + p_sum))
    confident = (p_side.shifted == 0) & (p_sum < CONFIDENT - 1)
    of_p = tl.where(confident, at_max, -(p_times_r + p * value))
    of_p = _logit_gradient(of_p * g, p_side, constant, value, scale)
    of_q = tl.where(near, p * (_expm1_minus_r(small) + small), q_probs - p)
    of_q = _logit_gradient(of_q * g, q_side, constant, value, scale)
    write(grad_x, tile, of_p)
    write(grad_q, tile, of_q)
    if grad_temperature is not None:
        of_part = temperature_gradient(of_p, p_side.shifted, SHAPE)
        of_part += temperature_gradient(of_q, q_side.shifted, SHAPE)
        put(grad_temperature, tile, of_part, tile.part)


def launch_kl(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, q = slots["x"], slots["q"]
    tiles, given = tiling.for_rows(x, axis, tiling.KL), (*row_operands(slots), q)
    found: list[Any] = [None] * 5
    if tiles.parts > 1:
        stats = [row_stats(recorder, axis, slots | {"x": logits}) for logits in (x, q)]
        sums = [recorder.per_row(x, axis, tiles.parts) for _ in range(3)]
        recorder.start(kl_parts, tiles, axis, *given, *stats, *sums)
        sums = added(recorder, sums, axis, 1)
        found, tiles = stats + sums, tiling.for_rows(sums[0], axis, tiling.KL)
    recorder.start(kl, tiles, axis, *given, *found, slots.get("kl"), slots.get("stats"))


def launch_kl_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    tiles = tiling.for_rows(slots["x"], axis, tiling.ENTRYWISE)
    operands = map(slots.get, ("q", "stats", "grad_kl", "grad_x", "grad_q"))
    start_gradient(recorder, kl_grad, tiles, axis, slots, *row_operands(slots), *operands)
