"""Rows that span several axes of a split array, where a reshape would move the data."""

import functools
from typing import Any

from ..._core.call import OpCall, with_rows
from ..._core.operation import Operation
from ..._core.protocols import Backend, Rows
from ..._core.types import Array, Arrays, Names, Shape


class AcrossAxes:
    """A backend whose maximum and sum reduce all of `axes`. It is its own `reduce`."""

    def __init__(self, backend: Backend, axes: Shape) -> None:
        self._backend, self._axes, self.reduce = backend, axes[::-1], self
        self.fuses_rows = backend.reduce.fuses_rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def apply(self: Any, op: Operation, rows: Rows, want: Names = (), **operands: Any) -> Arrays:
        return OpCall(op, rows.axis, want or op.default, None).define(
            self, with_rows(rows, operands)
        )

    def all_within(self, values: Array, least: float, most: float) -> bool:
        return self._backend.reduce.all_within(values, least, most)

    def max(self, values: Array, axis: int) -> Array:
        return functools.reduce(self._backend.reduce.max, self._axes, values)

    def sum(self, values: Array, axis: int) -> Array:
        return functools.reduce(self._backend.reduce.sum, self._axes, values)
