"""What the definitions need beyond the array API, as any conforming library can do it."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from .._primitives import DEFINITIONS, Primitives
from .._primitives.threefry import threefry
from .._types import Array, DType, Limits, Rows, Stream, Words

if TYPE_CHECKING:
    from .._linear import Projection

T = TypeVar("T")

# A plain local, read with getattr, is the one kind of setting that torch.compile follows.
settings = threading.local()


class FloatLimits(NamedTuple):
    tiny: float
    largest: float


_SINGLE = FloatLimits(2.0**-126, (2 - 2.0**-23) * 2.0**127)
_DOUBLE = FloatLimits(2.0**-1022, (2 - 2.0**-52) * 2.0**1023)


def words_of(number: int) -> Words:
    low, high = number % 2**32, number // 2**32
    return Words((low + 2**31) % 2**32 - 2**31, (high + 2**31) % 2**32 - 2**31)


class Backend:
    """A library with no derivatives, tracing or kernels. Subclasses add those."""

    def __init__(self, namespace: Any) -> None:
        self.xp = namespace
        self.library: str = namespace.__name__

    # Running a call

    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        """Run all of one call's arithmetic."""
        with np.errstate(all="ignore"):
            return definition(*arguments)

    def primitives(self, rows: Rows) -> Primitives:
        return DEFINITIONS if getattr(settings, "portable", False) else self.kernels(rows)

    def kernels(self, rows: Rows) -> Primitives:
        """Choose by type, dtype, layout and device, never by values."""
        return DEFINITIONS

    def normalise_bare(self, x: Array, axis: int, log: bool) -> Array | None:
        """Hand unchecked logits straight to the kernel that `kernels` would choose, if any."""
        return None

    def may_be_split(self, array: Array) -> bool:
        """Whether the array may lie in blocks, which a reshape would move."""
        return False

    def cut(self, rows: Rows, limits: Limits) -> Array:
        """The cut primitive, which needs whole rows as `draw` does."""
        return self.primitives(rows).cut(rows, limits)

    def draw(self, rows: Rows, limits: Limits | None, stream: Stream, count: int) -> Array:
        """The draw primitive, which needs whole rows: a library that splits them gathers here."""
        return self.primitives(rows).draw(rows, limits, stream, count)

    # Reading values

    def readable(self, array: Array) -> bool:
        """Whether the values are known, and on the CPU."""
        from array_api_compat import is_lazy_array

        return not is_lazy_array(array) and array.__dlpack_device__()[0] == 1

    def integer(self, value: Array) -> int:
        return int(value)

    def may_hold(self, flags: Array) -> bool:
        """False only if no flag is set, so that a pass for a rare case can be left out."""
        return not self.readable(flags) or bool(self.xp.any(flags))

    def defer(self, bad: Array) -> Array:
        """Take note of faults that cannot be read yet."""
        return bad

    # Arguments

    def on_host(self, name: str, value: Any, kinds: tuple[str, ...]) -> Array:
        """Make a NumPy array of a number, list or NumPy array, and check its dtype."""
        from .._arguments import wrong_dtype
        from .numpy import NUMPY, to_plain

        array, _ = to_plain(name, value)
        if array.size == 0 and not isinstance(value, np.ndarray):
            return array.astype({"bool": bool, "integer": int, "float": float}[kinds[0]])
        if NUMPY.kind(array.dtype) not in kinds:
            raise wrong_dtype(name, array.dtype, kinds)
        return array

    def traces_host_arrays(self) -> bool:
        """Whether even NumPy arrays are symbolic just now."""
        return False

    def adopt(self, array: Array, like: Array) -> Array:
        """Copy a NumPy array to the library and device of `like`."""
        if (array.dtype.itemsize < 4 and array.dtype.kind in "fV") or (
            array.dtype == np.float64 and self.widest_float(like) != self.xp.float64
        ):
            array = array.astype(np.float32)
        return self.xp.asarray(array, device=self.device(like))

    def beside(self, name: str, array: Array, like: Array) -> Array:
        """Check that an array of this library is on the device of `like`."""
        if self.device(array) != self.device(like):
            raise ValueError(
                f"{name} is on {self.device(array)}, but must be with the logits on "
                f"{self.device(like)}"
            )
        return array

    def device(self, array: Array) -> Any:
        return array.device

    # Dtypes

    def kind(self, dtype: DType) -> str | None:
        """ "float", "integer" or "bool"; None for the rest."""
        for kind, standard in (("float", "real floating"), ("integer", "integral"), ("bool",) * 2):
            if self.xp.isdtype(dtype, standard):
                return kind
        return None

    def is_signed(self, dtype: DType) -> bool:
        return self.xp.iinfo(dtype).min < 0

    def float_dtype(self, dtype: Any) -> DType:
        """Check a `dtype=` argument."""
        try:
            resolved = self.resolve_dtype(dtype)
            floating = self.kind(resolved) == "float"
        except (TypeError, AttributeError):
            floating = False
        if not floating:
            raise TypeError(f"dtype is {dtype!r}, but must be a float dtype of {self.library}")
        return resolved

    def resolve_dtype(self, dtype: Any) -> DType:
        return dtype

    def as_float(self, array: Array) -> Array:
        if self.kind(array.dtype) == "float":
            return array
        return self.xp.astype(array, self.default_float(array))

    def default_float(self, like: Array) -> DType:
        return self._defaults(like)["real floating"]

    def index_dtype(self, like: Array) -> DType:
        return self._defaults(like)["indexing"]

    def widest_float(self, like: Array) -> DType:
        info = self.xp.__array_namespace_info__()
        return info.dtypes(device=self.device(like)).get("float64", self.xp.float32)

    def compute_dtype(self, dtype: DType) -> DType:
        return self.xp.float32 if self.xp.finfo(dtype).bits < 32 else dtype

    def limits(self, dtype: DType) -> FloatLimits:
        return _SINGLE if dtype == self.xp.float32 else _DOUBLE

    def _defaults(self, like: Array) -> dict[str, DType]:
        return self.xp.__array_namespace_info__().default_dtypes(device=self.device(like))

    # Derivatives

    def stop_gradient(self, array: Array) -> Array:
        return array

    def for_derivatives(self, same_values: Callable[..., T], result: T, *inputs: Array) -> T:
        """Return `same_values(result, *inputs)` if derivatives are taken, and `result` if not."""
        return result

    # Making arrays

    def scalar(self, value: float, dtype: DType, like: Array) -> Array:
        return self.xp.full((), value, dtype=dtype, device=self.device(like))

    def arange(self, length: int, dtype: DType, like: Array) -> Array:
        return self.xp.arange(length, dtype=dtype, device=self.device(like))

    def positions(self, like: Array, axis: int) -> Array:
        """Each entry's index along `axis`, in a shape that broadcasts to `like`."""
        indices = self.arange(like.shape[axis], self.index_dtype(like), like)
        return indices[tuple(slice(None) if a == axis else None for a in range(like.ndim))]

    # Operations that a library may do in a better way

    def quietly(self, operation: str, a: Array, b: Array) -> Array:
        """A binary function of the standard that may overflow, with no warning."""
        return a - b if operation == "subtract" else a / b

    def differs(self, integers: Array, number: int) -> Array:
        """`integers != number`, for a number that their dtype may not hold."""
        xp, info = self.xp, self.xp.iinfo(integers.dtype)
        if info.min <= number <= info.max:
            return integers != number
        return xp.ones_like(integers, dtype=xp.bool)

    def max(self, values: Array, axis: int) -> Array:
        return self.xp.max(values, axis=axis, keepdims=True)

    def peak(self, live: Array, rows: Rows) -> Array:
        """The maximum of `live`, which is the logits of `rows`, masked and widened."""
        return rows.backend.max(live, rows.axis)

    def any(self, flags: Array, axis: int) -> Array:
        return self.xp.any(flags, axis=axis, keepdims=True)

    def sum(self, values: Array, axis: int) -> Array:
        """A sum that keeps `axis`, and is accurate at any length and layout: by halves."""
        xp, spare = self.xp, None

        def part(start: int, stop: int) -> Array:
            return values[(slice(None),) * axis + (slice(start, stop), ...)]

        while values.shape[axis] > 2:
            length = values.shape[axis]
            half = length // 2
            if length % 2:
                odd = part(length - 1, length)
                spare = odd if spare is None else spare + odd
            values = part(0, half) + part(half, 2 * half)
        total = xp.sum(values, axis=axis, keepdims=True)
        return total if spare is None else total + spare

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        return self.xp.take_along_axis(values, indices, axis=axis)

    def pick_by_sum(self, values: Array, indices: Array, axis: int) -> Array:
        """`pick` with no gather."""
        return self.sum(self.xp.where(self.positions(values, axis) == indices, values, 0.0), axis)

    def lookup(self, table: Array, indices: Array) -> Array:
        """`table[indices]`, for a vector and indices of any shape."""
        xp = self.xp
        return xp.reshape(xp.take(table, xp.reshape(indices, (-1,))), indices.shape)

    def largest(self, values: Array, count: int | None) -> Array:
        """The `count` largest along the last axis, or all, from the largest down."""
        ranked = self.xp.flip(self.xp.sort(values, axis=-1, stable=False), axis=-1)
        return ranked if count is None else ranked[..., :count]

    def count(self, flags: Array) -> Array:
        """How many are set along the last axis, which stays."""
        xp, index = self.xp, self.index_dtype(flags)
        return xp.sum(xp.astype(flags, index), axis=-1, keepdims=True, dtype=index)

    def among_first(self, flags: Array, count: Array) -> Array:
        """True up to the `count`th set flag along the last axis, and False at any later one."""
        return self.running_sum(self.xp.astype(flags, count.dtype)) <= count

    def running_sum(self, values: Array) -> Array:
        return self.xp.cumulative_sum(values, axis=-1)

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return self.xp.moveaxis(array, source, destination)

    def in_pieces(self, function: Callable[[Array], Array], values: Array, size: int) -> Array:
        """Apply `function` to `size` values of a vector at a time, and join on the last axis."""
        length = values.shape[0]
        pieces = [function(values[at : min(at + size, length)]) for at in range(0, length, size)]
        return self.xp.concat(pieces, axis=-1)

    def map_projected(self, projection: "Projection") -> Array:
        """Join `projection.losses` of each chunk of tokens, or add them up if they are `summed`.

        Derivatives should not keep the chunks' logits.
        """
        tokens, size = projection.hidden.shape[0], projection.chunk_size
        starts = range(0, max(tokens, 1), size)
        chunks = [projection.chunk(at, min(at + size, tokens)).losses(self) for at in starts]
        return self.xp.concat(chunks, axis=0)

    def matmul_dtype(self, like: Array, *dtypes: DType) -> DType:
        return self.xp.result_type(*dtypes)

    def threefry(self, *words: Array) -> tuple[Array, Array]:
        return threefry(*words)

    # Seeds

    def traceable(self, word: Any) -> Any:
        """Hold a word so that a new value does not compile the call again."""
        return word

    def check_fresh_draw(self, generator: Any, like: Array) -> None:
        """Raise if a draw from `generator`, or from None, would be frozen into a program."""

    def fresh_words(self, generator: Any, like: Array) -> Words:
        return words_of(int.from_bytes(os.urandom(8)))

    def rewinder(self, generator: Any) -> Callable[[], None]:
        raise NotImplementedError

    def is_key(self, seed: Array, could_be_row_seeds: bool) -> bool:
        return False

    def key_shape(self, key: Array) -> tuple[int, ...]:
        raise NotImplementedError

    def key_words(self, key: Array) -> Words:
        raise NotImplementedError


def frozen_draw(generator: Any, right: str) -> ValueError:
    given = "None" if generator is None else "a Generator"
    return ValueError(
        f"seed is {given}, which would be drawn once and then repeated by every run of the traced "
        f"program; pass {right}"
    )
