"""The shape of the piece of an array that one program holds."""

from typing import TYPE_CHECKING, NamedTuple

from triton import next_power_of_2

from ..._definitions.sampling import BLOCK

if TYPE_CHECKING:
    from .recorder import Buffer

_WARP, _MOST_WARPS = 32, 32
_VECTOR = 8
_SMALLEST_TILE = 1024
_ROWS_SIDE_BY_SIDE = 32
# To change between a layout along the rows and one across them, Triton may pass a whole tile
# through shared memory. This many float32 take 64 KB, and the smallest card has 99. A tile of one
# row has only layouts along it, which change a stretch at a time.
_LARGEST_OF_SEVERAL_ROWS = 16_384


class Reach(NamedTuple):
    """How many entries a kernel holds: of whole rows, of a part of longer ones, and a thread."""

    whole: int
    part: int
    thread: int


# SOFTMAX, REDUCE and ENTRYWISE are near the best of a sweep on an H100, on aligned rows.
SOFTMAX = Reach(32_768, 4096, 32)
SOFTMAX_GRAD = Reach(16_384, 4096, 16)
REDUCE = Reach(8192, 4096, 32)
ENTRYWISE = Reach(2048, 2048, 16)
TOTAL = Reach(32_768, 4096, 32)
KL = Reach(8192, 4096, 16)
KEEP_MASK = Reach(16_384, 16_384, 16)


class Tiling(NamedTuple):
    shape: tuple[int, int, int]
    """Rows, entries of each, and how many terms the first step of a sum adds."""
    warps: int
    length: int
    parts: int


def _tiled(length: int, rows: int, width: int, thread: int) -> Tiling:
    thread = min(thread, max(_VECTOR, rows * width // _WARP))
    rows = max(rows, _SMALLEST_TILE // width)
    thread = max(thread, rows * width // (_WARP * _MOST_WARPS))
    shape = rows, width, min(width, thread // _VECTOR)
    return Tiling(shape, rows * width // (_WARP * thread), length, -(-length // width))


def for_rows(array: "Buffer", axis: int, reach: Reach, length: int | None = None) -> Tiling:
    """Rows that lie side by side in memory share a tile, so that its reads are contiguous."""
    shape, strides, length, rows = array.shape, array.strides, length or array.shape[axis], 1
    batch = [at for at, size in enumerate(shape) if at != axis and size > 1]
    if batch and 0 < abs(strides[batch[-1]]) < abs(strides[axis]):
        beside = abs(strides[axis]) // abs(strides[batch[-1]])
        rows = min(next_power_of_2(beside), _ROWS_SIDE_BY_SIDE)
    width = max(4, next_power_of_2(length))
    whole = reach.whole if rows == 1 else min(reach.whole, _LARGEST_OF_SEVERAL_ROWS)
    width = width if rows * width <= whole else max(4, reach.part // rows)
    return _tiled(length, rows, width, reach.thread)


def for_blocks(length: int) -> Tiling:
    return _tiled(length, 1, BLOCK, _VECTOR)


def for_draws(length: int) -> Tiling:
    """As wide as the entries of a short row, or the blocks of a vocabulary."""
    width = max(4, next_power_of_2(length)) if length <= BLOCK else 512
    return Tiling((512 // width, width, 1), 4, length, 1)
