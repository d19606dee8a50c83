"""Adding up what the parts of long rows found."""

from typing import Any

import triton
import triton.language as tl

from . import tiling
from .recorder import Recorder, Slots
from .tiles import Operand, Tile, locate, put, read, reduce_sum


@triton.jit
def _add(terms: Operand, sums: Operand, tile: Tile, SHAPE: tl.constexpr) -> None:
    if terms is not None:
        put(sums, tile, reduce_sum(read(terms, tile, 0.0), SHAPE), tile.part)


@triton.jit
def add_parts(
    extent: tl.tuple, first: Operand, second: Operand, third: Operand,
    first_sums: Operand, second_sums: Operand, third_sums: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    _add(first, first_sums, tile, SHAPE)
    _add(second, second_sums, tile, SHAPE)
    _add(third, third_sums, tile, SHAPE)


def added(
    recorder: Recorder, terms: list[Any], axis: int, longest: int, into: list[Any] | None = None
) -> list[Any]:
    """Add up to three arrays along `axis`, until they are no longer than `longest`."""
    while terms[0].shape[axis] > longest:
        tiles = tiling.for_rows(terms[0], axis, tiling.REDUCE)
        if into is not None and tiles.parts == 1:
            sums = into
        else:
            sums = [a and recorder.per_row(a, axis, tiles.parts) for a in terms]
        recorder.start(add_parts, tiles, axis, *terms, *sums)
        terms = sums
    return terms


def start_gradient(
    recorder: Recorder, kernel: Any, tiles: tiling.Tiling, axis: int, slots: Slots, *operands: Any,
    flags: tuple[Any, ...] = (),
) -> None:  # fmt: skip
    """Start a kernel whose last operand takes each part's share of `grad_temperature`."""
    parts = total = slots.get("grad_temperature")
    if total is not None and tiles.parts > 1:
        parts = recorder.per_row(total, axis, tiles.parts)
    recorder.start(kernel, tiles, axis, *operands, parts, flags=flags)
    if parts is not total:
        added(recorder, [parts, None, None], axis, 1, [total, None, None])
