"""The definition of a draw, and so of the random stream.

Each candidate gets an exponential waiting time, and the largest mass / wait wins. That race is run
among blocks, then inside the winning block. Unlike a search in a cumulative sum, it is not moved by
rounding in the masses, and so picks the same entry on every backend.
"""

import math
from typing import TYPE_CHECKING

from .._types import Array, PerRow, Rows, Stream
from .shift import shift, split_temperature
from .threefry import unsigned_shift

if TYPE_CHECKING:
    from .._backends.base import Backend

BLOCK = 256
NO_DRAW = -(2**31)
_WAITS_AT_ONCE = 2**20


def draw(rows: Rows, keep: Array, stream: Stream, count: int, row_numbers: Array = None) -> Array:
    """`row_numbers` places the rows in a larger batch, if they are a block of one."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    temperature = rows.temperature
    if temperature is not None and not isinstance(temperature, float):
        temperature = backend.stop_gradient(temperature)
    rows = rows._replace(x=backend.stop_gradient(rows.x), temperature=temperature)
    shifted, peak = shift(rows)
    batch = tuple(peak.shape[:axis]) + tuple(peak.shape[axis + 1 :])
    row_count, index = math.prod(batch), backend.index_dtype(peak)

    def column(value: PerRow) -> Array:
        if isinstance(value, int):
            value = backend.scalar(value, xp.int32, peak)
        return xp.reshape(xp.broadcast_to(value, peak.shape), (row_count, 1))

    masses = xp.exp(shifted) if keep is None else xp.where(keep, xp.exp(shifted), 0.0)
    masses = xp.reshape(backend.move_axis(masses, axis, -1), (row_count, masses.shape[axis]))
    blocks = in_blocks(backend, masses)
    totals = xp.sum(blocks, axis=-1)
    block_count, width = blocks.shape[1], blocks.shape[2]
    blocks = xp.reshape(blocks, (row_count * block_count, width))
    row = backend.arange(row_count, index, peak)[:, None]
    key = backend.threefry(*[column(word) for word in (*stream.seed, *stream.step)])
    number = row if row_numbers is None else column(row_numbers)
    row_word = column(0) if stream.seed_per_row else xp.astype(number, xp.int32)

    def draw_numbered(numbers: Array) -> Array:
        draw_key = backend.threefry(*key, row_word, numbers[None, :])
        if block_count == 1:
            return _race(backend, blocks[:, None, :], draw_key, 1)
        block = _race(backend, totals[:, None, :], draw_key, 0)
        inside = xp.take(blocks, xp.reshape(row * block_count + block, (-1,)), axis=0)
        return block * BLOCK + _race(
            backend, xp.reshape(inside, (*block.shape, width)), draw_key, 1
        )

    numbers = backend.arange(count, xp.int32, peak)
    if count == 1:
        drawn = draw_numbered(numbers)
    else:
        at_once = max(1, _WAITS_AT_ONCE // max(1, row_count * (block_count + width)))
        drawn = backend.in_pieces(draw_numbered, numbers, at_once)

    if temperature is not None:
        cold, _ = split_temperature(rows, peak.dtype)
        if backend.may_hold(cold):
            drawn = xp.where(column(cold), xp.argmax(masses, axis=-1, keepdims=True), drawn)
    drawable = (xp.sum(totals, axis=-1, keepdims=True) > 0) & ~xp.isnan(column(peak))
    return xp.reshape(xp.where(drawable, xp.astype(drawn, index), NO_DRAW), (*batch, count))


def in_blocks(backend: "Backend", values: Array) -> Array:
    """Split the last axis into blocks, padding with zeros. A short row is one short block."""
    xp, batch, length = backend.xp, tuple(values.shape[:-1]), values.shape[-1]
    if length <= BLOCK:
        return values[..., None, :]
    count = (length + BLOCK - 1) // BLOCK
    padding = xp.zeros_like(values[..., : count * BLOCK - length])
    return xp.reshape(xp.concat([values, padding], axis=-1), (*batch, count, BLOCK))


def _race(backend: "Backend", masses: Array, key: tuple[Array, Array], level: int) -> Array:
    xp = backend.xp
    positions = backend.arange(masses.shape[-1], xp.int32, masses)[None, None, :]
    levels = xp.full_like(positions, level)
    high, low = backend.threefry(key[0][..., None], key[1][..., None], positions, levels)
    # Winners have waits near 0, where floats are dense, so 62 bits give rare entries their rate.
    coarse, fine = (xp.astype(unsigned_shift(word, 1), xp.float32) for word in (high, low))
    uniform = coarse * 2.0**-31 + (fine + 0.5) * 2.0**-62
    waits = -xp.log1p(-xp.where(uniform < 1, uniform, 1 - 2.0**-24))
    return xp.argmax(masses / xp.astype(waits, masses.dtype, copy=False), axis=-1)
