"""Sums, gathers and products along rows, written with the array API alone."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._core.alignment import along
from ..._core.errors import number
from ..._core.types import Array, DType

if TYPE_CHECKING:
    from .backend import GenericBackend


class GenericReductions:
    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def max(self, values: Array, axis: int) -> Array:
        return self.backend.xp.max(values, axis=axis, keepdims=True)

    def any(self, flags: Array, axis: int) -> Array:
        return self.backend.xp.any(flags, axis=axis, keepdims=True)

    def sum(self, values: Array, axis: int) -> Array:
        """By halves."""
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
        for at in range(indices.shape[axis]):
            one = (*[slice(None)] * axis, slice(at, at + 1), ...)
            chosen = self.positions(values, axis) == indices[one]
            values = values + self.backend.xp.where(chosen, terms[one], 0.0)
        return values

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

    def histogram(self, indices: Array, length: int, dtype: DType) -> Array:
        """The standard has no scatter, so bisect each row's sorted indices for the bins' edges."""
        xp, axis, count = self.backend.xp, indices.ndim - 1, indices.shape[-1]
        ranked = xp.sort(indices, axis=axis)
        edges = self.backend.arange(length + 1, indices.dtype, indices)
        below = xp.broadcast_to(xp.zeros_like(edges), (*indices.shape[:-1], length + 1))
        for power in reversed(range(count.bit_length())):
            more = xp.where(below + 2**power < count, below + 2**power, count)
            below = xp.where(self.pick(ranked, more - 1, axis) < edges, more, below)
        return xp.astype(below[..., 1:] - below[..., :-1], dtype)

    def projector(self) -> Callable[[Array, Array], Array]:
        xp = self.backend.xp

        def project(hidden: Array, weight: Array) -> Array:
            if 0 in hidden.shape:  # ONNX Runtime crashes on an empty product.
                return xp.sum(hidden, axis=1)[:, None] + xp.sum(weight, axis=1)[None, :]
            return xp.astype(
                xp.tensordot(hidden, weight, axes=((1,), (1,))), hidden.dtype, copy=False
            )

        return project

    def add_product(self, total: Array | None, a: Array, b: Array, axis: int) -> Array:
        product = self.backend.xp.tensordot(a, b, axes=((axis,), (0,)))
        return product if total is None else total + self.backend.xp.astype(product, total.dtype)
