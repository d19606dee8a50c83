"""The per-row scores that losses are made of, and their gradient.

With z the shifted logits, E = sum(exp(z)) - 1, log p = z - log1p(E), and c the class weights:

    log_prob         log p at the label
    logsumexp        max(x) + log1p(E), only at temperature 1
    entropy          -sum(p log p) = log1p(E) - sum(p z)
    mean_log_prob    sum(c log p) over the live entries, divided by their number
    target_log_prob  sum(c t log p), for targets t

A row is skipped if its label is `ignore_index`, or its targets are all 0. Its scores and gradient
are 0, whatever it holds. Any other label that is no class makes its row NaN.
"""

from __future__ import annotations

from math import inf

from .._core.alignment import cast, row_shape
from .._core.errors import either, known_finite, may_hold
from .._core.operation import PER_ROW, Operation, Result
from .._core.protocols import Backend, Rows
from .._core.types import Array, Arrays, Names
from .shift import (
    constant_at,
    finite_part,
    is_saturated,
    live_logits,
    logit_gradients,
    pack,
    pack_stats,
    shift,
    shift_by,
    sum_exp_minus_1,
    unpack,
)
from .softmax import GRADIENTS, log_prob_pullback

SKIP, INVALID_LABEL = -1, -2


def score(
    rows: Rows,
    want: Names,
    *,
    labels: Array | None = None,
    ignore_index: int = SKIP,
    targets: Array | None = None,
    class_weight: Array | None = None,
) -> Arrays:
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    results: Arrays = {}
    skipped = invalid = None
    if labels is not None:
        labels = canonical_labels(rows, labels, differs(backend, labels, ignore_index))
        skipped, invalid = labels == SKIP, labels == INVALID_LABEL
    if targets is not None:
        targets = cast(backend, targets, backend.dtypes.compute(rows.x.dtype))
        if skipped is not None and may_hold(backend, skipped):
            targets = xp.where(skipped, 0.0, targets)
        weights = targets if class_weight is None else targets * class_weight
        results = _describe_targets(rows, want, targets, weights)
        skipped = either(skipped, (results["target_sum"] == 0) & (results["target_min"] == 0))

    shifted, row_max = shift(rows, skipped=skipped, invalid=invalid, moving_max="logsumexp" in want)
    exps, at_label = xp.exp(shifted), xp.zeros_like(row_max)
    if labels is not None and "log_prob" in want:
        at_label = backend.reduce.pick(shifted, xp.where(labels < 0, 0, labels), axis)
    if "log_prob" in want and "entropy" not in want and not backend.is_concrete_on_cpu(exps):
        # One sum is enough: only a row that is confident in its label has a small loss to keep.
        chosen = backend.reduce.positions(exps, axis) == labels
        others = backend.reduce.sum(xp.where(chosen, 0.0, exps), axis)
        sum_exp_m1 = xp.where(row_max == -inf, 0 * others, others + (xp.exp(at_label) - 1))
    else:
        sum_exp_m1 = sum_exp_minus_1(rows, exps)
    log_total = xp.log1p(sum_exp_m1)

    scores = {"log_prob": at_label - log_total, "logsumexp": row_max + log_total}
    if "entropy" in want:
        moment = backend.reduce.sum(exps * finite_part(rows, shifted), axis)
        scores["mean_shifted"] = moment / (1 + sum_exp_m1)
        scores["entropy"] = log_total - scores["mean_shifted"]
    if "mean_log_prob" in want:
        live = xp.astype(live_logits(rows) != -inf, shifted.dtype)
        count = backend.reduce.sum(live, axis)
        share = 1 / xp.where(count == 0, 1.0, count)
        even = live * share if class_weight is None else live * share * class_weight
        scores.update(_weighted_log_prob(rows, want, "mean", shifted, log_total, even, share))
    if "target_log_prob" in want:
        share = xp.ones_like(log_total)
        scores.update(_weighted_log_prob(rows, want, "target", shifted, log_total, weights, share))

    def unless_skipped(values: Array) -> Array:
        return values if skipped is None else xp.where(skipped, 0.0, values)

    for name in want:
        if name in scores:
            results[name] = unless_skipped(constant_at(backend, -inf, scores[name]))
    if "stats" in want:
        results["stats"] = pack_stats(rows, row_max, *map(unless_skipped, (sum_exp_m1, at_label)))
    return results


def _describe_targets(rows: Rows, want: Names, targets: Array, weights: Array) -> Arrays:
    backend, xp = rows.backend, rows.backend.xp
    total = backend.reduce.sum(targets, rows.axis)
    least = xp.zeros_like(total)
    if targets.shape[rows.axis]:
        least = xp.minimum(least, -backend.reduce.max(-backend.stop_gradient(targets), rows.axis))
    results = {"target_sum": total, "target_min": least}
    if "target_weight" in want:
        results["target_weight"] = backend.reduce.sum(weights, rows.axis)
    return results


def _weighted_log_prob(
    rows: Rows,
    want: Names,
    name: str,
    shifted: Array,
    log_total: Array,
    weights: Array,
    share: Array,
) -> Arrays:
    """sum(w log p), and for its gradient `share` and the sums of w off and on the maxima."""
    backend, xp = rows.backend, rows.backend.xp
    log_p = shifted - log_total
    product = (
        weights * log_p if known_finite(backend, log_p) else mul_no_nan(backend, weights, log_p)
    )
    total = backend.reduce.sum(product, rows.axis)
    results = {name + "_log_prob": total}
    if name + "_stats" in want:
        top = shifted == 0
        sums = [xp.where(top, 0.0, weights), xp.where(top, weights, 0.0)]
        stats = pack(rows, share, *[backend.reduce.sum(part, rows.axis) for part in sums])
        results[name + "_stats"] = xp.where(total == -inf, 0.0, stats)
    return results


def mul_no_nan(backend: Backend, weight: Array, value: Array) -> Array:
    """`weight * value` for a weight of at least 0, with 0 * inf as 0 and no gradient at inf."""
    xp, infinite = backend.xp, backend.xp.isinf(value)
    product = weight * xp.where(infinite, 0.0, value)
    return xp.where(infinite & (weight > 0), backend.stop_gradient(value), product)


def differs(backend: Backend, integers: Array, number: int) -> Array:
    """`integers != number`, for a number that their dtype may not hold."""
    xp, dtype = backend.xp, backend.dtypes.index(integers)
    most = 2**63 if dtype == xp.int64 else 2**31
    if not (-most if backend.dtypes.is_signed(integers.dtype) else 0) <= number < most:
        return xp.ones_like(integers, dtype=xp.bool)
    return cast(backend, integers, dtype) != number


def canonical_labels(rows: Rows, labels: Array, active: Array) -> Array:
    """A class, `INVALID_LABEL`, or `SKIP` outside `active`, for every row."""
    backend, xp = rows.backend, rows.backend.xp
    labels = cast(backend, labels, backend.dtypes.index(labels))
    outside = (labels < 0) | (labels >= rows.x.shape[rows.axis])
    labels = xp.where(active, xp.where(outside, INVALID_LABEL, labels), SKIP)
    shape = row_shape(rows.x.shape, (rows.axis,))
    return labels if tuple(labels.shape) == shape else xp.broadcast_to(labels, shape)


def score_grad(
    rows: Rows,
    want: Names,
    *,
    stats: Array,
    labels: Array | None = None,
    targets: Array | None = None,
    class_weight: Array | None = None,
    mean_shifted: Array | None = None,
    mean_stats: Array | None = None,
    target_stats: Array | None = None,
    grad_log_prob: Array | None = None,
    grad_logsumexp: Array | None = None,
    grad_entropy: Array | None = None,
    grad_mean_log_prob: Array | None = None,
    grad_target_log_prob: Array | None = None,
) -> Arrays:
    """Entry by entry given the saved values, so it also serves any block of a row's classes.

    grad_z = g_label ([i = label] - p) + g_logsumexp p - g_entropy p (z - sum(p z)) + m - p sum(m),
    where m = c (g_mean / live count + g_target t). A saturated row keeps only logsumexp's term.
    """
    backend, xp = rows.backend, rows.backend.xp
    row_max, sum_exp_m1, at_label = unpack(rows, stats)
    shifted = shift_by(rows, live_logits(rows), row_max)
    exps, share, saturated = xp.exp(shifted), 1 / (1 + sum_exp_m1), is_saturated(rows, row_max)
    of_total = xp.zeros_like(share) if grad_logsumexp is None else grad_logsumexp * share

    terms = []
    if grad_log_prob is not None and labels is not None:
        g = xp.where(saturated | (at_label == -inf), 0.0, grad_log_prob)
        on_label = of_total * xp.exp(at_label) - g * xp.expm1(at_label - xp.log1p(sum_exp_m1))
        positions = backend.reduce.positions(exps, rows.axis)
        chosen = positions == cast(backend, labels, positions.dtype)
        terms.append(xp.where(chosen, on_label, exps * (of_total - g * share)))
    elif grad_logsumexp is not None:
        terms.append(exps * of_total)
    if grad_entropy is not None and mean_shifted is not None:
        g = xp.where(saturated, 0.0, grad_entropy * share)
        terms.append(exps * (mean_shifted - finite_part(rows, shifted)) * g)
    for given, saved, weights in (
        (grad_mean_log_prob, mean_stats, None),
        (grad_target_log_prob, target_stats, targets),
    ):
        if given is not None and saved is not None:
            each, rest, top = unpack(rows, xp.where(saturated, 0.0, saved * given))
            m = each if weights is None else each * cast(backend, weights, each.dtype)
            m = xp.where(shifted == -inf, 0.0, m if class_weight is None else m * class_weight)
            terms.append(log_prob_pullback(rows, shifted, exps, sum_exp_m1, m, rest, top))
    grad_shifted = sum(terms[1:], terms[0]) if terms else xp.zeros_like(exps)
    return logit_gradients(rows, want, row_max, shifted, grad_shifted)


def label_loss(rows: Rows, want: Names, *, labels: Array, ignore_index: int, mean: bool) -> Arrays:
    """Minus the sum or mean of `log_prob`, for labels of the batch shape.

    As one operation it spares an eager call the small steps that would take most of its time.
    """
    backend, xp = rows.backend, rows.backend.xp
    labels = xp.expand_dims(labels, axis=rows.axis)
    scores = ("log_prob", "stats") if "stats" in want else ()
    results = backend.apply(SCORE, rows, scores, labels=labels, ignore_index=ignore_index)
    total = backend.reduce.total(results["log_prob"])
    count = xp.ones_like(total)
    if mean:
        active = xp.astype(differs(backend, labels, ignore_index), total.dtype)
        count = xp.maximum(backend.reduce.total(active), count)
    return {**results, "loss": 0 - total / count, "factor": -1 / count}


def label_loss_grad(
    rows: Rows, want: Names, *, labels: Array, stats: Array, factor: Array, grad_loss: Array
) -> Arrays:
    labels = rows.backend.xp.expand_dims(labels, axis=rows.axis)
    g = grad_loss * factor
    return rows.backend.apply(SCORE_GRAD, rows, want, stats=stats, labels=labels, grad_log_prob=g)


_STATS = Result(3, saved_for="any")
SCORE_GRAD = Operation("score_grad", score_grad, GRADIENTS)
SCORE = Operation(
    "score",
    score,
    {
        **dict.fromkeys(("log_prob", "logsumexp", "entropy"), PER_ROW),
        **dict.fromkeys(("mean_log_prob", "target_log_prob"), PER_ROW),
        **dict.fromkeys(("target_sum", "target_weight", "target_min"), PER_ROW),
        "stats": _STATS,
        "mean_shifted": Result(1, saved_for="entropy"),
        "mean_stats": Result(3, saved_for="mean_log_prob"),
        "target_stats": Result(3, saved_for="target_log_prob"),
    },
    flags=("ignore_index",),
    gradients=[SCORE_GRAD],
)
LABEL_LOSS = Operation(
    "label_loss",
    label_loss,
    {"loss": Result(None), "factor": Result(None, saved_for="any"), "stats": _STATS},
    flags=("ignore_index", "mean"),
    gradients=[Operation("label_loss_grad", label_loss_grad, GRADIENTS, rowwise=False)],
    rowwise=False,
)
