"""Read an array of any size a tile at a time, so that no copy of it is ever held.

A *block* is a range on each batch axis, a *stretch* a range of classes, and a tile is both.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .host import Floats, to_logits

TILE_ENTRIES = 2**18
Block = tuple[range, ...]


def blocks(batch: tuple[int, ...], classes: int) -> Iterator[Block]:
    """Cover the batch shape with blocks in C order. A reshape could copy the whole input."""
    most_rows = max(1, TILE_ENTRIES // classes)
    spans: list[list[range]] = []
    for size in reversed(batch):
        step = min(size, most_rows)
        spans.insert(0, [range(size)[start : start + step] for start in range(0, size, step)])
        most_rows //= step
    return itertools.product(*spans)


def stretches(classes: int) -> list[range]:
    """Split a row that is longer than a tile."""
    return [range(classes)[i : i + TILE_ENTRIES] for i in range(0, classes, TILE_ENTRIES)]


def slices(spans: Block) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in spans)


def read(x: Any, axis: int, block: Block, stretch: range, bits: bool = False) -> Floats:
    """Return a tile of `x` as a float64 matrix. With `bits`, 16-bit integers are bfloat16."""
    box = to_logits(x[slices((*block[:axis], stretch, *block[axis:]))], bits)
    return np.moveaxis(box, axis, -1).reshape(-1, len(stretch))


def one_a_row(values: NDArray[Any], argument: str, batch: tuple[int, ...], axis: int) -> Any:
    """Broadcast to the batch shape, so that a block can slice it."""
    shape = values.shape
    if values.ndim == len(batch) + 1 and shape[axis] == 1:
        values = values.squeeze(axis)
    # A lower rank is refused, so that a value for each sequence never lands on the positions.
    if values.ndim != len(batch) or any(
        size not in (1, wanted) for size, wanted in zip(values.shape, batch, strict=True)
    ):
        raise ValueError(f"{argument} has shape {shape}, but it must have one value a row: {batch}")
    return np.broadcast_to(values, batch)
