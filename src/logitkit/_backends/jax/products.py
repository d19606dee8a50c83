"""The matrix products and loops of a linear head, in JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..._core.protocols import Step
from ..._core.types import Array, Arrays
from ..generic import GenericProducts


class JaxProducts(GenericProducts):
    def on_accelerator(self, like: Array) -> bool:
        """By the default device. What a gradient saves is fixed before any array is placed."""
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        return bool(getattr(device, "platform", device or jax.default_backend()) != "cpu")

    def can_pad(self, array: Array, axis: int) -> bool:
        return jax.typeof(array).sharding.spec[axis] is None

    def count_shards(self, array: Array) -> int:
        """Only on an Explicit mesh does a traced array say how it is split."""
        sharding = jax.typeof(array).sharding
        if not sharding.mesh.explicit_axes or sharding.mesh.auto_axes:
            return 0
        return math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[0]))

    def with_whole_features(self, weight: Any) -> Array:
        mesh = jax.typeof(weight).sharding.mesh
        if not mesh.auto_axes or mesh.explicit_axes:
            return weight
        whole = jax.NamedSharding(mesh, jax.P(jax.P.UNCONSTRAINED, None))
        return jax.lax.with_sharding_constraint(weight, whole)

    def scan_tokens(
        self, step: Step, sums: Any, arrays: Any, size_for: Callable[[int], int], shards: int
    ) -> tuple[Arrays, Arrays]:
        """Give each device a loop and sums of its own, as a new first axis that XLA splits.

        One shared sum would be all-reduced on every turn. These are added once, after the loop.
        """
        length = arrays["x"].shape[0]
        if not self.may_branch_on(length):
            return step(sums, arrays)
        count = math.gcd(length, shards or self.backend.devices)
        size = size_for(length // count)
        if count == 1 or length <= count * size:
            return self.backend.scan(step, sums, arrays, count * size)
        groups = {name: a.reshape(count, length // count, a.shape[1]) for name, a in arrays.items()}
        sums, joined = jax.vmap(lambda own: self.backend.scan(step, sums, own, size))(groups)
        joined = {name: a.reshape(length, a.shape[2]) for name, a in joined.items()}
        return {name: total.sum(0) for name, total in sums.items()}, joined

    def columns(self, matrix: Any, start: int, count: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(matrix, start, count, 1)

    def projector(self) -> Callable[[Any, Any], Any]:
        # Not `@ weight.T`: XLA would keep a transposed copy of the weight.
        return lambda hidden, weight: self._product(hidden, weight, 1, 1, hidden.dtype)

    def add_product(self, total: Any, a: Any, b: Any, axis: int, out: Any) -> Array:
        if total is None:
            return self._product(a, b, axis, 0, a.dtype)
        return total + self._product(a, b, axis, 0, total.dtype)

    def _product(self, a: Any, b: Any, of_a: int, of_b: int, dtype: Any) -> Any:
        axes = (of_a,), (of_b,)
        if a.dtype.itemsize > 2 or self.on_accelerator(a):
            return jnp.tensordot(a, b, axes, preferred_element_type=dtype)
        # On a CPU, XLA would widen all of the weight for a half-precision result, or for one token.
        if of_a == 1 and a.shape[0] == 1:
            return self._product(jnp.pad(a, ((0, 1), (0, 0))), b, of_a, of_b, dtype)[:1]
        return jnp.tensordot(a, b, axes, preferred_element_type=jnp.float32).astype(dtype)
