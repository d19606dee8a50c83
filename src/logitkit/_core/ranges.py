"""Checking that a setting lies in its range."""

import sys

from .dtypes import cast, limits
from .errors import nan_where, reject, within
from .operation import LARGEST, Operand, Range
from .protocols import Backend, Rows
from .types import Array, DType

SMALLEST = sys.float_info.min
POSITIVE, FINITE = Range(SMALLEST), Range(-LARGEST)


def describe_range(least: float, most: float) -> str:
    if most != LARGEST:
        return f"between {least:g} and {most:g}"
    return "finite" if least < 0 else "finite and above 0" if least else "finite and at least 0"


def narrowed(backend: Backend, bounds: Range, dtype: DType) -> Range:
    """The part of a range that the compute dtype holds, with a positive end still positive."""
    tiny, largest = limits(backend, dtype)
    least = max(bounds.least, tiny if bounds.least > 0 else -largest)
    return Range(least, min(bounds.most, largest))


def in_range(rows: Rows, name: str, given: Array, record: Operand) -> Array:
    """The setting in the compute dtype. A value out of range is an error, or else becomes NaN."""
    backend = rows.backend
    assert record.range is not None
    bounds, values = record.range, cast(backend, given, backend.dtypes.compute(rows.x.dtype))
    if within(backend, values, *narrowed(backend, bounds, values.dtype)):
        return values

    def right() -> str:
        return f"{describe_range(*bounds)} in {values.dtype}"

    bad = reject(rows, _outside(rows, values, bounds), name, given, right, record.extent)
    return nan_where(backend, bad, values)


def check_range(rows: Rows, name: str, given: Array, record: Operand) -> None:
    """Only the error of `in_range`, so a GPU does no work for it. The operation gives the NaN."""
    backend, bounds = rows.backend, record.range
    assert bounds is not None
    if backend.is_concrete_on_cpu(given):
        in_range(rows, name, given, record)
    else:
        backend.defer(lambda: _outside(rows, given, bounds))


def _outside(rows: Rows, values: Array, bounds: Range) -> Array:
    backend, dtype = rows.backend, rows.backend.dtypes.compute(rows.x.dtype)
    values, (least, most) = cast(backend, values, dtype), narrowed(backend, bounds, dtype)
    return ~((values >= least) & (values <= most))
