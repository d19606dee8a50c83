"""Reference gradients for `audit`, in closed form from the exact probabilities."""

import numpy as np

from .._common.host import FORMATS, Floats
from .cases import Case
from .reference import Exact, exact


def upstream_gradient(result: Floats, dtype: str) -> Floats:
    """Draw a weight for each result, exact in every dtype. A softmax's plain sum is constant."""
    rng = np.random.default_rng(0)
    # One sign a row keeps the row's sum large, so a backward pass that gets it wrong shows.
    signs = np.where(np.arange(len(result)) % 2, -1.0, 1.0)
    weights = (rng.integers(2, 16, result.shape).T * signs).T / 16
    # Libraries disagree on whether a result of -inf passes a gradient on.
    return np.where(np.abs(result) < FORMATS[dtype].largest, weights, 0.0)


def exact_gradient(op: str, case: Case, upstream: Floats, dtype: str) -> Exact:
    """Return the gradient. Its terms cancel, so its error is relative to their magnitudes."""
    p, _, distance, _ = exact("softmax", case.logits, case.labels)
    # A backward pass may start from a result that was rounded to the dtype, or flushed.
    smallest = FORMATS[dtype].smallest_normal
    size = np.maximum(p, smallest / FORMATS[dtype].eps if smallest < 1e-30 else smallest)
    distance = np.maximum(distance, -np.log(size))
    if op == "softmax":
        mean = (p * upstream).sum(axis=1, keepdims=True)
        value, scale = p * (upstream - mean), size * (np.abs(upstream) + np.abs(mean))
    elif op == "log_softmax":
        total = upstream.sum(axis=1, keepdims=True)
        value, scale = upstream - p * total, np.abs(upstream) + size * np.abs(total)
    else:
        target = np.zeros_like(p)
        if op == "cross_entropy":
            target[np.arange(len(p)), case.labels] = 1
        value, scale = upstream[:, None] * (p - target), np.abs(upstream)[:, None] * (size + target)
    return Exact(value, np.zeros_like(value), distance, scale)
