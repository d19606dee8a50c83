"""The definition of cross-entropy with all of its options."""

import functools
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from ._alignment import bounded, row_shape
from ._backends.base import Backend
from ._faults import first_fault, poison, reject
from ._primitives.score import SKIP, SPOIL, live_share
from ._types import Array, PerRow, Rows

_SUM_TOLERANCE = 0.01


class LossOptions(NamedTuple):
    reduction: str
    ignore_index: int
    class_weight: Array
    sample_weight: PerRow
    label_smoothing: PerRow
    z_loss: PerRow

    @property
    def plain(self) -> bool:
        """Whether the loss is a bare sum or mean."""
        return (
            self.reduction != "none"
            and self.class_weight is None
            and self.sample_weight is None
            and self.label_smoothing is None
            and self.z_loss is None
        )


class Factors(NamedTuple):
    """What scales the terms of an index-target loss. None leaves a factor, or its term, out."""

    class_weight: Array
    of_label: Array
    sample_weight: Array
    label_smoothing: Array
    z_loss: Array


def label_losses(rows: Rows, labels: Array, factors: Factors) -> Array:
    """Each row's weighted loss: the only part of an index-target loss that reads the logits."""
    backend, primitives = rows.backend, rows.backend.primitives(rows)
    class_weight, of_label, sample_weight, smoothing, z_loss = factors
    shared_pass = z_loss is not None and rows.temperature is None
    evenly = smoothing is not None and class_weight is None
    log_prob, logsumexp, spread = primitives.score(rows, labels, shared_pass, evenly)
    if z_loss is not None and not shared_pass:
        logsumexp = primitives.score(rows._replace(temperature=None), labels, True, False).logsumexp
    losses = 0 - log_prob
    if of_label is not None:
        losses = _weighted(backend, of_label, losses)
    if smoothing is not None:
        if not evenly:
            counting = _only(rows, labels != SKIP)
            spread = _expected_log_prob(counting, live_share(counting) * class_weight)
        losses = _weighted(backend, 1 - smoothing, losses) + _weighted(backend, smoothing, -spread)
    return _finished(backend, losses, logsumexp, z_loss, sample_weight)


def of_labels(
    rows: Rows,
    targets: Array,
    options: LossOptions,
    losses_of: Callable[[Rows, Array, Factors], Array] = label_losses,
) -> Array:
    backend, xp = rows.backend, rows.backend.xp
    options = _aligned(rows, options)
    class_weight, of_label = options.class_weight, None
    targets = xp.expand_dims(targets, axis=rows.axis)
    counts = _counting(rows, options, backend.differs(targets, options.ignore_index))
    labels = checked_labels(rows, "targets", targets, counts)
    if class_weight is None:
        weights = xp.astype(counts, backend.compute_dtype(rows.x.dtype))
    else:
        of_class = backend.lookup(xp.reshape(class_weight, (-1,)), xp.where(labels < 0, 0, labels))
        weights = of_label = xp.where(counts, of_class, 0.0)
    factors = Factors(
        class_weight, of_label, options.sample_weight, options.label_smoothing, options.z_loss
    )
    return _reduced(rows, options, losses_of(rows, labels, factors), weights)


def of_probabilities(rows: Rows, targets: Array, options: LossOptions) -> Array:
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    options = _aligned(rows, options)
    targets = xp.astype(targets, backend.compute_dtype(rows.x.dtype), copy=False)
    counts = _counting(rows, options, backend.any(targets != 0, axis))
    if backend.may_hold(~counts):
        targets, rows = xp.where(counts, targets, 0.0), _only(rows, counts)
    weights = backend.sum(targets, axis)
    off = counts & ~(xp.abs(weights - 1) <= _SUM_TOLERANCE)
    bad = reject(rows, off, "the sum of targets", weights, f"1, within {_SUM_TOLERANCE}")
    if targets.shape[axis]:
        least = -backend.max(-backend.stop_gradient(targets), axis)
        negative = reject(rows, least < 0, "an entry of targets", least, "at least 0")
        bad = bad if negative is None else bad | negative

    masses, smoothing = targets, options.label_smoothing
    if smoothing is not None:
        masses = (1 - smoothing) * targets + smoothing * live_share(rows)
    if options.class_weight is not None:
        masses = masses * options.class_weight
        weights = backend.sum(targets * options.class_weight, axis)
    losses = xp.where(counts, 0 - _expected_log_prob(rows, masses), 0.0)
    losses, logsumexp = poison(backend, losses, bad), None
    if options.z_loss is not None:
        scores = backend.primitives(rows).score(rows._replace(temperature=None), None, True, False)
        logsumexp = xp.where(counts, scores.logsumexp, 0.0)
    losses = _finished(backend, losses, logsumexp, options.z_loss, options.sample_weight)
    return _reduced(rows, options, losses, xp.where(counts, weights, 0.0))


def checked_labels(rows: Rows, name: str, given: Array, counts: Array) -> Array:
    """Return labels for the score primitive, which skip the rows outside `counts`."""
    backend, xp, classes = rows.backend, rows.backend.xp, rows.x.shape[rows.axis]
    shape = row_shape(rows.x.shape, (rows.axis,))
    if classes == 0 and 0 not in shape:
        raise ValueError(
            f"logits has shape {tuple(rows.x.shape)}, with no class for {name} to name"
        )
    labels = xp.astype(given, backend.index_dtype(given), copy=False)
    if tuple(labels.shape) != shape:
        labels = xp.broadcast_to(labels, shape)
    outside = (labels < 0) | (labels >= classes)
    right = "a class index from 0 to {last}"
    if counts is None:
        bad = reject(rows, outside, name, given, right)
    else:
        bad = reject(rows, outside & counts, name, given, right + ", or ignore_index")
    labels = labels if bad is None else xp.where(bad, SPOIL, labels)
    return labels if counts is None else xp.where(counts, labels, SKIP)


def _aligned(rows: Rows, options: LossOptions) -> LossOptions:
    def aligned(name: str, value: PerRow, *most: float) -> Array:
        return None if value is None else bounded(rows, name, value, *most)

    return LossOptions(
        options.reduction,
        options.ignore_index,
        None if options.class_weight is None else _class_weights(rows, options.class_weight),
        aligned("sample_weight", options.sample_weight),
        aligned("label_smoothing", options.label_smoothing, 1.0),
        aligned("z_loss", options.z_loss),
    )


def _class_weights(rows: Rows, weights: Array) -> Array:
    backend, xp, classes = rows.backend, rows.backend.xp, rows.x.shape[rows.axis]
    if tuple(weights.shape) != (classes,):
        raise ValueError(
            f"class_weight has shape {tuple(weights.shape)}, but must have one weight a class: "
            f"shape {(classes,)}"
        )
    weights = xp.astype(weights, backend.compute_dtype(rows.x.dtype), copy=False)
    bad = ~((weights >= 0) & xp.isfinite(weights))
    if not backend.readable(bad):
        weights = poison(backend, weights, backend.defer(bad))
    elif (index := first_fault(backend, bad)) is not None:
        raise ValueError(
            f"class_weight is {float(backend.stop_gradient(weights)[index]):g} for class "
            f"{index[0]}, but must be finite and at least 0"
        )
    return weights[tuple(slice(None) if a == rows.axis else None for a in range(rows.x.ndim))]


def _counting(rows: Rows, options: LossOptions, counts: Array) -> Array:
    """Narrow `counts` to the rows that have a weight and a class."""
    if options.sample_weight is not None:
        counts = counts & (options.sample_weight != 0)
    if rows.where is not None:
        counts = counts & rows.backend.any(rows.where, rows.axis)
    return counts


def _only(rows: Rows, counts: Array) -> Rows:
    return rows._replace(where=counts if rows.where is None else rows.where & counts)


def _weighted(backend: Backend, weight: Array, value: Array) -> Array:
    """`weight * value`, with 0 * inf as 0 and no gradient through an infinity."""
    xp = backend.xp
    infinite = xp.isinf(value)
    if not backend.may_hold(infinite):
        return weight * value
    product = weight * xp.where(infinite, 0.0, value)
    return xp.where(infinite & (weight > 0), backend.stop_gradient(value), product)


def _expected_log_prob(rows: Rows, masses: Array) -> Array:
    backend = rows.backend
    log_probs = backend.primitives(rows).normalise(rows, True, masses.dtype)
    return backend.sum(_weighted(backend, masses, log_probs), rows.axis)


def _finished(
    backend: Backend, losses: Array, logsumexp: Array, z_loss: Array, sample_weight: Array
) -> Array:
    """Add the z-loss, and weigh the rows."""
    if z_loss is not None:
        xp, infinite = backend.xp, backend.xp.isinf(logsumexp)
        square = xp.where(infinite, inf, xp.square(xp.where(infinite, 0.0, logsumexp)))
        losses = losses + _weighted(backend, z_loss, square)
    return losses if sample_weight is None else _weighted(backend, sample_weight, losses)


def _reduced(rows: Rows, options: LossOptions, losses: Array, weights: Array) -> Array:
    backend, xp = rows.backend, rows.backend.xp
    if options.reduction == "none":
        return xp.squeeze(losses, axis=rows.axis)

    def total(values: Array) -> Array:
        return xp.reshape(functools.reduce(backend.sum, range(values.ndim), values), ())

    loss = total(losses)
    if options.reduction == "sum":
        return loss
    if options.sample_weight is not None:
        # A bad weight is NaN. Kept out of the divisor, it spoils the gradient of its row alone.
        absent = ~(options.sample_weight > 0)
        weights = weights * xp.where(absent, 0.0, options.sample_weight)
    weight = total(xp.where(xp.isnan(weights), 0.0, weights))
    weightless = weight == 0
    return xp.where(weightless & ~xp.isnan(loss), 0.0, loss / xp.where(weightless, 1.0, weight))
