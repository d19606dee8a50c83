"""Reference gradients for `audit`, in closed form from the exact probabilities."""

import numpy as np

from .._common.host import FORMATS, Floats
from .cases import Case
from .reference import Exact, exact


def random_grad_output(result: Floats, dtype: str) -> Floats:
    """Random, since ones would give softmax a gradient of 0, and exact in every dtype."""
    rng = np.random.default_rng(0)
    # One sign a row keeps the row's sum large, so a backward pass that gets it wrong shows.
    signs = np.where(np.arange(len(result)) % 2, -1.0, 1.0)
    weights = (rng.integers(2, 16, result.shape).T * signs).T / 16
    # Libraries disagree on whether a result of -inf passes a gradient on.
    return np.where(np.abs(result) < FORMATS[dtype].largest, weights, 0.0)


def exact_gradient(op: str, case: Case, grad_output: Floats, dtype: str) -> Exact:
    """Return the gradient, with g = grad_output:

        softmax         p (g - sum(p g))
        log_softmax     g - p sum(g)
        logsumexp       g p
        cross_entropy   g (p - one_hot(label))

    The terms can cancel, so the error is measured against the sum of their magnitudes.
    """
    p, _, distance, _ = exact("softmax", case.logits, case.labels)
    # A backward pass may start from a result that was rounded to the dtype, or flushed to 0.
    smallest = FORMATS[dtype].smallest_normal
    size = np.maximum(p, smallest / FORMATS[dtype].eps if smallest < 1e-30 else smallest)
    distance = np.maximum(distance, -np.log(size))
    if op == "softmax":
        mean = (p * grad_output).sum(axis=1, keepdims=True)
        value, scale = p * (grad_output - mean), size * (np.abs(grad_output) + np.abs(mean))
    elif op == "log_softmax":
        total = grad_output.sum(axis=1, keepdims=True)
        value, scale = grad_output - p * total, np.abs(grad_output) + size * np.abs(total)
    else:
        target = np.zeros_like(p)
        if op == "cross_entropy":
            target[np.arange(len(p)), case.labels] = 1
        value, scale = (
            grad_output[:, None] * (p - target),
            np.abs(grad_output)[:, None] * (size + target),
        )
    return Exact(value, np.zeros_like(value), distance, scale)
