"""Sums and the filters' cut, in forms that XLA compiles well."""

import functools
import math
from collections.abc import Callable
from math import inf
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from .._core.dtypes import as_array
from .._core.protocols import Backend, Rows
from .._core.types import Operands
from .._definitions import filters as definition
from .._definitions.filters import Filters
from .._definitions.shift import shift
from .._definitions.stream import BLOCK, in_blocks

Array: TypeAlias = Any  # A JAX array or tracer.

_CACHED_ENTRIES = 2**17


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def accurate_sum(values: Array, axis: int, split: bool) -> Array:
    """XLA's own sum adds long runs in order, and can be 20 units in the last place off."""
    return _folded_sum(values, axis, split, _two_part_sum)


def _plain_sum(values: Array, axis: int) -> Array:
    return values.sum(axis, keepdims=True, dtype=values.dtype)


def _folded_sum(
    values: Array, axis: int, split: bool, add: Callable[[Array, int], Array] = _plain_sum
) -> Array:
    """First add the eighths in pairs, a step that XLA fuses with what makes `values`."""
    length = values.shape[axis]
    if split or not isinstance(length, int) or length < 256:
        return add(values, axis)  # Slices of a sharded axis would move between devices.
    *parts, rest = lax.split(values, (*[length // 8] * 8, length % 8), axis)
    while len(parts) > 1:
        parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return add(parts[0], axis) + _plain_sum(rest, axis)


def _positive_sum(values: Array, axis: int) -> Array:
    """The select makes XLA fuse the sum with what computes `values`, and not store them."""
    return _plain_sum(jnp.where(values > 0, values, 0), axis)


def _two_part_sum(values: Array, axis: int) -> Array:
    """Split off each term's multiple of 1/256. Those add exactly, and the rest is small."""
    coarse = jnp.where(jnp.abs(values) < 2**15, jnp.round(values * 256) / 256, 0)
    return coarse.sum(axis, keepdims=True) + (values - coarse).sum(axis, keepdims=True)


@accurate_sum.defjvp
def _accurate_sum_jvp(axis: int, split: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return accurate_sum(primals[0], axis, split), tangents[0].sum(axis, keepdims=True)


def among_first(backend: Backend, flags: Array, count: Array) -> Array:
    """Find the block, then the entry, since a cumulative sum of the whole row is slow."""
    blocks: Array = in_blocks(backend, flags)
    in_block = blocks.sum(-1, dtype=count.dtype)
    earlier = jnp.cumsum(in_block, -1) < count
    block = jnp.minimum(earlier.sum(-1, keepdims=True, dtype=count.dtype), blocks.shape[-2] - 1)
    earlier = backend.reduce.positions(in_block, flags.ndim - 1) < block
    left = count - jnp.where(earlier, in_block, 0).sum(-1, keepdims=True, dtype=count.dtype)
    inside = jnp.take_along_axis(blocks, block[..., None], -2)[..., 0, :]
    offset = (jnp.cumsum(inside, -1, count.dtype) < left).sum(-1, keepdims=True, dtype=count.dtype)
    return backend.reduce.positions(flags, flags.ndim - 1) <= block * BLOCK + offset


def top_blocks(values: Array, count: int) -> Array:
    """A part of each row that holds its `count` largest: the blocks with the largest maxima."""
    *batch, length = values.shape
    if not isinstance(length, int) or length <= 4 * count:
        return values
    size = math.isqrt(length // count)  # The maxima are then about as many as the result.
    lowest = -inf if jnp.issubdtype(values.dtype, jnp.floating) else jnp.iinfo(values.dtype).min
    padded = jnp.pad(values, [*[(0, 0)] * len(batch), (0, -length % size)], constant_values=lowest)
    blocks = padded.reshape(*batch, padded.shape[-1] // size, size)
    best = jnp.argsort(blocks.max(-1))[..., -count:]
    return jnp.take_along_axis(blocks, best[..., None], -2).reshape(*batch, count * size)


def keep_mask(backend: Backend, axis: int, operands: Operands) -> Array:
    rows = Rows(backend, operands["x"], axis, operands["temperature"], operands["where"])
    return definition.keep_within(rows, Filters(*map(operands.get, Filters._fields)), _boundary)


def _bisect(x: Array, keeps: Callable[[Array], Array]) -> Array:
    """The least float `t` in each row's range that `keeps(t)`, or else the row's maximum."""
    integer = jnp.dtype(f"int{x.dtype.itemsize * 8}")

    def ordered(bits: Array) -> Array:
        """Maps a float's bits to an integer in the floats' order, and back."""
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    def as_float(rank: Array) -> Array:
        return lax.bitcast_convert_type(ordered(rank), x.dtype)

    def narrow(bounds: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)
        low_enough = keeps(as_float(middle)) | (low >= high)
        return jnp.where(low_enough, low, middle + 1), jnp.where(low_enough, middle, high)

    extremes = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    bounds = tuple(ordered(lax.bitcast_convert_type(value, integer)) for value in extremes)
    # A first step outside the loop gives the bounds their final type under shard_map.
    bounds = narrow(bounds)
    return as_float(lax.while_loop(lambda b: jnp.any(b[0] < b[1]), narrow, bounds)[1])


def _boundary(rows: Rows, filters: Filters) -> tuple[Array, Array]:
    x: Array = rows.x
    whole = not rows.backend.is_split(x)
    # XLA's top-k gathers all of a sharded array, its batch too.
    if whole and (isinstance(filters.top_k, int) or filters.top_k_bound is not None):
        return definition.sorted_boundary(rows, filters)
    on_one_cpu = whole and jax.default_backend() == "cpu"
    if not (on_one_cpu and isinstance(x.size, int) and x.size > 2 * _CACHED_ENTRIES):
        return _bisected_boundary(rows, filters)

    # Bisection reads a row some 30 times, so finish a few rows while they are in the cache.
    def of_row(row: dict[str, Array]) -> tuple[Array, Array]:
        row = settings | row
        alone = Rows(rows.backend, row["x"], 0, row["temperature"], None)
        return _bisected_boundary(alone, Filters(row["top_k"], row["top_p"], None, None))

    settings: Operands = {
        "temperature": rows.temperature,
        "top_k": filters.top_k,
        "top_p": filters.top_p,
    }
    shape = (*x.shape[:-1], 1)
    arrays = {n: jnp.broadcast_to(a, shape) for n, a in settings.items() if hasattr(a, "shape")}
    flat = {name: a.reshape(-1, a.shape[-1]) for name, a in (arrays | {"x": x}).items()}
    floor, ties = lax.map(of_row, flat, batch_size=max(1, _CACHED_ENTRIES // x.shape[-1]))
    return floor.reshape(shape), ties.reshape(shape)


def _bisected_boundary(rows: Rows, filters: Filters) -> tuple[Array, Array]:
    """A cut needs only a threshold, and XLA sorts slowly."""
    x: Array = rows.x
    index = rows.backend.dtypes.index(rows.x)
    split = rows.backend.is_split(x)
    entries: Array = definition.entry_limit(rows, filters.top_k)
    floor, ties = jnp.full_like(x[..., :1], -inf), entries

    def count(flags: Array) -> Array:
        return _folded_sum(flags.astype(index), rows.axis, split)

    if filters.top_k is not None:
        floor = _bisect(x, lambda threshold: count(x > threshold) < entries)
        ties = entries - count(x > floor)
    if filters.top_p is None:
        return floor, ties

    masses: Array = rows.backend.xp.exp(shift(rows)[0])
    if filters.top_k is not None:
        masses = rows.backend.xp.where(definition.prefix(rows, floor, ties), masses, 0)
    mass: Array = as_array(rows, filters.top_p, x.dtype)
    hold, leave = definition.mass_split(mass)
    total = accurate_sum(masses, rows.axis, split)
    from_head = hold < leave  # The smaller side is the one known more accurately.

    def shortfall(threshold: Array, summed: Any) -> Array:
        side = summed(jnp.where((x > threshold) == from_head, masses, 0))
        return jnp.where(from_head, hold * total - side, side - leave * total)

    quick = functools.partial(_folded_sum, axis=rows.axis, split=split, add=_positive_sum)
    found = _bisect(x, lambda threshold: shortfall(threshold, quick) > 0)
    each = jnp.where(x == found, masses, 0).max(-1, keepdims=True)
    missing = shortfall(found, lambda values: accurate_sum(values, rows.axis, split))
    needed = jnp.clip(jnp.ceil(missing / jnp.where(each > 0, each, 1)), 1, 2**30).astype(index)
    needed = jnp.where(found == floor, jnp.minimum(needed, ties), needed)
    return jnp.where(mass >= 1, floor, found), jnp.where(mass >= 1, ties, needed)
