"""`Backend.scan` as one loop of the compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from . import ffi


def in_place(step: Callable[..., Any], carry: Any, arrays: Any, size: int, native: bool) -> Any:
    """Loop over dynamic slices, which copies no whole array. `native` slices in C++."""
    like = next(iter(arrays.values()))
    length, step = len(like), jax.jit(step)  # So `eval_shape` and the loop share one trace.
    shapes = jax.eval_shape(step, carry, {name: array[:size] for name, array in arrays.items()})[1]

    def take(array: Any, start: Any, size: int) -> Any:
        if native and array.dtype == jnp.bfloat16:
            return ffi.take_rows(array, start, size)
        return jax.lax.dynamic_slice_in_dim(array, start, size)

    def put(array: Any, start: Any, part: Any) -> Any:
        if native and array.dtype == jnp.bfloat16:
            return ffi.put_rows(array, start, part)
        return jax.lax.dynamic_update_slice_in_dim(array, part, start, 0)

    def visit(state: Any, start: Any, size: int) -> Any:
        carry, parts = step(state[0], {name: take(a, start, size) for name, a in arrays.items()})
        return carry, {name: put(state[1][name], start, part) for name, part in parts.items()}

    joined = {n: jnp.zeros_like(like, s.dtype, (length, *s.shape[1:])) for n, s in shapes.items()}
    whole = length // size * size
    starts = jnp.arange(0, whole, size, jnp.int32)
    state, _ = jax.lax.scan(lambda s, start: (visit(s, start, size), None), (carry, joined), starts)
    return visit(state, jnp.int32(whole), length - whole) if whole < length else state
