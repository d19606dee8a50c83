"""How an array's rows are shared among programs and threads.

A program holds a few rows as a run of equal *chunks*, and each thread loads one vector of each
chunk. So a row is padded to a whole chunk and not to a power of two, and the chunk's width decides
how many threads share the row: the fewer, the less often its per-row steps are repeated.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .recorder import Buffer

VECTOR_BYTES, VECTOR_ENTRIES = 16, 8
_WARP, _BLOCK, LARGEST_BLOCK = 32, 128, 512  # In threads.
_CARD = 2**17  # About how many threads keep a large card busy.
_REGISTERS, _MOST_REGISTERS = 65_536, 128  # Of a program, and of a thread.
_SECTOR_BYTES = 32
_SMALLEST_TILE = 1024
_MOST_CHUNKS = 32  # They are unrolled.
_LOAD, _EDGES = 0.2, 3  # What a load, and a peeled row's two ends, cost a thread in entries.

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
    loops: int = 0
    """For a kernel that reads a longer row twice, in one program: the entries for each thread."""
    crowded: bool = False
    """Given no limit on its registers, the assembler spills a few to reach a round number."""
    interleaved: int = 0
    """Takes the place of `held` in a large call whose rows interleave."""


SOFTMAX = Reach(32, 6, 1.8, 16_384, loops=64)
SOFTMAX_GRAD = Reach(20, 4, 1.6, 8192, loops=64, crowded=True)
REDUCE = Reach(64, 15, 1.5, 16_384, interleaved=56)
REDUCE_MORE = Reach(32, 10, 1.5, 4096)  # With a mask or smoothing.
REDUCE_MOST = Reach(20, 8, 1.5, 4096)  # With targets or class weights.
ENTRYWISE = Reach(24, 7, 1.8, 3072)
PICK = Reach(64, 30, 1.6, 4096, interleaved=75)
PICK_GRAD = Reach(48, 25, 1.8, 8192, crowded=True)
BINARY = Reach(32, 6, 1.3, 4096)
WEIGHTED = Reach(40, 9, 1.3, 16_384)
KL = Reach(20, 5, 1.1, 255, loops=128, crowded=True)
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
    registers: int | None = None
    """The most that a thread may use."""


def for_rows(axis: int, reach: Reach, x: "Buffer", *others: "Buffer | None") -> Tiling:
    """`others` are the kernel's other arrays that have a value for each entry."""
    tiles = _choose(axis, reach, [x, *(other for other in others if other is not None)])
    registers = min(_MOST_REGISTERS, _REGISTERS // (tiles.warps * _WARP))
    return tiles._replace(registers=registers) if reach.crowded else tiles


def _choose(axis: int, reach: Reach, arrays: list["Buffer"]) -> Tiling:
    x = arrays[0]
    length, small = x.shape[axis], x.size <= SMALL_CALL
    inner = [step for at, step in enumerate(x.strides) if at != axis and x.shape[at] > 1][-1:]
    if inner and 0 < abs(inner[0]) < abs(x.strides[axis]):
        reach = reach._replace(held=16 if small else reach.interleaved or reach.held)
        return _side_by_side(length, abs(x.strides[axis] // inner[0]), reach)
    if small and not WIDEST < length <= reach.whole:
        return plain(length)
    vectors = _vectors(axis, arrays)
    if length <= reach.whole:
        return _whole(length, vectors, x.itemsize, reach)

    if reach.loops and x.size // length >= LOOP_ROWS and length <= LOOP_LENGTH:
        return _looping(length, vectors, min(max(x.size // _CARD, 16), reach.loops))
    vector, peels = vectors[0]
    body, width, most = length - length % vector, _BLOCK * vector, min(reach.held, 32) // vector
    chunks = min(
        range(most, most // 2, -1),
        key=lambda count: cdiv(body, count * width) * (count * vector + reach.overhead),
    )
    shape = TileShape(1, width, chunks, vector, peels=peels)
    return Tiling(shape, _BLOCK // _WARP, length, cdiv(body, chunks * width))


def plain(length: int, longest: int = 2**63) -> Tiling:
    """One chunk, whose width is a power of two."""
    width = min(next_power_of_2(length), _power_below(longest), WIDEST)
    rows = max(1, _SMALLEST_TILE // max(width, VECTOR_ENTRIES))
    warps = max(rows * width // (_WARP * VECTOR_ENTRIES), 1)
    return Tiling(TileShape(rows, width), warps, length, cdiv(length, width))


def _vectors(axis: int, arrays: list["Buffer"]) -> list[tuple[int, bool]]:
    """Each size of vector that the rows allow, the widest first, and whether it needs peeling."""
    x, found = arrays[0], []
    vector = min(VECTOR_BYTES // max(array.itemsize for array in arrays), VECTOR_ENTRIES)
    while vector > 1 and _is_dense(x, axis):
        # Peeling needs the rows of all the arrays to start equally far from an aligned address.
        skews = {tuple(step % vector for step in _steps(array, axis)) for array in arrays}
        alike = len(skews) == 1 and all(_is_dense(array, axis) for array in arrays)
        if math.gcd(vector, x.shape[axis], *_steps(x, axis)) == vector:
            found.append((vector, False))
        elif alike and 32 < x.shape[axis] < 2**30:
            found.append((vector, True))
        vector //= 2
    return found or [(1, False)]


def _whole(length: int, vectors: list[tuple[int, bool]], itemsize: int, reach: Reach) -> Tiling:
    """The widest vector and most threads a row that the slack pays for, or else the cheapest."""
    costs = {}
    for vector, peels in vectors:
        body = length - length % vector
        fewest = next_power_of_2(cdiv(body, min(reach.held // vector, _MOST_CHUNKS) * vector))
        # Warps meet through shared memory, so use as few as can hold the row.
        lanes = max(fewest, _WARP)
        while lanes >= max(fewest, (2 * vector - 2) * peels):
            chunks = cdiv(body, lanes * vector)
            each = chunks * (vector + _LOAD) + reach.overhead + _EDGES * peels
            # Up to a sector, more threads also mean fewer requests to memory.
            slack = reach.slack * (1.3 if lanes * vector * itemsize < _SECTOR_BYTES else 1)
            cost = lanes * each / length
            costs[vector, peels, lanes, chunks] = cost if cost > slack else 0
            lanes //= 2
    vector, peels, lanes, chunks = min(costs, key=costs.__getitem__)
    threads = max(lanes, _BLOCK if length >= 8 * lanes else 2 * _BLOCK)
    full = max(length - (2 * vector - 2) * peels, 0) // (lanes * vector)
    full = min(full, chunks - 1)  # A masked last chunk lets neighbouring lengths share the code.
    shape = TileShape(threads // lanes, lanes * vector, chunks, vector, full, peels)
    return Tiling(shape, threads // _WARP, length, 1)


def _looping(length: int, vectors: list[tuple[int, bool]], each: int) -> Tiling:
    """A thread takes at least `each` entries, 16 at a turn."""
    lanes = min(max(_power_below(length // each), 2), 2 * LARGEST_BLOCK)
    vector, peels = next((v, p) for v, p in [*vectors, (1, False)] if lanes >= (2 * v - 2) * p)
    threads = max(lanes, _BLOCK)
    shape = TileShape(threads // lanes, lanes * vector, 16 // vector, vector, 0, peels, True)
    return Tiling(shape, threads // _WARP, length, 1)


def _side_by_side(length: int, beside: int, reach: Reach) -> Tiling:
    """Where `beside` rows interleave in memory, neighbouring threads take neighbouring rows."""
    rows, held = min(next_power_of_2(beside), _WARP), reach.held
    width = min(next_power_of_2(cdiv(length, held)), LARGEST_BLOCK // max(rows, 2))
    rows = min(rows, LARGEST_BLOCK // 2 // width)  # More would meet in too much shared memory.
    width = max(width, min(_BLOCK // next_power_of_2(beside), _power_below(length)))
    parts = cdiv(length, held * width)
    chunks = cdiv(length, parts * width)
    # A thread takes several rows of few classes, as one vector, if its per-row steps are few.
    each = min(max(1, VECTOR_ENTRIES // next_power_of_2(chunks)), 4 if reach.overhead < 20 else 1)
    threads = max(rows * width, _BLOCK // 2 if each == 4 else _BLOCK)
    shape = TileShape(threads // width * each, width, chunks, full=(chunks - 1) * (parts == 1))
    return Tiling(shape, threads // _WARP, length, cdiv(length, chunks * width))


def _is_dense(array: "Buffer", axis: int) -> bool:
    return array.aligned and array.strides[axis] == 1 and array.shape[axis] > 1


def _steps(array: "Buffer", axis: int) -> list[int]:
    """The strides of the batch axes."""
    pairs = enumerate(zip(array.shape, array.strides, strict=True))
    return [step * (size > 1) for at, (size, step) in pairs if at != axis]


def cdiv(number: int, divisor: int) -> int:
    """Triton's own, like its `next_power_of_2`, is wrapped for kernels and slow on the host."""
    return -(-number // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
