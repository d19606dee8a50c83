"""JAX's dtypes, reductions and keys."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.types import Array, DType
from ..._definitions.stream import Words
from ..._kernels import xla
from ..generic import GenericReductions, GenericSeeds
from ..numpy import NumPyDtypes
from . import internals


def has_x64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)


def recomputed_in_shard_map(function: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    """shard_map cannot save a value for the backward pass from inside `auto_axes`."""
    return jax.checkpoint(function) if mesh and mesh.manual_axes else function


class JaxDtypes(NumPyDtypes):
    def kind(self, dtype: DType) -> str | None:
        return super().kind(dtype) if isinstance(dtype, np.dtype) else None

    def resolve(self, dtype: Any) -> DType:
        return jax.dtypes.canonicalize_dtype(np.dtype(dtype))

    def default_float(self, like: Array) -> DType:
        return np.dtype(np.float64 if has_x64() else np.float32)

    def index(self, like: Array) -> DType:
        return np.dtype(np.int64 if has_x64() else np.int32)


class JaxReductions(GenericReductions):
    def sum(self, values: Any, axis: int) -> Array:
        return xla.accurate_sum(values, axis, self.backend.is_split(values))

    def total(self, values: Any) -> Array:
        if self.backend.is_split(values):
            return super().total(values)
        return self.sum(values.ravel(), 0)[0]

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        single = indices.shape[axis] == 1 and jnp.issubdtype(values.dtype, jnp.floating)
        if single and self.backend.is_split(values):
            return self.pick_by_sum(values, indices, axis)  # A gather would fetch the whole row.
        return super().pick(values, indices, axis)

    def lookup(self, table: Any, indices: Any) -> Array:
        split = jax.typeof(indices).sharding, jax.typeof(table).sharding
        mesh = next((sharding.mesh for sharding in split if any(sharding.spec)), None)

        def gather(table: Any, indices: Any) -> Any:
            return table.at[indices].get(
                out_sharding=mesh and jax.NamedSharding(mesh, split[0].spec)
            )

        return recomputed_in_shard_map(gather, mesh)(table, indices)

    def largest(self, values: Any, count: int | None) -> Array:
        if count is None:
            return super().largest(values, None)
        if self.backend.is_split(values):  # XLA's top-k would gather the batch.
            return super().largest(xla.top_blocks(values, count), count)
        return jax.lax.top_k(values, count)[0]

    def among_first(self, flags: Array, count: Array) -> Array:
        return xla.among_first(self.backend, flags, count)

    def add_at(self, values: Any, indices: Any, terms: Any, axis: int) -> Array:
        def add_in_row(row: Any, indices: Any, terms: Any) -> Any:
            return row.at[indices].add(terms)

        # Mapped axes stay split. Indexed by their positions, they would cross devices.
        scatter = jnp.vectorize(add_in_row, signature="(n),(k),(k)->(n)")
        arrays = values, indices, jnp.broadcast_to(terms, indices.shape)
        return jnp.moveaxis(scatter(*(jnp.moveaxis(a, axis, -1) for a in arrays)), -1, axis)


class JaxSeeds(GenericSeeds):
    def traceable(self, numbers: Any) -> Any:
        return jax.tree.map(np.int32, numbers)

    def is_tracing(self) -> bool:
        return internals.is_tracing()

    def key_words(self, seed: Any, could_be_row_seeds: bool) -> Words | None:
        if not jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            if seed.dtype != jnp.uint32 or seed.shape != (2,):
                return None
            if could_be_row_seeds:
                raise ValueError(
                    "seed is a uint32 array of shape (2,), which could be an old-style key or the "
                    "seeds of the two rows; use jax.random.key for a key, or int32 seeds"
                )
        return _key_words(seed)


@jax.jit
def _key_words(key: Any) -> Words:
    data = key if key.dtype == jnp.uint32 else jax.random.key_data(key)
    if data.shape[-1] != 2:
        bits = jax.vmap(lambda one: jax.random.bits(one, (2,), jnp.uint32))(key.reshape(-1))
        data = bits.reshape(*key.shape, 2)
    return Words(data[..., 1].astype(jnp.int32), data[..., 0].astype(jnp.int32))
