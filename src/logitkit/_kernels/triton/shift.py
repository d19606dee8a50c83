"""The arithmetic of a row, as `_definitions/shift.py` defines it.

`scale` is 1 / temperature, and infinite at the limit of temperature 0.
"""

import math
from typing import Any

import triton
import triton.language as tl

from ..._core.operation import SETTING
from ..._core.operation import Operand as Record
from ..._definitions import shift as definition
from .chunks import Chunk, Span, at_edges, for_each_thread, load, maxima, one_turn, sums
from .recorder import Number, Slots
from .tiles import INF, Operand, Tile, Values, get, read, read_flags, reduce_max

ROW_MAX, SUM_EXP_M1 = map(tl.constexpr, range(2))
"""The first columns of `stats`, and the first sections of an array of summaries."""

TINY = tl.constexpr(2.0**-126)
LOG2_E = tl.constexpr(math.log2(math.e))
CONFIDENT = tl.constexpr(definition.CONFIDENT)


def bounds_of(record: Record) -> tl.constexpr:
    """A setting's range, as far as float32 holds it, for `in_range`."""
    assert record.range is not None
    (least, most), largest = record.range, (2 - 2.0**-23) * 2.0**127
    return tl.constexpr((max(least, TINY.value if least > 0 else -largest), min(most, largest)))


_TEMPERATURES = bounds_of(SETTING)


def row_operands(slots: Slots) -> tuple[Any, Any, Any]:
    """`x`, `temperature` and `where`. A temperature that is a number is passed as its scale."""
    temperature = slots.get("temperature")
    if isinstance(temperature, Number):
        temperature = Number(temperature.source, True, _scale)
    return slots["x"], temperature, slots.get("where")


def _scale(temperature: float) -> float:
    return math.inf if temperature < TINY.value else max(1 / temperature, TINY.value)


@triton.jit
def live_logits(x: Operand, where: Operand, tile: Tile) -> Values:
    """Masked entries, and lanes past the end, are -inf."""
    values = read(x, tile, -INF)
    if where is not None:
        values = tl.where(read_flags(where, tile), values, -INF)
    return values


@triton.jit
def load_logits(chunk: Chunk, x: Operand, where: Operand) -> Values:
    """`live_logits` of a chunk."""
    values = load(x, chunk, -INF).to(tl.float32)
    if where is not None:
        values = tl.where(load(where, chunk, 0) != 0, values, -INF)
    return values


@triton.jit
def in_range(values: Values, BOUNDS: tl.constexpr) -> Values:
    """A setting of any real dtype in float32, and NaN where it is out of range."""
    values = values.to(tl.float32)
    return tl.where((values >= BOUNDS[0]) & (values <= BOUNDS[1]), values, float("nan"))


@triton.jit
def scale_of(temperature: Operand, tile: Tile) -> Values:
    if temperature is None:
        scale = tl.full(tile.rows.shape, 1, tl.float32)
    elif len(temperature) == 1:
        scale = get(temperature, tile)  # The host inverts a number, and so rounds it only once.
    else:
        value = in_range(get(temperature, tile), _TEMPERATURES)
        scale = tl.where(value < TINY, INF, tl.where(value > 1 / TINY, TINY, reciprocal(value)))
    return scale


@triton.jit
def reciprocal(value: Values) -> Values:
    """Of a finite, normal number. A card's `/` is approximate, so add a step of Newton's method."""
    rough = 1 / value
    return rough + rough * (1 - value * rough)


@triton.jit
def log1p(value: Values) -> Values:
    rounded = 1 + value
    return tl.log(rounded) + (value - (rounded - 1)) / rounded


@triton.jit
def nan_where(bad: Values, values: Values) -> Values:
    return tl.where(bad, float("nan"), values)


@triton.jit
def mul_no_nan(weight: Values, value: Values) -> Values:
    """`weight * value`, with 0 * inf as 0."""
    return weight * tl.where((weight == 0) & (tl.abs(value) == INF), 0.0, value)


@triton.jit
def is_saturated(row_max: Values, scale: Values) -> Values:
    """Whether no finite change of the logits moves the row's probabilities."""
    return (row_max == INF) | ((scale == INF) & (row_max > -INF))


@triton.jit
def origin(row_max: Values) -> Values:
    """A dead row is shifted by 0, and so has no maximum."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def shift(x: Values, row_max: Values, scale: Values) -> Values:
    zero = origin(row_max)
    return tl.where(x == zero, 0.0, (x - zero) * scale)


@triton.jit
def exp_shifted(x: Values, row_max: Values, scale: Values) -> Values:
    zero = origin(row_max)
    return tl.where(x == zero, 1.0, tl.exp2((x - zero) * (scale * LOG2_E)))


@triton.jit
def _merged(tops: Values, extras: Values, scale: Values) -> tuple[Values, Values]:
    """Merge the threads' summaries, each of which counts as its maximum, `1 + extra` times."""
    row_max = nan_where(scale != scale, reduce_max(tops))
    top = tops == origin(row_max)
    terms = tl.where(top, extras, exp_shifted(tops, row_max, scale) * (1 + extras))
    ties = tl.sum(top.to(tl.float32), 1, keep_dims=True)
    return row_max, tl.sum(terms, 1, keep_dims=True) + tl.maximum(ties - 1, 0.0)


@triton.jit
def logits_step(chunk: Chunk, x: Operand, where: Operand) -> tuple[Values]:
    return (load_logits(chunk, x, where),)


@triton.jit
def _exp_step(
    chunk: Chunk, x: Operand, where: Operand, row_max: Values, scale: Values
) -> tuple[Values, Values]:
    """exp(z) off the maxima, and 1 on them."""
    values = load_logits(chunk, x, where)
    top = values == origin(row_max)
    return tl.where(top, 0.0, exp_shifted(values, row_max, scale)), top.to(tl.float32)


@triton.jit
def summarise_rows(
    x: Operand, where: Operand, span: Span, scale: Values, SHAPE: tl.constexpr
) -> tuple[Values, Values]:
    """The maximum, and sum(exp(z)) - 1, which keeps the small part of a confident row.

    The sum is NaN if a logit or the scale is.
    """
    if SHAPE.loops:
        # Each thread keeps a summary of its own, so the threads meet only at the row's end.
        top, extra = for_each_thread(-INF, SHAPE), for_each_thread(0, SHAPE)
        start = tl.full((), 0, tl.int32)
        if SHAPE.peels:
            top = at_edges(logits_step, (x, where), span, SHAPE)[0]
        while start < span.tile.length:
            new = one_turn(logits_step, (x, where), (), span, start, True, "evict_last", SHAPE)[0]
            new = tl.maximum(top, new)
            rest, ties = one_turn(
                _exp_step, (x, where, new, scale), (), span, start, False,
                "evict_last", SHAPE,
            )  # fmt: skip
            moved = exp_shifted(top, new, scale) * (1 + extra) + tl.maximum(ties - 1, 0.0)
            top, extra = new, rest + tl.where(top == origin(new), extra + ties, moved)
            start += SHAPE.chunks * SHAPE.width
        row_max, sum_exp_m1 = _merged(top, extra, scale)
    else:
        row_max = nan_where(scale != scale, maxima(logits_step, (x, where), span, SHAPE)[0])
        rest, ties = sums(_exp_step, (x, where, row_max, scale), span, SHAPE)
        sum_exp_m1 = rest + tl.maximum(ties - 1, 0.0)
    return row_max, sum_exp_m1


@triton.jit
def temperature_terms(grad_x: Values, shifted: Values) -> Values:
    """z = (x - max) / T gives dz/dT = -z / T, so grad_T is the sum of -grad_x z."""
    return tl.where((grad_x == 0) | (shifted == -INF), 0.0, 0 - grad_x * shifted)
