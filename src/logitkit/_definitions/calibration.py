"""The temperature that calibrates a classifier."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._core.alignment import align, batch_shape
from .._core.protocols import Rows
from .._core.types import Array, Names
from .losses import (
    LossOptions,
    active_rows,
    align_options,
    both,
    check_labels,
    mean_scale,
    require_classes,
)
from .score import SCORE, SKIP, canonical_labels, differs
from .shift import unpack

_TOLERANCE = 1e-6


def temperature_slopes(rows: Rows, targets: Array, options: LossOptions, ends: bool) -> list[Array]:
    """The mean of sum(p z) - z[label], which has the sign of the loss's slope in 1 / temperature.

    With `ends`, its limits at temperature 0 and at infinity instead, per unit of 1 / temperature.
    """
    rows = align(rows).map(rows.backend.stop_gradient)
    backend, xp, shape = rows.backend, rows.backend.xp, tuple(rows.x.shape)
    if tuple(targets.shape) != batch_shape(shape, (rows.axis,)):
        raise ValueError(
            f"targets has shape {tuple(targets.shape)}, but logits of shape {shape} need class "
            f"indices of shape {batch_shape(shape, (rows.axis,))}"
        )
    require_classes(rows, "targets")
    options, targets = align_options(rows, options), xp.expand_dims(targets, axis=rows.axis)
    active = both(active_rows(rows, options), differs(backend, targets, options.ignore_index))
    labels = canonical_labels(rows, targets, active)
    weight = xp.astype(active, backend.dtypes.compute(rows.x.dtype))
    weight = backend.stop_gradient(weight * mean_scale(rows, options.sample_weight, weight))
    if ends:
        check_labels(rows, "targets", targets, lambda: active)
        want: Names = ("log_prob", "mean_log_prob", "stats")
    else:
        want = ("log_prob", "entropy", "mean_shifted", "stats")
    scores = backend.apply(SCORE, rows, want, labels=labels, ignore_index=SKIP)
    at_label = unpack(rows, scores["stats"])[2]
    if ends:
        terms = [-at_label, scores["mean_log_prob"] - scores["log_prob"], xp.ones_like(weight)]
    else:
        terms = [scores["mean_shifted"] - at_label]
    return [backend.reduce.total(xp.where(active, weight * term, 0.0)) for term in terms]


def fit_temperature(slope: Callable[[float], float], cold: float, hot: float) -> float:
    """Where `slope` is 0. The loss is convex in 1 / temperature, so there is one such place."""
    if not math.isfinite(cold + hot):
        raise ValueError(
            "the loss is not finite at any temperature: a row that counts holds NaN or +inf, or "
            "its target is no live class"
        )
    no_signal = ValueError(
        "the best temperature is infinite: the logits hold no signal, as the targets score no "
        "higher than the average class"
    )
    if hot >= -_TOLERANCE * cold:
        raise no_signal
    if cold <= 0:
        raise ValueError(
            "the best temperature is 0: the logits make no mistakes on these targets; fit it on "
            "held-out examples"
        )

    def f(log_temperature: float) -> float:
        return slope(math.exp(log_temperature))

    # Step outwards in log T until the sign changes, then close in by the Illinois method.
    a = math.log(cold)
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
