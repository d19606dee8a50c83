"""Casts, and the limits of the dtype that a row is computed in."""

import sys
from typing import NamedTuple

from .protocols import Backend, Rows
from .types import Array, DType, PerRow


class FloatLimits(NamedTuple):
    tiny: float
    """The smallest normal number."""
    largest: float


_SINGLE = FloatLimits(2.0**-126, (2 - 2.0**-23) * 2.0**127)
_DOUBLE = FloatLimits(sys.float_info.min, sys.float_info.max)


def limits(backend: Backend, dtype: DType) -> FloatLimits:
    return _SINGLE if backend.dtypes.compute(dtype) == backend.xp.float32 else _DOUBLE


def cast(backend: Backend, array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else backend.xp.astype(array, dtype)


def as_float(backend: Backend, array: Array) -> Array:
    if backend.dtypes.kind(array.dtype) == "float":
        return array
    return backend.xp.astype(array, backend.dtypes.default_float(array))


def as_array(rows: Rows, value: PerRow, dtype: DType) -> Array:
    if isinstance(value, (int, float)):
        return rows.backend.scalar(value, dtype, rows.x)
    return cast(rows.backend, value, dtype)
