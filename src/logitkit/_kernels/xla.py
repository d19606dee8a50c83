"""Row primitives in a form that XLA compiles well."""

import functools
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from .._primitives import Primitives, cut, score
from .._primitives.draw import BLOCK, in_blocks
from .._primitives.shift import shift
from .._types import Array, Limits, Rows, Scores

if TYPE_CHECKING:
    from .._backends.base import Backend

_CACHED_ENTRIES = 2**17


def may_be_sharded() -> bool:
    """A tracer does not say how it is sharded, so only a single device rules that out."""
    return jax.device_count() > 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def accurate_sum(values: Array, axis: int) -> Array:
    """XLA's own sum adds long runs in order, and can be 20 units in the last place off."""
    return _folded_sum(values, axis, _split_sum)


def _plain_sum(values: Array, axis: int) -> Array:
    return values.sum(axis, keepdims=True, dtype=values.dtype)


def _folded_sum(values: Array, axis: int, add: Callable[[Array, int], Array] = _plain_sum) -> Array:
    """First add the eighths in pairs, a step that XLA fuses with what makes `values`."""
    length = values.shape[axis]
    if may_be_sharded() or not isinstance(length, int) or length < 256:
        return add(values, axis)  # Slices of a sharded axis would move between devices.
    *parts, rest = lax.split(values, (*[length // 8] * 8, length % 8), axis)
    while len(parts) > 1:
        parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return add(parts[0], axis) + _plain_sum(rest, axis)


def _positive_sum(values: Array, axis: int) -> Array:
    """The select keeps the steps before it in one loop; XLA would store each of their terms."""
    return _plain_sum(jnp.where(values > 0, values, 0), axis)


def _split_sum(values: Array, axis: int) -> Array:
    """The coarse parts add exactly, and what is left of each term is small."""
    coarse = jnp.where(jnp.abs(values) < 2**15, jnp.round(values * 256) / 256, 0)
    return coarse.sum(axis, keepdims=True) + (values - coarse).sum(axis, keepdims=True)


@accurate_sum.defjvp
def _accurate_sum_jvp(axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return accurate_sum(primals[0], axis), tangents[0].sum(axis, keepdims=True)


def among_first(backend: "Backend", flags: Array, count: Array) -> Array:
    """Find the block, then the entry, since a cumulative sum of the whole row is slow."""
    blocks = in_blocks(backend, flags)
    in_block = blocks.sum(-1, dtype=count.dtype)
    earlier = jnp.cumsum(in_block, -1) < count
    block = jnp.minimum(earlier.sum(-1, keepdims=True, dtype=count.dtype), blocks.shape[-2] - 1)
    earlier = backend.positions(in_block, flags.ndim - 1) < block
    left = count - jnp.where(earlier, in_block, 0).sum(-1, keepdims=True, dtype=count.dtype)
    inside = jnp.take_along_axis(blocks, block[..., None], -2)[..., 0, :]
    offset = (jnp.cumsum(inside, -1, count.dtype) < left).sum(-1, keepdims=True, dtype=count.dtype)
    return backend.positions(flags, flags.ndim - 1) <= block * BLOCK + offset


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


def _boundary(rows: Rows, limits: Limits) -> tuple[Array, Array]:
    x = rows.x
    whole = jax.typeof(x).sharding.mesh.empty
    # XLA's top-k gathers all of a sharded array, its batch too.
    if isinstance(limits.entries, int) and whole:
        return cut.sorted_boundary(rows, limits)
    on_one_cpu = whole and jax.default_backend() == "cpu" and not may_be_sharded()
    if not (on_one_cpu and isinstance(x.size, int) and x.size > 2 * _CACHED_ENTRIES):
        return _bisected_boundary(rows, limits)

    # Bisection reads a row some 30 times, so finish a few rows while they are in the cache.
    def of_row(row: dict[str, Array]) -> tuple[Array, Array]:
        row = settings | row
        alone = Rows(rows.backend, row["x"], 0, row["temperature"])
        return _bisected_boundary(alone, Limits(row["entries"], row["mass"], None))

    settings = {"temperature": rows.temperature, "entries": limits.entries, "mass": limits.mass}
    shape = (*x.shape[:-1], 1)
    arrays = {n: jnp.broadcast_to(a, shape) for n, a in settings.items() if hasattr(a, "shape")}
    flat = {name: a.reshape(-1, a.shape[-1]) for name, a in (arrays | {"x": x}).items()}
    floor, ties = lax.map(of_row, flat, batch_size=max(1, _CACHED_ENTRIES // x.shape[-1]))
    return floor.reshape(shape), ties.reshape(shape)


def _bisected_boundary(rows: Rows, limits: Limits) -> tuple[Array, Array]:
    """A cut needs only a threshold, and XLA sorts slowly."""
    x, index = rows.x, rows.backend.index_dtype(rows.x)
    entries = cut.entry_limit(rows, limits.entries)
    floor, ties = jnp.full_like(x[..., :1], -inf), entries

    def count(flags: Array) -> Array:
        return _folded_sum(flags.astype(index), rows.axis)

    if limits.entries is not None:
        floor = _bisect(x, lambda threshold: count(x > threshold) < entries)
        ties = entries - count(x > floor)
    if limits.mass is None:
        return floor, ties

    masses = jnp.exp(shift(rows)[0])
    if limits.entries is not None:
        masses = jnp.where(cut.prefix(rows, floor, ties), masses, 0)
    mass = cut.as_array(rows, limits.mass, x.dtype)
    hold, leave = cut.mass_split(mass)
    total = accurate_sum(masses, rows.axis)
    from_head = hold < leave  # The smaller side is the one known more accurately.

    def shortfall(threshold: Array, summed: Any) -> Array:
        side = summed(jnp.where((x > threshold) == from_head, masses, 0))
        return jnp.where(from_head, hold * total - side, side - leave * total)

    quick = functools.partial(_folded_sum, axis=rows.axis, add=_positive_sum)
    found = _bisect(x, lambda threshold: shortfall(threshold, quick) > 0)
    each = jnp.where(x == found, masses, 0).max(-1, keepdims=True)
    missing = shortfall(found, lambda values: accurate_sum(values, rows.axis))
    needed = jnp.clip(jnp.ceil(missing / jnp.where(each > 0, each, 1)), 1, 2**30).astype(index)
    needed = jnp.where(found == floor, jnp.minimum(needed, ties), needed)
    return jnp.where(mass >= 1, floor, found), jnp.where(mass >= 1, ties, needed)


class XlaPrimitives(Primitives):
    @property
    def name(self) -> str:
        return "xla"

    def cut(self, rows: Rows, limits: Limits) -> Array:
        return cut.cut(rows, limits, _boundary)

    def score(self, rows: Rows, labels: Array, logsumexp: bool, mean: bool) -> Scores:
        """The definition, with its first derivative in closed form: one pass over the logits."""
        if rows.temperature is not None:
            return super().score(rows, labels, logsumexp, mean)

        def scores(x: Array, where: Array, labels: Array) -> Scores:
            return score.score(Rows(backend, x, axis, None, where), labels, logsumexp, mean)

        def with_tangents(primals: Any, tangents: Any) -> tuple[Scores, Scores]:
            x, where, labels = primals
            given = Rows(backend, x, axis, None, where)
            summary = score.summarise(given, labels, logsumexp)
            result = score.scores_from(given, labels, summary, logsumexp, mean)
            return result, _score_tangents(given, labels, summary, result, tangents[0])

        backend, axis = rows.backend, rows.axis
        differentiable = jax.custom_jvp(scores)
        differentiable.defjvp(with_tangents)
        return differentiable(rows.x, rows.where, labels)


def _score_tangents(
    rows: Rows, labels: Array, summary: score.Summary, result: Scores, tangent: Array
) -> Scores:
    axis, frozen = rows.axis, summary.peak == inf
    p = jnp.exp(summary.shifted) / (1 + summary.excess)
    moved = jnp.where(summary.shifted == -inf, 0, tangent.astype(p.dtype))

    def along(slopes: Array, still: Array) -> Array:
        return jnp.where(still, 0, (slopes * moved).sum(axis, keepdims=True))

    log_prob = logsumexp = mean = None
    if result.log_prob is not None:
        chosen = rows.backend.positions(p, axis) == labels
        slopes = jnp.where(chosen, -jnp.expm1(result.log_prob), -p)
        log_prob = along(slopes, frozen | (result.log_prob == -inf))
    if result.logsumexp is not None:
        logsumexp = along(p, result.logsumexp == -inf)
    if result.mean_log_prob is not None:
        mean = along(score.live_share(rows) - p, frozen | (result.mean_log_prob == -inf))
    return Scores(log_prob, logsumexp, mean)


XLA = XlaPrimitives()
