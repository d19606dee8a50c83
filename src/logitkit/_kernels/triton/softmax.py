"""softmax, log_softmax and their gradients."""

import functools
from typing import Any

import triton
import triton.language as tl

from . import tiling
from .chunks import Chunk, last_pass, load, locate_span, sums
from .recorder import Recorder, Slots
from .score import row_stats
from .shift import (
    CONFIDENT,
    ROW_MAX,
    SUM_EXP_M1,
    exp_shifted,
    is_saturated,
    load_logits,
    log1p,
    nan_where,
    origin,
    reciprocal,
    row_operands,
    scale_of,
    shift,
    summarise_rows,
    temperature_terms,
)
from .sums import added, start_summing
from .tiles import INF, Operand, Values, get, put


@triton.jit
def _output_step(
    chunk: Chunk, x: Operand, where: Operand, row_max: Values, total: Values, scale: Values,
    LOG: tl.constexpr,
) -> tuple[Values]:  # fmt: skip
    """`total` is the log of sum(exp(z)) for `LOG`, and otherwise its reciprocal."""
    values = load_logits(chunk, x, where)
    if LOG:
        output = shift(values, row_max, scale) - total
    else:
        output = exp_shifted(values, row_max, scale) * total
    return (output,)


@triton.jit
def softmax(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    output: Operand, LOG: tl.constexpr, WHOLE: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of `WHOLE` rows writes `stats`, and a part of longer ones reads them."""
    span = locate_span(extent, x, SHAPE)
    tile, scale = span.tile, scale_of(temperature, span.tile)
    if WHOLE:
        row_max, sum_exp_m1 = summarise_rows(x, where, span, scale, SHAPE)
    else:
        row_max, sum_exp_m1 = get(stats, tile, ROW_MAX), get(stats, tile, SUM_EXP_M1)
    total = log1p(sum_exp_m1) if LOG else reciprocal(1 + sum_exp_m1)
    last_pass(_output_step, (x, where, row_max, total, scale, LOG), (output,), span, SHAPE)
    if WHOLE:
        put(stats, tile, nan_where(sum_exp_m1 != sum_exp_m1, row_max), ROW_MAX)
        put(stats, tile, sum_exp_m1, SUM_EXP_M1)


# Write p = e s, with e = exp(z) and s = 1 / sum(e), or with e = p and s = 1 from the output.
# For the gradient g of the result,
#
#     log_softmax    grad_z = g - p sum(g)       =    w - e s sum(w),   with w = g
#     softmax        grad_z = p (g - sum(p g))   = s (w - e s sum(w)),  with w = e g
#
# At a confident maximum that difference cancels. Split sum(w) into `top`, the maximum's own w, and
# the `rest`, and let R be the sum of the others' e. As 1 - e s = R s there, the difference is
# s (top R - e rest).


@triton.jit
def _terms(
    chunk: Chunk, x: Operand, where: Operand, grad_output: Operand, row_max: Values, scale: Values,
    LOG: tl.constexpr, FROM_OUTPUT: tl.constexpr,
) -> tuple[Values, Values, Values, Values]:  # fmt: skip
    """x, e, w, and which entries are maxima. An entry whose result is constant has w = 0."""
    if FROM_OUTPUT:
        values = load(x, chunk, 0.0).to(tl.float32)
        exps, on_max = values, values > 1 / CONFIDENT
    else:
        values = load_logits(chunk, x, where)
        exps, on_max = exp_shifted(values, row_max, scale), values == origin(row_max)
    given = load(grad_output, chunk, 0.0).to(tl.float32)
    if LOG:
        weighted = tl.where(shift(values, row_max, scale) == -INF, 0.0, given)
    else:
        weighted = tl.where(exps == 0, 0.0, exps * given)
    return values, exps, weighted, on_max


@triton.jit
def _sums_step(
    chunk: Chunk, given: tl.tuple, LOG: tl.constexpr, FROM_OUTPUT: tl.constexpr
) -> tuple[Values, Values, Values]:
    """rest, top and R. softmax needs R afresh, as its definition saves only a rounded sum."""
    _, exps, weighted, on_max = _terms(chunk, *given, LOG, FROM_OUTPUT)
    rest, top = tl.where(on_max, 0.0, weighted), tl.where(on_max, weighted, 0.0)
    return rest, top, tl.where(on_max, 0.0, exps)


@triton.jit
def _gradient_step(
    chunk: Chunk, given: tl.tuple, of_row: tl.tuple, LOG: tl.constexpr, FROM_OUTPUT: tl.constexpr
) -> tuple[Values, Values]:
    values, exps, weighted, on_max = _terms(chunk, *given, LOG, FROM_OUTPUT)
    _, _, _, row_max, scale = given
    mean, confident, at_max, rest, factor, saturated = of_row
    gradient = tl.where(on_max & confident, at_max - exps * rest, weighted - exps * mean) * factor
    gradient = tl.where(saturated | (values == (0.0 if FROM_OUTPUT else -INF)), 0.0, gradient)
    return gradient, temperature_terms(gradient, shift(values, row_max, scale))


@triton.jit
def softmax_grad_parts(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    grad_output: Operand, rests: Operand, tops: Operand, rest_exps: Operand,
    LOG: tl.constexpr, FROM_OUTPUT: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """The sums that the gradient needs, for each part of long rows."""
    span = locate_span(extent, x, SHAPE)
    tile = span.tile
    given = x, where, grad_output, get(stats, tile, ROW_MAX), scale_of(temperature, tile)
    rest, top, rest_exp = sums(_sums_step, (given, LOG, FROM_OUTPUT), span, SHAPE)
    put(rests, tile, rest, tile.part)
    put(tops, tile, top, tile.part)
    put(rest_exps, tile, rest_exp, tile.part)


@triton.jit
def softmax_grad(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    grad_output: Operand, rests: Operand, tops: Operand, rest_exps: Operand,
    grad_x: Operand, grad_temperature: Operand,
    LOG: tl.constexpr, FROM_OUTPUT: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span = locate_span(extent, x, SHAPE)
    tile = span.tile
    row_max, scale = get(stats, tile, ROW_MAX), scale_of(temperature, tile)
    sum_exp_m1 = get(None if FROM_OUTPUT else stats, tile, SUM_EXP_M1)
    given = x, where, grad_output, row_max, scale
    if rests is None:
        rest, top, rest_exp = sums(_sums_step, (given, LOG, FROM_OUTPUT), span, SHAPE)
    else:
        rest, top, rest_exp = get(rests, tile), get(tops, tile), get(rest_exps, tile)
    share = reciprocal(1 + sum_exp_m1)
    of_row = (
        (rest + top) * share,
        sum_exp_m1 < CONFIDENT - 1,
        top * (sum_exp_m1 if LOG else rest_exp) * share,
        rest * share,
        scale if LOG else scale * share,
        is_saturated(row_max, scale),
    )
    found = last_pass(_gradient_step, (given, of_row, LOG, FROM_OUTPUT), (grad_x,), span, SHAPE)
    put(grad_temperature, tile, found[0], tile.part)


def launch_softmax(recorder: Recorder, axis: int, slots: Slots, log: bool = False) -> None:
    tiles = tiling.for_rows(axis, tiling.SOFTMAX, slots["x"], *map(slots.get, ("where", "output")))
    stats = slots.get("stats")
    if tiles.parts > 1:
        stats = row_stats(recorder, axis, slots, stats)
    operands = *row_operands(slots), stats, slots.get("output")
    recorder.start(softmax, tiles, axis, *operands, flags=(log, tiles.parts == 1))


def launch_softmax_grad(
    recorder: Recorder, axis: int, slots: Slots, log: bool = False, from_output: bool = False
) -> None:
    x, flags = slots["x"], (log, from_output)
    others = map(slots.get, ("where", "grad_output", "grad_x"))
    tiles = tiling.for_rows(axis, tiling.SOFTMAX_GRAD, x, *others)
    given = *row_operands(slots), slots["stats"], slots["grad_output"]
    totals: list[Any] = [None] * 3
    if tiles.parts > 1:
        for at in range(2 if log else 3):
            totals[at] = recorder.per_row(x, axis, tiles.parts)
        recorder.start(softmax_grad_parts, tiles, axis, *given, *totals, flags=flags)
        totals = added(recorder, totals, axis, 1)
    operands = *given, *totals, slots.get("grad_x")
    total = slots.get("grad_temperature")
    start_summing(recorder, softmax_grad, tiles, axis, total, *operands, flags=flags)


def launch_softmax_output_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    launch_softmax_grad(recorder, axis, slots | {"where": None}, from_output=True)


launch_log_softmax = functools.partial(launch_softmax, log=True)
launch_log_softmax_grad = functools.partial(launch_softmax_grad, log=True)
