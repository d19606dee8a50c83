"""Chunks of logits in JAX, as a scan that keeps none of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._kernels import xla
from .._linear import Projection
from .._primitives.score import SKIP
from .._types import Array
from .base import Backend

Arrays = dict[str, Array]
Losses = Callable[[Arrays, Arrays], Array]
"""A chunk's losses, from the arrays that the tokens share and from the chunk's own."""


def map_projected(backend: Backend, projection: Projection) -> Array:
    tokens, size, dtype = len(projection.hidden), projection.chunk_size, projection.weight.dtype
    if tokens <= size:
        return projection.losses(backend)
    # A chunk of neighbouring tokens could lie on one device, and leave the others idle.
    order = "F" if xla.may_be_sharded() else "C"

    def in_chunks(name: str, array: Array) -> Array:
        filler = SKIP if name == "labels" else 0
        padded = jnp.pad(array, ((0, -tokens % size), (0, 0)), constant_values=filler)
        return padded.reshape(len(padded) // size, size, array.shape[1], order=order)

    def with_layer_in(arrays: Arrays, dtype: Any) -> Arrays:
        return arrays | {n: arrays[n].astype(dtype) for n in ("weight", "bias") if n in arrays}

    def losses(shared: Arrays, chunk: Arrays) -> Array:
        return projection._replace(**with_layer_in(shared, dtype), **chunk).losses(backend)

    own = projection.per_token()
    fields = projection._asdict().items()
    shared = {name: a for name, a in fields if isinstance(a, jax.Array) and name not in own}
    # The chunks' gradients are added in the dtype of these.
    shared = with_layer_in(shared, backend.compute_dtype(dtype))
    if projection.summed and order == "C":
        # Left in their own shape, the hidden states and their gradient are never copied.
        return _total(losses, size, shared, own)[None, None]
    chunks = {name: in_chunks(name, array) for name, array in own.items()}
    if projection.summed:
        return _total(losses, 1, shared, chunks)[None, None]
    recomputed = jax.checkpoint(functools.partial(losses, shared), prevent_cse=False)
    return jax.lax.map(recomputed, chunks).reshape(-1, 1, order=order)[:tokens]


def _starts(arrays: Arrays, stride: int) -> Array:
    return jnp.arange(0, len(arrays["labels"]), stride)


def _chunk(arrays: Arrays, start: Array, stride: int) -> Arrays:
    """A slice that would pass the end moves back, so its first tokens are repeats to skip."""
    parts = {name: jax.lax.dynamic_slice_in_dim(a, start, stride) for name, a in arrays.items()}
    chunk = {name: jax.lax.collapse(part, 0, -1) for name, part in parts.items()}
    repeats = start + stride - len(arrays["labels"])
    repeated = jnp.arange(len(chunk["labels"]))[:, None] < repeats
    return chunk | {"labels": jnp.where(repeated, SKIP, chunk["labels"])}


def _add_chunk(array: Array, chunk: Array, start: Array, stride: int) -> Array:
    part = jax.lax.dynamic_slice_in_dim(array, start, stride)
    return jax.lax.dynamic_update_slice_in_dim(array, part + chunk.reshape(part.shape), start, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _total(losses: Losses, stride: int, shared: Arrays, tokens: Arrays) -> Array:
    """A chunk is `stride` entries along the first axis of the `tokens`' arrays."""
    values = jax.lax.map(
        lambda start: losses(shared, _chunk(tokens, start, stride)), _starts(tokens, stride)
    )
    return xla.accurate_sum(values.ravel(), 0)[0]


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _total_jvp(losses: Losses, stride: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Take each chunk's gradient while its logits are at hand, which saves computing them again."""
    shared, tokens = primals
    moving = [{n: t for n, t in part.items() if type(t) is not SymbolicZero} for part in tangents]

    def with_gradients(chunk: Arrays) -> tuple[Array, Arrays, Arrays]:
        values, pull = jax.vjp(
            lambda of_all, own: losses(shared | of_all, chunk | own),
            {name: shared[name] for name in moving[0]},
            {name: chunk[name] for name in moving[1]},
        )
        return values, *pull(jnp.ones_like(values))

    def step(gradients: list[Arrays], start: Array) -> Any:
        (sums, each), chunk = gradients, _chunk(tokens, start, stride)

        def add() -> Any:
            values, of_all, own = with_gradients(chunk)
            return jax.tree.map(jnp.add, sums, of_all), (values, own)

        def skip() -> Any:
            values = jnp.zeros_like(chunk["labels"], jnp.result_type(shared["weight"]))
            return sums, (values, {name: jnp.zeros_like(chunk[name]) for name in moving[1]})

        # The branch also stops JAX from hoisting constants of the logits' size out of the loop.
        added, (values, own) = jax.lax.cond(jnp.any(chunk["labels"] != SKIP), add, skip)
        return [added, {n: _add_chunk(each[n], own[n], start, stride) for n in own}], values

    zeros = [{n: jnp.zeros_like(primals[i][n]) for n in part} for i, part in enumerate(moving)]
    gradients, values = jax.lax.scan(step, zeros, _starts(tokens, stride))
    total = xla.accurate_sum(values.ravel(), 0)[0]

    def along(gradient: Array, tangent: Array) -> Array:
        return (gradient.astype(total.dtype) * tangent.astype(total.dtype)).sum()

    changes = jax.tree.leaves(jax.tree.map(along, gradients, moving))
    return total, sum(changes, jnp.zeros_like(total))
