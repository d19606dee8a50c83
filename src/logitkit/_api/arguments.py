"""Checking what callers pass: numbers, and arrays that must live with the logits.

A call's arithmetic is left to `backend.run`, so that it can be compiled as one.
"""

import math
import numbers
import sys
from typing import Any

import numpy as np

from .._backends import backend_of, is_instance
from .._backends.generic import GenericBackend
from .._backends.numpy import NUMPY
from .._core.alignment import fits
from .._core.operation import LARGEST
from .._core.protocols import Rows
from .._core.ranges import describe_range
from .._core.types import Array, Axes, DType, Names, PerRow, Shape

REAL = ("float", "integer")
WEIGHTS = (*REAL, "bool")
MASKS = ("bool", "integer")
_HOST_TYPES = (np.ndarray, np.generic, list, tuple, int, float)
_KIND_NAMES = {"bool": "booleans", "integer": "integers", "float": "floats"}


def accept(
    name: str, x: Any, axis: Axes, temperature: Any, where: Any
) -> tuple[GenericBackend, Rows]:
    """Check the arguments that every function shares."""
    x = unwrapped(name, x)
    backend, mask = backend_of(x), None
    if backend is None or backend is NUMPY:
        backend = NUMPY
        if type(x) is not np.ndarray or not x.dtype.isnative:
            x, mask = to_plain(name, x)
    backend.check_array(name, x)
    if backend.dtypes.kind(x.dtype) is None:
        raise TypeError(f"{name} has dtype {x.dtype}, but must hold real numbers")
    if type(axis) is not int and axis is not None:
        many = isinstance(axis, tuple)
        axis = tuple(integer("axis", one) for one in axis) if many else integer("axis", axis)  # type: ignore[union-attr]
    if type(temperature) is float and temperature == 1.0:
        temperature = None
    else:
        temperature = parameter(backend, x, "temperature", temperature)
    if where is not None:
        where = as_operand(backend, x, "where", where, MASKS)
        check_broadcast("where", where.shape, x.shape)
    rows = Rows(backend, x, axis, temperature, where, True)
    return backend, rows if mask is None else without(backend, rows, mask)


def unwrapped(name: str, value: Any) -> Any:
    """The array inside a wrapper such as a Flax parameter. A TensorFlow tensor is refused."""
    if isinstance(value, _HOST_TYPES) or is_instance(value, "torch", "Tensor"):
        return value
    if hasattr(value, "__jax_array__") and not is_instance(value, "jax", "Array"):
        value = value.__jax_array__()
    if is_instance(value, "tensorflow", "Tensor") or is_instance(value, "tensorflow", "Variable"):
        raise TypeError(
            f"{name} is a TensorFlow tensor, whose gradient logitkit cannot follow; pass "
            f"{name}.numpy() if you need none"
        )
    return value


def as_mask(backend: GenericBackend, x: Any, name: str, value: Any) -> Array:
    """Booleans, from booleans or from integers in which 0 hides, such as an attention mask."""
    mask = as_operand(backend, x, name, value, MASKS)
    return mask if backend.dtypes.kind(mask.dtype) == "bool" else mask != 0


def as_labels(backend: GenericBackend, x: Any, name: str, value: Any) -> Array:
    """Class indices, of which booleans name classes 0 and 1."""
    labels = as_operand(backend, x, name, value, ("integer", "bool"))
    if backend.dtypes.kind(labels.dtype) != "bool":
        return labels
    return backend.xp.astype(labels, backend.dtypes.index(x))


def without(backend: GenericBackend, rows: Rows, mask: Any) -> Rows:
    """Remove the entries that a masked array hides."""
    keep = backend.from_numpy(~mask, rows.x)
    return narrowed_to(rows, keep)


def narrowed_to(rows: Rows, keep: Array) -> Rows:
    """Combine two masks. An operation takes one that holds integers as it is."""
    if rows.where is None:
        return rows.replace(where=keep)
    xp = rows.backend.xp
    return rows.replace(where=xp.astype(rows.where, xp.bool) & xp.astype(keep, xp.bool))


def refuse_mask(name: str, rows: Rows) -> None:
    if rows.where is not None:
        raise _masked(name)


def _masked(name: str) -> TypeError:
    return TypeError(f"{name} has masked entries; fill them, with {name}.filled(...)")


def is_masked(value: Any) -> bool:
    """Whether `value` is, or lists, a masked array that hides something."""
    # torch.compile would compile again if a module that it has looked for is imported later.
    ma = sys.modules.get("numpy.ma") if isinstance(value, _HOST_TYPES) else None
    if ma is None:
        return False
    if isinstance(value, (list, tuple)):
        return any(is_masked(item) for item in value if type(item) not in (float, int))
    return isinstance(value, ma.MaskedArray) and bool(ma.is_masked(value))


def to_plain(name: str, value: Any) -> tuple[Any, Any]:
    """Return a plain array in native byte order, and the mask that came with it, if any."""
    mask = None
    if is_masked(value):
        if isinstance(value, (list, tuple)):
            parts = [to_plain(name, item) for item in value]
            value = np.ma.stack([np.ma.array(data, mask=hidden) for data, hidden in parts])
        mask = np.ma.getmaskarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array, mask


def check_broadcast(name: str, sizes: Shape, shape: Shape) -> None:
    extra = len(shape) - len(sizes)
    if extra < 0 or not fits(sizes, shape[extra:]):
        raise ValueError(
            f"{name} has shape {tuple(sizes)}, which does not broadcast to the logits' "
            f"shape {tuple(shape)}"
        )


def as_operand(
    backend: GenericBackend, x: Any, name: str, value: Any, kinds: Names, nonzero: bool = False
) -> Array:
    """Return a secondary argument as an array of the logits' library and device.

    With `nonzero`, a tiny positive float64 is raised so that it does not become 0 in float32.
    """
    value = unwrapped(name, value)
    owner = backend_of(value)
    if owner is None or owner is NUMPY:
        if is_masked(value):
            raise _masked(name)
        value = np.asarray(value) if backend.traces_host_arrays() else _on_host(name, value, kinds)
        if nonzero and backend.dtypes.widest_float(x) == backend.xp.float32:
            value = np.where((value > 0) & (value < 2.0**-126), 2.0**-126, value)
        value = backend.from_numpy(value, x)
    elif owner.library != backend.library:
        raise TypeError(
            f"{name} is a {owner.library} array but the logits are a {backend.library} "
            f"array; pass {name} in the logits' library, or as a list or NumPy array"
        )
    else:
        owner.check_array(name, value)
        value = backend.check_device(name, value, x)
    if backend.dtypes.kind(value.dtype) not in kinds:
        raise wrong_dtype(name, value.dtype, kinds)
    return value


def _on_host(name: str, value: Any, kinds: Names) -> Any:
    array, _ = to_plain(name, value)
    if array.size == 0 and not isinstance(value, np.ndarray):
        return array.astype({"bool": bool, "integer": int, "float": float}[kinds[0]])
    if NUMPY.dtypes.kind(array.dtype) not in kinds:
        raise wrong_dtype(name, array.dtype, kinds)
    return array


def wrong_dtype(name: str, dtype: DType, kinds: Names) -> TypeError:
    wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
    return TypeError(f"{name} has dtype {dtype}, but must hold {wanted}")


def float_dtype(backend: GenericBackend, dtype: Any) -> DType:
    """Check a `dtype=` argument."""
    try:
        resolved = backend.dtypes.resolve(dtype)
        floating = backend.dtypes.kind(resolved) == "float"
    except (TypeError, AttributeError):
        floating = False
    if not floating:
        raise TypeError(f"dtype is {dtype!r}, but must be a float dtype of {backend.library}")
    return resolved


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, numbers.Real, np.bool_))


def integer(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> int:
    if type(value) is not int:
        if not isinstance(value, (int, np.integer)) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, but must be an integer")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}")
    if value >= below:
        raise ValueError(f"{name} is {value}, but must be below {below}")
    return value


def ignored_index(value: Any) -> int:
    return integer("ignore_index", value, -(2**63), 2**63)


def parameter(
    backend: GenericBackend,
    x: Array,
    name: str,
    value: Any,
    least: float = 0.0,
    most: float = LARGEST,
) -> PerRow:
    """Return a float within the range, or an array whose shape and values are checked later."""
    if type(value) is not float:
        if value is None or isinstance(value, (str, complex)):
            raise TypeError(f"{name} is {value!r}, but must be a real number or an array of them")
        if not is_number(value):
            return as_operand(backend, x, name, value, REAL)
        if not isinstance(value, int):
            value = float(value)  # A NumPy float32 would be compared in float32.
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but must be {describe_range(least, most)}")
    return float(value)


def weights(backend: GenericBackend, x: Array, name: str, value: Any, mean: bool) -> PerRow | None:
    """Return weights, or None where they change nothing. One number cancels in a mean."""
    if value is None:
        return None
    if not is_number(value) and not isinstance(value, (str, complex)):
        return as_operand(backend, x, name, value, WEIGHTS, mean)
    number = parameter(backend, x, name, value)
    return None if mean and number != 0 else number


def reduction_of(reduction: Any) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    return str(reduction)
