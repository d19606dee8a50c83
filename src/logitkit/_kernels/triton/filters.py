"""top-k, top-p and min-p. They need only a threshold, which bisection finds with no sort."""

import triton
import triton.language as tl

from ..._definitions.filters import MASS_RTOL
from .shift import exp_shifted, live_logits, scale_of, shift
from .tiles import INF, Operand, Tile, Values, get, locate, moved, reduce_max, stretch, write

_MASS_RTOL = tl.constexpr(MASS_RTOL)


@triton.jit
def _split(
    x: Operand, where: Operand, tile: Tile, row_max: Values, scale: Values, threshold: Values,
    BY_MASS: tl.constexpr, SHAPE: tl.constexpr,
) -> tuple[Values, Values, Values]:  # fmt: skip
    """The count or mass of the entries above `threshold`, and the nearest entry on each side."""
    amount, under = tl.full(row_max.shape, 0, tl.float64), tl.full(row_max.shape, -INF, tl.float32)
    over, part = -under, tl.full((), 0, tl.int64)
    while part * SHAPE[1] < tile.length:
        columns, within = stretch(part, tile.length, SHAPE)
        values = live_logits(x, where, moved(tile, columns, within))
        above = values > threshold
        if BY_MASS:
            terms = tl.where(above, exp_shifted(values, row_max, scale), 0.0).to(tl.float64)
        else:
            terms = above.to(tl.int32)
        amount += tl.sum(terms, 1, keep_dims=True).to(tl.float64)
        under = tl.maximum(under, reduce_max(tl.where(values <= threshold, values, -INF)))
        over = tl.minimum(over, tl.min(tl.where(above, values, INF), 1, keep_dims=True))
        part += 1
    return amount, under, over


@triton.jit
def _midpoint(low: Values, high: Values) -> Values:
    """The float with as many floats down to `low` as up to `high`, rounded down."""
    a, b = tl.abs(low).to(tl.int32, bitcast=True), tl.abs(high).to(tl.int32, bitcast=True)
    a, b = tl.where(low < 0, -a, a), tl.where(high < 0, -b, b)
    middle = (a & b) + ((a ^ b) >> 1)
    size = tl.abs(middle).to(tl.float32, bitcast=True)
    return tl.where(middle < 0, -size, size)


@triton.jit
def _boundary(
    x: Operand, where: Operand, tile: Tile, row_max: Values, scale: Values, low: Values,
    wanted: Values, BY_MASS: tl.constexpr, SHAPE: tl.constexpr,
) -> tuple[Values, Values]:  # fmt: skip
    """The least logit from `low` up with less than `wanted` above it, and how much is missing."""
    high, missing = row_max, wanted
    while tl.max((low < high).to(tl.int32)) > 0:
        amount, under, over = _split(
            x, where, tile, row_max, scale, _midpoint(low, high), BY_MASS, SHAPE
        )
        rise, fall = (low < high) & (amount >= wanted), (low < high) & ~(amount >= wanted)
        missing = tl.where(fall, wanted - amount, missing)
        high = tl.where(fall, tl.maximum(under, low), high)
        low = tl.where(rise, tl.minimum(over, high), low)
    return high, missing


@triton.jit
def keep_mask(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    top_k: Operand, top_p: Operand, min_p: Operand, keep: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    scale, floor = scale_of(temperature, tile), tl.full(tile.rows.shape, -INF, tl.float32)
    _, row_max, _ = _split(x, where, tile, floor, scale, -floor, False, SHAPE)
    ties = tl.full(tile.rows.shape, INF, tl.float64)

    if top_k is not None:
        count = get(top_k, tile, 0, tl.float64)
        limited = (count > 0) & (count < tile.length)
        low = tl.where(limited, floor, row_max)  # A row with no limit has nothing to search.
        found, missing = _boundary(x, where, tile, row_max, scale, low, count, False, SHAPE)
        floor, ties = tl.where(limited, found, floor), tl.where(limited, missing, ties)
    if top_p is not None:
        total, _, _ = _split(x, where, tile, row_max, scale, floor, True, SHAPE)
        total += tl.where(
            floor == -INF, 0.0, ties * exp_shifted(floor, row_max, scale).to(tl.float64)
        )
        fraction = get(top_p, tile, 0, tl.float64)
        limited, wanted = fraction < 1, total * fraction * (1 - _MASS_RTOL)
        low = tl.where(limited, floor, row_max)
        found, missing = _boundary(x, where, tile, row_max, scale, low, wanted, True, SHAPE)
        needed = tl.maximum(
            tl.ceil(missing / exp_shifted(found, row_max, scale).to(tl.float64)), 1.0
        )
        floor, ties = tl.where(limited, found, floor), tl.where(limited, needed, ties)
    least = tl.log(get(min_p, tile)) - _MASS_RTOL

    part, left = tl.full((), 0, tl.int64), tl.minimum(ties, 2.0**62).to(tl.int64)
    while part * SHAPE[1] < tile.length:
        columns, within = stretch(part, tile.length, SHAPE)
        here = moved(tile, columns, within)
        values = live_logits(x, where, here)
        tied = (values == floor).to(tl.int32)
        kept = (values > floor) | ((values == floor) & (tl.cumsum(tied, 1) <= left))
        kept &= shift(values, row_max, scale) >= least
        # The result can stand in for `where`: it hides what that hides, and shows a live NaN.
        write(keep, here, (kept & (values != -INF)) | (values != values))
        left -= tl.sum(tied, 1, keep_dims=True)
        part += 1
