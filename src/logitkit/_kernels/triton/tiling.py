"""How an array's rows are shared among programs and threads.

A program holds a few rows as a run of equal *chunks*, and each thread loads one vector of each
chunk. So a row is padded to a whole chunk and not to a power of two, and the chunk's width decides
how many threads share the row: the fewer, the less often its per-row steps are repeated.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from triton import cdiv, next_power_of_2

if TYPE_CHECKING:
    from .recorder import Buffer

VECTOR_BYTES, VECTOR_ENTRIES = 16, 8
_WARP, _BLOCK, LARGEST_BLOCK = 32, 128, 512  # In threads.
_SECTOR_BYTES = 32
_SMALLEST_TILE = 1024
_MOST_CHUNKS = 32  # They are unrolled.
_EDGES = 3  # What a peeled row's two ends cost a thread, in entries.

SMALL_CALL = 2**20
"""Up to this many entries a kernel takes less time than its launch, so it gets a plain tile that
many lengths share, and is compiled less often."""

WIDEST = 4096
"""The width of the largest plain tile."""

LOOP_ROWS, LOOP_LENGTH = 128, 2**19
"""A program may loop over a long row if there are rows for the whole card, and the row is short
enough to be read again from the L2 cache."""


class Reach(NamedTuple):
    """What suits a kernel. `python -m benchmarks estimate` shows the effect of a change."""

    held: int
    """The most entries that a thread has registers for."""
    overhead: float
    """A thread's instructions for each row, over those for each entry."""
    slack: float
    """How many times its entries' instructions a row can take, and still wait on memory."""
    whole: int
    """The longest row that a program holds at once."""
    loops: bool = False
    """The kernel reads a longer row twice, which is best done by one program."""


SOFTMAX = Reach(32, 6, 1.8, 16_384, loops=True)
SOFTMAX_GRAD = Reach(24, 4, 1.6, 8192, loops=True)
REDUCE = Reach(48, 11, 1.5, 16_384)
ENTRYWISE = Reach(24, 7, 1.8, 3072)
KL = Reach(12, 5, 1.1, 384, loops=True)
KL_GRAD = Reach(16, 3, 1.6, 2048)


class TileShape(NamedTuple):
    """What a kernel is compiled for. The first two are the shape of a chunk."""

    rows: int
    width: int
    chunks: int = 1
    vector: int = 1
    """How many neighbours in a chunk one thread holds."""
    full: int = 0
    """How many of the chunks lie inside every row, and need no mask."""
    peels: bool = False
    """The chunks cover a row's aligned body, and one more takes the few entries on either side."""
    loops: bool = False
    """The chunks move along the row until it ends."""


class Tiling(NamedTuple):
    shape: tuple[Any, ...]
    warps: int
    length: int
    parts: int
    """How many programs share a row."""


def for_rows(axis: int, reach: Reach, x: "Buffer", *others: "Buffer | None") -> Tiling:
    """`others` are the kernel's other arrays that have a value for each entry."""
    length, entries = x.shape[axis], math.prod(x.shape)
    inner = [step for at, step in enumerate(x.strides) if at != axis and x.shape[at] > 1][-1:]
    if inner and 0 < abs(inner[0]) < abs(x.strides[axis]):
        return _side_by_side(length, abs(x.strides[axis] // inner[0]), reach)
    if entries <= SMALL_CALL:
        return plain(length, reach.whole)

    arrays = [x, *(other for other in others if other is not None)]
    widest = min(VECTOR_BYTES // max(array.itemsize for array in arrays), VECTOR_ENTRIES)
    vector = math.gcd(widest, length, *_steps(x, axis)) if _is_dense(x, axis) else 1
    peels = (
        vector < widest
        and 512 < length < 2**30
        and all(_is_dense(array, axis) for array in arrays)
        and len({tuple(step % widest for step in _steps(array, axis)) for array in arrays}) == 1
    )
    vector = widest if peels else vector
    if length <= reach.whole:
        return _whole(length, vector, x.itemsize, peels, reach)
    if reach.loops and entries // length >= LOOP_ROWS and length <= LOOP_LENGTH:
        threads = min(max(_power_below(length // 64), _WARP), 2 * LARGEST_BLOCK)
        chunks = 16 // vector
        shape = TileShape(1, threads * vector, chunks, vector, peels=peels, loops=True)
        return Tiling(shape, threads // _WARP, length, 1)
    body = length - length % vector
    width, most = _BLOCK * vector, min(reach.held, 32) // vector
    chunks = min(
        range(most, most // 2, -1), key=lambda n: cdiv(body, n * width) * _cost(n * vector, reach)
    )
    shape = TileShape(1, width, chunks, vector, peels=peels)
    return Tiling(shape, _BLOCK // _WARP, length, cdiv(body, chunks * width))


def plain(length: int, longest: int = 2**63) -> Tiling:
    """One chunk, whose width is a power of two."""
    width = min(next_power_of_2(length), _power_below(longest), WIDEST)
    rows = max(1, _SMALLEST_TILE // max(width, VECTOR_ENTRIES))
    warps = max(rows * width // (_WARP * VECTOR_ENTRIES), 1)
    return Tiling(TileShape(rows, width), warps, length, cdiv(length, width))


def _whole(length: int, widest: int, itemsize: int, peels: bool, reach: Reach) -> Tiling:
    """The widest vector and most threads a row that the slack pays for, or else the cheapest."""
    costs = {}
    for vector in (widest, widest // 2) if widest > 2 else (widest,):
        body, least = length - length % vector, 2 * vector if peels else 1
        fitting = next_power_of_2(cdiv(body, min(reach.held // vector, _MOST_CHUNKS) * vector))
        # Warps meet through shared memory, so use as few as can hold the row.
        lanes = max(fitting, _WARP)
        while lanes >= max(fitting, least):
            chunks = cdiv(body, lanes * vector)
            cost = lanes * (_cost(chunks * vector, reach) + _EDGES * peels) / length
            # Up to a sector, more threads also mean fewer requests to memory.
            slack = reach.slack * (1.4 if lanes * vector * itemsize < _SECTOR_BYTES else 1)
            costs[vector, lanes, chunks] = cost if cost > slack else 0
            lanes //= 2
    vector, lanes, chunks = min(costs, key=costs.__getitem__)
    threads = max(lanes, _BLOCK if length >= 8 * lanes else 2 * _BLOCK)
    full = max(chunks - 1 - peels, 0)
    shape = TileShape(threads // lanes, lanes * vector, chunks, vector, full, peels)
    return Tiling(shape, threads // _WARP, length, 1)


def _side_by_side(length: int, beside: int, reach: Reach) -> Tiling:
    """Where `beside` rows interleave in memory, neighbouring threads take neighbouring rows."""
    rows = min(next_power_of_2(beside), _WARP)
    held = min(reach.held, _MOST_CHUNKS)
    width = min(next_power_of_2(cdiv(length, held)), LARGEST_BLOCK // rows)
    width = max(width, min(_BLOCK // next_power_of_2(beside), _power_below(length)))
    parts = cdiv(length, held * width)
    chunks = cdiv(length, parts * width)
    # A thread takes several rows of few classes, as one vector.
    each = min(max(1, VECTOR_ENTRIES // next_power_of_2(chunks)), 4)
    threads = max(rows * width, _BLOCK // 2 if each == 4 else _BLOCK)
    rows = threads // width * each
    shape = TileShape(rows, width, chunks, full=chunks - 1 if parts == 1 else 0)
    return Tiling(shape, threads // _WARP, length, cdiv(length, chunks * width))


def _cost(entries: int, reach: Reach) -> float:
    return entries + reach.overhead


def _is_dense(array: "Buffer", axis: int) -> bool:
    return array.aligned and array.strides[axis] == 1


def _steps(array: "Buffer", axis: int) -> list[int]:
    """The strides of the batch axes."""
    pairs = enumerate(zip(array.shape, array.strides, strict=True))
    return [step * (size > 1) for at, (size, step) in pairs if at != axis]


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
