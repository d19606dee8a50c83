"""Starting a kernel on the arrays of any library.

All that depends only on shapes, strides and dtypes is worked out once. That makes a call cheaper
than Triton's own dispatch, and lets it name the stream.
"""

import functools
import math
import warnings
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton
from triton.compiler import ASTSource

from ..._core.types import Array, DType
from .. import KernelFailure
from .tiling import Tiling

Layout = tuple[DType, tuple[int, ...], tuple[int, ...]]
"""A dtype, a shape, and strides in entries."""

INTERPRETED = triton.knobs.runtime.interpret
_VECTOR_BYTES, _VECTOR_ENTRIES = 16, 8
_TYPES = {"bool": "u8", "bfloat16": "bf16"} | {
    f"{kind}{bits}": f"{short}{bits}"
    for kind, short in (("float", "fp"), ("int", "i"), ("uint", "u"))
    for bits in (8, 16, 32, 64)
}

# Why each plan that could not start, and each variant that could not be compiled, failed.
_failures: dict[Hashable, str] = {}


class Memory(Hashable, Protocol):
    """What launching needs of an array library."""

    def layout(self, array: Array) -> Layout: ...
    def pointer(self, array: Array) -> int: ...
    def device(self, array: Array) -> int: ...
    def on(self, device: int) -> AbstractContextManager[Any]: ...
    def stream(self, device: int) -> int: ...
    def empty(self, like: Array, shape: tuple[int, ...], dtype: str = "float32") -> Array: ...


class Slot(NamedTuple):
    """What the compiler is told of one value: its type, and a constant or a divisor of it."""

    type: str
    known: int | None = None


class Plan(NamedTuple):
    programs: int
    extent: tuple[Any, ...]
    strides: tuple[tuple[int, ...], ...]
    constants: tuple[Any, ...]
    slots: tuple[Any, ...]


def launch(
    memory: Memory, kernel: Any, tiling: Tiling, axis: int, *operands: Any, flags: Any = ()
) -> None:
    """Run `kernel` over the rows of the first operand, an aligned array.

    The others are None, numbers, aligned arrays, or arrays of the batch shape or of no shape.
    """
    values, kinds = describe(memory, operands)
    device = memory.device(operands[0])
    key = kernel, device, tiling, axis, kinds, flags
    if _failures and key in _failures:
        raise KernelFailure(_failures[key])
    with memory.on(device):
        plan, start = _prepared(*key)
        pairs = zip(values, plan.strides, strict=True)
        arguments = [None if value is None else (value, *strides) for value, strides in pairs]
        try:
            start(plan.extent, *arguments, *plan.constants, stream=memory.stream(device))
        except Exception as error:
            raise _failed(key, kernel, error) from error


def _failed(key: Hashable, kernel: Any, error: Exception) -> KernelFailure:
    _failures[key] = cause = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"logitkit's Triton kernel {kernel.fn.__name__} failed ({cause}), so calls like this one "
        "run on the slower definitions",
        RuntimeWarning,
        stacklevel=2,
    )
    return KernelFailure(cause)


def describe(memory: Memory, operands: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    """Separate what changes from call to call from what a plan depends on."""
    values, kinds = [], []
    for operand in operands:
        kind: Any = None
        if isinstance(operand, (int, float)):
            kind = _number_type(operand)
        elif operand is not None:
            pointer = memory.pointer(operand)
            kind = memory.layout(operand), pointer % _VECTOR_BYTES == 0
            operand = operand if INTERPRETED else pointer
        values.append(operand)
        kinds.append(kind)
    return values, tuple(kinds)


@functools.lru_cache(maxsize=4096)
def _prepared(
    kernel: Any, device: int, tiling: Tiling, axis: int, kinds: Any, flags: Any
) -> tuple[Plan, Any]:
    plan = make_plan(tiling, axis, kinds, flags)
    if INTERPRETED:
        return plan, functools.partial(_interpret, kernel[plan.programs,])
    variant = kernel, plan.slots, plan.constants, tiling.warps, device
    if variant in _failures:
        raise KernelFailure(_failures[variant])
    try:
        # Indexing loads the code, and refuses it if the card has too little shared memory.
        return plan, _compiled(*variant)[plan.programs, 1, 1]
    except Exception as error:
        raise _failed(variant, kernel, error) from error


def _interpret(kernel: Any, *arguments: Any, stream: int) -> None:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        kernel(*arguments)


@functools.cache
def _compiled(kernel: Any, slots: Any, constants: Any, warps: int, device: int) -> Any:
    """Compiled code belongs to the device that first runs it."""
    return build(kernel, slots, constants, warps, triton.runtime.driver.active.get_current_target())


def build(kernel: Any, slots: Any, constants: Any, warps: int, target: Any) -> Any:
    return triton.compile(source_of(kernel, slots, constants), target, options_for(warps))


def options_for(warps: int) -> dict[str, Any]:
    return {"num_warps": warps, "enable_fp_fusion": True, "sanitize_overflow": False}


def source_of(kernel: Any, slots: Any, constants: Any) -> Any:
    fixed: dict[tuple[int, ...], Any]
    fixed = {(len(slots) + at,): value for at, value in enumerate(constants)}
    hints = {}

    def declared(slot: Any, path: tuple[int, ...]) -> Any:
        if not isinstance(slot, Slot):
            return tuple(declared(inner, (*path, at)) for at, inner in enumerate(slot))
        if slot.type == "constexpr":
            fixed[path] = slot.known
        elif slot.known:
            hints[path] = [["tt.divisibility", slot.known]]
        return slot.type

    types = (*declared(slots, ()), *["constexpr"] * len(constants))
    return ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), fixed, hints)


def make_plan(tiling: Tiling, axis: int, kinds: Any, flags: Any) -> Plan:
    shape = kinds[0][0][1]
    arrays = {at: kind for at, kind in enumerate(kinds) if isinstance(kind, tuple)}
    spread = [_broadcast_strides(layout, len(shape), axis) for layout, _ in arrays.values()]
    sizes, *batch_strides = zip(*_batch_axes(shape, axis, spread), strict=True)

    strides: list[tuple[int, ...]] = [()] * len(kinds)
    slots: list[Any] = [Slot("constexpr") if kind is None else (Slot(kind),) for kind in kinds]
    for at, own, batch in zip(arrays, spread, batch_strides, strict=True):
        (dtype, _, _), aligned = arrays[at]
        strides[at] = own[axis], *batch
        # Only an array with many values a row is worth a variant for its alignment.
        wide = own[axis] != 0
        name = str(dtype).removeprefix("torch.")
        slots[at] = (
            Slot(f"*{_TYPES.get(name, name)}", _VECTOR_BYTES if wide and aligned else None),
            *(_integer(stride, wide, wide) for stride in strides[at]),
        )
    across = strides[0][1] == 1
    extent = (
        _integer(tiling.length, False, not across),
        _integer(tiling.parts, True, False),
        tuple(_integer(size, False, across) for size in sizes),
    )
    programs = tiling.parts * -(-sizes[0] // tiling.shape[0]) * math.prod(sizes[1:])
    return Plan(
        programs,
        (tiling.length, tiling.parts, sizes),
        tuple(strides),
        (*flags, tiling.shape),
        (extent, *slots),
    )


def _broadcast_strides(layout: Layout, rank: int, axis: int) -> list[int]:
    _, shape, strides = layout
    spread = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    if len(shape) == rank - 1:
        spread.insert(axis, 0)
    return spread or [0] * rank


def _batch_axes(shape: tuple[int, ...], axis: int, spread: list[list[int]]) -> Iterator[list[int]]:
    """Each batch axis's size and strides, innermost first, joined where every array allows."""
    size, strides = 1, [0] * len(spread)
    for at in reversed(range(len(shape))):
        if at == axis or shape[at] == 1:
            continue
        outer = [own[at] for own in spread]
        if size == 1:
            strides = outer
        elif outer != [stride * size for stride in strides]:
            yield [size, *strides]
            size, strides = 1, outer
        size *= shape[at]
    yield [size, *strides]


def _number_type(number: float) -> str:
    return "fp64" if isinstance(number, float) else "i32" if -(2**31) <= number < 2**31 else "i64"


def _integer(value: int, if_one: bool, if_aligned: bool) -> Slot:
    """Unit strides and aligned sizes are what allow vector loads."""
    if if_one and value == 1:
        return Slot("constexpr", 1)
    aligned = if_aligned and value % _VECTOR_ENTRIES == 0
    return Slot(_number_type(value), _VECTOR_ENTRIES if aligned else None)
