"""Any library that conforms to the array API: no derivatives, tracing or kernels.

The other backends are subclasses. `_core/protocols.py` says what each method is for.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._core.alignment import along
from .._core.call import OpCall, with_rows
from .._core.operation import Operation
from .._core.protocols import Rows, settings
from .._core.types import Array, Arrays, DType, Names, Operands, Shape
from .._definitions.sampling import Words, words_of
from .._definitions.threefry import threefry
from .._kernels import KernelFailure, Launcher

T = TypeVar("T")

_CACHED_ENTRIES = 2**19


class GenericDtypes:
    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def kind(self, dtype: DType) -> str | None:
        for kind, standard in (("float", "real floating"), ("integer", "integral"), ("bool",) * 2):
            if self.backend.xp.isdtype(dtype, standard):
                return kind
        return None

    def resolve(self, dtype: Any) -> DType:
        """The dtype that a `dtype=` argument names."""
        return dtype

    def is_signed(self, dtype: DType) -> bool:
        return self.backend.xp.iinfo(dtype).min < 0

    def compute(self, dtype: DType) -> DType:
        xp = self.backend.xp
        return xp.float32 if xp.finfo(dtype).bits < 32 else dtype

    def default_float(self, like: Array) -> DType:
        return self._defaults(like)["real floating"]

    def index(self, like: Array) -> DType:
        return self._defaults(like)["indexing"]

    def widest_float(self, like: Array) -> DType:
        xp, device = self.backend.xp, self.backend.device(like)
        floats = xp.__array_namespace_info__().dtypes(device=device, kind="real floating")
        return floats.get("float64", xp.float32)

    def of_product(self, like: Array, *dtypes: DType) -> DType:
        return self.backend.xp.result_type(*dtypes)

    def _defaults(self, like: Array) -> dict[str, DType]:
        info = self.backend.xp.__array_namespace_info__()
        return info.default_dtypes(device=self.backend.device(like))


class GenericReductions:
    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def max(self, values: Array, axis: int) -> Array:
        return self.backend.xp.max(values, axis=axis, keepdims=True)

    def any(self, flags: Array, axis: int) -> Array:
        return self.backend.xp.any(flags, axis=axis, keepdims=True)

    def sum(self, values: Array, axis: int) -> Array:
        """By halves."""
        spare = None

        def part(start: int, stop: int) -> Array:
            return values[(slice(None),) * axis + (slice(start, stop), ...)]

        while values.shape[axis] > 2:
            length = values.shape[axis]
            half = length // 2
            if length % 2:
                odd = part(length - 1, length)
                spare = odd if spare is None else spare + odd
            values = part(0, half) + part(half, 2 * half)
        total = self.backend.xp.sum(values, axis=axis, keepdims=True)
        return total if spare is None else total + spare

    def total(self, values: Array) -> Array:
        return self.backend.xp.reshape(functools.reduce(self.sum, range(values.ndim), values), ())

    def positions(self, like: Array, axis: int) -> Array:
        indices = self.backend.arange(like.shape[axis], self.backend.dtypes.index(like), like)
        return along(indices, axis, like.ndim)

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        return self.backend.xp.take_along_axis(values, indices, axis=axis)

    def pick_by_sum(self, values: Array, indices: Array, axis: int) -> Array:
        """`pick` of one float a row, with no gather."""
        chosen = self.positions(values, axis) == indices
        return self.sum(self.backend.xp.where(chosen, values, 0.0), axis)

    def add_at(self, values: Array, indices: Array, terms: Array, axis: int) -> Array:
        for at in range(indices.shape[axis]):
            one = (*[slice(None)] * axis, slice(at, at + 1), ...)
            chosen = self.positions(values, axis) == indices[one]
            values = values + self.backend.xp.where(chosen, terms[one], 0.0)
        return values

    def lookup(self, table: Array, indices: Array) -> Array:
        xp = self.backend.xp
        return xp.reshape(xp.take(table, xp.reshape(indices, (-1,))), indices.shape)

    def squeeze(self, array: Array, axis: int) -> Array:
        return self.backend.xp.squeeze(array, axis=axis)

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return self.backend.xp.moveaxis(array, source, destination)

    def largest(self, values: Array, count: int | None) -> Array:
        xp = self.backend.xp
        ranked = xp.flip(xp.sort(values, axis=-1, stable=False), axis=-1)
        return ranked if count is None else ranked[..., :count]

    def running_sum(self, values: Array) -> Array:
        return self.backend.xp.cumulative_sum(values, axis=values.ndim - 1)

    def among_first(self, flags: Array, count: Array) -> Array:
        return self.running_sum(self.backend.xp.astype(flags, count.dtype)) <= count

    def histogram(self, indices: Array, length: int, dtype: DType) -> Array:
        """The standard has no scatter, so bisect each row's sorted indices for the bins' edges."""
        xp, axis, count = self.backend.xp, indices.ndim - 1, indices.shape[-1]
        ranked = xp.sort(indices, axis=axis)
        edges = self.backend.arange(length + 1, indices.dtype, indices)
        below = xp.broadcast_to(xp.zeros_like(edges), (*indices.shape[:-1], length + 1))
        for power in reversed(range(count.bit_length())):
            more = xp.where(below + 2**power < count, below + 2**power, count)
            below = xp.where(self.pick(ranked, more - 1, axis) < edges, more, below)
        return xp.astype(below[..., 1:] - below[..., :-1], dtype)

    def projector(self) -> Callable[[Array, Array], Array]:
        xp = self.backend.xp

        def project(hidden: Array, weight: Array) -> Array:
            if 0 in hidden.shape:  # ONNX Runtime crashes on an empty product.
                return xp.sum(hidden, axis=1)[:, None] + xp.sum(weight, axis=1)[None, :]
            return xp.astype(
                xp.tensordot(hidden, weight, axes=((1,), (1,))), hidden.dtype, copy=False
            )

        return project

    def add_product(self, total: Array | None, a: Array, b: Array, axis: int) -> Array:
        product = self.backend.xp.tensordot(a, b, axes=((axis,), (0,)))
        return product if total is None else total + self.backend.xp.astype(product, total.dtype)


class GenericSeeds:
    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def traceable(self, numbers: Any) -> Any:
        """Hold an int32, or `Words`, so that a new value does not compile the call again."""
        return numbers

    def is_tracing(self) -> bool:
        """Whether this library would repeat a value that is drawn on the host now."""
        return False

    def would_freeze(self, generator: Any, like: Array) -> bool:
        """Whether a draw from `generator`, or from None, for this library's logits would repeat."""
        return self.is_tracing()

    def fresh(self, generator: Any, like: Array) -> Words:
        """64 bits from a generator of this library, or from its default source."""
        return words_of(int.from_bytes(os.urandom(8)))

    def agreed(self, words: Words, like: Array) -> Words:
        """The same words in every process that holds a part of `like`."""
        return words

    def rewinder(self, generator: Any) -> Callable[[], None]:
        """What puts a generator of this library back as it is now."""
        return lambda: None

    def key_words(self, seed: Array, could_be_row_seeds: bool) -> Words | None:
        """The words of a random key, or None for any other array."""
        return None


class GenericBackend:
    Dtypes, Reductions, Seeds = GenericDtypes, GenericReductions, GenericSeeds

    def __init__(self, namespace: Any, library: str, portable: bool = False) -> None:
        if namespace is not None:
            self.xp = namespace
        self.library, self.portable = library, portable
        self.dtypes, self.reduce = self.Dtypes(self), self.Reductions(self)
        self.seeds = self.Seeds(self)

    # Running

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        """Run all of one public call's arithmetic. The first argument is its `Rows`."""
        with np.errstate(all="ignore"):
            return definition(*arguments)

    def apply(self, op: Operation, rows: Rows, want: Names = (), **operands: Any) -> Arrays:
        call = OpCall(op, rows.axis, want or op.default, None)
        return self.evaluate(call, with_rows(rows, operands))

    def evaluate(self, call: OpCall, operands: Operands) -> Arrays:
        """A call's results, with no derivatives."""
        own = call.own(operands)
        if not (self.portable or getattr(settings, "portable", False)):
            launcher = self.launcher(own, call.axis)
            if launcher is not None and call.op.kernel in launcher.kernels:
                results = {name: self.empty(call, name, own) for name in call.want}
                try:
                    launcher.launch(call.op.kernel, call.axis, own | results)
                except KernelFailure:
                    return call.define(self, operands)
                return results
        return self._define_by_blocks(call, operands, own["x"])

    def _define_by_blocks(self, call: OpCall, operands: Operands, x: Array) -> Arrays:
        """Step by step on a CPU, take a few rows at a time, so that temporaries stay cached."""
        divisible = call.op.rowwise and call.axis > 0 and self.is_concrete_on_cpu(x)
        if not divisible or math.prod(x.shape) < 2 * _CACHED_ENTRIES:
            return call.define(self, operands)
        length, size = x.shape[0], max(1, _CACHED_ENTRIES // math.prod(x.shape[1:]))
        by_row = {
            n: a for n, a in operands.items() if getattr(a, "ndim", 0) and a.shape[0] == length
        }
        return self.scan(lambda _, b: (None, call.define(self, operands | b)), None, by_row, size)[
            1
        ]

    def launcher(self, operands: Operands, axis: int) -> Launcher | None:
        """Choose kernels by type, dtype, layout and device, never by values."""
        return None

    def empty(self, call: OpCall, name: str, operands: Operands) -> Array:
        """Memory for a kernel's result."""
        result, dtype = call.op.results[name], call.dtype(name, self, operands)
        if result.size == "x":
            return self.xp.empty_like(operands["x"], dtype=dtype)
        return self.xp.empty(result.shape(operands, call.axis), dtype=dtype)

    def bare_softmax(self, x: Array, axis: int, kernel: str) -> Array | None:
        """Hand unchecked logits straight to the kernel that `launcher` would choose, if any."""
        return None

    def code_path(self, x: Array) -> str:
        launcher = self.launcher({"x": x}, x.ndim - 1)
        return "definitions" if launcher is None else launcher.name

    def is_eager(self) -> bool:
        """Whether each step is run as it is called, so that fewer steps take less time."""
        return True

    def scan(
        self, step: Callable[[T, Arrays], tuple[T, Arrays]], carry: T, arrays: Arrays, size: int
    ) -> tuple[T, Arrays]:
        length, parts = next(iter(arrays.values())).shape[0], []
        for start in range(0, max(length, 1), size):
            span = (slice(start, min(start + size, length)), ...)
            carry, part = step(carry, {name: array[span] for name, array in arrays.items()})
            parts.append(part)
        return carry, {n: self.xp.concat([part[n] for part in parts], axis=0) for n in parts[0]}

    # Values and derivatives

    def is_concrete_on_cpu(self, array: Any) -> bool:
        from array_api_compat import is_lazy_array

        return not is_lazy_array(array) and array.__dlpack_device__()[0] == 1

    def defer(self, find_bad: Callable[[], Array]) -> None:
        pass

    def stop_gradient(self, array: Array) -> Array:
        return array

    def differentiating(self, *arrays: Any) -> bool:
        return False

    # Where arrays live

    def device(self, array: Any) -> Any:
        return array.device

    def from_numpy(self, array: Any, like: Array) -> Array:
        """Copy a NumPy array to the library and device of `like`."""
        if (array.dtype.itemsize < 4 and array.dtype.kind in "fV") or (
            array.dtype == np.float64 and self.dtypes.widest_float(like) != self.xp.float64
        ):
            array = array.astype(np.float32)
        return self.xp.asarray(array, device=self.device(like))

    def check_device(self, name: str, array: Array, like: Array) -> Array:
        """Return an array of this library, which must be on the device of `like`."""
        if self.device(array) != self.device(like):
            raise ValueError(
                f"{name} is on {self.device(array)}, but must be with the logits on "
                f"{self.device(like)}"
            )
        return array

    def traces_host_arrays(self) -> bool:
        """Whether even NumPy arrays are symbolic just now."""
        return False

    def is_static(self, size: int) -> bool:
        return isinstance(size, int)

    def is_split(self, array: Array) -> bool:
        return False

    def across(self, axes: Shape) -> Any:
        return _Across(self, axes)

    def scalar(self, value: float, dtype: DType, like: Array) -> Array:
        return self.xp.full((), value, dtype=dtype, device=self.device(like))

    def arange(self, length: int, dtype: DType, like: Array) -> Array:
        return self.xp.arange(length, dtype=dtype, device=self.device(like))

    def threefry(self, *words: Array) -> tuple[Array, Array]:
        return threefry(*words)


class _Across:
    """A backend, and its reductions, for rows that span several axes of a split array."""

    def __init__(self, backend: GenericBackend, axes: Shape) -> None:
        self._backend, self._axes, self.reduce = backend, axes[::-1], self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def apply(self: Any, op: Operation, rows: Rows, want: Names = (), **operands: Any) -> Arrays:
        return OpCall(op, rows.axis, want or op.default, None).define(
            self, with_rows(rows, operands)
        )

    def max(self, values: Array, axis: int) -> Array:
        return functools.reduce(self._backend.reduce.max, self._axes, values)

    def sum(self, values: Array, axis: int) -> Array:
        return functools.reduce(self._backend.reduce.sum, self._axes, values)
