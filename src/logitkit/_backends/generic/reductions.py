"""Sums, gathers and products along rows, written with the array API alone."""

import functools
import math
from typing import TYPE_CHECKING, Any

from ..._core.alignment import along
from ..._core.errors import number
from ..._core.types import Array

if TYPE_CHECKING:
    from .backend import GenericBackend


class GenericReductions:
    fuses_rows = False

    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def max(self, values: Array, axis: int) -> Array:
        return self.backend.xp.max(values, axis=axis, keepdims=True)

    def any(self, flags: Array, axis: int) -> Array:
        return self.backend.xp.any(flags, axis=axis, keepdims=True)

    def sum(self, values: Array, axis: int) -> Array:
        """A pairwise sum: add the two halves, until little is left."""
        spare = None

        def part(start: int, stop: int) -> Array:
            return values[(slice(None),) * axis + (slice(start, stop), ...)]

        while values.shape[axis] > 2:
            length = values.shape[axis]
            half = length // 2
            if length % 2:
                odd = part(length - 1, length)
                spare = odd if spare is None else spare + odd
            values = part(0, half) + part(half, 2 * half)
        total = self.backend.xp.sum(values, axis=axis, keepdims=True)
        return total if spare is None else total + spare

    def total(self, values: Array) -> Array:
        return self.backend.xp.reshape(functools.reduce(self.sum, range(values.ndim), values), ())

    def all_within(self, values: Any, least: float, most: float) -> bool:
        if not hasattr(values, "min"):  # The standard's functions are no quicker than comparing.
            return False
        if (size := math.prod(values.shape)) <= 1:
            return size == 1 and least <= number(values) <= most
        fixed: Any = self.backend.stop_gradient(values)
        return least <= fixed.min().item() and (most == math.inf or fixed.max().item() <= most)

    def positions(self, like: Array, axis: int) -> Array:
        indices = self.backend.arange(like.shape[axis], self.backend.dtypes.index(like), like)
        return along(indices, axis, like.ndim)

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        return self.backend.xp.take_along_axis(values, indices, axis=axis)

    def pick_by_sum(self, values: Array, indices: Array, axis: int) -> Array:
        """`pick` of one float a row, with no gather."""
        chosen = self.positions(values, axis) == indices
        return self.sum(self.backend.xp.where(chosen, values, 0.0), axis)

    def add_at(self, values: Array, indices: Array, terms: Array, axis: int) -> Array:
        """The standard has no scatter. So sort, add up each run of equal indices, and search."""
        xp, count = self.backend.xp, indices.shape[axis]
        if count == 0:
            return values
        order = xp.argsort(indices, axis=axis)
        indices, sums = self.pick(indices, order, axis), self.pick(terms, order, axis)
        places = self.positions(indices, axis) + xp.zeros_like(indices)
        steps = [2**power for power in range((count - 1).bit_length())]
        for step in steps:  # A prefix sum within each run, whose last entry ends with the total.
            earlier = xp.where(places < step, 0, places - step)
            in_run = (places >= step) & (self.pick(indices, earlier, axis) == indices)
            sums = sums + xp.where(in_run, self.pick(sums, earlier, axis), 0.0)
        targets, last = self.positions(values, axis), xp.zeros_like(values, dtype=indices.dtype)
        for step in reversed(steps):  # Bisect for the last index that is at most the target.
            later = xp.where(last + step < count, last + step, last)
            last = xp.where(self.pick(indices, later, axis) <= targets, later, last)
        found = self.pick(indices, last, axis) == targets
        return values + xp.where(found, self.pick(sums, last, axis), 0.0)

    def lookup(self, table: Array, indices: Array) -> Array:
        xp = self.backend.xp
        return xp.reshape(xp.take(table, xp.reshape(indices, (-1,))), indices.shape)

    def squeeze(self, array: Array, axis: int) -> Array:
        return self.backend.xp.squeeze(array, axis=axis)

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return self.backend.xp.moveaxis(array, source, destination)

    def largest(self, values: Array, count: int | None) -> Array:
        xp = self.backend.xp
        ranked = xp.flip(xp.sort(values, axis=-1, stable=False), axis=-1)
        return ranked if count is None else ranked[..., :count]

    def running_sum(self, values: Array) -> Array:
        return self.backend.xp.cumulative_sum(values, axis=values.ndim - 1)

    def among_first(self, flags: Array, count: Array) -> Array:
        return self.running_sum(self.backend.xp.astype(flags, count.dtype)) <= count


class UfuncReductions(GenericReductions):
    """For NumPy and CuPy, whose `add.at` is a scatter."""

    def add_at(self, values: Array, indices: Array, terms: Array, axis: int) -> Array:
        rows = [self.positions(indices, other) for other in range(indices.ndim) if other != axis]
        self.backend.xp.add.at(values, (*rows[:axis], indices, *rows[axis:]), terms)
        return values
