"""CuPy, which makes arrays and runs kernels on the current device."""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy
import cupy

from .._core.types import Array, Operands
from .._kernels import Launcher, triton
from .generic import GenericBackend, GenericSeeds, MutableProducts, UfuncReductions
from .numpy import NumPyDtypes, has_kernel_dtypes
from .plans import Layout


class _Memory:
    """What launching a Triton kernel needs of CuPy."""

    on = cupy.cuda.Device

    def describe(self, array: Any) -> Any:
        strides = tuple([stride // array.itemsize for stride in array.strides])
        return array.data.ptr, array.dtype, array.shape, strides

    def stream(self, device: int) -> int | None:
        current = device == cupy.cuda.runtime.getDevice()
        return cupy.cuda.get_current_stream(device).ptr if current else None

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str = "float32") -> Array:
        return cupy.ndarray(shape, dtype)


MEMORY = _Memory()


class _Seeds(GenericSeeds):
    def would_freeze(self, generator: Any, like: Any) -> bool:
        return bool(cupy.cuda.get_current_stream(like.device.id).is_capturing())


class CuPyBackend(GenericBackend):
    Dtypes, Reductions, Seeds = NumPyDtypes, UfuncReductions, _Seeds
    Products = MutableProducts

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        with cupy.cuda.Device(arguments[0].x.data.device_id):
            return definition(*arguments)

    def launcher(self, operands: Operands, axis: int) -> Launcher | None:
        x = operands["x"]
        # The kernels take no float64 ("d") logits, but do read float64 settings and weights.
        if x.size and x.dtype.char != "d" and has_kernel_dtypes(operands) and triton.allowed():
            return triton.launcher_for(MEMORY, x.data.device_id)
        return None

    array_types = (cupy.ndarray,)

    @staticmethod
    def describe(array: Any) -> Any:
        """A plan does not select the device as `run` does, so it serves only the current one."""
        device = array.data.device_id
        return (array.dtype, array.ndim, device) if device == cupy.cuda.get_device_id() else None

    def plan_context(self) -> Any:
        return () if triton.allowed() else None

    def layout(self, array: Any) -> Layout:
        return array.data.ptr, array.dtype, array.shape, array.strides

    def is_concrete_on_cpu(self, array: Array) -> bool:
        return False

    def from_numpy(self, array: Any, like: Any) -> Array:
        with like.device:
            return super().from_numpy(array, like)


CUPY = CuPyBackend(array_api_compat.cupy, "cupy")
