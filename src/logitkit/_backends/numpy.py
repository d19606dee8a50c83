"""NumPy, and the lists and numbers that become NumPy arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels import cpu
from .._primitives import DEFINITIONS, Primitives
from .._types import Array, DType, Rows, Words
from .base import Backend, words_of

_KINDS = {"f": "float", "i": "integer", "u": "integer", "b": "bool"}


def is_masked(value: Any) -> bool:
    """Whether `value` is, or lists, a masked array that hides something."""
    ma = sys.modules.get("numpy.ma")
    if ma is None:
        return False
    if isinstance(value, (list, tuple)):
        return any(is_masked(item) for item in value if type(item) not in (float, int))
    return isinstance(value, ma.MaskedArray) and bool(ma.is_masked(value))


def to_plain(name: str, value: Any) -> tuple[Array, Array]:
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


def _fits_kernels(x: Array, axis: int) -> bool:
    half_to_double = x.dtype.char in "eEfd"  # E is ml_dtypes' bfloat16.
    return half_to_double and x.size > 0 and x.shape[axis] <= cpu.LONGEST_ROW and bool(cpu.native)


class NumPyDtypes(Backend):
    """For libraries whose dtypes are NumPy's, ml_dtypes' small floats included."""

    def kind(self, dtype: DType) -> str | None:
        kind = _KINDS.get(dtype.kind)
        if kind is None and dtype.name.startswith(("bfloat", "float")):
            return "float"
        return kind

    def resolve_dtype(self, dtype: Any) -> DType:
        return np.dtype(dtype)

    def compute_dtype(self, dtype: DType) -> DType:
        return np.dtype(np.float32) if dtype.itemsize < 4 else dtype

    def default_float(self, like: Array) -> DType:
        return np.dtype(np.float64)

    def widest_float(self, like: Array) -> DType:
        return self.default_float(like)

    def index_dtype(self, like: Array) -> DType:
        return np.dtype(np.int64)


class NumPyBackend(NumPyDtypes):
    def __init__(self) -> None:
        self.library = "numpy"
        self._cpu = cpu.OnCpu(np)

    @functools.cached_property
    def xp(self) -> Any:
        # On first use, because it takes longer to import than all of logitkit.
        import array_api_compat.numpy

        return array_api_compat.numpy

    @np.errstate(all="ignore")
    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        return definition(*arguments)

    def kernels(self, rows: Rows) -> Primitives:
        return self._cpu if _fits_kernels(rows.x, rows.axis) else DEFINITIONS

    def normalise_bare(self, x: Array, axis: int, log: bool) -> Array | None:
        if type(x) is not np.ndarray or not x.dtype.isnative or not _fits_kernels(x, axis):
            return None
        out = np.empty_like(x)
        cpu.native.normalise(x, axis, None, None, log, None, out)
        return out

    def readable(self, array: Array) -> bool:
        return True

    def adopt(self, array: Array, like: Array) -> Array:
        return array

    def beside(self, name: str, array: Array, like: Array) -> Array:
        return array

    def device(self, array: Array) -> Any:
        return None

    def largest(self, values: Array, count: int | None) -> Array:
        if count is not None:
            values = np.partition(values, -count, axis=-1)[..., -count:]
        return super().largest(values, None)

    def count(self, flags: Array) -> Array:
        return flags.sum(-1, keepdims=True, dtype=np.int64)

    def fresh_words(self, generator: Any, like: Array) -> Words:
        if generator is None:
            return super().fresh_words(None, like)
        return words_of(int(generator.integers(2**64, dtype=np.uint64)))

    def rewinder(self, generator: Any) -> Callable[[], None]:
        return functools.partial(
            setattr, generator.bit_generator, "state", generator.bit_generator.state
        )


NUMPY = NumPyBackend()
