"""A long row as blocks of 256 entries, whose summaries say which of them are worth reading again.

`summarise` reads the row once, on the whole card. What follows it works in each row's `Work`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..._definitions import stream
from .. import KernelFailure
from .ranking import NAN_KEY, NO_KEY, bisect, column_of, key_of, load_keys, logit_of
from .recorder import Buffer, Recorder
from .shift import exp_shifted, live_logits, scale_of
from .tiles import Operand, Tile, Values, address, moved
from .tiling import Tiling

BLOCK = tl.constexpr(stream.BLOCK)
BINS = tl.constexpr(256)
LARGEST_K = tl.constexpr(256)
_LONGEST_ROW = 2**30  # Columns are int32.
_HEADER = tl.constexpr(16)

# The columns of `Work.integers`, of which the last three are `find_cut`'s `unlisted`.
TOP, CUT, LIST_LENGTH, COUNT_IN_K, MASS_IN_K, MASS_IN_P = map(tl.constexpr, range(6))
# The columns of `Work.floats`.
BIN_RATE, UNIT, LISTED_UNIT, LISTED_MASS = map(tl.constexpr, range(4))


class Shape(NamedTuple):
    """What a kernel on long rows is compiled for."""

    rows: int
    blocks: int
    """How many blocks it reads at once."""
    keys: int
    """How many keys it holds at once."""
    copies: int
    """How many copies the histogram has, since atomics on one address take turns."""


class Work(NamedTuple):
    """Pointers into a row's scratch memory. All is int64, but for the floats."""

    blocks: Values  # How many there are.
    integers: Values
    floats: Values
    maxima: Values  # Each block's largest key.
    rests: Values  # Floats: sum(exp(z)) over a block's other entries, with z = 0 at its maximum.
    unlisted: Values  # Floats: each block's mass that is kept and not in `keys`.
    listed: Values  # Each block's mass that is kept and in `keys`.
    chosen: Values
    histogram: Values
    keys: Values  # A list of the entries near the cut.


def allocate_work(
    recorder: Recorder, x: Buffer, axis: int, keys: int = 0, copies: int = 0
) -> Buffer:
    """The memory that `work_of` divides up, with room to list so many `keys`."""
    if x.shape[axis] > _LONGEST_ROW:
        raise KernelFailure("the row is too long for the kernel")
    size = _HEADER.value + 3 * count_blocks(x, axis)
    if keys:
        size += count_blocks(x, axis) + LARGEST_K.value + 2 * copies * BINS.value + keys
    batch = x.shape[:axis] + x.shape[axis + 1 :]
    work = recorder.scratch((*batch, size), "int64")
    for at in range(len(batch), axis, -1):
        work = work.swapped(at, at - 1)
    return work


@triton.jit
def work_of(work: Operand, tile: Tile, SHAPE: tl.constexpr) -> Work:
    start, blocks = address(work, tile, 0), (tile.length - 1) // BLOCK + 1
    floats, maxima = (start + _HEADER // 2).to(tl.pointer_type(tl.float32)), start + _HEADER
    rests = (maxima + blocks).to(tl.pointer_type(tl.float32))
    listed, histogram = maxima + 2 * blocks, maxima + 4 * blocks + LARGEST_K
    keys = histogram + 2 * SHAPE.copies * BINS
    unlisted, chosen = rests + blocks, listed + blocks
    return Work(blocks, start, floats, maxima, rests, unlisted, listed, chosen, histogram, keys)


def count_blocks(x: Buffer, axis: int) -> int:
    return -(-x.shape[axis] // stream.BLOCK)


def count_rows(x: Buffer, axis: int) -> int:
    return math.prod(x.shape) // x.shape[axis]


@triton.jit
def locate_row(extent: tl.tuple) -> Tile:
    """`locate` for a program with one row, whose per-row values are then scalars.

    With a (1, 1) tensor in a loop, the compiler may give every thread a copy of the whole tile.
    """
    length, parts, sizes = extent
    part, row = tl.program_id(0) % parts, tl.program_id(0) // parts
    outer, exists = row * 0, tl.full((), 1, tl.int1)
    if len(sizes) > 1:
        outer, row = row // sizes[0], row % sizes[0]
    return Tile(sizes, length, outer, part, row.to(tl.int64), part, exists, exists)


@triton.jit
def read_columns(x: Operand, where: Operand, tile: Tile, columns: Values) -> Values:
    return live_logits(x, where, moved(tile, columns, columns < tile.length))


@triton.jit
def columns_of(blocks: Values) -> Values:
    return blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def summarise(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, scratch: Operand,
    CLEARS: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Each block's `maxima` and `rests`. It also `CLEARS` what later kernels add to."""
    tile = locate_row(extent)
    work, blocks = (
        work_of(scratch, tile, SHAPE),
        tile.part * SHAPE.blocks + tl.arange(0, SHAPE.blocks),
    )
    logits, lanes = read_columns(x, where, tile, columns_of(blocks)), tl.arange(0, BLOCK)[None, :]
    # The maximum passes over NaN, and the sum does not.
    largest, exists = tl.max(logits, 1), blocks < work.blocks
    first = tl.min(tl.where(logits == largest[:, None], lanes, BLOCK), 1)
    masses = exp_shifted(logits, largest[:, None], scale_of(temperature, tile))
    tl.store(work.rests + blocks, tl.sum(tl.where(lanes == first[:, None], 0.0, masses), 1), exists)
    tl.store(work.maxima + blocks, key_of(largest, blocks * BLOCK + first), exists)
    if CLEARS:
        tl.store(work.unlisted + blocks, 0.0, exists)
        tl.store(work.listed + blocks, 0, exists)
        if tile.part == 0:
            tl.store(work.integers + tl.arange(0, _HEADER), 0)
        if tile.part < 2 * SHAPE.copies:
            tl.store(work.histogram + tile.part * BINS + tl.arange(0, BINS), 0)


def start_summaries(
    recorder: Recorder, axis: int, rows: tuple[Buffer, ...], work: Buffer, clears: bool, copies: int
) -> None:
    """`rows` are the `row_operands`. One warp a program keeps each reduction inside that warp."""
    blocks = count_blocks(rows[0], axis)
    each = 2 if blocks == 2 else 4
    parts = max(-(-blocks // each), 2 * copies)
    tiles = Tiling(Shape(1, each, 0, copies), 1, rows[0].shape[axis], parts)
    recorder.start(summarise, tiles, axis, *rows, work, flags=(clears,))


def one_program_a_row(x: Buffer, axis: int, copies: int = 0, parts: int = 1) -> Tiling:
    blocks = min(triton.next_power_of_2(count_blocks(x, axis)), 8)
    shape = Shape(1, blocks, min(blocks * stream.BLOCK, 512), copies)
    return Tiling(shape, blocks, x.shape[axis], parts)


@triton.jit
def largest_key(work: Work, SHAPE: tl.constexpr) -> Values:
    top, start = tl.full((SHAPE.keys,), NO_KEY, tl.int64), tl.full((), 0, tl.int32)
    while start < work.blocks:
        top = tl.maximum(top, load_keys(work.maxima, work.blocks, start, SHAPE.keys))
        start += SHAPE.keys
    return tl.max(top, 0)


@triton.jit
def whole_masses(work: Work, blocks: Values, top: Values, scale: Values) -> Values:
    """Each block's mass before any filter, less the 1 of the row's first maximum, `top`."""
    maxima = tl.load(work.maxima + blocks, blocks < work.blocks, NO_KEY)
    largest = exp_shifted(logit_of(maxima), logit_of(top), scale)
    rests = tl.load(work.rests + blocks, blocks < work.blocks, 0.0)
    return largest * rests + tl.where(maxima == top, 0.0, largest)


@triton.jit
def summarise_row(work: Work, scale: Values, SHAPE: tl.constexpr) -> tuple[Values, Values]:
    """The row's largest key, and sum(exp(z)) - 1. Both are NaN if a logit or the scale is."""
    top, start = largest_key(work, SHAPE), tl.full((), 0, tl.int32)
    masses = tl.full((SHAPE.keys,), 0, tl.float32)
    while start < work.blocks:
        masses += whole_masses(work, start + tl.arange(0, SHAPE.keys), top, scale)
        start += SHAPE.keys
    sum_exp_m1 = tl.where(scale == scale, tl.sum(masses, 0), scale)
    return tl.where(sum_exp_m1 == sum_exp_m1, top, NAN_KEY), sum_exp_m1


@triton.jit
def append(pointer: Values, count: Values, values: Values, chosen: Values) -> Values:
    """Add the `chosen` values to a list, and return its new length."""
    ones = chosen.to(tl.int32)
    tl.store(pointer + count + (tl.cumsum(ones, 0) - 1), values, chosen)
    return count + tl.sum(ones, 0)


@triton.jit
def as_listed(pointer: Values, count: Values, SHAPE: tl.constexpr) -> tl.tuple:
    """A list of keys as `split` takes it."""
    return load_keys(pointer, count, 0, SHAPE.keys), pointer, count


@triton.jit
def list_candidates(
    x: Operand, where: Operand, tile: Tile, work: Work, k: Values, least: Values, top: Values,
    SHAPE: tl.constexpr,
) -> Values:  # fmt: skip
    """List keys from `least` up that include the `k` largest, or all for k = 0. Return how many.

    The kth largest key is at least the kth largest of the blocks' maxima, so k blocks hold them.
    """
    highest = tl.where((k > 0) & (k <= work.blocks), top, least)
    least = bisect(as_listed(work.maxima, work.blocks, SHAPE), None, k, least, highest)
    blocks, start = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    while start < work.blocks:
        maxima = load_keys(work.maxima, work.blocks, start, SHAPE.keys)
        blocks = append(work.chosen, blocks, maxima, maxima >= least)
        start += SHAPE.keys
    tl.debug_barrier()
    count, start = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    while start < blocks:
        at = tl.arange(0, SHAPE.blocks * BLOCK)
        place = start + at // BLOCK
        block = column_of(tl.load(work.chosen + place, place < blocks, 0)) // BLOCK
        columns = tl.where(place < blocks, block, work.blocks) * BLOCK + at % BLOCK
        keys = key_of(read_columns(x, where, tile, columns), columns)
        count = append(work.keys, count, keys, (keys >= least) & (columns < tile.length))
        start += SHAPE.blocks
    tl.debug_barrier()
    return count
