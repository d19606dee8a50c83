"""Cross-entropy with all of its options.

With w the row's sample weight, a the smoothing, and the scores of `score.py`, a row's loss is

    -w ((1 - a) c[label] log_prob + a mean_log_prob) + w z_loss logsumexp^2

For probability targets, `target_log_prob` replaces `c[label] log_prob`. A mean divides by the sum
of w c[label], or of w sum(c t), over the rows that count.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from .._core.alignment import align, along, as_array, batch_shape, bounded, cast, limits, within
from .._core.errors import either, first_bad, known_finite, may_hold, nan_where, number, reject
from .._core.protocols import Backend, Rows
from .._core.types import Array, Arrays, Names, PerRow, Shape
from .score import LABEL_LOSS, SCORE, SKIP, canonical_labels, differs, mul_no_nan

_SUM_TOLERANCE = 0.01
_LEAST_TOTAL = 2.0**26  # Times the least normal number, so that no weight that matters is rounded.


class LossOptions(NamedTuple):
    """An option that changes nothing is None, and costs nothing."""

    reduction: str
    ignore_index: int
    class_weight: Array | None
    sample_weight: PerRow | None
    label_smoothing: PerRow | None
    z_loss: PerRow | None


class Weights(NamedTuple):
    """What multiplies each term of a row's loss. None leaves the term out."""

    of_target: PerRow | None
    of_mean: PerRow | None
    of_square: PerRow | None


def cross_entropy(rows: Rows, targets: Array, options: LossOptions, eager: bool) -> Array:
    rows = align(rows)
    backend, shape, axis = rows.backend, tuple(rows.x.shape), rows.axis
    floating = backend.dtypes.kind(targets.dtype) == "float"
    if floating and tuple(targets.shape) == shape:
        return _of_probabilities(rows, targets, align_options(rows, options))
    if floating or tuple(targets.shape) != shape[:axis] + shape[axis + 1 :]:
        raise ValueError(_explain_targets(targets, floating, shape, axis))
    require_classes(rows, "targets")
    if eager and options.reduction != "none" and rows.where is None and not _has_weights(options):
        flags = {"ignore_index": options.ignore_index, "mean": options.reduction == "mean"}
        loss = backend.apply(LABEL_LOSS, rows, (), labels=targets, **flags)["loss"]
        if not backend.is_concrete_on_cpu(loss) or known_finite(backend, loss):
            return loss
    return _of_labels(
        rows, backend.xp.expand_dims(targets, axis=axis), align_options(rows, options)
    )


def _of_labels(rows: Rows, targets: Array, options: LossOptions) -> Array:
    backend, active = rows.backend, active_rows(rows, options)
    labels, ignore_index = targets, options.ignore_index
    if active is not None or options.reduction == "mean":
        unskipped = active is None
        active = both(active, differs(backend, targets, ignore_index))
        if not unskipped:
            labels, ignore_index = canonical_labels(rows, targets, active), SKIP
    weights = label_weights(rows, targets, active, options)
    scores = loss_scores(rows, weights, (), labels, ignore_index, options.class_weight)
    losses, finite = weighted_losses(backend, scores, weights)
    if not finite:
        check_labels(rows, "targets", targets, lambda: differs(backend, labels, ignore_index))
    return reduced(rows, options, losses)


def _of_probabilities(rows: Rows, targets: Array, options: LossOptions) -> Array:
    backend, xp = rows.backend, rows.backend.xp
    if rows.x.shape[rows.axis] == 1:
        raise ValueError(
            f"targets are probabilities over a single class (logits shape {tuple(rows.x.shape)}), "
            "where the loss is always 0; use binary_cross_entropy, or logits for both classes"
        )
    dtype, active = backend.dtypes.compute(rows.x.dtype), active_rows(rows, options)
    if backend.dtypes.compute(targets.dtype) != dtype:
        targets = xp.astype(targets, dtype)
    labels = None if active is None else _row_labels(rows, active)
    want: Names = ("target_log_prob", "target_sum", "target_min")
    want += () if options.class_weight is None else ("target_weight",)
    want += () if options.label_smoothing is None else ("mean_log_prob",)
    want += ("logsumexp",) if options.z_loss is not None and rows.temperature is None else ()
    operands = {"labels": labels, "targets": targets, "class_weight": options.class_weight}
    scores = backend.apply(SCORE, rows, want, ignore_index=SKIP, **operands)

    total, least, bad = scores["target_sum"], scores["target_min"], None
    low, high = 1 - _SUM_TOLERANCE, 1 + _SUM_TOLERANCE
    if not (within(backend, total, low, high) and within(backend, least, 0, 0)):
        off = (total != 0) & ~((total >= low) & (total <= high))
        bad = reject(rows, off, "the sum of targets", total, "1, within 0.01")
        bad = either(bad, reject(rows, least < 0, "an entry of targets", least, "at least 0"))
    if options.z_loss is not None and rows.temperature is not None:
        scores.update(_untempered(rows, _row_labels(rows, total != 0), SKIP))
    row_weight = scores.get("target_weight", total)
    weights = term_weights(rows, options, None, row_weight)
    losses, _ = weighted_losses(backend, {**scores, "log_prob": scores["target_log_prob"]}, weights)
    return reduced(rows, options, nan_where(backend, bad, losses))


def loss_scores(
    rows: Rows,
    weights: Weights,
    more: Names,
    labels: Array,
    ignore_index: int,
    class_weight: Array | None,
) -> Arrays:
    """The scores that have a weight, and `more`."""
    want = ("log_prob", *more) if weights.of_mean is None else ("log_prob", "mean_log_prob", *more)
    squares = weights.of_square is not None
    want += ("logsumexp",) if squares and rows.temperature is None else ()
    class_weight = None if weights.of_mean is None else class_weight
    operands = {"labels": labels, "ignore_index": ignore_index, "class_weight": class_weight}
    scores = rows.backend.apply(SCORE, rows, want, **operands)
    if squares and rows.temperature is not None:
        found = _untempered(rows, labels, ignore_index, ("stats",) if "stats" in more else ())
        scores["logsumexp"] = found["logsumexp"]
        if "stats" in more:
            scores["untempered_stats"] = found["stats"]
    return scores


def _untempered(rows: Rows, labels: Array, ignore_index: int, more: Names = ()) -> Arrays:
    """The z-loss sees no temperature."""
    plain = rows.replace(temperature=None)
    return rows.backend.apply(
        SCORE, plain, ("logsumexp", *more), labels=labels, ignore_index=ignore_index
    )


def weighted_losses(backend: Backend, scores: Arrays, weights: Weights) -> tuple[Array, bool]:
    """Each row's loss, and whether all are known to be finite."""
    xp = backend.xp

    def losses(product: Callable[[Any, Array], Array], square: Callable[[Array], Array]) -> Array:
        total = scores["log_prob"]
        if weights.of_target is not None:
            total = product(weights.of_target, total)
        if weights.of_mean is not None:
            total = total + product(weights.of_mean, scores["mean_log_prob"])
        if weights.of_square is None:
            return 0 - total
        return product(weights.of_square, square(scores["logsumexp"])) - total

    def safe_square(values: Array) -> Array:
        infinite = xp.isinf(values)
        return xp.where(infinite, inf, xp.square(xp.where(infinite, 0.0, values)))

    if backend.is_concrete_on_cpu(scores["log_prob"]):
        plain = losses(lambda weight, value: weight * value, xp.square)
        if known_finite(backend, plain):
            return plain, True
    return losses(lambda weight, value: mul_no_nan(backend, weight, value), safe_square), False


def label_weights(
    rows: Rows, targets: Array, active: Array | None, options: LossOptions
) -> Weights:
    """`active` is needed only for a mean."""
    backend, xp, of_class = rows.backend, rows.backend.xp, None
    if options.class_weight is not None:
        labels = cast(backend, targets, backend.dtypes.index(targets))
        known = xp.where((labels < 0) | (labels >= rows.x.shape[rows.axis]), 0, labels)
        of_class = backend.reduce.lookup(xp.reshape(options.class_weight, (-1,)), known)
    if active is None or options.reduction != "mean":
        return term_weights(rows, options, of_class, None)
    if of_class is None:
        row_weight = xp.astype(active, backend.dtypes.compute(rows.x.dtype))
    else:
        row_weight = xp.where(active, of_class, 0.0)
    return term_weights(rows, options, of_class, row_weight)


def term_weights(
    rows: Rows, options: LossOptions, of_class: Array | None, row_weight: Array | None
) -> Weights:
    scale, smoothing, z_loss = options.sample_weight, options.label_smoothing, options.z_loss
    if options.reduction == "mean" and row_weight is not None:
        scale = mean_scale(rows, scale, row_weight)

    def scaled(*factors: PerRow | None) -> PerRow | None:
        product = None
        for factor in (*factors, scale):
            product = product if factor is None else factor if product is None else product * factor
        return product

    return Weights(
        scaled(None if smoothing is None else 1 - smoothing, of_class),
        None if smoothing is None else scaled(smoothing),
        None if z_loss is None else scaled(z_loss),
    )


def mean_scale(rows: Rows, sample_weight: PerRow | None, row_weight: Array) -> PerRow:
    """Each sample weight over the total weight. Dividing first keeps large weights in range."""
    backend, xp = rows.backend, rows.backend.xp
    tiny = limits(backend, row_weight.dtype).tiny
    each = row_weight if sample_weight is None else row_weight * sample_weight
    numerator = 1.0 if sample_weight is None else sample_weight
    if backend.is_concrete_on_cpu(each):
        total = backend.reduce.total(each)
        if within(backend, total, _LEAST_TOTAL * tiny, 1 / tiny):
            return numerator / (total if backend.differentiating(total) else number(total))
    # A bad weight is NaN. Kept out of the total, it spoils the gradient of its row alone.
    row_weight = xp.where(xp.isnan(row_weight), 0.0, row_weight)
    weighs = row_weight > 0
    if sample_weight is not None:
        weight = as_array(rows, sample_weight, row_weight.dtype)
        weighs, row_weight = weighs & (weight > 0), row_weight * xp.where(weight > 0, weight, 0.0)
    total = backend.reduce.total(xp.where(weighs & (row_weight < tiny), tiny, row_weight))
    anything = total > 0
    bad = anything & ~((total >= _LEAST_TOTAL * tiny) & (total <= 1 / tiny))
    if not backend.is_concrete_on_cpu(bad):
        backend.defer(lambda: bad)
    elif bad:
        raise ValueError(
            "the total of sample_weight and class_weight is too "
            f"{'large' if total > 1 else 'small'} for a mean in {total.dtype}; scale them towards 1"
        )
    divisor = xp.where(anything & ~bad, total, 1.0)
    return nan_where(backend, bad, numerator * xp.astype(anything, total.dtype) / divisor)


def reduced(rows: Rows, options: LossOptions, losses: Array) -> Array:
    if options.reduction == "none":
        return rows.backend.reduce.squeeze(losses, rows.axis)
    return rows.backend.reduce.total(losses)


def align_options(rows: Rows, options: LossOptions) -> LossOptions:
    def aligned(name: str, value: PerRow | None, most: float = inf) -> PerRow | None:
        if value is None or (isinstance(value, float) and value < 2.0**64):
            return value
        return bounded(rows, name, value) if most == inf else bounded(rows, name, value, most=most)

    sample_weight, class_weight = options.sample_weight, options.class_weight
    if options.reduction == "mean":
        sample_weight = kept_above_zero(rows, sample_weight)
        class_weight = kept_above_zero(rows, class_weight)
    return LossOptions(
        options.reduction,
        options.ignore_index,
        None if class_weight is None else _class_weights(rows, class_weight),
        aligned("sample_weight", sample_weight),
        aligned("label_smoothing", options.label_smoothing, 1.0),
        aligned("z_loss", options.z_loss),
    )


def kept_above_zero(rows: Rows, weights: Any) -> Any:
    """Rounded to 0, a mean's small weights would remove their rows and give a loss of 0."""
    backend, xp = rows.backend, rows.backend.xp
    if weights is None or isinstance(weights, float) or weights.dtype != xp.float64:
        return weights
    tiny = limits(backend, rows.x.dtype).tiny
    return xp.where((weights > 0) & (weights < tiny), tiny, weights)


def _class_weights(rows: Rows, given: Array) -> Array:
    backend, xp, classes = rows.backend, rows.backend.xp, rows.x.shape[rows.axis]
    if tuple(given.shape) != (classes,):
        raise ValueError(
            f"class_weight has shape {tuple(given.shape)}, but must have one weight a class: "
            f"shape {(classes,)}"
        )
    weights = cast(backend, given, backend.dtypes.compute(rows.x.dtype))
    if not within(backend, weights, 0, limits(backend, weights.dtype).largest):
        bad = ~((weights >= 0) & xp.isfinite(weights))
        if not backend.is_concrete_on_cpu(bad):
            backend.defer(lambda: bad)
            weights = nan_where(backend, bad, weights)
        elif (index := first_bad(backend, bad)) is not None:
            raise ValueError(
                f"class_weight is {float(backend.stop_gradient(given)[index]):g} for class "
                f"{index[0]}, but must be finite and at least 0 in {weights.dtype}"
            )
    return along(weights, rows.axis, rows.x.ndim)


def _has_weights(options: LossOptions) -> bool:
    return not (
        options.class_weight is None
        and options.sample_weight is None
        and options.label_smoothing is None
        and options.z_loss is None
    )


def active_rows(rows: Rows, options: LossOptions) -> Array | None:
    """The rows that have a weight and a class, or None if all are known to."""
    backend, weight, active = rows.backend, options.sample_weight, None
    if weight is not None and not (isinstance(weight, float) and weight > 0):
        weight = as_array(rows, weight, backend.dtypes.compute(rows.x.dtype))
        active = weight != 0
    if rows.where is not None:
        active = both(active, backend.reduce.any(rows.where, rows.axis))
    return active if active is not None and may_hold(backend, ~active) else None


def both(first: Array | None, second: Array) -> Array:
    return second if first is None else first & second


def _row_labels(rows: Rows, active: Array) -> Array:
    """Labels whose only job is to skip the rows outside `active`."""
    zero = rows.backend.scalar(0, rows.backend.dtypes.index(rows.x), rows.x)
    return canonical_labels(rows, zero, active)


def require_classes(rows: Rows, name: str) -> None:
    shape = rows.x.shape
    if shape[rows.axis] == 0 and 0 not in batch_shape(shape, (rows.axis,)):
        raise ValueError(f"logits has shape {tuple(shape)}, with no class for {name} to name")


def check_labels(rows: Rows, name: str, given: Array, active: Callable[[], Array]) -> None:
    """Raise for a label that is no class, if it can be read. `score` has made its row NaN."""
    backend, classes = rows.backend, rows.x.shape[rows.axis]

    def outside() -> Array:
        labels = cast(backend, given, backend.dtypes.index(given))
        return ((labels < 0) | (labels >= classes)) & active()

    def right() -> str:
        return f"a class index from 0 to {classes - 1}, or ignore_index"

    if backend.is_concrete_on_cpu(given) and backend.is_concrete_on_cpu(rows.x):
        reject(rows, outside(), name, given, right)
    else:
        backend.defer(outside)


def _explain_targets(targets: Array, floating: bool, shape: Shape, axis: int) -> str:
    given = tuple(targets.shape)
    message = (
        f"targets has shape {given} and dtype {targets.dtype}, but logits of shape {shape} need "
        f"integer class indices of shape {batch_shape(shape, (axis,))} or floating probabilities "
        f"of shape {shape}"
    )
    fitting = [other for other in range(len(shape)) if batch_shape(shape, (other,)) == given]
    if fitting and not floating:
        message += f"; the targets fit axis={1 if 1 in fitting else fitting[0]}"
    return message
