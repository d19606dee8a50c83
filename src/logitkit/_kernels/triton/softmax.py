"""softmax, log_softmax and their gradients."""

import functools
from typing import Any

import triton
import triton.language as tl

from . import tiling
from .recorder import Recorder, Slots
from .score import row_stats
from .shift import (
    CONFIDENT,
    ROW_MAX,
    SUM_EXP_M1,
    exp_shifted,
    is_saturated,
    live_logits,
    log1p,
    nan_where,
    origin,
    reciprocal,
    row_operands,
    scale_of,
    shift,
    summarise,
    temperature_gradient,
)
from .sums import added, start_gradient
from .tiles import INF, Operand, Tile, Values, get, locate, put, read, write


@triton.jit
def softmax(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    output: Operand, LOG: tl.constexpr, WHOLE: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of `WHOLE` rows writes `stats`, and a part of longer ones reads them."""
    tile = locate(extent, SHAPE)
    values, scale = live_logits(x, where, tile), scale_of(temperature, tile)
    if WHOLE:
        row_max, sum_exp_m1 = summarise(values, 0.0, scale, SHAPE)
        put(stats, tile, nan_where(sum_exp_m1 != sum_exp_m1, row_max), ROW_MAX)
        put(stats, tile, sum_exp_m1, SUM_EXP_M1)
    else:
        row_max, sum_exp_m1 = get(stats, tile, ROW_MAX), get(stats, tile, SUM_EXP_M1)
    if LOG:
        write(output, tile, shift(values, row_max, scale) - log1p(sum_exp_m1))
    else:
        write(output, tile, exp_shifted(values, row_max, scale) * reciprocal(1 + sum_exp_m1))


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
    x: Operand, where: Operand, grad_output: Operand, tile: Tile, row_max: Values, scale: Values,
    LOG: tl.constexpr, FROM_OUTPUT: tl.constexpr,
) -> tuple[Values, Values, Values, Values]:  # fmt: skip
    """The values of x, e, w, and which entries are maxima. No g passes through a constant."""
    if FROM_OUTPUT:
        values = read(x, tile, 0.0)
        exps, on_max = values, values > 1 / CONFIDENT
    else:
        values = live_logits(x, where, tile)
        exps, on_max = exp_shifted(values, row_max, scale), values == origin(row_max)
    given = read(grad_output, tile, 0.0)
    if LOG:
        weighted = tl.where(shift(values, row_max, scale) == -INF, 0.0, given)
    else:
        weighted = tl.where(exps == 0, 0.0, exps * given)
    return values, exps, weighted, on_max


@triton.jit
def _sums(exps: Values, weighted: Values, on_max: Values) -> tuple[Values, Values, Values]:
    """rest, top and R. softmax needs R afresh, as its definition saves only a rounded sum."""
    rest = tl.sum(tl.where(on_max, 0.0, weighted), 1, keep_dims=True)
    top = tl.sum(tl.where(on_max, weighted, 0.0), 1, keep_dims=True)
    return rest, top, tl.sum(tl.where(on_max, 0.0, exps), 1, keep_dims=True)


@triton.jit
def softmax_grad_parts(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    grad_output: Operand, rests: Operand, tops: Operand, rest_exps: Operand,
    LOG: tl.constexpr, FROM_OUTPUT: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """The sums that the gradient needs, for each part of long rows."""
    tile = locate(extent, SHAPE)
    row_max, scale = get(stats, tile, ROW_MAX), scale_of(temperature, tile)
    _, exps, weighted, on_max = _terms(
        x, where, grad_output, tile, row_max, scale, LOG, FROM_OUTPUT
    )
    rest, top, rest_exp = _sums(exps, weighted, on_max)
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
    tile = locate(extent, SHAPE)
    row_max, scale = get(stats, tile, ROW_MAX), scale_of(temperature, tile)
    values, exps, weighted, on_max = _terms(
        x, where, grad_output, tile, row_max, scale, LOG, FROM_OUTPUT
    )
    if rests is None:
        rest, top, rest_exp = _sums(exps, weighted, on_max)
    else:
        rest, top, rest_exp = get(rests, tile), get(tops, tile), get(rest_exps, tile)
    sum_exp_m1 = get(None if FROM_OUTPUT else stats, tile, SUM_EXP_M1)
    share = reciprocal(1 + sum_exp_m1)
    gradient = weighted - exps * ((rest + top) * share)
    at_max = (top * (sum_exp_m1 if LOG else rest_exp) - exps * rest) * share
    gradient = tl.where(on_max & (sum_exp_m1 < CONFIDENT - 1), at_max, gradient)
    gradient *= scale if LOG else scale * share
    dead = values == (0.0 if FROM_OUTPUT else -INF)
    gradient = tl.where(is_saturated(row_max, scale) | dead, 0.0, gradient)
    write(grad_x, tile, gradient)
    if grad_temperature is not None:
        of_part = temperature_gradient(gradient, shift(values, row_max, scale), SHAPE)
        put(grad_temperature, tile, of_part, tile.part)


def launch_softmax(recorder: Recorder, axis: int, slots: Slots, log: bool = False) -> None:
    tiles, stats = tiling.for_rows(slots["x"], axis, tiling.SOFTMAX), slots.get("stats")
    if tiles.parts > 1:
        stats = row_stats(recorder, axis, slots, stats)
    operands = *row_operands(slots), stats, slots.get("output")
    recorder.start(softmax, tiles, axis, *operands, flags=(log, tiles.parts == 1))


def launch_softmax_grad(
    recorder: Recorder, axis: int, slots: Slots, log: bool = False, from_output: bool = False
) -> None:
    x, flags = slots["x"], (log, from_output)
    tiles = tiling.for_rows(x, axis, tiling.SOFTMAX_GRAD)
    given = *row_operands(slots), slots["stats"], slots["grad_output"]
    sums: list[Any] = [None] * 3
    if tiles.parts > 1:
        for at in range(2 if log else 3):
            sums[at] = recorder.per_row(x, axis, tiles.parts)
        recorder.start(softmax_grad_parts, tiles, axis, *given, *sums, flags=flags)
        sums = added(recorder, sums, axis, 1)
    operands = *given, *sums, slots.get("grad_x")
    start_gradient(recorder, softmax_grad, tiles, axis, slots, *operands, flags=flags)


def launch_softmax_output_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    launch_softmax_grad(recorder, axis, slots | {"where": None}, from_output=True)


launch_log_softmax = functools.partial(launch_softmax, log=True)
launch_log_softmax_grad = functools.partial(launch_softmax_grad, log=True)
