"""Binary cross-entropy, and the temperature that calibrates a classifier."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._core.alignment import align, as_array, as_float, batch_shape, cast, limits, within
from .._core.errors import either, known_finite, may_hold, nan_where, reject
from .._core.operation import LIKE_X, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names, PerRow
from .losses import (
    LossOptions,
    align_options,
    both,
    check_labels,
    counting,
    kept_above_zero,
    mean_scale,
    require_classes,
)
from .score import SCORE, SKIP, canonical_labels, differs, times
from .shift import live_logits, unpack

_TOLERANCE = 1e-6


def binary_cross_entropy(
    rows: Rows,
    targets: Array,
    reduction: str,
    sample_weight: PerRow | None,
    pos_weight: PerRow | None,
) -> Array:
    backend, xp = rows.backend, rows.backend.xp
    if rows.x.ndim == 0:  # An operation needs an axis.
        one = rows._replace(x=xp.reshape(rows.x, (1,))), xp.reshape(targets, (1,))
        return xp.reshape(binary_cross_entropy(*one, reduction, sample_weight, pos_weight), ())
    # With the axis past the last, each entry is a row.
    rows = rows._replace(x=as_float(backend, rows.x), axis=rows.x.ndim)
    x, dtype = rows.x, backend.dtypes.compute(rows.x.dtype)

    def checked(name: str, given: PerRow, most: float) -> tuple[Array, Array | None]:
        values = as_array(rows, given, dtype)
        values = values[(None,) * (x.ndim - values.ndim) + (...,)]
        if within(backend, values, 0, most):
            return values, None
        right = "between 0 and 1" if most == 1 else f"finite and at least 0 in {dtype}"
        return values, reject(rows, ~((values >= 0) & (values <= most)), name, values, right)

    bad, weight, largest = None, None, limits(backend, dtype).largest
    if sample_weight is not None:
        given = kept_above_zero(rows, sample_weight) if reduction == "mean" else sample_weight
        weight, bad = checked("sample_weight", given, largest)
        weight = nan_where(backend, bad, weight)
        if may_hold(backend, weight == 0):
            x = xp.where(weight == 0, -math.inf, x)  # With a target of 0, its loss is 0.
            targets = xp.where(weight == 0, 0.0, cast(backend, targets, dtype))
    targets, bad = checked("targets", targets, 1)
    if pos_weight is not None:
        pos_weight, negative = checked("pos_weight", pos_weight, largest)
        bad = either(bad, negative)
    entries = rows._replace(x=x, axis=0)
    losses = backend.apply(BINARY_LOSS, entries, targets=targets, pos_weight=pos_weight)["losses"]
    losses = nan_where(backend, bad, losses)
    if weight is not None:
        if reduction == "mean":
            repeats = xp.ones_like(weight) * (math.prod(x.shape) / max(math.prod(weight.shape), 1))
            weight = as_array(rows, mean_scale(rows, weight, repeats), dtype)
        finite = known_finite(backend, losses)
        losses = weight * losses if finite else times(backend, weight, losses)
    if reduction == "none":
        return losses
    total = backend.reduce.total(losses)
    return total if reduction == "sum" or weight is not None else total / max(math.prod(x.shape), 1)


def binary_loss(
    rows: Rows, want: Names, *, targets: Array, pos_weight: Array | None = None
) -> Arrays:
    """(1 - y) softplus(x) + w y softplus(-x), where softplus(x) = max(x, 0) + log1p(exp(-|x|))."""
    backend, xp, x = rows.backend, rows.backend.xp, live_logits(rows)
    positive = targets if pos_weight is None else targets * pos_weight
    if backend.differentiating(x, targets, pos_weight) or not known_finite(backend, x):
        size = xp.where(x > 0, x, -x)  # Unlike abs, it has a slope at 0.
        linear = times(backend, xp.where(x > 0, 1 - targets, positive), size)
        tail = xp.log1p(xp.exp(-size))
    else:
        zero = backend.scalar(0.0, x.dtype, x)
        linear, below = xp.maximum(x, zero), xp.minimum(x, zero)
        tail = xp.log1p(xp.exp(below - linear))
        linear *= 1 - targets
        linear -= below * positive
    return {"losses": linear + (tail if pos_weight is None else tail * (1 - targets + positive))}


def binary_loss_grad(
    rows: Rows, want: Names, *, targets: Array, grad_losses: Array, pos_weight: Array | None = None
) -> Arrays:
    """(1 - y) sigmoid(x) - w y sigmoid(-x). An infinite logit has none."""
    backend, xp, x = rows.backend, rows.backend.xp, live_logits(rows)
    positive = targets if pos_weight is None else targets * pos_weight
    odds = xp.exp(x)
    gradient = ((1 - targets) / (1 + 1 / odds) - positive / (1 + odds)) * grad_losses
    return {
        "grad_x": gradient if known_finite(backend, x) else xp.where(xp.isinf(x), 0.0, gradient)
    }


BINARY_LOSS = Operation(
    "binary_loss",
    binary_loss,
    {"losses": Result("x")},
    gradients=[Operation("binary_loss_grad", binary_loss_grad, {"grad_x": LIKE_X})],
)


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
    counts = both(counting(rows, options), differs(backend, targets, options.ignore_index))
    labels = canonical_labels(rows, targets, counts)
    weight = xp.astype(counts, backend.dtypes.compute(rows.x.dtype))
    weight = backend.stop_gradient(weight * mean_scale(rows, options.sample_weight, weight))
    if ends:
        check_labels(rows, "targets", targets, lambda: counts)
        want: Names = ("log_prob", "mean_log_prob", "stats")
    else:
        want = ("log_prob", "entropy", "mean_shifted", "stats")
    scores = backend.apply(SCORE, rows, want, labels=labels, ignore_index=SKIP)
    at_label = unpack(rows, scores["stats"])[2]
    if ends:
        terms = [-at_label, scores["mean_log_prob"] - scores["log_prob"], xp.ones_like(weight)]
    else:
        terms = [scores["mean_shifted"] - at_label]
    return [backend.reduce.total(xp.where(counts, weight * term, 0.0)) for term in terms]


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
