"""Turning every form of `seed` and `step` into the words that key the random stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._alignment import batch_shape, one_axis, per_row
from ._arguments import follower, integer, is_number, wrong_dtype
from ._backends import backend_of, backend_of_generator
from ._backends.base import Backend, words_of
from ._backends.numpy import NUMPY
from ._faults import first_fault, reject
from ._types import Array, Rows, Stream, Words


class Source(NamedTuple):
    """A checked seed and step, each as `Words` or as an array of the logits' library."""

    seed: Any
    step: Any
    seed_is_key: bool


def rewinder(backend: Backend, seed: Any) -> Callable[[], None]:
    """Return what puts a generator back as it is now, so that a refused call changes nothing."""
    owner = backend_of_generator(seed)
    return (lambda: None) if owner is None else owner.rewinder(seed)


def accept(rows: Rows, seed: Any, step: Any) -> Source:
    backend, x = rows.backend, rows.x
    step_words = _accept_integers(rows, "step", 0 if step is None else step)
    generator_owner = backend_of_generator(seed)
    if seed is None or generator_owner is not None:
        backend.check_fresh_draw(seed, x)
        words = (generator_owner or backend).fresh_words(seed, x)
        return Source(_traceable(backend, words), step_words, False)
    if is_number(seed):
        return Source(_accept_integers(rows, "seed", seed), step_words, False)

    batch = batch_shape(x.shape, (one_axis(rows.axis, x.shape),))
    owner = backend_of(seed)
    is_key = owner is not None and owner.is_key(seed, batch == (2,) and step is not None)
    if owner is not None and is_key:
        shape = owner.key_shape(seed)
        if owner.library != backend.library:
            seed, is_key = _adopted(rows, *map(np.asarray, owner.key_words(seed))), False
    else:
        seed = _accept_integers(rows, "seed", seed)
        shape = _shape(seed)
        if shape and shape == batch and step is None:
            raise ValueError(
                "seed has one value a row, so step is required: pass the position of the token "
                "being drawn, or every call would repeat the same draw"
            )
    if shape and shape != batch:
        raise ValueError(
            f"seed has shape {shape}, but must be one seed or have the batch shape {batch}"
        )
    return Source(seed, step_words, is_key)


def _accept_integers(rows: Rows, name: str, value: Any) -> Any:
    backend = rows.backend
    if is_number(value):
        return _traceable(backend, words_of(integer(name, value, 0, 2**64)))
    owner = backend_of(value)
    if (owner is not None and owner is not NUMPY) or backend.traces_host_arrays():
        return follower(backend, rows.x, name, value, ("integer",))
    # Split on the host, since the logits' library may have no 64-bit integers.
    if isinstance(value, (list, tuple)):
        boxed = np.asarray(value, dtype=object)
        checked = [integer(name, item, 0, 2**64) for item in boxed.flat]
        value = np.asarray(checked, dtype=np.uint64).reshape(boxed.shape)
    value = follower(NUMPY, None, name, value, ("integer",))
    if value.dtype.kind not in "iu":
        raise wrong_dtype(name, value.dtype, ("integer",))
    index = first_fault(NUMPY, np.atleast_1d(value < 0))
    if index is not None:
        row = index if len(index) > 1 else index[0]
        raise ValueError(
            f"{name} is {np.atleast_1d(value)[index]} in row {row}, but must be at least 0"
        )
    return _adopted(rows, *_split(NUMPY, value))


def _shape(seed: Any) -> tuple[int, ...]:
    values = seed.low if isinstance(seed, Words) else seed
    return () if isinstance(values, int) else tuple(values.shape)


def _traceable(backend: Backend, words: Words) -> Words:
    return Words(backend.traceable(words.low), backend.traceable(words.high))


def _adopted(rows: Rows, low: Array, high: Array) -> Words:
    return Words(*(rows.backend.adopt(np.asarray(word), rows.x) for word in (low, high)))


def _split(backend: Backend, values: Array) -> Words:
    xp = backend.xp
    low = xp.astype(values, xp.int32)
    if values.dtype not in (xp.int64, xp.uint64):
        return Words(low, xp.zeros_like(low))
    # Not `>>`, which a DTensor takes for an in-place operation and leaves undone.
    high = xp.bitwise_right_shift(xp.astype(values, xp.int64), 32)
    return Words(low, xp.astype(high, xp.int32))


def stream(rows: Rows, source: Source) -> tuple[Stream, Array]:
    """Align a source with the rows. Also return the rows with a bad seed or step, if unreadable."""
    backend, shape, axes = rows.backend, rows.x.shape, (rows.axis,)
    seed = backend.key_words(source.seed) if source.seed_is_key else source.seed
    seed_per_row = len(_shape(seed)) > 0
    aligned, bad = [], None
    for name, value in (("seed", seed), ("step", source.step)):
        if not isinstance(value, Words):
            value = per_row(name, value, shape, axes)
            if backend.is_signed(value.dtype):
                negative = reject(rows, value < 0, name, value, "at least 0")
                bad = negative if bad is None else bad if negative is None else bad | negative
            value = _split(backend, value)
        elif not isinstance(value.low, int):
            value = Words(*[per_row(name, word, shape, axes) for word in value])
        aligned.append(value)
    return Stream(aligned[0], aligned[1], seed_per_row), bad
