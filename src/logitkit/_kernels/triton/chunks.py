"""Running an entrywise step over the chunks of a program's rows: see `tiling.py`.

A step is `STEP(chunk, *given)`, and returns a tuple of values in the chunk's shape. It loads what
it needs, and the compiler merges the loads of successive passes, so a row that a program holds
whole is still read once.

Values have three axes: rows, the threads that share a row, and each thread's vector. Triton then
keeps each value in the thread that loaded it, where a reshape sends it through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import Operand, Tile, Values, locate, rounded_for, row_offset


class Span(NamedTuple):
    """The stretch of its rows that a program's chunks cover."""

    tile: Tile
    first: Values
    size: Values


class Chunk(NamedTuple):
    """Its columns are `first + offset + lanes`, kept apart so that one address serves them all."""

    tile: Tile
    first: Values
    offset: Values
    lanes: Values
    exists: Values
    PADDED: tl.constexpr  # Whether a row that exists may end before the chunk does.
    ALIGNED: tl.constexpr  # A power of two that divides the position of `first` in memory.
    EVICTION: tl.constexpr


@triton.jit
def locate_span(extent: tl.tuple, x: Operand, SHAPE: tl.constexpr) -> Span:
    sizes, length, outer, part, rows, columns, has_row, has_entry = locate(extent, SHAPE)
    tile = Tile(
        sizes, length, outer, part, rows[:, :, None], columns, has_row[:, :, None], has_entry
    )
    first, size = tile.part.to(tl.int64) * (SHAPE.chunks * SHAPE.width), tile.length
    if SHAPE.peels:
        head = -row_offset(x, tile).to(tl.int32) & (SHAPE.vector - 1)
        size = (size - head) // SHAPE.vector * SHAPE.vector - first.to(tl.int32)
        first += head
    else:
        size -= first
    if not SHAPE.loops:
        size = tl.minimum(size, SHAPE.chunks * SHAPE.width)
    return Span(tile, first, size.to(tl.int32))


@triton.jit
def _address(operand: Operand, chunk: Chunk, skip: Values) -> Values:
    start = row_offset(operand, chunk.tile) + (chunk.first + skip) * operand[1]
    if chunk.ALIGNED > 1:  # This changes nothing, but lets the compiler use vectors.
        start = start // chunk.ALIGNED * chunk.ALIGNED
    return (
        operand[0] + start + chunk.lanes * operand[1] + tl.cast(chunk.offset, tl.int64) * operand[1]
    )


@triton.jit
def load(operand: Operand, chunk: Chunk, absent: Values, skip: Values = 0) -> Values:
    """The chunk's entries, or those `skip` columns on, in the array's own dtype."""
    pointers = _address(operand, chunk, skip)
    return tl.load(
        pointers, chunk.exists, absent if chunk.PADDED else None, eviction_policy=chunk.EVICTION
    )


@triton.jit
def is_column(chunk: Chunk, column: Values) -> Values:
    """Where the chunk holds each row's `column`."""
    nearby = tl.minimum(tl.maximum(column - chunk.first, -1), 2**30).to(tl.int32)
    return nearby - chunk.lanes == chunk.offset


@triton.jit
def _store(chunk: Chunk, outputs: tl.tuple, values: tl.tuple) -> None:
    OUTPUTS: tl.constexpr = len([0 for _ in outputs])  # In Triton 3.6, len refuses a None.
    for at in tl.static_range(OUTPUTS):
        if outputs[at] is not None:
            pointers, rounded = (
                _address(outputs[at], chunk, 0),
                rounded_for(outputs[at], values[at]),
            )
            tl.store(pointers, rounded, chunk.exists, eviction_policy=chunk.EVICTION)


@triton.jit
def _threads(SHAPE: tl.constexpr) -> Values:
    return tl.arange(0, SHAPE.width // SHAPE.vector)[None, :, None]


@triton.jit
def for_each_thread(value: Values, SHAPE: tl.constexpr) -> Values:
    return tl.full((SHAPE.rows, SHAPE.width // SHAPE.vector, 1), value, tl.float32)


@triton.jit
def _at_chunk(
    STEP: tl.constexpr, given: tl.tuple, span: Span, start: Values, INDEX: tl.constexpr,
    EVICTION: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    offset = start + INDEX * SHAPE.width
    lanes = _threads(SHAPE) * SHAPE.vector + tl.arange(0, SHAPE.vector)[None, None, :]
    exists = span.tile.has_row
    PADDED: tl.constexpr = SHAPE.full <= INDEX
    if PADDED:
        exists = exists & (lanes < span.size - offset)
    ALIGNED: tl.constexpr = SHAPE.vector if SHAPE.peels else 1
    return STEP(
        Chunk(span.tile, span.first, offset, lanes, exists, PADDED, ALIGNED, EVICTION), *given
    )


@triton.jit
def at_edges(STEP: tl.constexpr, given: tl.tuple, span: Span, SHAPE: tl.constexpr) -> tl.tuple:
    """The step on the entries before and after a row's aligned body, which its first part takes."""
    tile, head = span.tile, span.first.to(tl.int32)
    at = _threads(SHAPE)
    lanes = tl.where(at < head, at, at + (tile.length - head) // SHAPE.vector * SHAPE.vector)
    exists = tile.has_row & (lanes < tl.where(tile.part == 0, tile.length, 0))
    zero = tl.full((), 0, tl.int32)
    return STEP(Chunk(tile, zero.to(tl.int64), zero, lanes, exists, True, 1, ""), *given)


@triton.jit
def _pair(a: Values, b: Values, MAX: tl.constexpr) -> Values:
    return tl.maximum(a, b) if MAX else a + b


@triton.jit
def _combine(a: tl.tuple, b: tl.tuple, MAX: tl.constexpr) -> tl.tuple:
    both = ()
    for at in tl.static_range(len(a)):
        both += (_pair(a[at], b[at], MAX),)
    return both


@triton.jit
def _reduce(values: tl.tuple, AXIS: tl.constexpr, MAX: tl.constexpr) -> tl.tuple:
    reduced = ()
    for at in tl.static_range(len(values)):
        each = values[at]
        if each.shape[AXIS] > 1:
            each = tl.max(each, AXIS, keep_dims=True) if MAX else tl.sum(each, AXIS, True)
        reduced += (each,)
    return reduced


@triton.jit
def one_turn(
    STEP: tl.constexpr, given: tl.tuple, outputs: tl.tuple, span: Span, start: Values,
    MAX: tl.constexpr, EVICTION: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The chunks from `start` on. Returns each thread's own sums or maxima."""
    CHUNKS: tl.constexpr = SHAPE.chunks
    OUTPUTS: tl.constexpr = len([0 for _ in outputs])
    found = ()
    for at in tl.static_range(CHUNKS):
        found += (_at_chunk(STEP, given, span, start, at, EVICTION, SHAPE),)
    # No load may wait for a store, so these come last.
    terms = ()
    for at in tl.static_range(CHUNKS):
        if OUTPUTS > 0:
            _at_chunk(_store, (outputs, found[at]), span, start, at, EVICTION, SHAPE)
        terms += (_reduce(found[at][OUTPUTS:], 2, MAX),)
    # Add in pairs, as a long run of additions would drift.
    for at in tl.static_range(CHUNKS - 1):
        terms += (_combine(terms[2 * at], terms[2 * at + 1], MAX),)
    return terms[2 * CHUNKS - 2]


@triton.jit
def _sweep(
    STEP: tl.constexpr, given: tl.tuple, outputs: tl.tuple, span: Span, MAX: tl.constexpr,
    LAST: tl.constexpr, SHAPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    OUTPUTS: tl.constexpr = len([0 for _ in outputs])
    start = tl.full((), 0, tl.int32)
    if SHAPE.peels:
        edges = at_edges(STEP, given, span, SHAPE)
    if SHAPE.loops:
        tl.static_assert(not MAX)
        found = ()
        for _ in tl.static_range(OUTPUTS, len(_at_chunk(STEP, given, span, 0, 0, "", SHAPE))):
            found += (for_each_thread(0, SHAPE),)
        TURN: tl.constexpr = SHAPE.chunks * SHAPE.width
        EVICTION: tl.constexpr = "evict_first" if LAST else "evict_last"
        while start < span.tile.length:
            # The last pass goes backwards, since the end of the row was cached most recently.
            at = (span.tile.length - 1) // TURN * TURN - start if LAST else start
            turn = one_turn(STEP, given, outputs, span, at, MAX, EVICTION, SHAPE)
            found = _combine(found, turn, MAX)
            start += TURN
    else:
        found = one_turn(STEP, given, outputs, span, start, MAX, "", SHAPE)
    if SHAPE.peels:
        at_edges(_store, (outputs, edges), span, SHAPE)
        found = _combine(found, edges[OUTPUTS:], MAX)
    return _reduce(found, 1, MAX)


@triton.jit
def maxima(STEP: tl.constexpr, given: tl.tuple, span: Span, SHAPE: tl.constexpr) -> tl.tuple:
    """Each row's maximum of each of the step's values. It passes over NaN, and cannot loop."""
    return _sweep(STEP, given, (), span, True, False, SHAPE)


@triton.jit
def sums(STEP: tl.constexpr, given: tl.tuple, span: Span, SHAPE: tl.constexpr) -> tl.tuple:
    """Each row's sum of each of the step's values."""
    return _sweep(STEP, given, (), span, False, False, SHAPE)


@triton.jit
def last_pass(
    STEP: tl.constexpr, given: tl.tuple, outputs: tl.tuple, span: Span, SHAPE: tl.constexpr
) -> tl.tuple:
    """Write the step's first values to `outputs`, and return each row's sums of the others."""
    return _sweep(STEP, given, outputs, span, False, True, SHAPE)
