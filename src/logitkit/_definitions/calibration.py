"""The temperature that calibrates a classifier.

With z = (x - max(x)) / T, the loss's derivative in 1 / T is T (sum(p z) - z[label]). The loss is
convex in 1 / T, so the best temperature is where the mean of sum(p z) - z[label] changes sign.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from .._core.alignment import align, batch_shape
from .._core.dtypes import as_float, cast
from .._core.protocols import Rows
from .._core.types import Array
from .labels import SKIP, canonical_labels, check_labels, differs, require_classes
from .loss_weights import LossOptions, active_rows, align_options, both, mean_scale
from .probabilities import as_logits, survey
from .score import SCORE
from .shift import live_logits, unpack

_TOLERANCE = 1e-6


def classifier_logits(rows: Rows, probabilities: bool) -> Array:
    rows = align(rows).map(rows.backend.stop_gradient)
    return as_logits(rows.backend.xp, live_logits(rows), rows.axis, probabilities)


def examples(rows: Rows, given: Array, targets: Array, options: LossOptions) -> list[Array]:
    """Each row's label and share of the mean, then the `survey` of what the caller has `given`."""
    rows = align(rows).map(rows.backend.stop_gradient)
    backend, xp, shape = rows.backend, rows.backend.xp, tuple(given.shape)
    batch = batch_shape(shape, (rows.axis,))
    if tuple(targets.shape) == batch:
        targets = xp.expand_dims(targets, axis=rows.axis)
    elif tuple(targets.shape) != shape or shape[rows.axis] != 1:
        raise ValueError(
            f"targets has shape {tuple(targets.shape)}, but logits of shape {shape} need class "
            f"indices of shape {batch}"
        )
    require_classes(rows, "targets")
    if backend.dtypes.kind(targets.dtype) == "bool":
        targets = cast(backend, targets, backend.dtypes.index(targets))
    options = align_options(rows, options)
    active = both(active_rows(rows, options), differs(backend, targets, options.ignore_index))
    check_labels(rows, "targets", targets, lambda: active)
    weight = xp.astype(active, backend.dtypes.compute(rows.x.dtype))
    weight = backend.stop_gradient(weight * mean_scale(rows, options.sample_weight, weight))
    given = live_logits(rows.replace(x=as_float(backend, backend.stop_gradient(given))))
    labels = canonical_labels(rows, targets, active)
    return [labels, weight, *survey(backend, given, rows.axis, active)]


def excess(rows: Rows, labels: Array, weight: Array, over: str) -> Array:
    """The mean of how far z[label] lies below the row's "max", "mean" or "expected" z."""
    rows = align(rows).map(rows.backend.stop_gradient)
    want = {"max": (), "mean": ("mean_log_prob",), "expected": ("entropy", "mean_shifted")}[over]
    want = ("log_prob", *want, "stats")
    scores = rows.backend.apply(SCORE, rows, want, labels=labels, ignore_index=SKIP)
    if over == "mean":
        gap = scores["mean_log_prob"] - scores["log_prob"]
    else:
        gap = scores.get("mean_shifted", 0.0) - unpack(rows, scores["stats"])[2]
    return rows.backend.reduce.total(weight * gap)


def fit_temperature(excess_at: Callable[[float, str], float]) -> float:
    """Find the root of the expected `excess`. At T = 0 that is the max's, and at inf the mean's."""
    mistakes = excess_at(1.0, "max")
    if not math.isfinite(mistakes):
        raise ValueError(
            "the loss is not finite at any temperature: a row that counts holds NaN or +inf, or "
            "its target is no live class"
        )
    no_signal = ValueError(
        "the best temperature is infinite: the logits hold no signal, as the targets score no "
        "higher than the average class"
    )
    # The mean is a difference of log-probabilities, which is accurate at the logits' own scale.
    if excess_at(mistakes, "mean") >= -_TOLERANCE:
        raise no_signal
    if mistakes == 0:
        raise ValueError(
            "the best temperature is 0: the logits make no mistakes on these targets; fit it on "
            "held-out examples"
        )

    def f(log_temperature: float) -> float:
        return excess_at(math.exp(log_temperature), "expected")

    # Step outwards in log T until the sign changes, then close in by the Illinois method.
    a = math.log(mistakes)
    fa = f(a)
    b, fb, step = a, fa, math.copysign(1.0, fa)
    while fa * fb > 0:
        if abs(step) > 64:
            raise no_signal
        a, fa, b, step = b, fb, b + step, 2 * step
        fb = f(b)
    while fb != 0 and abs(b - a) > _TOLERANCE:
        c = b - fb * (b - a) / (fb - fa)
        fc = f(c) if min(a, b) < c < max(a, b) else f(c := (a + b) / 2)
        a, fa = (b, fb) if fc * fb < 0 else (a, fa / 2)
        b, fb = c, fc
    return math.exp(b)
