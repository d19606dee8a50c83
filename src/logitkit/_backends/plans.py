"""Plans: all of a call that does not depend on its values, worked out once.

Most public calls check their arguments, take a few views, and run one kernel. The first call of
each kind takes that path under a `Recording`. If it ran one operation on the arguments' own memory,
and returned that operation's results, then a `Plan` can repeat it: allocate, and launch. A plan
raises no error of its own. Whatever is unusual sends the call down the ordinary path again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from .._core.alignment import missing_axes
from .._core.call import OpCall
from .._core.dtypes import cast
from .._core.operation import Range
from .._core.ranges import narrowed
from .._core.types import Array, Arrays, DType, Operands, Shape
from .._kernels import KernelFailure, Launcher

if TYPE_CHECKING:
    from .generic import GenericBackend

Allocator: TypeAlias = Callable[[Any], Any]
Layout: TypeAlias = tuple[int, DType, Shape, Shape]
"""An array's address, dtype, shape and strides."""
Runner: TypeAlias = Callable[[Operands], Arrays]
"""Gives at least the wanted results. It may write into the dict that it is given."""


class Unplanned(KernelFailure):
    """The values need the ordinary path, which raises the right error if there is one."""


class KernelCall:
    """A kernel's launch, with the allocation of its results."""

    __slots__ = ("axis", "backend", "casts", "kernel", "launch", "ranges", "results", "within")

    @classmethod
    def of(
        cls, backend: GenericBackend, call: OpCall, operands: Operands, shapes: dict[str, Shape]
    ) -> KernelCall | None:
        own = call.own(operands)
        launcher = backend.launcher_for(call, own)
        return None if launcher is None else cls(backend, launcher, call, own, shapes)

    def __init__(
        self,
        backend: GenericBackend,
        launcher: Launcher,
        call: OpCall,
        own: Operands,
        shapes: dict[str, Shape],
    ) -> None:
        self.backend, self.kernel, self.axis = backend, call.op.kernel, call.axis
        self.launch, self.within = launcher.launch, launcher.within
        self.results = [(n, backend.allocator(call, n, own, shapes.get(n))) for n in call.want]
        self.casts: list[tuple[str, DType]] = []
        self.ranges: list[tuple[str, Range]] = []
        if launcher.within is None or call.primal is not None:
            return  # A gradient reads what the forward pass has cast and checked.
        for name, record in call.op.as_given:
            if hasattr(own.get(name), "dtype"):
                dtype = call.operand_dtype(name, backend, own)
                self.casts += [] if own[name].dtype == dtype else [(name, dtype)]
                self.ranges += (
                    [(name, narrowed(backend, record.range, dtype))] if record.range else []
                )

    def __call__(self, slots: Operands) -> Arrays:
        for name, dtype in self.casts:
            with np.errstate(all="ignore"):
                slots[name] = cast(self.backend, slots[name], dtype)
        for name, (least, most) in self.ranges:
            if not self.within(slots[name], least, most):  # type: ignore[misc]
                raise Unplanned
        x = slots["x"]
        for name, allocate in self.results:
            slots[name] = allocate(x)
        if self.launch(self.kernel, self.axis, slots):
            raise Unplanned
        return slots


class Plan(NamedTuple):
    constants: Operands
    inputs: list[tuple[str, int]]
    """Each operand that changes from call to call, and its place among the arguments."""
    run: Runner
    finish: Callable[[Arrays], Any]
    """Picks what the caller gets."""
    any_size: bool
    """Whether it has one array, and only results of that shape."""


class Recording:
    """What a call on the ordinary path did. `GenericBackend.apply` reports to it."""

    def __init__(self) -> None:
        self.count = 0
        self.first: tuple[OpCall, Operands, Arrays] | None = None
        self.arrays: Any = None
        """The call's result, where that was then turned into NumPy scalars."""

    def note(self, call: OpCall, operands: Operands, results: Arrays) -> None:
        self.count += 1
        self.first = (call, operands, results) if self.count == 1 else None

    def plan(
        self, backend: GenericBackend, arguments: dict[str, tuple[int | None, Any]], result: Any
    ) -> Plan | None:
        """`arguments` gives each operand's argument: its place (None for a default) and value."""
        if self.first is None:
            return None
        call, operands, results = self.first
        constants, inputs, rank = {}, [], operands["x"].ndim
        for name, operand in operands.items():
            if operand is None:
                continue
            record, (place, given) = call.record(name), arguments.get(name, (None, None))
            if isinstance(operand, (int, float)):
                if record.extent != "flag" and not (
                    isinstance(given, (int, float)) and given == operand
                ):
                    return None
            elif type(given) not in backend.array_types:
                return None
            else:
                missing = missing_axes(record.extent, given.ndim, rank, call.axis)
                if not _is_view(backend.layout(given), backend.layout(operand), missing):
                    return None
            if (
                place is None
                or record.extent == "flag"
                or (type(given) is not type(operand) and isinstance(operand, float))
            ):
                constants[name] = operand
            else:
                inputs.append((name, place))

        returned = result if self.arrays is None else self.arrays
        parts = returned if isinstance(returned, tuple) else (returned,)
        names = [_name_of(backend, part, results, call.axis) for part in parts]
        if None in names or set(names) != set(call.want):
            return None
        shapes = {str(name): tuple(part.shape) for name, part in zip(names, parts, strict=True)}
        run = backend.plan_runner(call, operands, shapes)
        if run is None:
            return None
        arrays = [name for name, _ in inputs if hasattr(operands[name], "shape")]
        any_size = isinstance(run, KernelCall) and arrays == ["x"]
        any_size = any_size and all(call.op.results[name].size == "x" for name in call.want)
        return Plan(constants, inputs, run, _finisher(list(shapes), result), any_size)


def _is_view(array: Layout, view: Layout, added: Sequence[int]) -> bool:
    """Whether `view` is `array` with axes of size 1 added."""
    (*start, shape, strides), (*view_start, view_shape, view_strides) = array, view
    kept = [at for at in range(len(view_shape)) if at not in added]
    if start != view_start or any(view_shape[at] != 1 for at in added):
        return False
    if tuple(shape) != tuple([view_shape[at] for at in kept]):
        return False
    return all(
        n == 1 or step == view_strides[at] for n, step, at in zip(shape, strides, kept, strict=True)
    )


def _name_of(backend: GenericBackend, array: Array, results: Arrays, axis: int) -> str | None:
    """The result that `array` is, perhaps without its class axis."""
    if type(array) not in backend.array_types:
        return None
    for name, result in results.items():
        dropped = () if array.ndim == result.ndim else (axis,)
        if array.ndim + len(dropped) != result.ndim:
            continue
        if _is_view(backend.layout(array), backend.layout(result), dropped):
            return name
    return None


def _finisher(names: list[str], result: Any) -> Callable[[Arrays], Any]:
    if isinstance(result, tuple):
        make = getattr(type(result), "_make", tuple)
        parts = [_finisher([name], part) for name, part in zip(names, result, strict=True)]
        return lambda results: make([finish(results) for finish in parts])
    (name,) = names
    if isinstance(result, np.generic):
        return lambda results: results[name][()]
    return operator.itemgetter(name)
