"""What the libraries that split an array into blocks have in common."""

import functools
from collections.abc import Callable
from typing import Any

from .._primitives import DEFINITIONS, Primitives, draw
from .._types import Array, DType, Limits, Rows, Stream, Words
from .base import Backend


class SplitBackend(Backend):
    """Reduces rows where they lie. Only ranking and drawing need a row in one place."""

    def map_rows(
        self, function: Callable[..., Array], rows: Rows, others: list[Any], size: int, dtype: DType
    ) -> Array:
        """Join the results of `function(rows, *others)` on blocks of whole rows.

        Each array in `others` has one value a row. Each result has `size` values a row.
        """
        raise NotImplementedError

    def primitives(self, rows: Rows) -> Primitives:
        return DEFINITIONS

    def may_be_split(self, array: Array) -> bool:
        return True

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        return self.pick_by_sum(values, indices, axis)

    def cut(self, rows: Rows, limits: Limits) -> Array:
        return self.map_rows(_cut_block, rows, [*limits], rows.x.shape[rows.axis], bool)

    def draw(self, rows: Rows, limits: Limits | None, stream: Stream, count: int) -> Array:
        x, index = rows.x, self.index_dtype(rows.x)
        batch = [axis for axis in range(x.ndim) if axis != rows.axis]
        numbers = self.arange(1, index, x)[(None,) * len(batch)]
        for axis in [] if stream.seed_per_row else batch:
            along = tuple(slice(None) if other == axis else None for other in range(x.ndim))
            numbers = numbers * x.shape[axis] + self.arange(x.shape[axis], index, x)[along]
        others = [numbers, *stream.seed, *stream.step, *(limits or ())]
        drawn = self.map_rows(functools.partial(_draw_block, count), rows, others, count, index)
        return self.xp.moveaxis(drawn, rows.axis, -1)


class Across:
    """A backend whose rows span several axes. Merging those would move a split array."""

    def __init__(self, backend: Backend, axes: tuple[int, ...]) -> None:
        self._backend, self._axes = backend, axes[::-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def primitives(self, rows: Rows) -> Primitives:
        return DEFINITIONS

    def max(self, values: Array, axis: int) -> Array:
        return functools.reduce(self._backend.max, self._axes, values)

    def sum(self, values: Array, axis: int) -> Array:
        return functools.reduce(self._backend.sum, self._axes, values)


def _cut_block(rows: Rows, *limits: Any) -> Array:
    return DEFINITIONS.cut(rows, Limits(*limits))


def _draw_block(count: int, rows: Rows, numbers: Array, *others: Any) -> Array:
    stream, limits = Stream(Words(*others[:2]), Words(*others[2:4]), False), others[4:]
    keep = _cut_block(rows, *limits) if limits else None
    return rows.backend.xp.moveaxis(draw.draw(rows, keep, stream, count, numbers), -1, rows.axis)
