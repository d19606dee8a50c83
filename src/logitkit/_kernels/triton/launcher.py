"""The `Launcher` on Triton: record an operation once for each layout, and then replay it."""

import functools
import importlib
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..._core.alignment import missing_axes
from ..._core.operation import TABLE
from ..._core.types import Array, DType, Operands, Shape
from .. import KernelFailure
from . import KERNELS, compiler
from .recorder import SCRATCH, Buffer, Launch, Number, Recorder, Slots
from .tiling import VECTOR_BYTES

_RECORDINGS = 4096
_NUMBERS = (int, float)


class Memory(Hashable, Protocol):
    """What launching needs of an array library."""

    def describe(self, array: Array) -> tuple[int, DType, Shape, Shape]:
        """The address, the dtype, the shape, and the strides in entries."""

    def stream(self, device: int) -> int | None:
        """The current stream, or None if another device is current."""

    def on(self, device: int) -> AbstractContextManager[Any]: ...
    def empty(self, like: Array, shape: Shape, dtype: str) -> Array: ...


class TritonLauncher:
    name, kernels = "triton", KERNELS
    within = None  # The kernels check the range of each setting.

    def __init__(self, memory: Memory, device: int) -> None:
        self.memory, self.device = memory, device
        self._replay = functools.lru_cache(_RECORDINGS)(functools.partial(_Replay, device))

    def launch(self, kernel: str, axis: int, slots: Operands, /) -> None:
        """This is most of a small call's time, so it is one function."""
        memory = self.memory
        stream = memory.stream(self.device)
        if stream is None:
            with memory.on(self.device):
                return self.launch(kernel, axis, slots)
        kinds: list[Any] = []
        values: list[Any] = [None]  # The first place is `SCRATCH`.
        for name, value in slots.items():
            if value is None:
                continue
            if isinstance(value, _NUMBERS):
                kinds.append((name, value if name in TABLE[kernel].flags else type(value)))
            else:
                value, dtype, shape, strides = memory.describe(value)
                kinds.append((name, dtype, shape, strides, not value % VECTOR_BYTES))
            values.append(value)
        replay = self._replay(kernel, axis, *kinds)
        if replay.failure:
            raise KernelFailure(replay.failure)
        if replay.scratch_bytes:
            # Freed on return, which is safe: the allocator reuses it on this stream only.
            scratch = memory.empty(slots["x"], (replay.scratch_bytes,), "uint8")
            values[SCRATCH] = memory.describe(scratch)[0]
        for step in replay.steps:
            arguments = step.arguments.copy()
            for at, source, offset, strides in step.addresses:
                arguments[at] = (values[source] + offset,) + strides  # noqa: RUF005 (it is quicker)
            for at, source, convert in step.numbers:
                arguments[at] = (convert(values[source]),)
            try:
                step.start(*arguments, stream=stream)
            except Exception as error:
                replay.failure = compiler.report(step.variant, error)
                if step is not replay.steps[0] and self._is_in_place(kernel, slots):
                    raise  # An earlier launch has overwritten what the definition would read.
                raise KernelFailure(replay.failure) from error
        return None

    def _is_in_place(self, kernel: str, slots: Operands) -> bool:
        arrays = {n: a for n, a in slots.items() if a is not None and not isinstance(a, _NUMBERS)}
        addresses = {name: self.memory.describe(array)[0] for name, array in arrays.items()}
        results = {addresses.pop(name) for name in TABLE[kernel].results if name in addresses}
        return not results.isdisjoint(addresses.values())


def record(kernel: str, axis: int, kinds: tuple[Any, ...]) -> Recorder:
    """Run an operation's host code. It gets the cache's key and no more, so it cannot go stale."""
    slots: Slots = {}
    for source, (name, kind, *layout) in enumerate(kinds, SCRATCH + 1):
        if layout:
            shape, strides, aligned = layout
            dtype = str(kind).removeprefix("torch.")
            slots[name] = Buffer(source, dtype, tuple(shape), strides, aligned)
        else:
            slots[name] = Number(source, issubclass(kind, float)) if callable(kind) else kind
    rank, records = len(slots["x"].shape), TABLE[kernel].records
    for name, slot in slots.items():
        if isinstance(slot, Buffer) and len(slot.shape) < rank:
            for at in missing_axes(records[name].extent, len(slot.shape), rank, axis):
                slots[name] = slots[name].with_axis(at)
    recorder = Recorder()
    _host_code(kernel)(recorder, axis, slots)
    return recorder


@functools.cache
def _host_code(kernel: str) -> Any:
    return getattr(importlib.import_module("." + KERNELS[kernel], __package__), "launch_" + kernel)


class _Step:
    """One launch: its fixed arguments, and the places that each call fills in."""

    def __init__(self, launch: Launch, device: int) -> None:
        self.variant = launch.variant
        self.start = compiler.load(launch.variant, launch.programs, device)
        self.arguments: list[Any] = [launch.extent]
        self.addresses: list[tuple[int, int, int, Shape]] = []
        self.numbers: list[tuple[int, int, Callable[[Any], Any]]] = []
        for at, (operand, strides) in enumerate(zip(launch.operands, launch.strides, strict=True)):
            if isinstance(operand, Buffer):
                self.addresses.append((at + 1, operand.source, operand.offset, strides))
            elif isinstance(operand, Number):
                convert = operand.convert or (float if operand.is_float else int)
                self.numbers.append((at + 1, operand.source, convert))
            self.arguments.append(None if operand is None else (operand,))
        self.arguments += launch.variant.constants


class _Replay:
    """An operation's launches, compiled before the first one starts."""

    def __init__(self, device: int, kernel: str, axis: int, *kinds: Any) -> None:
        try:
            recorder = record(kernel, axis, kinds)
            self.steps = [_Step(launch, device) for launch in recorder.launches]
            self.scratch_bytes, self.failure = recorder.scratch_bytes, ""
        except KernelFailure as failure:
            self.failure = str(failure)
