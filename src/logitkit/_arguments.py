"""Checking what callers pass: numbers, and arrays that must live with the logits.

Nothing here computes on an array, so all of a call's arithmetic can be compiled as one.
"""

import math
import numbers
import sys
from typing import Any

import numpy as np

from ._backends import backend_of, library_name
from ._backends.base import Backend
from ._backends.numpy import NUMPY, is_masked, to_plain
from ._types import Array, Axes, PerRow, Rows

LARGEST = sys.float_info.max
REAL = ("float", "integer")
_KIND_NAMES = {"bool": "booleans", "integer": "integers", "float": "floats"}


def accept(name: str, x: Any, axis: Axes, temperature: PerRow, where: Any) -> Rows:
    """Check the arguments that every function shares."""
    backend = backend_of(x)
    mask = None
    if backend is None or backend is NUMPY:
        backend = NUMPY
        if type(x) is not np.ndarray or not x.dtype.isnative:
            x, mask = to_plain(name, x)
    if backend.kind(x.dtype) is None:
        raise TypeError(f"{name} has dtype {x.dtype}, but must hold real numbers")
    if isinstance(axis, tuple):
        axis = tuple(integer("axis", one) for one in axis)
    elif type(axis) is not int and axis is not None:
        axis = integer("axis", axis)

    if type(temperature) is float and temperature == 1.0:
        temperature = None
    else:
        temperature = parameter(backend, x, "temperature", temperature)
    if where is not None:
        where = follower(backend, x, "where", where, ("bool",))
        check_broadcast(where.shape, x.shape)
    rows = Rows(backend, x, axis, temperature, where)
    return rows if mask is None else without(rows, mask)


def without(rows: Rows, mask: Array) -> Rows:
    """Remove the entries that a masked array hides."""
    keep = rows.backend.adopt(~mask, rows.x)
    return rows._replace(where=keep if rows.where is None else rows.where & keep)


def check_broadcast(mask_shape: tuple[int, ...], shape: tuple[int, ...]) -> None:
    extra = len(shape) - len(mask_shape)
    if extra < 0 or not fits(mask_shape, shape[extra:]):
        raise ValueError(
            f"where has shape {tuple(mask_shape)}, which does not broadcast to the logits' "
            f"shape {tuple(shape)}"
        )


def fits(sizes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `sizes` broadcasts to a shape of the same rank."""
    return all(size == full or size == 1 for size, full in zip(sizes, shape, strict=True))


def follower(backend: Backend, x: Array, name: str, value: Any, kinds: tuple[str, ...]) -> Array:
    """Return a secondary argument as an array of the logits' library and device."""
    owner = backend_of(value)
    if owner is None or owner is NUMPY:
        if is_masked(value):
            raise TypeError(f"{name} has masked entries; fill them, with {name}.filled(...)")
        value = backend.adopt(backend.on_host(name, value, kinds), x)
    elif owner.library != backend.library:
        raise TypeError(
            f"{name} is a {library_name(value)} array but the logits are a {library_name(x)} "
            f"array; pass {name} in the logits' library, or as a list or NumPy array"
        )
    else:
        value = backend.beside(name, value, x)
    if backend.kind(value.dtype) not in kinds:
        raise wrong_dtype(name, value.dtype, kinds)
    return value


def wrong_dtype(name: str, dtype: Any, kinds: tuple[str, ...]) -> TypeError:
    wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
    return TypeError(f"{name} has dtype {dtype}, but must hold {wanted}")


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, numbers.Real, np.bool_))


def integer(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    if not isinstance(value, int):
        value = int(value)
    if value < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}")
    if value >= below:
        raise ValueError(f"{name} is {value}, but must be below {below}")
    return value


def describe_range(most: float) -> str:
    return "finite and at least 0" if most == LARGEST else f"between 0 and {most:g}"


def parameter(
    backend: Backend,
    x: Array,
    name: str,
    value: Any,
    most: float = LARGEST,
    kinds: tuple[str, ...] = REAL,
) -> PerRow:
    """Return a float in [0, most], or an array whose shape and values are checked later."""
    if value is None or isinstance(value, (str, complex)):
        raise TypeError(f"{name} is {value!r}, but must be a real number or an array of them")
    if not is_number(value):
        return follower(backend, x, name, value, kinds)
    if not 0 <= value <= most:
        raise ValueError(f"{name} is {value}, but must be {describe_range(most)}")
    return float(value)
