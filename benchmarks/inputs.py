"""Shapes and seeded inputs that the suites share."""

import math

import numpy as np

VOCABULARY = 128_256
LARGE = [(256, 50_257), (1024, VOCABULARY)]
MEDIUM = (4096, 1000)
SHORT_ROWS = (100_000, 10)
TRAINING = [(256, 256, 50_257), (512, 256, 1000)]
TRAINING_METHOD = (
    "Forward, backward and an SGD update of a two-layer float32 network; only the loss differs. "
    "Shapes are tokens x features x classes."
)
TEMPERATURE = 0.8
TOLERANCE = {"float64": 1e-9, "float32": 1e-3, "bfloat16": 5e-2}


def normal(shape, scale=3.0, dtype="float32", seed=0):
    """Normal numbers. They repeat after a million, so that gigabytes are quick to make."""
    values = scale * np.random.default_rng(seed).standard_normal(min(math.prod(shape), 1_000_003))
    return np.resize(values.astype(dtype), shape)


def labels(rows, classes):
    return np.random.default_rng(1).integers(classes, size=rows)


def shrunk(shape, shrink):
    return tuple(shrink(length) for length in shape)


def title(work, shape, *details):
    return ", ".join([work, " x ".join(f"{length:,}" for length in shape), *details])
