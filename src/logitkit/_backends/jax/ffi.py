"""The C++ kernels inside a program that XLA compiles for a CPU."""

import functools
import warnings
from typing import Any

import jax
import numpy as np

from ..._core.call import OpCall
from ..._core.types import Arrays, Operands
from ..._kernels import cpu
from ..numpy import has_kernel_dtypes

_TARGET = "logitkit"


@functools.cache
def is_available() -> bool:
    if cpu.native is None:
        return False
    try:
        jax.devices("cpu")  # Once its backend has started, JAX refuses a handler by raising here.
        jax.ffi.register_ffi_target(_TARGET, cpu.native.xla_handler(), platform="cpu")
    except Exception as error:
        warnings.warn(
            f"JAX refused logitkit's C++ kernels ({error}), so it runs on the slower definitions",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def serves(call: OpCall, own: Operands) -> bool:
    shape = own["x"].shape
    if not all(isinstance(size, int) for size in shape) or call.op.kernel not in cpu.KERNELS:
        return False
    fits = has_kernel_dtypes(own) and cpu.launcher_for(shape, call.axis) is not None
    return fits and is_available()


def launch(call: OpCall, own: Operands, results: dict[str, Any]) -> Arrays:
    """`results` gives the shape and dtype of each."""
    arrays = {name: value for name, value in own.items() if isinstance(value, jax.Array)}
    numbers = {
        name: np.float64(value) if isinstance(value, float) else np.int64(value)
        for name, value in own.items()
        if name not in arrays and value is not None
    }
    found = jax.ffi.ffi_call(_TARGET, list(results.values()))(
        *arrays.values(),
        kernel=call.op.kernel,
        axis=np.int64(call.axis),
        slots=",".join([*arrays, *results]),
        **numbers,
    )
    return dict(zip(results, found, strict=True))


def take_rows(array: Any, start: Any, size: int) -> Any:
    """A dynamic slice of the first axis. XLA's own would first widen all of a bfloat16 array."""
    result = jax.ShapeDtypeStruct((size, *array.shape[1:]), array.dtype)
    return jax.ffi.ffi_call(_TARGET, result)(array, start, kernel="take_rows")


def put_rows(array: Any, start: Any, part: Any) -> Any:
    call: Any = jax.ffi.ffi_call(_TARGET, array, input_output_aliases={0: 0})
    return call(array, start, part, kernel="put_rows")
