"""The draw: Gumbel-max among a row's blocks, and then among the entries of the winning block."""

from typing import Any

import triton
import triton.language as tl

from ..._definitions import sampling as definition
from .blocks import (
    BLOCK,
    CUT,
    TOP,
    Work,
    largest_key,
    locate_row,
    one_program_a_row,
    read_columns,
    whole_masses,
    work_of,
)
from .cuts import (
    FILTERS,
    cut_long_row,
    cut_long_rows,
    kept_masses,
    largest_of,
    operands_of,
    prepare_long_rows,
    start_cuts,
    whole_rows,
)
from .ranking import (
    LIVE,
    Filters,
    column_of,
    kept_logits,
    key_of,
    logit_of,
    max_of,
    read_filters,
    sum_of,
)
from .recorder import Buffer, Number, Recorder, Slots
from .shift import exp_shifted, live_logits, log1p, nan_where, shift
from .stream import gumbel_max, step_key, threefry
from .tiles import INF, Operand, Tile, Values, get, locate, put

_NO_DRAW = tl.constexpr(definition.NO_DRAW)
_DRAWS_IN_TURN = 16  # Up to so many, the program that finds a row's cut also makes its draws.
_MOST_PARTS = 4096


@triton.jit
def _put_draw(
    results: tl.tuple, tile: Tile, number: Values, key: tl.tuple, kept: Values, lanes: Values,
    start: Values, row: tl.tuple,
) -> None:  # fmt: skip
    """Draw among the `kept` logits of the block that begins at `start`."""
    row_max, scale, sum_exp_m1, valid = row
    _, position = gumbel_max(exp_shifted(kept, row_max, scale), key, lanes, 1)
    valid &= (row_max > -INF) & (scale == scale) & (sum_exp_m1 == sum_exp_m1)
    put(results[0], tile, tl.where(valid, start + position, _NO_DRAW), number)
    if results[1] is not None:
        shifted = shift(max_of(tl.where(lanes == position, kept, -INF)), row_max, scale)
        put(results[1], tile, nan_where(~valid, shifted - log1p(sum_exp_m1)), number)


@triton.jit
def draw_short_rows(
    extent: tl.tuple, draws: Operand, log_probs: Operand,
    x: Operand, temperature: Operand, where: Operand,
    top_k: Operand, top_p: Operand, min_p: Operand, cuts: Operand,
    seed: Operand, seed_high: Operand, step: Operand, step_high: Operand, row_number: Operand,
    count: Operand, NUMBER_ROWS: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Each draw is a row of the tile: the draws are the innermost batch axis."""
    tile = locate(extent, SHAPE)
    filters, lanes = (
        read_filters((temperature, top_k, top_p, min_p), tile),
        tile.columns.to(tl.int32),
    )
    logits = live_logits(x, where, tile)
    if cuts is None:
        top = largest_of(key_of(logits, lanes), filters.scale)
        cut = tl.where(filters.scale == INF, top, LIVE)
    else:
        top, cut = get(cuts, tile, TOP, tl.int64), get(cuts, tile, CUT, tl.int64)
    kept, row_max = kept_logits(logits, lanes, top, cut, filters), logit_of(top)
    others = tl.where(lanes == column_of(top), 0.0, exp_shifted(kept, row_max, filters.scale))

    index = tile.outer.to(tl.int64) * tile.sizes[0] + tile.rows
    row = index // count[0] if NUMBER_ROWS else get(row_number, tile, 0, tl.int64)
    key, valid = step_key((seed, seed_high, step, step_high), tile)
    key = threefry(key, row, index % count[0])
    summary = (row_max, filters.scale, sum_of(others), valid)
    _put_draw((draws, log_probs), tile, 0, key, kept, lanes, 0, summary)


@triton.jit
def _draw_block(
    work: Work, filters: Filters, top: Values, key: tl.tuple, FILTERED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[Values, Values]:  # fmt: skip
    """The winning block, and the row's sum(exp(z)) - 1."""
    best, others = tl.full((), 0, tl.float32), tl.full((SHAPE.keys,), 0, tl.float32)
    winner, start = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    while start < work.blocks:
        blocks = start + tl.arange(0, SHAPE.keys)
        if FILTERED:
            masses = kept_masses(work, blocks)
        else:  # A product, so that a greedy row keeps its NaN.
            masses = whole_masses(work, blocks, top, filters.scale) * (filters.scale != INF)
        ratio, block = gumbel_max(masses + (blocks == column_of(top) // BLOCK), key, blocks, 0)
        winner, best = tl.where(ratio > best, block, winner), tl.where(ratio > best, ratio, best)
        others += masses
        start += SHAPE.keys
    return tl.minimum(winner, work.blocks - 1), tl.sum(others, 0)


@triton.jit
def draw_long_rows(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    top_k: Operand, top_p: Operand, min_p: Operand, scratch: Operand,
    seed: Operand, seed_high: Operand, step: Operand, step_high: Operand, row_number: Operand,
    count: Operand, draws: Operand, log_probs: Operand,
    NUMBER_ROWS: tl.constexpr, FILTERED: tl.constexpr, CUTS: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """A row's programs share out its draws. If it `CUTS` the row too, it is the only one."""
    tile, settings = locate_row(extent), (temperature, top_k, top_p, min_p)
    work, filters = work_of(scratch, tile, SHAPE), read_filters(settings, tile)
    if CUTS:
        top, cut = cut_long_row(x, where, settings, filters, tile, work, True, SHAPE)
    elif FILTERED:
        top, cut = tl.load(work.integers + TOP), tl.load(work.integers + CUT)
    else:
        top = largest_key(work, SHAPE)
        cut = tl.where(filters.scale == INF, top, LIVE)

    row = tl.program_id(0) // extent[1] if NUMBER_ROWS else get(row_number, tile, 0, tl.int64)
    row_key, valid = step_key((seed, seed_high, step, step_high), tile)
    number, lanes = tile.part.to(tl.int64), tl.arange(0, BLOCK)
    while number < count[0]:
        key = threefry(row_key, row, number)
        block, sum_exp_m1 = _draw_block(work, filters, top, key, FILTERED, SHAPE)
        columns = block * BLOCK + lanes
        kept = kept_logits(read_columns(x, where, tile, columns), columns, top, cut, filters)
        summary = (logit_of(top), filters.scale, sum_exp_m1, valid)
        _put_draw((draws, log_probs), tile, number, key, kept, lanes, block * BLOCK, summary)
        number += extent[1]


def _stream_operands(slots: Slots) -> list[Any]:
    """A kernel takes a number as an int64, so one from 2**63 up wraps."""
    given = map(slots.get, ("seed", "seed_high", "step", "step_high", "row_number"))
    return [a._replace(convert=_wrapped) if isinstance(a, Number) else a for a in given]


def _wrapped(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number


def launch_draw(recorder: Recorder, axis: int, slots: Slots) -> None:
    short = slots["x"].shape[axis] <= BLOCK.value
    (_start_short_rows if short else _start_long_rows)(recorder, axis, slots)


def _start_short_rows(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, results = slots["x"], [slots["draws"], slots.get("log_probs")]
    cuts = start_cuts(recorder, axis, slots) if "top_k" in slots or "top_p" in slots else None
    given, count = [*operands_of(slots), cuts, *_stream_operands(slots)], slots["draws"].shape[axis]
    if count > 1:
        last = len(x.shape)
        given = [a.with_axis(last) if isinstance(a, Buffer) and a.shape else a for a in given]
        results = [a and a.with_axis(last).swapped(axis, last) for a in results]
    tiles, flags = whole_rows(x.shape[axis]), ("number_rows" in slots,)
    recorder.start(draw_short_rows, tiles, axis, *results, *given, count, flags=flags)


def _start_long_rows(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, draws, filtered = slots["x"], slots["draws"], bool(slots.keys() & FILTERS)
    work, copies = prepare_long_rows(recorder, axis, slots, filtered)
    operands, count = (*operands_of(slots), work), draws.shape[axis]
    cuts = filtered and count <= _DRAWS_IN_TURN
    if filtered and not cuts:
        recorder.start(
            cut_long_rows, one_program_a_row(x, axis, copies), axis, *operands, flags=(True,)
        )
    tiles = one_program_a_row(x, axis, copies, 1 if cuts else min(count, _MOST_PARTS))
    operands += (*_stream_operands(slots), count, draws, slots.get("log_probs"))
    recorder.start(
        draw_long_rows, tiles, axis, *operands, flags=("number_rows" in slots, filtered, cuts)
    )
