"""Applying each row's cut: the filtered logits, their gradient, and the mask of what is kept."""

import triton
import triton.language as tl

from . import tiling
from .blocks import CUT, TOP
from .cuts import start_cuts
from .ranking import column_of, kept_logits, logit_of, read_filters, sum_of
from .recorder import Recorder, Slots
from .shift import (
    is_saturated,
    live_logits,
    nan_where,
    row_operands,
    shift,
    temperature_terms,
)
from .tiles import INF, Operand, Tile, Values, get, locate, moved, put, read, stretch, write


@triton.jit
def _filtered(
    logits: Values, temperature: Operand, min_p: Operand, cuts: Operand, tile: Tile
) -> tuple[Values, Values, Values]:
    """z, which is NaN in all of a bad row; the row's largest key; and its scale."""
    filters, top = (
        read_filters((temperature, None, None, min_p), tile),
        get(cuts, tile, TOP, tl.int64),
    )
    kept = kept_logits(logits, tile.columns, top, get(cuts, tile, CUT, tl.int64), filters)
    return shift(kept, logit_of(top), filters.scale), top, filters.scale


@triton.jit
def write_filtered(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, min_p: Operand,
    cuts: Operand, output: Operand, keep: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    logits = live_logits(x, where, tile)
    shifted, _, _ = _filtered(logits, temperature, min_p, cuts, tile)
    write(output, tile, shifted)
    write(keep, tile, shifted > -INF)


# z = (x - x[first maximum]) / T on what is kept. So grad_x is g / T there, and minus the sum of
# that at the first maximum, which a second kernel writes. A saturated row passes no gradient.


@triton.jit
def write_gradient(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, min_p: Operand,
    cuts: Operand, grad_output: Operand, grad_x: Operand, sums: Operand, temperature_sums: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    logits = live_logits(x, where, tile)
    shifted, top, scale = _filtered(logits, temperature, min_p, cuts, tile)
    moves = (
        (shifted > -INF) & (tile.columns != column_of(top)) & ~is_saturated(logit_of(top), scale)
    )
    gradient = tl.where(moves, read(grad_output, tile, 0.0) * scale, 0.0)
    gradient = nan_where((shifted != shifted) & (logits != -INF), gradient)
    write(grad_x, tile, gradient)
    put(sums, tile, sum_of(gradient), tile.part)
    put(temperature_sums, tile, sum_of(temperature_terms(gradient, shifted)), tile.part)


@triton.jit
def _added(sums: Operand, tile: Tile, SHAPE: tl.constexpr) -> Values:
    total, part = tl.full((SHAPE[0], SHAPE[1]), 0, tl.float32), tl.full((), 0, tl.int32)
    while part * SHAPE[1] < tile.length:
        columns, within = stretch(part, tile.length, SHAPE)
        total += read(sums, moved(tile, columns, within), 0.0)
        part += 1
    return sum_of(total)


@triton.jit
def finish_gradient(
    extent: tl.tuple, sums: Operand, temperature_sums: Operand, cuts: Operand, grad_x: Operand,
    grad_temperature: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    top = get(cuts, tile, TOP, tl.int64)
    write(grad_x, moved(tile, column_of(top), logit_of(top) > -INF), 0 - _added(sums, tile, SHAPE))
    if grad_temperature is not None:
        put(grad_temperature, tile, _added(temperature_sums, tile, SHAPE))


def launch_filter(recorder: Recorder, axis: int, slots: Slots) -> None:
    operands = *row_operands(slots), slots.get("min_p"), start_cuts(recorder, axis, slots)
    tiles = tiling.plain(slots["x"].shape[axis], 2048)
    recorder.start(write_filtered, tiles, axis, *operands, slots.get("output"), slots.get("keep"))


launch_keep_mask = launch_filter


def launch_filter_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, grad_x, grad_temperature = slots["x"], slots.get("grad_x"), slots.get("grad_temperature")
    cuts, tiles = start_cuts(recorder, axis, slots), tiling.plain(x.shape[axis], 2048)
    sums = (
        recorder.per_row(x, axis, tiles.parts),
        grad_temperature and recorder.per_row(x, axis, tiles.parts),
    )
    operands = *row_operands(slots), slots.get("min_p"), cuts, slots["grad_output"], grad_x
    recorder.start(write_gradient, tiles, axis, *operands, *sums)
    tiles = tiling.plain(tiles.parts, 256)._replace(parts=1)
    recorder.start(finish_gradient, tiles, axis, *sums, cuts, grad_x, grad_temperature)
