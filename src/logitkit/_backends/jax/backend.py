"""JAX: each public call is one compiled computation, eager or not."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.call import OpCall, with_rows
from ..._core.operation import Operation
from ..._core.protocols import Rows, is_portable
from ..._core.types import Array, Arrays, Names, Operands
from ..._kernels import cpu, xla
from ..generic import GenericBackend
from ..numpy import NUMPY
from . import ffi, internals, loops, primitives
from .parts import JaxDtypes, JaxReductions, JaxSeeds, has_x64, recomputed_in_shard_map
from .products import JaxProducts

T = TypeVar("T")

_tracing = threading.local()


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(
    definition: Callable[..., Any], tree: Any, fixed: tuple[Any, ...], portable: bool, traced: Any
) -> tuple[Any, Any]:
    """Run a definition, and say whether it met a bad value."""
    leaves = [other if leaf is None else leaf[1] for leaf, other in zip(fixed, traced, strict=True)]
    outer, _tracing.faults = getattr(_tracing, "faults", None), []
    try:
        result = definition(*jax.tree.unflatten(tree, leaves))
        faults = [jnp.any(bad) for bad in _tracing.faults]
    finally:
        _tracing.faults = outer
    return result, functools.reduce(jnp.logical_or, faults) if faults else None


class JaxBackend(GenericBackend):
    """While a program is traced: any step may be differentiated, and any array may be split."""

    Dtypes, Reductions, Seeds = JaxDtypes, JaxReductions, JaxSeeds
    Products = JaxProducts
    on_cpu = False

    @property
    def devices(self) -> int:
        """How many an array may be split among. A tracer does not say, so it is all of them."""
        return jax.device_count()

    @jax.disable_jit(False)  # Step by step, `debug_nans` would stop at the NaN that marks bad rows.
    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        # Floats are traced, so that a new temperature compiles nothing. The type is part of a
        # fixed leaf because True and 1 are equal.
        varying = [isinstance(leaf, (jax.Array, np.int32, float)) for leaf in leaves]
        pairs = list(zip(leaves, varying, strict=True))
        fixed = tuple(None if varies else (type(leaf), leaf) for leaf, varies in pairs)
        traced = [_in_range(leaf, leaves) if varies else None for leaf, varies in pairs]
        portable = is_portable()
        result, faulty = _compiled(definition, tree, fixed, portable, traced)
        if faulty is not None and self.is_concrete_on_cpu(faulty) and faulty:
            # Repeat the call on NumPy, which can read the bad value and name it in an error.
            NUMPY.run(definition, *jax.tree.unflatten(tree, map(_on_numpy, leaves)))
        return result

    def apply(self, op: Operation, rows: Rows, want: Names = (), **operands: Any) -> Arrays:
        call, operands = OpCall(op, rows.axis, want or op.default, None), with_rows(rows, operands)
        backend = PORTABLE_JAX if self.portable or is_portable() else JAX
        arrays = {name: value for name, value in operands.items() if isinstance(value, jax.Array)}
        meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return primitives.bind(backend, call, operands)

        # On an Explicit mesh, leave the steps to the compiler, and split the results like the rows.
        def sharding(name: str) -> Any:
            size, spec = op.results[name].size, list(jax.typeof(rows.x).sharding.spec)
            if size != "x":
                spec = [] if size is None else [*spec[: rows.axis], None, *spec[rows.axis + 1 :]]
            return jax.NamedSharding(mesh, jax.P(*spec))

        run = jax.sharding.auto_axes(
            lambda arrays: primitives.bind(backend, call, operands | arrays),
            axes=mesh.explicit_axes,
            out_sharding={name: sharding(name) for name in call.want},
        )
        return recomputed_in_shard_map(run, mesh)(arrays)

    def lowered(self, on_cpu: bool, devices: int | None, accelerator: bool) -> "_LoweredBackend":
        return _LoweredBackend(self.portable, on_cpu, devices or self.devices, accelerator)

    def code_path(self, x: Any) -> str:
        if isinstance(x, jax.core.Tracer):
            on_cpu = jax.default_backend() == "cpu"
        else:
            on_cpu = len(x.devices()) == 1 and self.is_concrete_on_cpu(x)
        return cpu.CPU.name if on_cpu and ffi.is_available() and cpu.CPU else "xla"

    def is_eager(self) -> bool:
        return False

    def scan(
        self, step: Callable[[T, Any], tuple[T, Any]], carry: T, arrays: Any, size: int
    ) -> tuple[T, Arrays]:
        first = next(iter(arrays.values()))
        length = first.shape[0]
        if not isinstance(length, int) or length <= size:
            return step(carry, arrays)
        native = self.on_cpu and not self.portable and ffi.is_available()
        return loops.in_place(step, carry, arrays, size, native)

    def is_concrete_on_cpu(self, array: Any) -> bool:
        if isinstance(array, jax.core.Tracer):
            return False
        return all(device.platform == "cpu" for device in array.devices())

    def defer(self, find_bad: Callable[[], Array]) -> None:
        if getattr(_tracing, "faults", None) is not None:
            _tracing.faults.append(find_bad())

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def differentiating(self, *arrays: Any) -> bool:
        return True

    def if_differentiated(self, array: Array, then: Callable[[], Array], otherwise: Array) -> Array:
        return _if_differentiated(array, then(), otherwise)

    def is_split(self, array: Array) -> bool:
        return self.devices > 1

    def from_numpy(self, array: Any, like: Array) -> Array:
        if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and not has_x64():
            # Narrowing would wrap a huge label round to a valid one.
            array = np.clip(array, np.iinfo(array.dtype).min and -(2**31), 2**31 - 1)
        with np.errstate(over="ignore"):  # What overflows float32 is then refused as infinite.
            return jax.device_put(array)

    def check_device(self, name: str, array: Array, like: Array) -> Array:
        return array

    def device(self, array: Array) -> Any:
        return None

    def threefry(self, *words: Any) -> tuple[Array, Array]:
        # The same cipher as JAX's own generator, which compiles far faster than the unrolled one.
        # The primitive needs equal shapes, even under vmap. Adding these zeros broadcasts them.
        zeros = sum(word & 0 for word in words)
        unsigned = [(word + zeros).astype(jnp.uint32) for word in words]
        a, b = internals.threefry2x32(*unsigned)
        return a.astype(jnp.int32), b.astype(jnp.int32)


class _LoweredBackend(JaxBackend):
    """While an operation is lowered: nothing is differentiated, and the devices are known."""

    def __init__(self, portable: bool, on_cpu: bool, devices: int, accelerator: bool) -> None:
        super().__init__(jnp, "jax", portable)
        self.on_cpu, self._devices = on_cpu, devices
        self.reduce.fuses_rows = accelerator  # Those forms are slower on a CPU.

    apply, if_differentiated = GenericBackend.apply, GenericBackend.if_differentiated

    def evaluate(self, call: OpCall, operands: Operands) -> Arrays:
        own = call.own(operands)
        if not self.portable and self.on_cpu and ffi.serves(call, own):
            return ffi.launch(
                call, call.prepare(self, own), primitives.shapes(self, call, operands)
            )
        if not self.portable and call.op.kernel == "keep_mask":
            return {"keep": xla.keep_mask(self, call.axis, call.prepare(self, own))}
        return call.define(self, operands)

    def differentiating(self, *arrays: Any) -> bool:
        return False

    @property
    def devices(self) -> int:
        return self._devices


@jax.custom_jvp
def _if_differentiated(array: Any, then: Any, otherwise: Any) -> Any:
    """JAX calls the rule below only if `array` has a tangent. The compiler drops what is unused."""
    return otherwise


@_if_differentiated.defjvp
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[1], tangents[1]


def _in_range(leaf: Any, leaves: list[Any]) -> Any:
    """Keep a checked float finite when it is narrowed to float32."""
    if not isinstance(leaf, float) or abs(leaf) <= 3e38:
        return leaf
    x, *others = [array.dtype for array in leaves if isinstance(array, jax.Array)]
    wide = has_x64() and (JAX.dtypes.kind(x) != "float" or np.float64 in (x, *others))
    return leaf if wide else math.copysign(3e38, leaf)


def _on_numpy(leaf: Any) -> Any:
    if isinstance(leaf, (jax.Array, np.int32)):
        return np.asarray(internals.concrete_value(leaf))
    return NUMPY if isinstance(leaf, JaxBackend) else leaf


JAX, PORTABLE_JAX = JaxBackend(jnp, "jax"), JaxBackend(jnp, "jax", portable=True)
