"""Seeded arguments for the cases, made in NumPy for any shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

IGNORE = -100


@dataclass(frozen=True)
class Input:
    make: Callable  # From a Shape to a NumPy array, or to a setting.
    learned: bool = False  # Its gradient is taken.
    narrow: bool = False  # It has the dtype of the logits.
    shared: bool = False  # It is the same for every row, so vmap does not map it.


def learned(argument):
    return replace(argument, learned=True)


def frozen(argument):
    return replace(argument, learned=False)


@cache
def _noise(seed):
    return np.random.default_rng(seed).standard_normal(1_000_003, np.float32)


def normal(dims, scale=3.0, seed=0):
    """Normal numbers. They repeat after a million, so that gigabytes are quick to make."""
    return np.resize(_noise(seed)[: math.prod(dims)] * np.float32(scale), dims)


def positive(dims):
    return np.exp(normal(dims, 0.2, seed=3))


def _live(shape):
    """How many classes the padding mask leaves. Labels lie among them."""
    return shape.classes - shape.classes // 10


def _indices(shape, dims):
    return np.random.default_rng(1).integers(_live(shape), size=dims)


def labels(shape, ignored=0.0):
    values = _indices(shape, shape.batch)
    hidden = np.random.default_rng(2).random(shape.batch) < ignored
    hidden.flat[0] = False
    return np.where(hidden, IGNORE, values)


def _informed_labels(shape):
    """The top class for two rows in three, so that the best temperature is finite."""
    best = normal(shape.dims).argmax(shape.axis)
    return np.where(np.arange(best.size).reshape(best.shape) % 3, best, labels(shape))


def _probabilities(shape, seed=4):
    masses = np.exp(normal(shape.dims, 1, seed))
    return masses / masses.sum(shape.axis, keepdims=True)


def _mask(shape):
    keep = normal(shape.dims, 1, seed=5) > -1
    np.put_along_axis(keep, np.expand_dims(labels(shape), shape.axis), True, shape.axis)
    return keep


def _history(shape, padded=False):
    length = min(2048, max(2, shape.classes // 4))
    tokens = _indices(shape, shape.with_classes(length))
    if padded:
        np.moveaxis(tokens, shape.axis, 0)[length // 2 :] = IGNORE
    return tokens


def _signed_weights(shape):
    """One sign a row: a sum that nearly cancels could not be compared."""
    return positive(shape.dims) * np.sign(normal(shape.with_classes(1), seed=6))


def _hidden(seed):
    return Input(lambda s: normal((*s.batch, s.features), 1, seed), learned=True, narrow=True)


def _weight(seed):
    def make(shape):
        return normal((shape.classes, shape.features), 3 * shape.features**-0.5, seed)

    return Input(make, learned=True, narrow=True)


LOGITS = Input(lambda s: normal(s.dims), learned=True, narrow=True)
OTHER_LOGITS = Input(lambda s: normal(s.dims, seed=1), learned=True, narrow=True)
PRIOR = Input(lambda s: normal(s.one_row, seed=1), narrow=True, shared=True)

LABELS = Input(labels)
SOME_LABELS = Input(lambda s: labels(s, ignored=0.25))
INFORMED_LABELS = Input(_informed_labels)
SOME_INFORMED_LABELS = Input(
    lambda s: np.where(labels(s, ignored=0.25) == IGNORE, IGNORE, _informed_labels(s))
)
SEVERAL_INDICES = Input(lambda s: _indices(s, s.with_classes(min(8, s.classes))))
PROBABILITIES = Input(_probabilities, narrow=True)
PREDICTIONS = Input(lambda s: _probabilities(s, seed=0), narrow=True)  # Ranked as LOGITS are.
BITS = Input(lambda s: (normal(s.dims, seed=4) > 0).astype(np.float32), narrow=True)
HISTORY = Input(_history)
PROMPT = Input(lambda s: s.classes - 1 - _history(s))
PADDED_HISTORY = Input(lambda s: _history(s, padded=True))

MASK = Input(_mask)
PADDING_MASK = Input(lambda s: (np.arange(s.classes) < _live(s)).reshape(s.one_row), shared=True)
SOME_TOKENS = Input(lambda s: labels(s, ignored=0.25) != IGNORE)
TEMPERATURE = Input(lambda s: np.array(0.8, np.float32), narrow=True, shared=True)
ROW_TEMPERATURES = Input(lambda s: positive(s.with_classes(1)), narrow=True)
ROW_WEIGHTS = Input(lambda s: positive(s.batch))
CLASS_WEIGHTS = Input(lambda s: positive((s.classes,)), narrow=True, shared=True)
LAST_AXIS_WEIGHTS = Input(lambda s: positive(s.dims[-1:]), narrow=True, shared=True)
ENTRY_WEIGHTS = Input(lambda s: positive(s.dims), narrow=True)
SIGNED_WEIGHTS = Input(_signed_weights, narrow=True)

HIDDEN, OTHER_HIDDEN = _hidden(0), _hidden(1)
WEIGHT, OTHER_WEIGHT = _weight(2), _weight(4)
BIAS = Input(lambda s: normal((s.classes,), 1, seed=6), learned=True, narrow=True)

TOP_K = Input(lambda s: max(1, min(50, s.classes // 2)))
TOP_FEW = Input(lambda s: max(1, min(20, s.classes // 2)))
CHUNK = Input(lambda s: max(1, math.prod(s.batch) // 4))
# Each framework has its own spelling of these two.
FLOAT32 = Input(lambda s: np.dtype("float32"))
SEED = Input(lambda s: np.random.SeedSequence(7))
