"""Read arrays of any library, device and dtype into NumPy."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import array_api_compat as compat  # type: ignore[import-untyped, unused-ignore]
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# np.save keeps the bits of an ml_dtypes.bfloat16 array but records only their width.
RAW_16_BITS = "void16"
# PyTorch cannot hand bfloat16 to NumPy, so people save its bits as these integers.
INTEGERS_16 = ("int16", "uint16")
FP8_ADVICE = "FP8, which NumPy cannot read back; save the logits as float32"


class FloatFormat(NamedTuple):
    eps: float
    smallest_normal: float
    largest: float


# Coarsest first. NumPy has no bfloat16 to ask.
FORMATS = {
    "bfloat16": FloatFormat(2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "float16": FloatFormat(2.0**-10, 2.0**-14, 65504.0),
    "float32": FloatFormat(2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    "float64": FloatFormat(2.0**-52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
}


def as_array(x: Any) -> Any:
    """Leave arrays where they are; give anything else to NumPy."""
    x = x.__jax_array__() if hasattr(x, "__jax_array__") else x
    return x if compat.is_array_api_obj(x) else np.asarray(x)


def require_array(x: Any, argument: str) -> Any:
    """As `as_array`, with a helpful error for a path, a model's output object or a dict."""
    if compat.is_array_api_obj(x) or hasattr(x, "__jax_array__"):
        return as_array(x)
    kind = f"{argument} is a {type(x).__name__}, not an array"
    if isinstance(x, str | bytes | os.PathLike):
        raise TypeError(
            f"{argument} is the path or text {x!r}, not an array; load the file first, as"
            " numpy.load does (the command `logitkit compare` takes files)"
        )
    if hasattr(x, "logits") and not hasattr(x, "__array__"):
        raise TypeError(f"{kind}; pass its .logits")
    if isinstance(x, Mapping):
        raise TypeError(f"{kind}; pass one of its entries: {list_some(list(map(repr, x)))}")
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{kind}, and its items do not stack; pass one array") from error
    if array.dtype == object and not array.ndim:
        raise TypeError(kind)
    return array


def list_some(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more


def require_count(value: Any, argument: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{argument} is {value!r}, but it must be an integer of {least} or more")


def dtype_name(dtype: Any) -> str:
    """Name a dtype of any library as NumPy would: "float32", "bfloat16", "int64"."""
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    if isinstance(dtype, np.dtype):
        return "record" if dtype.names else dtype.name
    return str(dtype).rpartition(".")[2]


def is_floating(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


def require_real(x: Any, argument: str) -> None:
    name = dtype_name(x.dtype)
    if not (is_floating(name) or name.startswith(("int", "uint", "bool"))):
        raise TypeError(f"{argument} has dtype {name}, but it must hold real numbers")


def to_numpy(x: Any) -> NDArray[Any]:
    """Bring `x` to the host without changing a value. bfloat16 arrives as float32."""
    name = dtype_name(x.dtype)
    foreign = name.startswith(("bfloat", "float8"))
    if name == RAW_16_BITS:
        return _from_bfloat16_bits(np.asarray(x).view("<u2"))
    if compat.is_torch_array(x):
        x = x.detach().cpu()
        return (x.float() if foreign else x).numpy(force=True)
    if compat.is_cupy_array(x):
        x = x.get()
    elif not (compat.is_numpy_array(x) or compat.is_jax_array(x) or compat.is_dask_array(x)):
        x = np.from_dlpack(x)
    return np.asarray(x, dtype=np.float32 if foreign else None)


def _from_bfloat16_bits(bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_logits(x: Any, bits: bool = False) -> Floats:
    """Copy `x` to contiguous float64, with -inf under the mask of a NumPy masked array.

    With `bits`, 16-bit integers are the bits of bfloat16.
    """
    host = to_numpy(x)
    if bits and host.dtype.name in INTEGERS_16:
        host = _from_bfloat16_bits(host)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = np.array(host, dtype=np.float64, order="C")
    if np.ma.is_masked(x):
        values[x.mask] = -np.inf
    return values
