"""KL divergence and its gradient, by the method of `_definitions/information.py`.

With r = log q - log p, KL = sum(q - p - p r), whose terms are never negative. An error in the
constant part of r shows as u = sum(q - p), and adds u^2 / 2, which is taken out again.

`_compare` works on half of each logit, since a difference of halves cannot overflow. Long rows are
bound by its arithmetic, so they first try `_fast_step`, which serves ordinary values only.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import tiling
from .chunks import Chunk, Span, last_pass, locate_span
from .polynomials import evaluate, fit
from .recorder import Recorder, Slots
from .score import row_stats
from .shift import (
    CONFIDENT,
    LOG2_E,
    ROW_MAX,
    SUM_EXP_M1,
    is_saturated,
    load_logits,
    log1p,
    nan_where,
    origin,
    reciprocal,
    row_operands,
    scale_of,
    summarise_rows,
    temperature_terms,
)
from .sums import added, start_summing
from .tiles import INF, Operand, Tile, Values, get, put

# The columns of `stats`. `_P` and `_Q` start two each, as softmax's are.
_P, _Q, _OFFSET, _VALUE, _REST = map(tl.constexpr, (0, 2, 4, 5, 6))


# (exp(2 s) - 1 - 2 s) / s^2, by its Taylor series, with a relative error under 4e-7.
_SERIES = fit(lambda s: sum(4 * (2 * s) ** n / math.factorial(n + 2) for n in range(20)), 8, -1, 1)

# With maxima below this, `x - max` cannot overflow, and their difference has little rounding error.
_MODERATE = tl.constexpr(2.0**16)


class _Side(NamedTuple):
    """What is known of a row of one of the two distributions."""

    row_max: Values
    sum_exp_m1: Values


@triton.jit
def _saved(stats: Operand, FIRST: tl.constexpr, tile: Tile) -> _Side:
    return _Side(get(stats, tile, FIRST + ROW_MAX), get(stats, tile, FIRST + SUM_EXP_M1))


@triton.jit
def _enlarging(scale: Values) -> Values:
    """The part of the scale that could overflow, and is applied last. At temperature 0 it is 1."""
    return tl.where((scale > 1) & (scale < INF), scale, 1.0)


@triton.jit
def _halved(x: Values, row_max: Values, scale: Values) -> Values:
    """z / 2, but for `_enlarging(scale)`. Only a dead entry is -inf."""
    zero, half = origin(row_max), tl.where(scale == INF, 1.0, 0.5)
    shrinking = tl.where((scale > 1) & (scale < INF), 1.0, scale)
    return tl.where(x == zero, 0.0, (x * half - zero * half) * shrinking)


@triton.jit
def _exact_difference(a: Values, b: Values) -> tuple[Values, Values]:
    """`a - b`, and what its rounding left out (Knuth's two-sum).

    Triton never reorders additions, but it does fuse a product into one: pass it no product.
    """
    difference = a - b
    b_part = a - difference
    return difference, (a - (difference + b_part)) + (b_part - b)


@triton.jit
def _compare(
    p_x: Values, q_x: Values, p_side: _Side, q_side: _Side, offset: Values, scale: Values
) -> tuple[Values, Values, Values, Values, Values]:
    """p, q, p r / 2, where r is near 0, and q - p - p r there.

    `offset` is the log of q's sum of exponentials over p's.
    """
    p_half, q_half = _halved(p_x, p_side.row_max, scale), _halved(q_x, q_side.row_max, scale)
    enlarging = _enlarging(scale)
    half_offset = offset * 0.5 * reciprocal(enlarging)
    shrinking = 0.5 * tl.where(enlarging > 1, 1.0, scale)

    # Two forms of r / 2. The exact one is not finite in a saturated row, or if it overflows.
    high, low = _exact_difference(q_x, p_x)
    max_high, max_low = _exact_difference(q_side.row_max, p_side.row_max)
    exact = ((high - max_high) + (low - max_low)) * shrinking - half_offset
    unscaled = tl.where(tl.abs(exact * enlarging) < 1, exact, q_half - p_half - half_offset)
    s = unscaled * enlarging

    # p r is formed from the root of exp(z), as p can underflow where the product does not.
    root = tl.exp2(p_half * (enlarging * LOG2_E))
    rest = root * reciprocal(1 + p_side.sum_exp_m1)
    product = root * (rest * unscaled) * enlarging
    product = tl.where(p_half == -INF, 0.0, tl.maximum(product, -INF))  # Here 0 * -inf is -inf.
    q = tl.exp2(q_half * enlarging * (2 * LOG2_E)) * reciprocal(1 + q_side.sum_exp_m1)
    return root * rest, q, product, tl.abs(s) < 1, product * s * evaluate(_SERIES, s)


@triton.jit
def _sums_step(
    chunk: Chunk, x: Operand, q: Operand, where: Operand, p_side: _Side, q_side: _Side,
    offset: Values, scale: Values,
) -> tuple[Values, Values, Values]:  # fmt: skip
    """q - p - p r, and p r / 2: off p's maxima, and everywhere."""
    p_x, q_x = load_logits(chunk, x, where), load_logits(chunk, q, where)
    p, q_probs, product, near, near_term = _compare(p_x, q_x, p_side, q_side, offset, scale)
    top = p_x == origin(p_side.row_max)
    term = tl.where(near, near_term, q_probs - p - 2 * product)
    return term, tl.where(top, 0.0, product), product


@triton.jit
def _fast_step(
    chunk: Chunk, x: Operand, q: Operand, where: Operand, p_max: Values, q_max: Values,
    ratio: Values, offset: Values, scale: Values,
) -> tuple[Values, Values, Values]:  # fmt: skip
    """`_sums_step` times p's sum of exponentials, which is `ratio` times q's."""
    p_x, q_x = load_logits(chunk, x, where), load_logits(chunk, q, where)
    high, low = _exact_difference(q_x, p_x)
    max_high, max_low = _exact_difference(q_max, p_max)
    s = ((high - max_high) + low) * (0.5 * scale) - 0.5 * (max_low * scale + offset)
    root = tl.exp2((p_x - p_max) * (scale * (0.5 * LOG2_E)))
    product = tl.where(p_x == -INF, 0.0, root * (root * s))
    far_term = tl.exp2((q_x - q_max) * (scale * LOG2_E)) * ratio - root * root - 2 * product
    term = tl.where(tl.abs(s) < 1, product * s * evaluate(_SERIES, s), far_term)
    return term, tl.where(p_x == p_max, 0.0, product), product


@triton.jit
def _long_sums(given: tl.tuple, span: Span, SHAPE: tl.constexpr) -> tuple[Values, Values, Values]:
    """The sums of `_sums_step`, which runs only if a row is too extreme for `_fast_step`."""
    x, q, where, p_side, q_side, offset, scale = given
    p_max, q_max = origin(p_side.row_max), origin(q_side.row_max)
    ratio = (1 + p_side.sum_exp_m1) * reciprocal(1 + q_side.sum_exp_m1)
    fast = x, q, where, p_max, q_max, ratio, offset, scale
    total, rest, product = last_pass(_fast_step, fast, (), span, SHAPE)
    # An overflow, or an entry that only q rules out, leaves a total that is not finite.
    moderate = (tl.abs(p_max) + tl.abs(q_max)) * tl.maximum(scale, 1.0) < _MODERATE
    ordinary = moderate & (tl.abs(total) + tl.abs(product) < INF)
    share = reciprocal(1 + p_side.sum_exp_m1)
    total, rest, product = total * share, rest * share, product * share
    if tl.min(ordinary.to(tl.int32)) == 0:
        careful = last_pass(_sums_step, given, (), span, SHAPE)
        total = tl.where(ordinary, total, careful[0])
        rest = tl.where(ordinary, rest, careful[1])
        product = tl.where(ordinary, product, careful[2])
    return total, rest, product


@triton.jit
def kl_parts(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, q: Operand,
    p_stats: Operand, q_stats: Operand, totals: Operand, rests: Operand, products: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """The three sums, for each part of long rows."""
    span = locate_span(extent, x, SHAPE)
    tile = span.tile
    p_side, q_side = _saved(p_stats, 0, tile), _saved(q_stats, 0, tile)
    offset = log1p(q_side.sum_exp_m1) - log1p(p_side.sum_exp_m1)
    given = x, q, where, p_side, q_side, offset, scale_of(temperature, tile)
    total, rest, product = last_pass(_sums_step, given, (), span, SHAPE)
    put(totals, tile, total, tile.part)
    put(rests, tile, rest, tile.part)
    put(products, tile, product, tile.part)


@triton.jit
def kl(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, q: Operand,
    p_stats: Operand, q_stats: Operand, totals: Operand, rests: Operand, products: Operand,
    out: Operand, stats: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """From whole rows, or from their sums if given."""
    span = locate_span(extent, x, SHAPE)
    tile, scale = span.tile, scale_of(temperature, span.tile)
    if totals is None:
        p_side = _Side(*summarise_rows(x, where, span, scale, SHAPE))
        q_side = _Side(*summarise_rows(q, where, span, scale, SHAPE))
    else:
        p_side, q_side = _saved(p_stats, 0, tile), _saved(q_stats, 0, tile)
    p_max, p_sum = p_side
    q_max, q_sum = q_side
    offset = log1p(q_sum) - log1p(p_sum)
    given = x, q, where, p_side, q_side, offset, scale
    if totals is not None:
        total, rest, product = get(totals, tile), get(rests, tile), get(products, tile)
    elif SHAPE.loops:
        total, rest, product = _long_sums(given, span, SHAPE)
    else:
        total, rest, product = last_pass(_sums_step, given, (), span, SHAPE)

    # u = KL + sum(p r). That cancels for a large KL, which needs no correction.
    error = tl.where(total < 1, total + 2 * product, 0.0)
    value = total - error * error * 0.5
    value = nan_where(offset != offset, tl.where((value < 0) | (p_max == -INF), 0.0, value))
    put(out, tile, value)
    put(stats, tile, nan_where(p_sum != p_sum, p_max), _P + ROW_MAX)
    put(stats, tile, p_sum, _P + SUM_EXP_M1)
    put(stats, tile, nan_where(q_sum != q_sum, q_max), _Q + ROW_MAX)
    put(stats, tile, q_sum, _Q + SUM_EXP_M1)
    put(stats, tile, offset + error, _OFFSET)
    put(stats, tile, value, _VALUE)
    put(stats, tile, 2 * rest - error * p_sum * reciprocal(1 + p_sum), _REST)


# KL = -sum(p r), and d log p[j] / dz[i] = [i = j] - p[i] on either side. So grad_z is
#
#     for q    q - p, which is p r + (q - p - p r) where the two are near
#     for p    -p (r + KL)
#
# At a confident maximum of p that sum cancels. There KL = -p r - rest, with `rest` the saved sum
# of p r over the other entries, and so grad_z = p rest - p r (1 - p), where 1 - p = E / (1 + E).


@triton.jit
def _gradient_step(
    chunk: Chunk, x: Operand, q: Operand, where: Operand, p_side: _Side, q_side: _Side,
    offset: Values, value: Values, rest: Values, g: Values, scale: Values,
) -> tuple[Values, Values, Values]:  # fmt: skip
    p_x, q_x = load_logits(chunk, x, where), load_logits(chunk, q, where)
    p, q_probs, product, near, near_term = _compare(p_x, q_x, p_side, q_side, offset, scale)
    p_max, p_sum = p_side
    at_max = p * rest - product * (2 * p_sum * reciprocal(1 + p_sum))
    confident = (p_x == origin(p_max)) & (p_sum < CONFIDENT - 1)
    of_p = tl.where(confident, at_max, -(2 * product + p * value))
    of_q = tl.where(near, near_term + 2 * product, q_probs - p)

    constant = (value == INF) | (p_max == -INF)
    of_p, p_term = _to_logits(of_p * g, p_x, p_max, constant, value, scale)
    of_q, q_term = _to_logits(of_q * g, q_x, q_side.row_max, constant, value, scale)
    return of_p, of_q, p_term + q_term


@triton.jit
def _to_logits(
    grad_shifted: Values, x: Values, row_max: Values, constant: Values, value: Values, scale: Values
) -> tuple[Values, Values]:
    """The gradient of `x`, and each entry's share of the temperature's."""
    constant = (constant | is_saturated(row_max, scale)) & (value == value)
    gradient = tl.where(constant | (x == -INF), 0.0, grad_shifted * scale)
    return gradient, temperature_terms(gradient, _halved(x, row_max, scale) * 2 * _enlarging(scale))


@triton.jit
def kl_grad(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, q: Operand,
    stats: Operand, grad_kl: Operand, grad_x: Operand, grad_q: Operand, grad_temperature: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span = locate_span(extent, x, SHAPE)
    tile = span.tile
    given = (
        x, q, where, _saved(stats, _P, tile), _saved(stats, _Q, tile),
        get(stats, tile, _OFFSET), get(stats, tile, _VALUE), get(stats, tile, _REST),
        get(grad_kl, tile), scale_of(temperature, tile),
    )  # fmt: skip
    found = last_pass(_gradient_step, given, (grad_x, grad_q), span, SHAPE)
    put(grad_temperature, tile, found[0], tile.part)


def launch_kl(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, q = slots["x"], slots["q"]
    tiles = tiling.for_rows(axis, tiling.KL, x, q, slots.get("where"))
    given = *row_operands(slots), q
    found: list[Any] = [None] * 5
    if tiles.parts > 1:
        stats = [row_stats(recorder, axis, slots | {"x": logits}) for logits in (x, q)]
        totals = [recorder.per_row(x, axis, tiles.parts) for _ in range(3)]
        recorder.start(kl_parts, tiles, axis, *given, *stats, *totals)
        found, tiles = stats + added(recorder, totals, axis, 1), tiling.plain(1)
    recorder.start(kl, tiles, axis, *given, *found, slots.get("kl"), slots.get("stats"))


def launch_kl_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    others = map(slots.get, ("q", "where", "grad_x", "grad_q"))
    tiles = tiling.for_rows(axis, tiling.KL_GRAD, slots["x"], *others)
    operands = map(slots.get, ("q", "stats", "grad_kl", "grad_x", "grad_q"))
    total = slots.get("grad_temperature")
    start_summing(recorder, kl_grad, tiles, axis, total, *row_operands(slots), *operands)
