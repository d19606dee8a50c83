"""Recording the launches of an operation, from the layouts of its arrays alone.

An operation's host code is `launch_<name>(recorder, axis, slots)`. It runs once for each layout,
and never sees a value: in `slots` an array is a `Buffer`, and a number is a `Number` unless the
operation declares it a flag. An absent operand, or a result that is not wanted, is not in `slots`.
It may raise `KernelFailure`, to leave a layout to the definition with no warning.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ..._core.types import Shape
from .compiler import Parameter, Variant
from .tiling import VECTOR_BYTES, VECTOR_ENTRIES, Tiling, cdiv

SCRATCH = 0
"""The source of every scratch buffer: they share one allocation."""

_SCRATCH_ALIGNMENT = 128  # A cache line.
_TYPES = {"bool": ("u8", 1), "bfloat16": ("bf16", 2)} | {
    f"{kind}{bits}": (f"{short}{bits}", bits // 8)
    for kind, short in (("float", "fp"), ("int", "i"), ("uint", "u"))
    for bits in (8, 16, 32, 64)
}
_parameter = functools.cache(Parameter)  # There are few, and finding one is quicker than making it.
_ABSENT = Parameter("constexpr")

Slots: TypeAlias = dict[str, Any]


class Buffer(NamedTuple):
    """An array's layout, and where each call finds its address."""

    source: int
    dtype: str
    shape: Shape
    strides: Shape
    """In entries."""
    aligned: bool
    offset: int = 0
    """In bytes."""

    @property
    def itemsize(self) -> int:
        return _TYPES[self.dtype][1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        """Whether its entries fill a stretch of memory, in any order of the axes."""
        steps = sorted((step, n) for n, step in zip(self.shape, self.strides, strict=True) if n > 1)
        return all(
            step == math.prod(n for _, n in steps[:at]) for at, (step, _) in enumerate(steps)
        )

    def with_axis(self, axis: int) -> "Buffer":
        """`expand_dims`."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def swapped(self, first: int, second: int) -> "Buffer":
        """`swapaxes`."""
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        shape, strides = zip(*[(self.shape[at], self.strides[at]) for at in order], strict=True)
        return self._replace(shape=shape, strides=strides)

    def flat(self) -> "Buffer":
        """A packed array as one row, in the order of its memory."""
        return self._replace(shape=(self.size,), strides=(1,))


class Number(NamedTuple):
    """A Python number that each call gives anew. Kernels get it as a float64 or an int64."""

    source: int
    is_float: bool
    convert: Callable[[Any], Any] | None = None
    """Applied on the host, on each call."""


class Launch(NamedTuple):
    variant: Variant
    programs: int
    extent: tuple[Any, ...]
    operands: tuple[Any, ...]
    strides: tuple[Shape, ...]
    """For each `Buffer` of `operands`: along a row, then along the batch axes, innermost first."""


class Recorder:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.scratch_bytes = 0

    def scratch(self, shape: Shape, dtype: str = "float32") -> Buffer:
        """A contiguous array that lasts for one call, and is not cleared."""
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        buffer = Buffer(SCRATCH, dtype, shape, strides, True, self.scratch_bytes)
        size = math.prod(shape) * buffer.itemsize
        self.scratch_bytes += -(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return buffer

    def per_row(self, x: Buffer, axis: int, size: int = 1, dtype: str = "float32") -> Buffer:
        """Scratch for `size` values a row."""
        return self.scratch((*x.shape[:axis], size, *x.shape[axis + 1 :]), dtype)

    def start(
        self, kernel: Any, tiling: Tiling, axis: int, *operands: Any, flags: tuple[Any, ...] = ()
    ) -> None:
        """Run `kernel(extent, *operands, *flags, tiling.shape)` over the first operand's rows.

        The others are None, a `Number`, a Python number that the layouts decide, or a `Buffer`
        that has the first one's rank and broadcasts to its rows, or has no axes.
        """
        sizes, strides = joined_axes(axis, operands)
        # Rows are loaded in vectors along them, or across them where they lie side by side.
        across, vector = strides[0][1] == 1, getattr(tiling.shape, "vector", 1)
        divisor = VECTOR_ENTRIES if vector == 1 else vector
        extent = (
            _integer(tiling.length, False, 1 if across else divisor),
            _integer(tiling.parts, True, 1),
            tuple(_integer(size, False, divisor if across else 1) for size in sizes),
        )
        declared = [
            _ABSENT if operand is None else _parameters(operand, own, divisor, tiling.length)
            for operand, own in zip(operands, strides, strict=True)
        ]
        variant = Variant(
            kernel, (extent, *declared), (*flags, tiling.shape), tiling.warps, tiling.registers
        )
        programs = count_programs(tiling, sizes)
        extent_values = tiling.length, tiling.parts, sizes
        self.launches.append(Launch(variant, programs, extent_values, operands, strides))


def named(kernel: Any, slots: Slots, first: str, last: str) -> list[Any]:
    """The slots that a run of a kernel's parameters name, with None for the absent ones."""
    names = kernel.arg_names
    return [slots.get(name) for name in names[names.index(first) : names.index(last) + 1]]


def count_programs(tiling: Tiling, sizes: Shape) -> int:
    return tiling.parts * cdiv(sizes[0], tiling.shape[0]) * math.prod(sizes[1:])


def joined_axes(axis: int, operands: tuple[Any, ...]) -> tuple[Shape, tuple[Shape, ...]]:
    """The sizes of the batch axes, joined where every array allows, and the `Launch.strides`."""
    shape, buffers = operands[0].shape, [each for each in operands if isinstance(each, Buffer)]

    def along(at: int) -> list[int]:
        return [each.strides[at] if each.shape and each.shape[at] > 1 else 0 for each in buffers]

    sizes: list[int] = []
    steps = [along(axis)]
    for at in reversed(range(len(shape))):
        if at == axis or shape[at] == 1:
            continue
        outer = along(at)
        if sizes and outer == [step * sizes[-1] for step in steps[-1]]:
            sizes[-1] *= shape[at]
        else:
            sizes.append(shape[at])
            steps.append(outer)
    if not sizes:
        sizes, steps = [1], [*steps, [0] * len(buffers)]
    own = zip(*steps, strict=True)
    return tuple(sizes), tuple([next(own) if isinstance(each, Buffer) else () for each in operands])


def _parameters(operand: Any, strides: Shape, divisor: int, length: int) -> Any:
    if isinstance(operand, Buffer):
        reach = _number_type(strides[0] * length)
        return _array_parameters(operand.dtype, operand.aligned, strides, divisor, reach)
    if isinstance(operand, Number):
        return (_parameter("fp64" if operand.is_float else "i64"),)
    return (_parameter(_number_type(operand)),)


@functools.lru_cache(256)  # A new layout still shares most of its arrays' with recent ones.
def _array_parameters(dtype: str, aligned: bool, strides: Shape, divisor: int, reach: str) -> Any:
    # Only an array with many values a row is worth a variant for its alignment.
    wide = strides[0] != 0
    pointer = _parameter("*" + _TYPES[dtype][0], VECTOR_BYTES if wide and aligned else None)
    along, *batch = [_integer(stride, wide, divisor if wide else 1) for stride in strides]
    if along.type == "i32":  # Kernels multiply it by a column, in its own type.
        along = _parameter(reach, along.known)
    return pointer, along, *batch


def _number_type(number: float) -> str:
    return "fp64" if isinstance(number, float) else "i32" if -(2**31) <= number < 2**31 else "i64"


def _integer(value: int, if_one: bool, divisor: int) -> Parameter:
    """Unit strides and aligned sizes are what allow vector loads."""
    if if_one and value == 1:
        return _parameter("constexpr", 1)
    divides = divisor > 1 and value % divisor == 0
    return _parameter(_number_type(value), divisor if divides else None)
