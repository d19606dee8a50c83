"""CuPy, which makes arrays and runs kernels on the current device."""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy
import cupy

from .._core.types import Array, DType, Operands
from .._kernels import Launcher, triton
from .generic import GenericBackend, GenericReductions, GenericSeeds
from .numpy import NumPyDtypes, has_kernel_dtypes


class _Memory:
    """What launching a Triton kernel needs of CuPy."""

    on = cupy.cuda.Device

    def layout(self, array: Any) -> Any:
        size = array.itemsize
        return array.dtype, array.shape, tuple([stride // size for stride in array.strides])

    def pointer(self, array: Any) -> int:
        return array.data.ptr

    def device(self, array: Any) -> int:
        return array.data.device_id

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str = "float32") -> Array:
        return cupy.ndarray(shape, dtype)


MEMORY = _Memory()


class _Reductions(GenericReductions):
    def histogram(self, indices: Array, length: int, dtype: DType) -> Array:
        counts = cupy.zeros((*indices.shape[:-1], length), dtype)
        rows = [self.positions(indices, axis) for axis in range(indices.ndim - 1)]
        cupy.add.at(counts, (*rows, indices), 1)
        return counts


class _Seeds(GenericSeeds):
    def would_freeze(self, generator: Any, like: Any) -> bool:
        return bool(cupy.cuda.get_current_stream(like.device.id).is_capturing())


class CuPyBackend(GenericBackend):
    Dtypes, Reductions, Seeds = NumPyDtypes, _Reductions, _Seeds

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        with cupy.cuda.Device(arguments[0].x.data.device_id):
            return definition(*arguments)

    def launcher(self, operands: Operands, axis: int) -> Launcher | None:
        x = operands["x"]
        if x.size and has_kernel_dtypes(operands, "feE") and triton.allowed():
            return triton.launcher_for(MEMORY, x.data.device_id)
        return None

    def is_concrete_on_cpu(self, array: Array) -> bool:
        return False

    def from_numpy(self, array: Any, like: Any) -> Array:
        with like.device:
            return super().from_numpy(array, like)


CUPY = CuPyBackend(array_api_compat.cupy, "cupy")
