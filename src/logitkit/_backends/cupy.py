"""CuPy, which makes arrays and runs kernels on the current device."""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy
import cupy

from .._types import Array
from .base import frozen_draw
from .numpy import NumPyDtypes


class CuPyBackend(NumPyDtypes):
    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        with arguments[0].x.device:
            return definition(*arguments)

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
