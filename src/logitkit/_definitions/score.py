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
from typing import NamedTuple

from .._core.dtypes import cast
from .._core.errors import either, known_finite, may_hold
from .._core.operation import FLAG, PER_ROW, Operand, Operation, Result, saved_columns
from .._core.protocols import Backend, Rows
from .._core.types import Array, Arrays, Names
from .labels import INVALID_LABEL, LABELS, SKIP, canonical_labels, differs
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
from .softmax import GRADIENTS, SCORE_STATS, log_prob_pullback

TARGETS = Operand("entry", "real")


class _Row(NamedTuple):
    """What every score is made from."""

    shifted: Array
    exps: Array
    sum_exp_m1: Array
    log_total: Array
    at_label: Array
    """z at the label."""


def score(
    rows: Rows,
    want: Names,
    *,
    labels: Array | None = None,
    ignore_index: int = SKIP,
    targets: Array | None = None,
    class_weight: Array | None = None,
) -> Arrays:
    backend, xp = rows.backend, rows.backend.xp
    skipped = invalid = None
    results: Arrays = {}
    if labels is not None:
        labels = canonical_labels(rows, labels, differs(backend, labels, ignore_index))
        skipped, invalid = labels == SKIP, labels == INVALID_LABEL
    if targets is not None:
        weights, results = _weigh_targets(rows, want, targets, class_weight, skipped)
        skipped = either(skipped, (results["target_sum"] == 0) & (results["target_min"] == 0))

    shifted, row_max = shift(rows, skipped=skipped, invalid=invalid, moving_max="logsumexp" in want)
    row = _sum_row(rows, want, shifted, row_max, labels)
    scores = {"log_prob": row.at_label - row.log_total, "logsumexp": row_max + row.log_total}
    if "entropy" in want:
        scores.update(_entropy(rows, row))
    if "mean_log_prob" in want:
        scores.update(_mean_log_prob(rows, want, row, class_weight))
    if "target_log_prob" in want:
        share = xp.ones_like(row.log_total)
        scores.update(_weighted_log_prob(rows, want, "target", row, weights, share))

    def unless_skipped(values: Array) -> Array:
        return values if skipped is None else xp.where(skipped, 0.0, values)

    for name in want:
        if name in scores:
            results[name] = unless_skipped(constant_at(backend, -inf, scores[name]))
    if "stats" in want:
        sum_exp_m1, at_label = unless_skipped(row.sum_exp_m1), unless_skipped(row.at_label)
        results["stats"] = pack_stats(rows, row_max, sum_exp_m1, at_label)
    return results


def _weigh_targets(
    rows: Rows, want: Names, targets: Array, class_weight: Array | None, skipped: Array | None
) -> tuple[Array, Arrays]:
    """c t, and what shows whether t are probabilities: their sum, and their least if negative."""
    backend, xp = rows.backend, rows.backend.xp
    targets = cast(backend, targets, backend.dtypes.compute(rows.x.dtype))
    if skipped is not None and may_hold(backend, skipped):
        targets = xp.where(skipped, 0.0, targets)
    weights = targets if class_weight is None else targets * class_weight
    total = backend.reduce.sum(targets, rows.axis)
    least = xp.zeros_like(total)
    if targets.shape[rows.axis]:
        least = xp.minimum(least, -backend.reduce.max(-backend.stop_gradient(targets), rows.axis))
    results = {"target_sum": total, "target_min": least}
    if "target_weight" in want:
        results["target_weight"] = backend.reduce.sum(weights, rows.axis)
    return weights, results


def _sum_row(rows: Rows, want: Names, shifted: Array, row_max: Array, labels: Array | None) -> _Row:
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    exps, at_label = xp.exp(shifted), xp.zeros_like(row_max)
    if labels is not None and "log_prob" in want:
        at_label = backend.reduce.pick(shifted, xp.where(labels < 0, 0, labels), axis)
    if "log_prob" in want and "entropy" not in want and not backend.is_concrete_on_cpu(exps):
        # A loss is small only if the label is the maximum. So leaving the label out of the sum is
        # as accurate as `sum_exp_minus_1`, which would take two sums here.
        chosen = backend.reduce.positions(exps, axis) == labels
        others = backend.reduce.sum(xp.where(chosen, 0.0, exps), axis)
        sum_exp_m1 = xp.where(row_max == -inf, 0 * others, others + (xp.exp(at_label) - 1))
    else:
        sum_exp_m1 = sum_exp_minus_1(rows, exps)
    return _Row(shifted, exps, sum_exp_m1, xp.log1p(sum_exp_m1), at_label)


def _entropy(rows: Rows, row: _Row) -> Arrays:
    moment = rows.backend.reduce.sum(row.exps * finite_part(rows, row.shifted), rows.axis)
    mean_shifted = moment / (1 + row.sum_exp_m1)
    return {"mean_shifted": mean_shifted, "entropy": row.log_total - mean_shifted}


def _mean_log_prob(rows: Rows, want: Names, row: _Row, class_weight: Array | None) -> Arrays:
    xp = rows.backend.xp
    live = xp.astype(live_logits(rows) != -inf, row.shifted.dtype)
    count = rows.backend.reduce.sum(live, rows.axis)
    share = 1 / xp.where(count == 0, 1.0, count)
    weights = live * share if class_weight is None else live * share * class_weight
    return _weighted_log_prob(rows, want, "mean", row, weights, share)


def _weighted_log_prob(
    rows: Rows, want: Names, name: str, row: _Row, weights: Array, share: Array
) -> Arrays:
    """sum(w log p). For its gradient: `share`, and the sums of w off and on the maxima."""
    backend, xp, log_p = rows.backend, rows.backend.xp, row.shifted - row.log_total
    finite = known_finite(backend, log_p)
    total = backend.reduce.sum(
        weights * log_p if finite else mul_no_nan(backend, weights, log_p), rows.axis
    )
    results = {name + "_log_prob": total}
    if name + "_stats" in want:
        top = row.shifted == 0
        sums = [xp.where(top, 0.0, weights), xp.where(top, weights, 0.0)]
        stats = pack(rows, share, *[backend.reduce.sum(part, rows.axis) for part in sums])
        results[name + "_stats"] = xp.where(total == -inf, 0.0, stats)
    return results


def mul_no_nan(backend: Backend, weight: Array, value: Array) -> Array:
    """`weight * value` for a weight of at least 0, with 0 * inf as 0 and no gradient at inf."""
    xp, infinite = backend.xp, backend.xp.isinf(value)
    product = weight * xp.where(infinite, 0.0, value)
    return xp.where(infinite & (weight > 0), backend.stop_gradient(value), product)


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


_WEIGHT_STATS = saved_columns("share", "rest", "top")
SCORE_GRAD = Operation("score_grad", score_grad, GRADIENTS)
SCORE = Operation(
    "score",
    score,
    {
        **dict.fromkeys(("log_prob", "logsumexp", "entropy"), PER_ROW),
        **dict.fromkeys(("mean_log_prob", "target_log_prob"), PER_ROW),
        **dict.fromkeys(("target_sum", "target_weight", "target_min"), PER_ROW),
        "stats": SCORE_STATS,
        "mean_shifted": Result(1, saved_for="entropy"),
        "mean_stats": _WEIGHT_STATS._replace(saved_for="mean_log_prob"),
        "target_stats": _WEIGHT_STATS._replace(saved_for="target_log_prob"),
    },
    operands={
        "labels": LABELS,
        "ignore_index": FLAG,
        "targets": TARGETS,
        "class_weight": Operand("class"),
    },
    gradients=[SCORE_GRAD],
)
