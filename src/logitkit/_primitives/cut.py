"""The definition of top-k, top-p and min-p: each keeps a prefix of a row's ranking."""

from collections.abc import Callable
from math import inf

from .._types import Array, DType, Limits, PerRow, Rows
from .shift import live_logits, shift, split_temperature

SLACK = 2.0**-22
"""How far short of its bound, relatively, a mass may fall and still reach it."""

Boundary = Callable[[Rows, Limits], tuple[Array, Array]]
"""For rows on the last axis: the last kept logit, and how many entries equal to it are kept."""


def filtered(rows: Rows, limits: Limits | None) -> Array:
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    x = live_logits(rows)
    if 0 in tuple(x.shape):
        return shift(rows)[0] * 1
    first_maximum = backend.positions(x, axis) == xp.argmax(x, axis=axis, keepdims=True)
    shifted, _ = shift(rows, anchor=first_maximum)
    keep = None if limits is None else backend.cut(rows, limits)
    if rows.temperature is not None:
        cold, _ = split_temperature(rows, x.dtype)
        if backend.may_hold(cold):
            keep = first_maximum | ~cold if keep is None else keep & (first_maximum | ~cold)
    return shifted if keep is None else xp.where(keep | xp.isnan(shifted), shifted, -inf)


def cut(rows: Rows, limits: Limits, boundary: Boundary) -> Array:
    backend, xp = rows.backend, rows.backend.xp

    def last(value: PerRow) -> PerRow:
        if value is None or isinstance(value, (int, float)):
            return value
        return backend.move_axis(backend.stop_gradient(value), rows.axis, -1)

    x = last(live_logits(rows))
    moved = Rows(backend, x, x.ndim - 1, last(rows.temperature))
    limits = Limits(last(limits.entries), last(limits.mass), last(limits.ratio))
    keep = None
    if limits.entries is not None or limits.mass is not None:
        keep = prefix(moved, *boundary(moved, limits))
    if limits.ratio is not None:
        shifted, _ = shift(moved)
        ratio = as_array(moved, limits.ratio, x.dtype)
        floor = xp.where(ratio > 0, xp.log(xp.where(ratio > 0, ratio, 1.0)) - SLACK, -inf)
        keep = shifted >= floor if keep is None else keep & (shifted >= floor)
    return backend.move_axis(keep, -1, rows.axis)


def as_array(rows: Rows, value: PerRow, dtype: DType) -> Array:
    if isinstance(value, (int, float)):
        return rows.backend.scalar(value, dtype, rows.x)
    return rows.backend.xp.astype(value, dtype, copy=False)


def prefix(rows: Rows, floor: Array, ties: Array) -> Array:
    """The entries above `floor`, and the first `ties` of those equal to it."""
    backend, xp = rows.backend, rows.backend.xp
    tied = rows.x == floor
    if backend.readable(ties) and xp.all(backend.count(tied) <= ties):
        return rows.x >= floor
    return (rows.x > floor) | (tied & backend.among_first(tied, ties))


def mass_split(mass: Array) -> tuple[Array, Array]:
    """The share that a prefix must hold, and the share that it may leave, both to full accuracy."""
    return mass * (1 - SLACK), (1 - mass) + mass * SLACK


def entry_limit(rows: Rows, entries: PerRow) -> Array:
    """`entries` as an array from 1 to the row's length."""
    backend, length = rows.backend, rows.x.shape[-1]
    limit = as_array(rows, length if entries is None else entries, backend.index_dtype(rows.x))
    return backend.xp.where((limit <= 0) | (limit > length), length, limit)


def sorted_boundary(rows: Rows, limits: Limits) -> tuple[Array, Array]:
    backend, xp, entries = rows.backend, rows.backend.xp, limits.entries
    ranked = backend.largest(rows.x, entries if isinstance(entries, int) else None)
    positions = backend.positions(ranked, rows.axis)
    kept = positions < entry_limit(rows, entries)
    if limits.mass is not None:
        wide = backend.widest_float(ranked)
        masses = xp.exp(shift(rows._replace(x=xp.astype(ranked, wide)))[0])
        if entries is not None:
            masses = xp.where(kept, masses, 0.0)
        mass = as_array(rows, limits.mass, wide)
        kept = kept & (_falls_short(rows, masses, mass) | (mass >= 1))
    count = backend.count(kept)
    count = xp.broadcast_to(xp.where(count < 1, 1, count), (*ranked.shape[:-1], 1))
    floor = backend.pick(ranked, count - 1, rows.axis)
    return floor, count - backend.count(ranked > floor)


def _falls_short(rows: Rows, masses: Array, mass: Array) -> Array:
    """Whether the ranked entries before each one hold less than the share `mass`."""
    backend, xp = rows.backend, rows.backend.xp
    hold, leave = mass_split(mass)
    onwards = xp.flip(backend.running_sum(xp.flip(masses, axis=-1)), axis=-1)
    if masses.dtype != xp.float32:
        return onwards > leave * onwards[..., :1]
    # In float32, only summing each side from its own end keeps the accuracy of the smaller.
    return (backend.running_sum(masses) - masses) * leave < onwards * hold
