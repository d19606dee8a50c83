"""Turning every form of `seed` and `step` into the integers that key the random stream."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._backends import backend_of, backend_of_generator, tracing_backends
from .._backends.generic import GenericBackend
from .._backends.numpy import NUMPY
from .._core.alignment import batch_shape, one_axis
from .._core.errors import first_bad
from .._core.protocols import Rows
from .._core.types import Array
from .._definitions.stream import Seed, Words, as_words
from .arguments import as_operand, integer, is_number, unwrapped

F = TypeVar("F", bound=Callable[..., Any])


def with_fresh_seed(function: F) -> F:
    """Replace a `seed` of None, or a generator, by 64 new bits, so that a plan can serve."""

    @functools.wraps(function)
    def call(logits: Any, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        if seed is None and type(logits) is np.ndarray and _is_0(kwargs.get("temperature")):
            seed = 0  # A greedy draw uses no bits, and no generator must advance.
        owner = None if seed is None or type(seed) is int else backend_of_generator(seed)
        if seed is not None and owner is None:
            return function(logits, *args, seed=seed, **kwargs)
        rewind = None if owner is None else owner.seeds.rewinder(seed)
        try:
            return function(logits, *args, seed=_fresh(logits, seed, owner), **kwargs)
        except (TypeError, ValueError):
            if rewind is not None:  # A refused call changes nothing.
                rewind()
            raise

    return call  # type: ignore[return-value]


def _is_0(value: Any) -> bool:
    return type(value) in (int, float) and value == 0


def _fresh(logits: Any, generator: Any, owner: GenericBackend | None) -> Seed:
    """64 bits from a generator, which `owner` knows, or from the library's default source."""
    x = unwrapped("logits", logits)
    backend = backend_of(x) or NUMPY
    others = [] if backend.traces_host_arrays() else tracing_backends(backend.library)
    if backend.seeds.would_freeze(generator, x) or any(b.seeds.is_tracing() for b in others):
        raise ValueError(
            f"seed is {'None' if generator is None else 'a Generator'}, which would be drawn once "
            "and then repeated by every run of the traced program, or every member of its batch; "
            "pass a JAX key, or an integer seed and a step, as arguments"
        )
    return backend.seeds.agreed((owner or backend).seeds.fresh(generator, x), x)


def given(backend: GenericBackend, rows: Rows, seed: Any, has_step: bool) -> Seed:
    """An integer, a key, or one of either for each row."""
    if isinstance(seed, Words):  # From `_fresh`.
        return seed
    if type(seed) is int or is_number(seed):
        return integers(backend, rows.x, "seed", seed)
    seed = unwrapped("seed", seed)
    batch = batch_shape(rows.x.shape, (one_axis(rows.axis, rows.x.shape),))
    owner = backend_of(seed)
    key = None if owner is None else owner.seeds.key_words(seed, batch == (2,) and has_step)
    if owner is not None and key is not None and owner.library != backend.library:
        key = _from_numpy(backend, rows.x, key)
    seed = integers(backend, rows.x, "seed", seed) if key is None else key
    shape = tuple(getattr(seed.low if isinstance(seed, Words) else seed, "shape", ()))
    if shape and shape != batch:
        raise ValueError(
            f"seed has shape {shape}, but must be one seed or have the batch shape {batch}"
        )
    if shape and key is None and not has_step:
        raise ValueError(
            "seed has one value a row, so step is required: pass the position of the token "
            "being drawn, or every call would repeat the same draw"
        )
    return seed


def integers(backend: GenericBackend, x: Array, name: str, value: Any) -> Seed:
    if type(value) is int or is_number(value):
        number = integer(name, value, 0, 2**64)
        # A compiler takes the number as a signed integer, of as few as 32 bits.
        return number if backend.is_eager() else backend.seeds.traceable(as_words(NUMPY, number))
    value = unwrapped(name, value)
    owner = backend_of(value)
    if (owner is not None and owner is not NUMPY) or backend.traces_host_arrays():
        return as_operand(backend, x, name, value, ("integer",))
    if isinstance(value, (list, tuple)):
        boxed = np.asarray(value, dtype=object)
        checked = [integer(name, item, 0, 2**64) for item in boxed.flat]
        value = np.asarray(checked, dtype=np.uint64).reshape(boxed.shape)
    value = as_operand(NUMPY, None, name, value, ("integer",))
    index = first_bad(NUMPY, np.atleast_1d(value < 0))
    if index is not None:
        row = index if len(index) > 1 else index[0]
        raise ValueError(
            f"{name} is {np.atleast_1d(value)[index]} in row {row}, but must be at least 0"
        )
    # Split on the host, since the logits' library may have no 64-bit integers.
    return value if backend is NUMPY else _from_numpy(backend, x, as_words(NUMPY, value))


def _from_numpy(backend: GenericBackend, x: Array, words: Words) -> Words:
    return Words(*(backend.from_numpy(np.asarray(word), x) for word in words))
