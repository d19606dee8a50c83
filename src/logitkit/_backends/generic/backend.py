"""The backend that all others extend: it runs an operation by a kernel or by its definition."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..._core.call import OpCall, with_rows
from ..._core.operation import Operation
from ..._core.protocols import Rows, is_portable, settings
from ..._core.types import Array, Arrays, DType, Names, Operands, Shape
from ..._definitions.threefry import threefry
from ..._kernels import KernelFailure, Launcher
from ..plans import Allocator, KernelCall, Layout, Runner
from .across import AcrossAxes
from .dtypes import GenericDtypes
from .products import GenericProducts
from .reductions import GenericReductions
from .seeds import GenericSeeds

T = TypeVar("T")

_CACHED_ENTRIES, _DEVICE_ENTRIES = 2**19, 2**26


class GenericBackend:
    Dtypes, Reductions, Seeds = GenericDtypes, GenericReductions, GenericSeeds
    Products = GenericProducts

    def __init__(self, namespace: Any, library: str, portable: bool = False) -> None:
        if namespace is not None:
            self.xp = namespace
        self.library, self.portable = library, portable
        self.dtypes, self.reduce = self.Dtypes(self), self.Reductions(self)
        self.seeds, self.products = self.Seeds(self), self.Products(self)

    # Running

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        """Run all of one public call's arithmetic. The first argument is its `Rows`."""
        with np.errstate(all="ignore"):
            return definition(*arguments)

    def apply(self, op: Operation, rows: Rows, want: Names = (), **operands: Any) -> Arrays:
        call = OpCall(op, rows.axis, want or op.default, None)
        results = self.dispatch(call, with_rows(rows, operands))
        if (recording := getattr(settings, "recording", None)) is not None:
            recording.note(call, operands, results)
        return results

    def dispatch(self, call: OpCall, operands: Operands) -> Arrays:
        """A call's results, with whatever derivatives the library has."""
        return self.evaluate(call, operands)

    def evaluate(self, call: OpCall, operands: Operands) -> Arrays:
        """A call's results, with no derivatives."""
        return self.evaluate_into(call, operands, {})

    def evaluate_into(self, call: OpCall, operands: Operands, out: Arrays) -> Arrays:
        """A result may be written over the array of its name in `out`, which may be an operand."""
        own = call.own(operands)
        launcher = self.launcher_for(call, own)
        if launcher is None:
            return self._define_by_blocks(call, operands, own["x"], out)
        slots = own if launcher.within is None else call.prepare(self, own)
        others = call._replace(want=tuple([n for n in call.want if n not in out])) if out else call
        results = self.allocate(others, own) | out
        try:
            launcher.launch(call.op.kernel, call.axis, slots | results)
        except KernelFailure:
            return call.define(self, operands)
        return results

    def _define_by_blocks(self, call: OpCall, operands: Operands, x: Array, out: Arrays) -> Arrays:
        """Take a few rows at a time, so that temporaries stay in a CPU's cache, or below `out`."""
        on_cpu = self.is_concrete_on_cpu(x)
        entries = _CACHED_ENTRIES if on_cpu else _DEVICE_ENTRIES
        divisible = call.op.rowwise and call.axis > 0 and (on_cpu or out)
        if not divisible or math.prod(x.shape) < 2 * entries:
            return call.define(self, operands)
        length, size = x.shape[0], max(1, entries // math.prod(x.shape[1:]))
        by_row = {
            n: a for n, a in operands.items() if getattr(a, "ndim", 0) and a.shape[0] == length
        }

        def define(start: int, block: Arrays) -> tuple[int, Arrays]:
            results = call.define(self, operands | block)
            for name in out:
                out[name][start : start + size] = results.pop(name)  # type: ignore[index]
            return start + size, results

        return self.scan(define, 0, by_row, size)[1] | out

    def launcher(self, operands: Operands, axis: int) -> Launcher | None:
        """Choose kernels by type, dtype, layout and device, never by values."""
        return None

    def launcher_for(self, call: OpCall, own: Operands) -> Launcher | None:
        """None if the call is to run on its definition."""
        launcher = None if self.portable or is_portable() else self.launcher(own, call.axis)
        return launcher if launcher is not None and call.op.kernel in launcher.kernels else None

    def allocate(self, call: OpCall, own: Operands) -> Arrays:
        results = {}
        for name in call.want:
            like, allocate = self.allocator(call, name, own)
            results[name] = allocate(own[like])
        return results

    def allocator(
        self, call: OpCall, name: str, own: Operands, squeezed: bool = False
    ) -> tuple[str, Allocator]:
        """An operand's name, and what makes a result's memory from that operand at any size.

        A `squeezed` result has no class axis.
        """
        size, dtype, axis = call.op.results[name].size, call.dtype(name, self, own), call.axis
        if isinstance(size, str) and hasattr(own[size], "shape"):
            return size, self.empty_like(own[size], dtype)
        empty, size = self.empty(own["x"], dtype), own[size] if isinstance(size, str) else size
        if size is None:
            return "x", lambda x: empty(x, ())
        on_axis = () if squeezed else (size,)

        def allocate(x: Array) -> Array:
            shape = [*x.shape]
            shape[axis : axis + 1] = on_axis
            return empty(x, shape)

        return "x", allocate

    def empty(self, example: Array, dtype: DType) -> Callable[[Any, Any], Array]:
        """`f(x, shape)` allocates on the device of `x`, which is like `example`."""
        return lambda x, shape: self.xp.empty(tuple(shape), dtype=dtype)

    def empty_like(self, example: Array, dtype: DType) -> Allocator:
        return partial(self.xp.empty_like, dtype=dtype)

    def code_path(self, x: Array) -> str:
        launcher = self.launcher({"x": x}, x.ndim - 1)
        return "definitions" if launcher is None else launcher.name

    def is_eager(self) -> bool:
        """Whether each operation runs when it is called, and is not traced or put in a graph."""
        return True

    def fuses_steps(self) -> bool:
        return self.is_eager()

    def scan(
        self, step: Callable[[T, Arrays], tuple[T, Arrays]], carry: T, arrays: Arrays, size: int
    ) -> tuple[T, Arrays]:
        length, parts = next(iter(arrays.values())).shape[0], []
        for start in range(0, max(length, 1), size):
            span = (slice(start, min(start + size, length)), ...)
            carry, part = step(carry, {name: array[span] for name, array in arrays.items()})
            parts.append(part)
        return carry, {n: self.xp.concat([part[n] for part in parts], axis=0) for n in parts[0]}

    # Plans. See `_backends/plans.py`.

    array_types: tuple[type, ...] = ()
    """The exact types of array that a plan may be made for."""
    dtype_types: tuple[type, ...] = (np.dtype, type)
    """The types of a `dtype=` argument."""
    describe: Callable[[Any], Any]
    """What a plan depends on in an array besides its sizes, or None if it may have none."""

    def plan_context(self) -> Any:
        """What a plan depends on besides the arguments, or None if none may be used just now."""
        return None

    def layout(self, array: Any) -> Layout:
        raise NotImplementedError

    def plan_runner(self, call: OpCall, operands: Operands, squeezed: Names) -> Runner | None:
        """What a plan does with its operands. The `squeezed` results have no class axis."""
        return KernelCall.runner(self, call, operands, squeezed)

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

    def if_differentiated(self, array: Array, then: Callable[[], Array], otherwise: Array) -> Array:
        return then() if self.differentiating(array) else otherwise

    # Where arrays live

    def check_array(self, name: str, array: Array) -> None:
        """Refuse an array of this library that cannot be computed on."""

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
        """Whether NumPy arrays are being traced too, as they are under torch.compile."""
        return False

    def is_split(self, array: Array) -> bool:
        return False

    def across(self, axes: Shape) -> Any:
        return AcrossAxes(self, axes)

    def scalar(self, value: float, dtype: DType, like: Array) -> Array:
        return self.xp.full((), value, dtype=dtype, device=self.device(like))

    def arange(self, length: int, dtype: DType, like: Array) -> Array:
        return self.xp.arange(length, dtype=dtype, device=self.device(like))

    def threefry(self, *words: Array) -> tuple[Array, Array]:
        return threefry(*words)
