"""Turning every form of `seed` and `step` into the words that key the random stream."""

from typing import Any

import numpy as np

from .._backends import backend_of, tracing_backends
from .._backends.generic import GenericBackend
from .._backends.numpy import NUMPY
from .._core.alignment import batch_shape, one_axis
from .._core.errors import first_bad
from .._core.protocols import Rows
from .._core.types import Array
from .._definitions.sampling import Words, split_words, words_of
from .arguments import as_operand, integer, is_number, unwrapped


def fresh(backend: GenericBackend, x: Array, generator: Any, owner: GenericBackend | None) -> Words:
    """64 bits from a generator, which `owner` knows, or from the library's default source."""
    others = [] if backend.traces_host_arrays() else tracing_backends(backend.library)
    if backend.seeds.would_freeze(generator, x) or any(b.seeds.is_tracing() for b in others):
        raise ValueError(
            f"seed is {'None' if generator is None else 'a Generator'}, which would be drawn once "
            "and then repeated by every run of the traced program, or every member of its batch; "
            "pass a JAX key, or an integer seed and a step, as arguments"
        )
    return backend.seeds.traceable(
        backend.seeds.agreed((owner or backend).seeds.fresh(generator, x), x)
    )


def given(backend: GenericBackend, rows: Rows, seed: Any, has_step: bool) -> Words | Array:
    """An integer, a key, or one of either for each row."""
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


def integers(backend: GenericBackend, x: Array, name: str, value: Any) -> Words | Array:
    if type(value) is int or is_number(value):
        return backend.seeds.traceable(words_of(integer(name, value, 0, 2**64)))
    value = unwrapped(name, value)
    owner = backend_of(value)
    if (owner is not None and owner is not NUMPY) or backend.traces_host_arrays():
        return as_operand(backend, x, name, value, ("integer",))
    # Split on the host, since the logits' library may have no 64-bit integers.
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
    return _from_numpy(backend, x, split_words(NUMPY, value))


def _from_numpy(backend: GenericBackend, x: Array, words: Words) -> Words:
    return Words(*(backend.from_numpy(np.asarray(word), x) for word in words))
