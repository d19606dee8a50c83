"""JAX: each call is one compiled computation, eager or not."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

from .._kernels import xla
from .._primitives import Primitives
from .._types import Array, DType, Limits, Rows, Stream, Words
from .base import frozen_draw, settings
from .jax_linear import map_projected
from .numpy import NumPyDtypes

if TYPE_CHECKING:
    from .._linear import Projection

T = TypeVar("T")

# Part of the key of every jit cache, the caller's too, so the two paths never share a trace.
portable_traces = jax.make_user_context(False)
_tracing = threading.local()


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(
    definition: Callable[..., Array], tree: Any, fixed: tuple[Any, ...], portable: bool, traced: Any
) -> tuple[Array, Array]:
    """Run a definition, and say whether it met a bad value."""
    leaves = [other if leaf is None else leaf[1] for leaf, other in zip(fixed, traced, strict=True)]
    outer, _tracing.faults = getattr(_tracing, "faults", None), []
    try:
        result = definition(*jax.tree.unflatten(tree, leaves))
        faults = [jnp.any(bad) for bad in _tracing.faults]
    finally:
        _tracing.faults = outer
    return result, functools.reduce(jnp.logical_or, faults) if faults else None


class JaxBackend(NumPyDtypes):
    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        leaves, tree = jax.tree.flatten(arguments)
        # Floats are traced, so that a new temperature compiles nothing. The type is part of a
        # fixed leaf because True and 1 are equal.
        varying = [isinstance(leaf, (jax.Array, np.int32, float)) for leaf in leaves]
        pairs = list(zip(leaves, varying, strict=True))
        fixed = tuple(None if varies else (type(leaf), leaf) for leaf, varies in pairs)
        traced = [_in_range(leaf) if varies else None for leaf, varies in pairs]
        portable = getattr(settings, "portable", False)
        result, faulty = _compiled(definition, tree, fixed, portable, traced)
        if faulty is not None and self.readable(faulty) and faulty:
            # Step by step, the definition can read the bad value and name it.
            definition(*jax.tree.unflatten(tree, [_as_array(leaf) for leaf in leaves]))
        return result

    def kernels(self, rows: Rows) -> Primitives:
        return xla.XLA

    def may_be_split(self, array: Array) -> bool:
        return xla.may_be_sharded()

    def cut(self, rows: Rows, limits: Limits) -> Array:
        spec = jax.typeof(rows.x).sharding.spec
        return _left_to_compiler(super().cut, tuple(spec), rows, limits)

    def draw(self, rows: Rows, limits: Limits | None, stream: Stream, count: int) -> Array:
        spec = tuple(jax.typeof(rows.x).sharding.spec)
        batch = spec[: rows.axis] + spec[rows.axis + 1 :]
        return _left_to_compiler(super().draw, batch, rows, limits, stream, count)

    def readable(self, array: Array) -> bool:
        if isinstance(array, jax.core.Tracer):
            return False
        return all(device.platform == "cpu" for device in array.devices())

    def defer(self, bad: Array) -> Array:
        if getattr(_tracing, "faults", None) is not None:
            _tracing.faults.append(bad)
        return bad

    def adopt(self, array: Array, like: Array) -> Array:
        if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and not _has_x64():
            # Narrowing would wrap a huge label round to a valid one.
            array = np.clip(array, np.iinfo(array.dtype).min and -(2**31), 2**31 - 1)
        with np.errstate(over="ignore"):  # What overflows float32 is then refused as infinite.
            return jax.device_put(array)

    def beside(self, name: str, array: Array, like: Array) -> Array:
        return array

    def device(self, array: Array) -> Any:
        return None

    def kind(self, dtype: DType) -> str | None:
        return super().kind(dtype) if isinstance(dtype, np.dtype) else None

    def resolve_dtype(self, dtype: Any) -> DType:
        return jax.dtypes.canonicalize_dtype(np.dtype(dtype))

    def default_float(self, like: Array) -> DType:
        return np.dtype(np.float64 if _has_x64() else np.float32)

    def index_dtype(self, like: Array) -> DType:
        return np.dtype(np.int64 if _has_x64() else np.int32)

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def for_derivatives(self, same_values: Callable[..., T], result: T, *inputs: Array) -> T:
        identity = jax.custom_jvp(lambda result, *inputs: result)
        identity.defjvp(lambda primals, tangents: jax.jvp(same_values, primals, tangents))
        return identity(result, *inputs)

    def peak(self, live: Array, rows: Rows) -> Array:
        if rows.where is not None:
            return super().peak(live, rows)
        # XLA would write out the widened logits only to reduce them.
        return super().peak(self.stop_gradient(rows.x), rows).astype(live.dtype)

    def sum(self, values: Array, axis: int) -> Array:
        return xla.accurate_sum(values, axis)

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        if xla.may_be_sharded():
            return self.pick_by_sum(values, indices, axis)  # A gather would fetch the whole row.
        return super().pick(values, indices, axis)

    def lookup(self, table: Array, indices: Array) -> Array:
        split = jax.typeof(indices).sharding, jax.typeof(table).sharding
        mesh = next((sharding.mesh for sharding in split if any(sharding.spec)), None)
        return table.at[indices].get(out_sharding=mesh and jax.NamedSharding(mesh, split[0].spec))

    def largest(self, values: Array, count: int | None) -> Array:
        return super().largest(values, None) if count is None else jax.lax.top_k(values, count)[0]

    def among_first(self, flags: Array, count: Array) -> Array:
        return xla.among_first(self, flags, count)

    def in_pieces(self, function: Callable[[Array], Array], values: Array, size: int) -> Array:
        length = values.shape[0]
        if length <= size:
            return function(values)
        pieces = jax.lax.map(function, jnp.pad(values, (0, -length % size)).reshape(-1, size))
        joined = jnp.moveaxis(pieces, 0, -2)
        return joined.reshape(*joined.shape[:-2], -1)[..., :length]

    def map_projected(self, projection: "Projection") -> Array:
        spec = () if projection.summed else tuple(jax.typeof(projection.hidden).sharding.spec)[:1]
        return _left_to_compiler(functools.partial(map_projected, self), spec, projection)

    def threefry(self, *words: Array) -> tuple[Array, Array]:
        # The same cipher as JAX's own generator, which compiles far faster than the unrolled one.
        # Adding this broadcasts the words, along vmap's axes too, which the primitive needs.
        zeros = sum(word & 0 for word in words)
        unsigned = [(word + zeros).astype(jnp.uint32) for word in words]
        a, b = jax.extend.random.threefry2x32_p.bind(*unsigned)
        return a.astype(jnp.int32), b.astype(jnp.int32)

    def traceable(self, word: Any) -> Any:
        return np.int32(int(word))

    def check_fresh_draw(self, generator: Any, like: Array) -> None:
        # Inside jit or scan even a constant is a tracer, although the logits may not be.
        if isinstance(jax.device_put(np.int32(0)), jax.core.Tracer) or _is_batched(like):
            raise frozen_draw(generator, "seed= a JAX key, or an integer and a step, as arguments")

    def is_key(self, seed: Array, could_be_row_seeds: bool) -> bool:
        if _is_typed_key(seed):
            return True
        if seed.dtype != jnp.uint32 or seed.shape != (2,):
            return False
        if could_be_row_seeds:
            raise ValueError(
                "seed is a uint32 array of shape (2,), which could be an old-style key or the "
                "seeds of the two rows; use jax.random.key for a key, or int32 seeds"
            )
        return True

    def key_shape(self, key: Array) -> tuple[int, ...]:
        return tuple(key.shape) if _is_typed_key(key) else ()

    def key_words(self, key: Array) -> Words:
        data = jax.random.key_data(key) if _is_typed_key(key) else key
        if data.shape[-1] != 2:
            bits = jax.vmap(lambda one: jax.random.bits(one, (2,), jnp.uint32))(key.reshape(-1))
            data = bits.reshape(*key.shape, 2)
        return Words(data[..., 1].astype(jnp.int32), data[..., 0].astype(jnp.int32))


def _has_x64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)


def _is_typed_key(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_batched(array: Array) -> bool:
    """Under vmap, one fresh seed would give every member of the batch the same noise."""
    return isinstance(array, jax.core.Tracer) and array.to_concrete_value() is None


def _in_range(leaf: Any) -> Any:
    """Keep a checked float finite when JAX narrows it."""
    if isinstance(leaf, float) and leaf > 3e38 and not _has_x64():
        return 3e38
    return leaf


def _left_to_compiler(function: Callable[..., T], spec: tuple[Any, ...], *arguments: Any) -> T:
    """Run a function that sorts or slices along an axis that an Explicit mesh may have split."""
    leaves, tree = jax.tree.flatten(arguments)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)

    def with_arrays(arrays: dict[int, Array]) -> T:
        return function(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | arrays).values()))

    result = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.sharding.auto_axes(with_arrays, axes=mesh.explicit_axes, out_sharding=result)(arrays)


def _as_array(leaf: Any) -> Any:
    """An argument in a form that can be read and indexed step by step."""
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        return jax.device_put(leaf, sharding.update(spec=jax.P()))
    return jnp.asarray(leaf) if isinstance(leaf, np.int32) else leaf


JAX = JaxBackend(jnp)
JAX.library = "jax"
