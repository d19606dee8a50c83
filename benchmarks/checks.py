"""Whether two contenders gave the same answer. A digest is the small part that is compared."""

import math

import numpy as np

from benchmarks.frameworks import load
from benchmarks.frameworks.base import as_tuple
from benchmarks.harness import OURS
from logitkit.validate._common.host import as_array, to_logits

# The plain code's own rounding sets these.
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}


class Close:
    """Evenly spaced slices of each result are close in norm, and infinite in the same places."""

    def __init__(self, tolerance, results=None):
        self.tolerance, self.results = tolerance, results

    def digest(self, results):
        return [to_host(_slices(x)) for x in as_tuple(results)[: self.results]]

    def error(self, ours, theirs):
        finite = np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.array_equal(ours[~finite], theirs[~finite]):
            return math.inf
        difference = np.linalg.norm(ours[finite] - theirs[finite])
        return difference and difference / max(np.linalg.norm(theirs[finite]), 1e-300)

    def disagreements(self, digests):
        if OURS not in digests:
            return []
        return [
            f"{name} disagrees in result {n}, by {error:.2g}"
            for name, digest in digests.items()
            if name != OURS
            for n, pair in enumerate(zip(digests[OURS], digest, strict=True))
            if not (error := self.error(*pair)) <= self.tolerance
        ]


class SameDistribution(Close):
    """Filtered logits may differ by a shift, and in which of two ties they keep."""

    def __init__(self, tolerance, shape):
        super().__init__(tolerance)
        self.shape = shape

    def digest(self, results):
        rows = np.sort(np.moveaxis(to_host(results[_corner(self.shape)]), self.shape.axis, -1))
        masses = np.exp(rows - rows[..., -1:])
        return [masses / masses.sum(-1, keepdims=True)]


class AllowedDraws(Close):
    """Libraries have different random streams, so each draw need only pass the filters."""

    def __init__(self, logits, shape, options):
        super().__init__(0)
        corner = _corner(shape)
        of_draws = {"seed", "step", "num_samples", "return_log_prob"}
        options = {k: options[k] for k in options.keys() - of_draws}
        if "where" in options:
            options["where"] = to_host(options["where"][corner]) > 0
        self.rows = tuple(part for n, part in enumerate(corner) if n != shape.axis % len(corner))
        logits, self.batch = to_host(logits[corner]), shape.batch
        if options.get("temperature") == 0:
            options = {"top_k": 1}
        kept = np.isfinite(load("numpy").plain.filter_logits(logits, shape.axis, **options))
        lowest = np.where(kept, logits, np.inf).min(shape.axis, keepdims=True)
        # A float32 sum drifts at the cut.
        allowed = (logits >= lowest - 0.05) & options.get("where", True)
        self.allowed = np.moveaxis(allowed, shape.axis, -1)

    def digest(self, results):
        draws = to_host(as_tuple(results)[0]).astype(int).reshape(*self.batch, -1)[self.rows]
        if draws.min() < 0 or not np.take_along_axis(self.allowed, draws, -1).all():
            raise ValueError("it drew an entry that the filters cut")
        return [np.array(draws.shape, float)]


def check_for(framework, case, shape, dtype):
    tolerance = TOLERANCE[dtype]
    if case.function == "sample":
        options = {k: framework.value(v, shape, dtype) for k, v in case.options.items()}
        logits = framework.value(case.arguments[0], shape, dtype)
        return AllowedDraws(logits, shape, options)
    if case.function == "filter_logits":
        return SameDistribution(tolerance, shape)
    if case.function == "top_log_probs" and dtype == "bfloat16":
        return Close(tolerance, results=1)  # Among ties, libraries choose different indices.
    if case.name == "softmax:learned_temperature" and dtype == "bfloat16":
        return Close(tolerance, results=2)  # The plain gradient of the temperature is all rounding.
    if case.function == "fit_temperature":  # scikit-learn searches a float32 loss by its values.
        return Close(max(tolerance, 1e-2))
    return Close(tolerance)


def to_host(x):
    return to_logits(as_array(x))


def _slices(x):
    if getattr(x, "ndim", 0) < 2:
        return x
    gaps = max(2, 2**16 // math.prod(x.shape[1:]))
    return x[:: max(1, (len(x) - 1) // gaps)]


def _corner(shape):
    """An index of the first few whole rows."""
    count = max(2, round((2**16 / shape.classes) ** (1 / len(shape.batch))))
    index = [slice(count)] * len(shape.dims)
    index[shape.axis] = slice(None)
    return tuple(index)
