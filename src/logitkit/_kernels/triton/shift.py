"""The arithmetic of a row, as `_primitives/shift.py` defines it.

`scale` is 1 / temperature, and infinite at the limit of temperature 0.
"""

import math

import triton
import triton.language as tl

from .tiles import INF, Operand, Tile, Values, get, read, read_flags, row_max, row_sum

PEAK, EXCESS, LIVE, DEPTH = map(tl.constexpr, range(4))
"""The columns of `stats`, and the sections of an array of summaries."""

TINY = tl.constexpr(2.0**-126)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def logits(x: Operand, where: Operand, tile: Tile) -> Values:
    """Masked entries, and lanes past the end, are -inf."""
    values = read(x, tile, -INF)
    if where is not None:
        values = tl.where(read_flags(where, tile), values, -INF)
    return values


@triton.jit
def scale_of(temperature: Operand, tile: Tile) -> Values:
    if temperature is None:
        scale = tl.full(tile.rows.shape, 1, tl.float32)
    elif len(temperature) == 1:
        scale = get(temperature, tile)  # The host inverts a number, and so rounds it only once.
    else:
        value = get(temperature, tile)
        scale = tl.where(value < TINY, INF, tl.where(value > 1 / TINY, TINY, reciprocal(value)))
    return scale


@triton.jit
def reciprocal(value: Values) -> Values:
    """Correctly rounded, unlike `/`."""
    return tl.div_rn(tl.full(value.shape, 1, tl.float32), value)


@triton.jit
def log1p(value: Values) -> Values:
    rounded = 1 + value
    return tl.log(rounded) + (value - (rounded - 1)) / rounded


@triton.jit
def spoiled(values: Values, bad: Values) -> Values:
    return tl.where(bad, float("nan"), values)


@triton.jit
def is_frozen(peak: Values, scale: Values) -> Values:
    """Whether no finite change of the logits moves the row's probabilities."""
    return (peak == INF) | (scale == INF)


@triton.jit
def origin(peak: Values) -> Values:
    """A dead row is shifted by 0, and so has no maximum."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def shift(x: Values, peak: Values, scale: Values) -> Values:
    zero = origin(peak)
    return tl.where(x == zero, 0.0, (x - zero) * scale)


@triton.jit
def mass(x: Values, peak: Values, scale: Values) -> Values:
    zero = origin(peak)
    return tl.where(x == zero, 1.0, tl.exp2((x - zero) * (scale * _LOG2_E)))


@triton.jit
def summarise(
    x: Values, extra: Values, scale: Values, SHAPE: tl.constexpr
) -> tuple[Values, Values]:
    """The maximum, and the total mass less 1, which keeps the small part of a confident row.

    Each entry counts `1 + extra` times. The summaries of a row's parts are such entries.
    The excess is NaN if a logit or the scale is.
    """
    peak = spoiled(row_max(x), scale != scale)
    top = x == origin(peak)
    others = row_sum(tl.where(top, extra, mass(x, peak, scale) * (1 + extra)), SHAPE)
    return peak, others + tl.maximum(row_sum(top.to(tl.float32), SHAPE) - 1, 0.0)
