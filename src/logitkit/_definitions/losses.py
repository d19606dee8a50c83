"""Cross-entropy with all of its options.

With w the row's sample weight, a the smoothing, c the class weights, and the scores of `score.py`,
a row's loss is

    -w ((1 - a) c[label] log_prob + a mean_log_prob) + w z_loss logsumexp^2

For probability targets t, `target_log_prob` replaces `c[label] log_prob`. A mean divides the first
term by the sum of w c[label], or of w sum(c t), over the rows that count, and the second by the sum
of w.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from .._core.alignment import align, align_operand
from .._core.call import apply_whole
from .._core.dtypes import as_array
from .._core.errors import either, known_finite, nan_where, reject, within
from .._core.operation import FLAG, PER_ROW, Operation, Result
from .._core.protocols import Backend, Rows
from .._core.types import Array, Arrays, Names, PerRow
from .labels import LABELS, SKIP, canonical_labels, check_labels, differs, require_classes
from .loss_weights import (
    OPTIONS,
    LossOptions,
    Totals,
    Weights,
    active_rows,
    option_operands,
    term_weights,
    totals,
    weight_of_class,
)
from .score import SCORE, SCORE_GRAD, TARGETS, mul_no_nan
from .shift import unpack
from .softmax import GRADIENTS

SUM_TOLERANCE = 0.01


def cross_entropy(rows: Rows, targets: Array, options: LossOptions) -> Array:
    """`targets` are probabilities if they have the logits' rank, and otherwise labels."""
    rows = align(rows)
    operands = option_operands(rows, options)
    if targets.ndim == rows.x.ndim:
        operands["targets"] = targets
    else:
        require_classes(rows, "targets")
        operands["labels"] = align_operand(rows, "targets", targets, LABELS)
        operands["ignore_index"] = options.ignore_index
    if options.reduction == "none":
        return rows.backend.reduce.squeeze(apply_whole(LOSS, rows, "losses", operands), rows.axis)
    operands["mean"] = options.reduction == "mean" or None
    return apply_whole(LOSS, rows, "loss", operands)


class _Scored(NamedTuple):
    losses: Array
    scores: Arrays
    totals: Totals


def loss(
    rows: Rows,
    want: Names,
    *,
    labels: Array | None = None,
    ignore_index: int = SKIP,
    targets: Array | None = None,
    mean: bool | None = None,
    **given: Any,
) -> Arrays:
    """Each row's `losses` and their sum, `loss`. The rest is saved for the gradient."""
    backend = rows.backend
    options = LossOptions("mean" if mean else "sum", ignore_index, *[given.get(n) for n in OPTIONS])
    score_rows, classes = (_of_probabilities, targets) if labels is None else (_of_labels, labels)
    assert classes is not None

    def unweighted() -> Array:
        fixed = [
            v if v is None or isinstance(v, float) else backend.stop_gradient(v)
            for v in options[2:]
        ]
        plain = LossOptions("none", ignore_index, fixed[0], None, *fixed[2:])  # type: ignore[arg-type]
        quiet = rows.map(backend.stop_gradient).replace(raises=False)
        return score_rows(quiet, backend.stop_gradient(classes), plain, None, ()).losses

    saved = tuple([name for name in want if name in SCORE.results])
    found = score_rows(rows, classes, options, active_rows(rows, options, unweighted), saved)
    results = {**found.scores, "losses": found.losses}
    if "loss" in want:
        results["loss"] = backend.reduce.total(found.losses)
    for name, total in zip(("factor", "z_factor"), found.totals, strict=True):
        if name in want:
            results[name] = as_array(rows, 1.0 if total is None else 1 / total, found.losses.dtype)
    return results


def _of_labels(
    rows: Rows, given: Array, options: LossOptions, active: Array | None, saved: Names
) -> _Scored:
    backend, labels, ignore_index = rows.backend, given, options.ignore_index
    if active is not None:
        active = active & differs(backend, given, ignore_index)
        labels, ignore_index = canonical_labels(rows, given, active), SKIP
    elif options.reduction == "mean":
        active = differs(backend, given, ignore_index)
    of_class = weight_of_class(rows, given, options.class_weight)
    divisors = totals(rows, options, active, of_class)
    weights = term_weights(options, of_class, divisors)
    scores = loss_scores(rows, weights, saved, labels, ignore_index, options.class_weight)
    losses, finite = weighted_losses(backend, scores, weights)
    if not finite:
        check_labels(rows, "targets", given, lambda: differs(backend, labels, ignore_index))
    return _Scored(losses, scores, divisors)


def _of_probabilities(
    rows: Rows, targets: Array, options: LossOptions, active: Array | None, saved: Names
) -> _Scored:
    backend = rows.backend
    labels = None if active is None else _skipping(rows, active)
    want: Names = ("target_log_prob", "target_sum", "target_min", *saved)
    want += () if options.class_weight is None else ("target_weight",)
    want += () if options.label_smoothing is None else ("mean_log_prob",)
    want += ("logsumexp",) if options.z_loss is not None and rows.temperature is None else ()
    operands = {"labels": labels, "targets": targets, "class_weight": options.class_weight}
    scores = backend.apply(SCORE, rows, want, ignore_index=SKIP, **operands)

    total, bad = scores["target_sum"], _check_probabilities(rows, scores)
    if options.z_loss is not None and rows.temperature is not None:
        scores.update(_untempered(rows, _skipping(rows, total != 0), SKIP, saved))
    if "stats" in saved:
        scores["stats"] = nan_where(backend, bad, scores["stats"])
    divisors = totals(rows, options, total != 0, scores.get("target_weight", total))
    terms = {**scores, "log_prob": scores["target_log_prob"]}
    losses, _ = weighted_losses(backend, terms, term_weights(options, None, divisors))
    return _Scored(nan_where(backend, bad, losses), scores, divisors)


def _check_probabilities(rows: Rows, scores: Arrays) -> Array | None:
    """Raise for targets that are not probabilities, or else return their rows."""
    total, least = scores["target_sum"], scores["target_min"]
    low, high = 1 - SUM_TOLERANCE, 1 + SUM_TOLERANCE
    if within(rows.backend, total, low, high) and within(rows.backend, least, 0, 0):
        return None
    off = (total != 0) & ~((total >= low) & (total <= high))
    bad = reject(rows, off, "the sum of targets", total, "1, within 0.01")
    return either(bad, reject(rows, least < 0, "an entry of targets", least, "at least 0"))


def _skipping(rows: Rows, active: Array) -> Array:
    """Labels whose only job is to skip the rows that are not `active`."""
    zero = rows.backend.scalar(0, rows.backend.dtypes.index(rows.x), rows.x)
    return canonical_labels(rows, zero, active)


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
        scores.update(_untempered(rows, labels, ignore_index, more))
    return scores


def _untempered(rows: Rows, labels: Array, ignore_index: int, saved: Names) -> Arrays:
    """The z-loss sees no temperature, so it has a logsumexp and stats of its own."""
    plain, want = rows.replace(temperature=None), ("logsumexp", "stats")[: 1 + ("stats" in saved)]
    found = rows.backend.apply(SCORE, plain, want, labels=labels, ignore_index=ignore_index)
    return {"untempered_stats" if name == "stats" else name: found[name] for name in want}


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

    def squared(values: Array) -> Array:
        return values * values  # The derivative of `square` doubles first, which can overflow.

    def safe_square(values: Array) -> Array:
        infinite = xp.isinf(values)
        return xp.where(infinite, inf, squared(xp.where(infinite, 0.0, values)))

    if backend.is_concrete_on_cpu(scores["log_prob"]):
        plain = losses(lambda weight, value: weight * value, squared)
        if known_finite(backend, plain):
            return plain, True
    return losses(lambda weight, value: mul_no_nan(backend, weight, value), safe_square), False


def loss_grad(
    rows: Rows,
    want: Names,
    *,
    stats: Array,
    labels: Array | None = None,
    targets: Array | None = None,
    class_weight: Array | None = None,
    sample_weight: PerRow | None = None,
    label_smoothing: PerRow | None = None,
    z_loss: PerRow | None = None,
    mean_stats: Array | None = None,
    target_stats: Array | None = None,
    factor: Array | None = None,
    z_factor: Array | None = None,
    untempered_stats: Array | None = None,
    grad_loss: Array | None = None,
    grad_losses: Array | None = None,
) -> Arrays:
    xp = rows.backend.xp
    options = LossOptions("sum", SKIP, class_weight, sample_weight, label_smoothing, z_loss)
    of_class = None if labels is None else weight_of_class(rows, labels, class_weight)
    weights = term_weights(options, of_class, Totals())
    row_max, sum_exp_m1, _ = unpack(rows, stats if untempered_stats is None else untempered_stats)
    g = xp.broadcast_to(grad_losses if grad_loss is None else grad_loss, row_max.shape)

    def scaled(weight: PerRow | None, factor: Array | None) -> PerRow | None:
        return weight if weight is None or factor is None else weight * factor

    of_target, of_mean, of_square = weights
    of_target = factor if of_target is None else scaled(of_target, factor)
    weights = Weights(of_target, scaled(of_mean, factor), scaled(of_square, z_factor))
    logsumexp = None if of_square is None else row_max + xp.log1p(sum_exp_m1)
    saved = {"stats": stats, "mean_stats": mean_stats, "target_stats": target_stats}
    operands = {"labels": labels, "targets": targets, "class_weight": class_weight, **saved}
    found = score_gradients(rows, want, {}, g, weights, logsumexp, untempered_stats, **operands)
    if "extra_grad_x" in found:
        found["grad_x"] = found["grad_x"] + found.pop("extra_grad_x")
    return found


def score_gradients(
    rows: Rows,
    want: Names,
    out: Arrays,
    g: Array | None,
    weights: Weights,
    logsumexp: Array | None,
    untempered_stats: Array | None,
    **given: Any,
) -> Arrays:
    """Each score's gradient is the loss's, g, times its weight, and `score_grad` does the rest.

    The z-loss sees no temperature. Beside one, its term is returned apart, as `extra_grad_x`.
    `out` is as in `Products.apply`.
    """
    backend, xp, extra = rows.backend, rows.backend.xp, {}
    if g is not None:
        of_target = "grad_target_log_prob" if given["labels"] is None else "grad_log_prob"
        given[of_target] = -g if weights.of_target is None else -(g * weights.of_target)
        if weights.of_mean is not None:
            given["grad_mean_log_prob"] = -(g * weights.of_mean)
        if weights.of_square is not None:
            of_square = xp.where(xp.isinf(logsumexp), 0.0, logsumexp) * (2 * g * weights.of_square)
            if rows.temperature is None:
                given["grad_logsumexp"] = of_square
            elif "grad_x" in want:
                plain, stats = rows.replace(temperature=None), untempered_stats
                found = backend.apply(SCORE_GRAD, plain, stats=stats, grad_logsumexp=of_square)
                extra = {"extra_grad_x": found["grad_x"]}
    return {**backend.products.apply(SCORE_GRAD, rows, want, out, **given), **extra}


LOSS = Operation(
    "loss",
    loss,
    {
        "loss": Result(None),
        "losses": PER_ROW,
        "stats": SCORE.results["stats"],
        "mean_stats": SCORE.results["mean_stats"]._replace(
            saved_for="any", only_with=("label_smoothing",)
        ),
        "target_stats": SCORE.results["target_stats"]._replace(
            saved_for="any", only_with=("targets",)
        ),
        "untempered_stats": SCORE.results["stats"]._replace(only_with=("z_loss", "temperature")),
        # One over each of a mean's totals.
        "factor": Result(None, saved_for="loss", only_with=("mean",)),
        "z_factor": Result(None, saved_for="loss", only_with=("z_loss",)),
    },
    operands={"labels": LABELS, "ignore_index": FLAG, "targets": TARGETS, "mean": FLAG, **OPTIONS},
    gradients=[Operation("loss_grad", loss_grad, GRADIENTS, rowwise=False)],
    rowwise=False,
)
