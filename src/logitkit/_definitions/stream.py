"""The random stream: Gumbel-max sampling with Threefry bits, as docs/sampling.md defines it.

Each candidate gets an exponential variate E, and the largest mass / E wins. That is the largest
log(mass) + Gumbel noise. It is done among a row's blocks, and then inside the winning block. Unlike
a search in a cumulative sum, it is not moved by rounding in the masses, so every backend picks the
same entry.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from .._core.dtypes import cast
from .._core.protocols import Backend
from .._core.types import Array, Arrays
from .threefry import unsigned_shift

BLOCK = 256
_VARIATES_AT_ONCE = 2**20


class Words(NamedTuple):
    """A 64-bit number as two int32, since some libraries have no wider integer."""

    low: Any
    high: Any


Seed: TypeAlias = int | Array | Words
"""Any form of a seed or a step: one number, or one for each row."""


def as_words(backend: Backend, values: Seed) -> Words:
    if isinstance(values, Words):
        return values
    if isinstance(values, int):
        low, high = values % 2**32, values // 2**32
        return Words((low + 2**31) % 2**32 - 2**31, (high + 2**31) % 2**32 - 2**31)
    xp = backend.xp
    low = xp.astype(values, xp.int32)
    if values.dtype not in (xp.int64, xp.uint64):
        return Words(low, xp.zeros_like(low))
    high = xp.bitwise_right_shift(xp.astype(values, xp.int64), 32)
    return Words(low, xp.astype(high, xp.int32))


def categorical(
    backend: Backend, masses: Array, step_key: tuple[Array, Array], row_numbers: Array, count: int
) -> Array:
    """`count` draws from each row of a matrix of masses. The words have shape (rows, 1)."""
    xp, blocks = backend.xp, in_blocks(backend, masses)
    (row_count, block_count, width), totals = blocks.shape, xp.sum(blocks, axis=-1)
    blocks = xp.reshape(blocks, (row_count * block_count, width))
    first_block = backend.arange(row_count, backend.dtypes.index(masses), masses) * block_count

    def draw_some(_: None, part: Arrays) -> tuple[None, Arrays]:
        key = backend.threefry(*step_key, row_numbers, part["numbers"][None, :])
        if block_count == 1:
            drawn = _gumbel_max(backend, blocks[:, None, :], key, 1)
        else:
            block = _gumbel_max(backend, totals[:, None, :], key, 0)
            inside = xp.take(blocks, xp.reshape(first_block[:, None] + block, (-1,)), axis=0)
            inside = xp.reshape(inside, (*block.shape, width))
            drawn = block * BLOCK + _gumbel_max(backend, inside, key, 1)
        return None, {"drawn": xp.permute_dims(drawn, (1, 0))}

    numbers = {"numbers": backend.arange(count, xp.int32, masses)}
    if count == 1:
        _, joined = draw_some(None, numbers)
    else:
        at_once = max(1, _VARIATES_AT_ONCE // max(1, row_count * (block_count + width)))
        _, joined = backend.scan(draw_some, None, numbers, at_once)
    return xp.permute_dims(joined["drawn"], (1, 0))


def _gumbel_max(backend: Backend, masses: Array, key: tuple[Array, Array], level: int) -> Array:
    xp = backend.xp
    positions = backend.arange(masses.shape[-1], xp.int32, masses)[None, None, :]
    levels = xp.full_like(positions, level)
    high, low = backend.threefry(key[0][..., None], key[1][..., None], positions, levels)
    # A rare entry wins only with a variate near 0. With 62 bits, variates get that small as often
    # as they should.
    coarse, fine = (xp.astype(unsigned_shift(word, 1), xp.float32) for word in (high, low))
    uniform = coarse * 2.0**-31 + (fine + 0.5) * 2.0**-62
    exponentials = -xp.log1p(-xp.where(uniform < 1, uniform, 1 - 2.0**-24))
    return xp.argmax(masses / cast(backend, exponentials, masses.dtype), axis=-1)


def in_blocks(backend: Backend, values: Array) -> Array:
    """Split the last axis into blocks, padding with zeros. A short row is one short block."""
    xp, batch, length = backend.xp, tuple(values.shape[:-1]), values.shape[-1]
    if length <= BLOCK:
        return values[..., None, :]
    count = (length + BLOCK - 1) // BLOCK
    padding = xp.zeros_like(values[..., : count * BLOCK - length])
    return xp.reshape(xp.concat([values, padding], axis=-1), (*batch, count, BLOCK))
