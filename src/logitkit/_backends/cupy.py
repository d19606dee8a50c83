"""CuPy, which makes arrays and runs kernels on the current device."""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy
import cupy

from .._kernels import triton
from .._primitives import DEFINITIONS, Primitives
from .._types import Array, Rows
from .base import frozen_draw
from .numpy import NumPyDtypes


class _Memory:
    """What launching a Triton kernel needs of CuPy."""

    on = cupy.cuda.Device

    def layout(self, array: Array) -> Any:
        size = array.itemsize
        return array.dtype, array.shape, tuple([stride // size for stride in array.strides])

    def pointer(self, array: Array) -> int:
        return array.data.ptr

    def device(self, array: Array) -> int:
        return array.data.device_id

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str = "float32") -> Array:
        return cupy.ndarray(shape, dtype)


_TRITON = triton.OnTriton(_Memory(), cupy)


class CuPyBackend(NumPyDtypes):
    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        with cupy.cuda.Device(arguments[0].x.data.device_id):
            return definition(*arguments)

    def kernels(self, rows: Rows) -> Primitives:
        x = rows.x
        fits = x.size and x.dtype.char in "eEf"  # E is ml_dtypes' bfloat16.
        wanted = fits and triton.allowed(by_default=True)
        if wanted and triton.runs_on(_TRITON.memory, x.data.device_id):
            return _TRITON
        return DEFINITIONS

    def readable(self, array: Array) -> bool:
        return False

    def adopt(self, array: Array, like: Array) -> Array:
        with like.device:
            return super().adopt(array, like)

    def check_fresh_draw(self, generator: Any, like: Array) -> None:
        if cupy.cuda.get_current_stream(like.device.id).is_capturing():
            raise frozen_draw(generator, "CuPy arrays for seed and step")


CUPY = CuPyBackend(array_api_compat.cupy)
CUPY.library = "cupy"
