"""NumPy, and the dtypes that other libraries share with it."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.protocols import settings
from .._core.types import Array, DType, Operands
from .._definitions.stream import Seed
from .._kernels import Launcher, cpu
from .generic import GenericBackend, GenericDtypes, GenericSeeds, MutableProducts, UfuncReductions
from .plans import Allocator, Layout

_KINDS = {"f": "float", "i": "integer", "u": "integer", "b": "bool"}
_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
_KERNEL_FLOATS = "fdeE"  # as `dtype.char`, where E is ml_dtypes' bfloat16


class NumPyDtypes(GenericDtypes):
    """NumPy's dtypes, and the small floats of ml_dtypes, such as bfloat16."""

    def kind(self, dtype: DType) -> str | None:
        kind = _KINDS.get(dtype.kind)
        if kind is None and dtype.name.startswith(("bfloat", "float")):
            return "float"
        return kind

    def resolve(self, dtype: Any) -> DType:
        return np.dtype(dtype)

    def is_signed(self, dtype: DType) -> bool:
        return bool(dtype.kind == "i")

    def compute(self, dtype: DType) -> DType:
        return _FLOAT32 if dtype.itemsize < 4 else dtype

    def default_float(self, like: Array) -> DType:
        return _FLOAT64

    def widest_float(self, like: Array) -> DType:
        return self.default_float(like)

    def index(self, like: Array) -> DType:
        return _INT64


def has_kernel_dtypes(operands: Operands) -> bool:
    """Whether x is a float, and every float has a dtype that the kernels read."""
    for value in operands.values():
        dtype = getattr(value, "dtype", None)
        if dtype is not None and dtype.char not in _KERNEL_FLOATS and dtype.kind not in "iub":
            return False
    return operands["x"].dtype.char in _KERNEL_FLOATS


class _Reductions(UfuncReductions):
    def sum(self, values: Any, axis: int) -> Array:
        # NumPy's sum is accurate only along contiguous memory, so add in float64.
        if values.dtype == _FLOAT32:
            return values.sum(axis, _FLOAT64, keepdims=True).astype(_FLOAT32)
        return super().sum(values, axis)

    def total(self, values: Any) -> Array:
        return np.add.reduce(values.ravel())

    def all_within(self, values: Any, least: float, most: float) -> bool:
        if cpu.CPU is not None and values.dtype.char in "fd":
            return cpu.CPU.within(values, least, most)
        return super().all_within(values, least, most)

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        same = source % array.ndim == destination % array.ndim
        return array if same else super().move_axis(array, source, destination)

    def largest(self, values: Any, count: int | None) -> Array:
        if count is not None:
            values = np.partition(values, -count, axis=-1)[..., -count:]
        return super().largest(values, None)


class _Seeds(GenericSeeds):
    def fresh(self, generator: Any, like: Array) -> Seed:
        if generator is None:
            return super().fresh(None, like)
        return int(generator.integers(2**64, dtype=np.uint64))

    def rewinder(self, generator: Any) -> Callable[[], None]:
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)


class NumPyBackend(GenericBackend):
    Dtypes, Reductions, Seeds = NumPyDtypes, _Reductions, _Seeds
    Products = MutableProducts

    @functools.cached_property
    def xp(self) -> Any:
        # Imported on first use, because that takes longer than importing all of logitkit.
        import array_api_compat.numpy

        return array_api_compat.numpy

    @np.errstate(all="ignore")
    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        """A result with no axes is a scalar, as NumPy's own are."""
        result = definition(*arguments)
        if (recording := getattr(settings, "recording", None)) is not None:
            recording.arrays = result
        if isinstance(result, (tuple, list)):
            return type(result)([part if part.ndim else part[()] for part in result])
        return result if result.ndim else result[()]

    def launcher(self, operands: Operands, axis: int) -> Launcher | None:
        known = has_kernel_dtypes(operands)
        return cpu.launcher_for(operands["x"].shape, axis) if known else None

    def empty(self, example: Array, dtype: DType) -> Callable[[Any, Any], Array]:
        return lambda x, shape: np.empty(shape, dtype)

    def empty_like(self, example: Array, dtype: DType) -> Allocator:
        """In the layout of the array, unless that is broadcast."""
        return lambda x: np.empty(x.shape, dtype) if 0 in x.strides else np.empty_like(x, dtype)

    array_types = (np.ndarray,)
    describe = staticmethod(operator.attrgetter("dtype", "ndim"))

    def plan_context(self) -> Any:
        return ()

    def layout(self, array: Any) -> Layout:
        return array.__array_interface__["data"][0], array.dtype, array.shape, array.strides

    def is_concrete_on_cpu(self, array: Array) -> bool:
        return True

    def from_numpy(self, array: Any, like: Array) -> Array:
        return array

    def check_device(self, name: str, array: Array, like: Array) -> Array:
        return array

    def device(self, array: Array) -> Any:
        return None


NUMPY = NumPyBackend(None, "numpy")
PORTABLE_NUMPY = NumPyBackend(None, "numpy", portable=True)
