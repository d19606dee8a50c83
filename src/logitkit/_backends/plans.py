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
from .._core.operation import LOGITS, Range
from .._core.ranges import narrowed
from .._core.types import Array, Arrays, DType, Names, Operands, Shape
from .._kernels import KernelFailure, Launcher

if TYPE_CHECKING:
    from .generic import GenericBackend

Allocator: TypeAlias = Callable[[Any], Any]
Layout: TypeAlias = tuple[int, DType, Shape, Shape]
"""An array's address, dtype, shape and strides."""
Arguments: TypeAlias = dict[str, tuple[int | None, Any]]
"""By name: each argument's place among those given, or None for a default, and its value."""
Runner: TypeAlias = Callable[[Operands], Arrays]
"""Gives at least the wanted results. It may write into the dict that it is given."""


class Unplanned(KernelFailure):
    """The values need the ordinary path, which raises the right error if there is one."""


class KernelCall:
    """A kernel's launch, with the allocation of its results."""

    __slots__ = ("axis", "backend", "casts", "kernel", "launch", "ranges", "results", "within")

    @classmethod
    def runner(
        cls, backend: GenericBackend, call: OpCall, operands: Operands, squeezed: Names
    ) -> Runner | None:
        """None if no kernel serves the call."""
        own = call.own(operands)
        launcher = backend.launcher_for(call, own)
        return None if launcher is None else cls(backend, launcher, call, own, squeezed).run

    def __init__(
        self,
        backend: GenericBackend,
        launcher: Launcher,
        call: OpCall,
        own: Operands,
        squeezed: Names,
    ) -> None:
        self.backend, self.kernel, self.axis = backend, call.op.kernel, call.axis
        self.launch, self.within = launcher.launch, launcher.within
        self.results = [(n, *backend.allocator(call, n, own, n in squeezed)) for n in call.want]
        self.casts: list[tuple[str, DType]] = []
        self.ranges: list[tuple[str, Range]] = []
        for name, record in () if launcher.within is None else call.op.as_given:
            if hasattr(own.get(name), "dtype"):
                dtype = call.operand_dtype(name, backend, own)
                if own[name].dtype != dtype:
                    self.casts.append((name, dtype))
                if record.range is not None and call.primal is None:  # A gradient's were checked.
                    self.ranges.append((name, narrowed(backend, record.range, dtype)))

    def run(self, given: Operands) -> Arrays:
        slots = self._cast(given) if self.casts else given
        for name, (least, most) in self.ranges:
            if not self.within(slots[name], least, most):  # type: ignore[misc]
                raise Unplanned
        for name, like, allocate in self.results:
            given[name] = slots[name] = allocate(slots[like])
        if self.launch(self.kernel, self.axis, slots):
            raise Unplanned
        return given

    @np.errstate(all="ignore")
    def _cast(self, given: Operands) -> Operands:
        slots = dict(given)
        for name, dtype in self.casts:
            self.backend.check_array(name, slots[name])
            slots[name] = cast(self.backend, slots[name], dtype)
        return slots


class Plan(NamedTuple):
    constants: Operands
    inputs: list[tuple[str, int]]
    """Each operand that changes from call to call, and its place among the arguments."""
    run: Runner
    finish: Callable[[Arrays], Any]
    """Picks what the caller gets."""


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

    def plan(self, backend: GenericBackend, arguments: Arguments, result: Any) -> Plan | None:
        if self.first is None:
            return None
        call, operands, results = self.first
        bound = _bind(backend, call, operands, arguments)
        returned = result if self.arrays is None else self.arrays
        parts = returned if isinstance(returned, tuple) else (returned,)
        found = {_name_of(backend, part, results, call.axis): part for part in parts}
        if bound is None or len(found) != len(parts) or set(found) != set(call.want):
            return None
        names = [str(name) for name in found]
        squeezed = tuple([name for name in names if found[name].ndim < results[name].ndim])
        run = backend.plan_runner(call, operands, squeezed)
        return None if run is None else Plan(*bound, run, _finisher(names, result))


def _bind(
    backend: GenericBackend, call: OpCall, operands: Operands, arguments: Arguments
) -> tuple[Operands, list[tuple[str, int]]] | None:
    """A plan's constants and inputs, or None if some operand is not its argument as given."""
    constants, inputs = {}, []
    for name, operand in operands.items():
        if operand is None:
            continue
        extent, (place, given) = call.record(name).extent, arguments.get(name, (None, None))
        if extent == "flag":
            constants[name] = operand
        elif isinstance(operand, (int, float)):
            if not isinstance(given, (int, float)) or given != operand:
                return None
            if place is None or type(given) is not type(operand):  # A default, or 2 for 2.0.
                constants[name] = operand
            else:
                inputs.append((name, place))
        elif place is None or type(given) not in backend.array_types:
            return None
        else:
            # Results take their shape from logits, so those must have every axis.
            rank = given.ndim if call.record(name) == LOGITS else operands["x"].ndim
            added = missing_axes(extent, given.ndim, rank, call.axis)
            if not _is_view(backend.layout(given), backend.layout(operand), added):
                return None
            inputs.append((name, place))
    arrays = {place for place, given in arguments.values() if type(given) in backend.array_types}
    return (constants, inputs) if arrays <= {place for _, place in inputs} else None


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
