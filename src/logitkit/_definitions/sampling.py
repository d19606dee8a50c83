"""The draw, and so the random stream.

It is Gumbel-max: each candidate gets an exponential variate E, and the largest mass / E wins, which
is the largest log mass + Gumbel noise. That is done among blocks, then inside the winning block.
Unlike a search in a cumulative sum, it is not moved by rounding in the masses, and so picks the
same entry on every backend.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .._core.alignment import align, along, batch_shape, per_row
from .._core.dtypes import cast
from .._core.errors import first_bad, may_hold, name_row, reject, within
from .._core.operation import FLAG, Operand, Operation, Result
from .._core.protocols import Backend, Rows
from .._core.types import Array, Arrays, Names, PerRow
from .filters import FILTERS, Filters, align_filters, invalidate, kept
from .shift import shift, split_temperature
from .threefry import unsigned_shift

BLOCK = 256
NO_DRAW = -(2**31)
_VARIATES_AT_ONCE = 2**20


class Words(NamedTuple):
    """A 64-bit number as two int32, which every library has."""

    low: Any
    high: Any


def sample(
    rows: Rows, filters: Filters, seed: Words | Array, step: Words | Array, num_samples: int | None
) -> Array:
    rows, operands = align_filters(align(rows), filters)
    backend, xp, shape, axis = rows.backend, rows.backend.xp, rows.x.shape, rows.axis
    low = seed.low if isinstance(seed, Words) else seed
    seed_per_row = not isinstance(low, int) and low.ndim > 0
    rows, (operands["seed_low"], operands["seed_high"]) = _align_words(rows, "seed", seed)
    rows, (operands["step_low"], operands["step_high"]) = _align_words(rows, "step", step)
    count = 1 if num_samples is None else num_samples
    if count == 0 or 0 in shape:
        batch = batch_shape(shape, (axis,))
        if count and 0 not in batch:
            raise ValueError(f"logits has shape {shape}, with no class to draw on axis {axis}")
        empty = backend.arange(0, backend.dtypes.index(rows.x), rows.x)
        return xp.reshape(empty, batch if num_samples is None else (*batch, count))
    number = 0 if seed_per_row else _row_numbers(rows)
    draws = backend.apply(DRAW, rows, count=count, row_number=number, **operands)["draws"]
    _check_draws(rows, draws)
    if num_samples is None:
        return backend.reduce.squeeze(draws, axis)
    return backend.reduce.move_axis(draws, axis, -1)


def draw(
    rows: Rows,
    want: Names,
    *,
    count: int,
    seed_low: int | Array,
    seed_high: int | Array,
    step_low: int | Array,
    step_high: int | Array,
    row_number: int | Array,
    top_k: int | Array | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    top_k_bound: int | None = None,
) -> Arrays:
    """`count` indices a row, or `NO_DRAW` in a row that is NaN or has no live entry."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    rows = rows.map(backend.stop_gradient)
    shifted, row_max = shift(rows)
    keep = kept(rows, Filters(top_k, top_p, min_p, top_k_bound))
    masses = xp.exp(shifted)
    if keep is not None:
        # Not a product with `keep`, which XLA turns into a select that loses the NaN.
        masses = xp.where(keep | xp.isnan(masses), masses, 0.0)
    batch, index = batch_shape(masses.shape, (axis,)), backend.dtypes.index(masses)
    row_count = math.prod(batch)

    def column(value: Any) -> Array:
        if isinstance(value, int):
            value = backend.scalar(value, xp.int32, row_max)
        return xp.reshape(xp.broadcast_to(value, row_max.shape), (row_count, 1))

    masses = xp.reshape(backend.reduce.move_axis(masses, axis, -1), (row_count, masses.shape[axis]))
    blocks = in_blocks(backend, masses)
    totals = xp.sum(blocks, axis=-1)
    block_count, width = blocks.shape[1], blocks.shape[2]
    blocks = xp.reshape(blocks, (row_count * block_count, width))
    first_block = backend.arange(row_count, index, row_max)[:, None] * block_count
    step_key = backend.threefry(*map(column, (seed_low, seed_high, step_low, step_high)))

    def draw_some(_: None, part: Arrays) -> tuple[None, Arrays]:
        key = backend.threefry(*step_key, column(row_number), part["numbers"][None, :])
        if block_count == 1:
            drawn = _gumbel_max(backend, blocks[:, None, :], key, 1)
        else:
            block = _gumbel_max(backend, totals[:, None, :], key, 0)
            inside = xp.take(blocks, xp.reshape(first_block + block, (-1,)), axis=0)
            inside = xp.reshape(inside, (*block.shape, width))
            drawn = block * BLOCK + _gumbel_max(backend, inside, key, 1)
        return None, {"drawn": xp.permute_dims(drawn, (1, 0))}

    numbers = {"numbers": backend.arange(count, xp.int32, row_max)}
    if count == 1:
        _, joined = draw_some(None, numbers)
    else:
        at_once = max(1, _VARIATES_AT_ONCE // max(1, row_count * (block_count + width)))
        _, joined = backend.scan(draw_some, None, numbers, at_once)
    drawn = xp.permute_dims(joined["drawn"], (1, 0))

    if rows.temperature is not None:
        cold, _ = split_temperature(rows)
        if may_hold(backend, cold):
            drawn = xp.where(column(cold), xp.argmax(masses, axis=-1, keepdims=True), drawn)
    drawn = xp.where(xp.sum(totals, axis=-1, keepdims=True) > 0, xp.astype(drawn, index), NO_DRAW)
    return {"draws": backend.reduce.move_axis(xp.reshape(drawn, (*batch, count)), -1, axis)}


def _gumbel_max(backend: Backend, masses: Array, key: tuple[Array, Array], level: int) -> Array:
    xp = backend.xp
    positions = backend.arange(masses.shape[-1], xp.int32, masses)[None, None, :]
    levels = xp.full_like(positions, level)
    high, low = backend.threefry(key[0][..., None], key[1][..., None], positions, levels)
    # Winners have variates near 0, where floats are dense, so 62 bits give rare entries their rate.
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


def words_of(number: int) -> Words:
    low, high = number % 2**32, number // 2**32
    return Words((low + 2**31) % 2**32 - 2**31, (high + 2**31) % 2**32 - 2**31)


def split_words(backend: Backend, values: Array) -> Words:
    xp = backend.xp
    low = xp.astype(values, xp.int32)
    if values.dtype not in (xp.int64, xp.uint64):
        return Words(low, xp.zeros_like(low))
    # Not `>>`, which a DTensor takes for an in-place operation and leaves undone.
    high = xp.bitwise_right_shift(xp.astype(values, xp.int64), 32)
    return Words(low, xp.astype(high, xp.int32))


def _align_words(rows: Rows, name: str, value: Words | Array) -> tuple[Rows, Words]:
    if isinstance(value, Words):
        if isinstance(value.low, int):
            return rows, value
        return rows, Words(*[per_row(name, word, rows.x.shape, (rows.axis,)) for word in value])
    value = per_row(name, value, rows.x.shape, (rows.axis,))
    if rows.backend.dtypes.is_signed(value.dtype):
        rows = invalidate(rows, reject(rows, value < 0, name, value, "at least 0"))
    return rows, split_words(rows.backend, value)


def _row_numbers(rows: Rows) -> int | Array:
    """Each row's index in the batch, in C order."""
    backend, x = rows.backend, rows.x
    numbers: Any = 0
    for axis, size in enumerate(x.shape):
        if axis != rows.axis and size != 1:
            index = along(backend.arange(size, backend.xp.int32, x), axis, x.ndim)
            numbers = index if isinstance(numbers, int) else numbers * size + index
    return numbers


def _check_draws(rows: Rows, draws: Array) -> None:
    backend = rows.backend
    if within(backend, draws, 0, math.inf):
        return None
    if not backend.is_concrete_on_cpu(draws):
        return backend.defer(lambda: draws == NO_DRAW)
    failed = backend.reduce.any(draws == NO_DRAW, rows.axis)
    if (index := first_bad(backend, failed)) is not None:
        raise ValueError(
            f"{name_row(index, rows.axis)} of logits holds NaN or has no live entry, but a draw "
            "needs an entry that is neither -inf nor masked, and no NaN"
        )


_WORD = Operand("row", "int32")
DRAW = Operation(
    "draw",
    draw,
    {"draws": Result("count", "index")},
    operands={
        "count": FLAG,
        **dict.fromkeys(("seed_low", "seed_high", "step_low", "step_high", "row_number"), _WORD),
        **FILTERS,
    },
    whole_rows=True,
)
