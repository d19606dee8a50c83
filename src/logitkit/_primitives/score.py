"""The definition of the per-row scores that losses are made of."""

from math import inf
from typing import NamedTuple

from .._types import Array, Rows, Scores
from .normalise import excess_mass
from .shift import constant_at, live_logits, shift

SKIP = -1
SPOIL = -2


class Summary(NamedTuple):
    """The working behind `Scores`."""

    shifted: Array
    peak: Array
    excess: Array
    picked: Array


def summarise(rows: Rows, labels: Array, logsumexp: bool) -> Summary:
    backend, xp = rows.backend, rows.backend.xp
    if labels is None:
        shifted, peak = shift(rows, moving_peak=logsumexp)
        return Summary(shifted, peak, excess_mass(rows, shifted), None)
    shifted, peak = shift(rows, labels == SKIP, labels == SPOIL, moving_peak=logsumexp)
    picked = backend.pick(shifted, xp.where(labels < 0, 0, labels), rows.axis)
    # Leaving the label out of the sum keeps the small loss of a row that is confident in it.
    chosen = backend.positions(shifted, rows.axis) == labels
    others = backend.sum(xp.where(chosen, 0.0, xp.exp(shifted)), rows.axis)
    excess = xp.where(peak == -inf, 0.0, others + (xp.exp(picked) - 1))
    return Summary(shifted, peak, excess, picked)


def live_share(rows: Rows) -> Array:
    """The uniform distribution over each row's live entries."""
    backend, xp = rows.backend, rows.backend.xp
    x = live_logits(rows)
    live = xp.astype(x != -inf, x.dtype)
    count = backend.sum(live, rows.axis)
    return live / xp.where(count == 0, 1.0, count)


def score(rows: Rows, labels: Array, logsumexp: bool, mean: bool) -> Scores:
    return scores_from(rows, labels, summarise(rows, labels, logsumexp), logsumexp, mean)


def scores_from(rows: Rows, labels: Array, summary: Summary, logsumexp: bool, mean: bool) -> Scores:
    backend, xp = rows.backend, rows.backend.xp
    log_total = xp.log1p(summary.excess)

    def finished(values: Array) -> Array:
        values = constant_at(backend, -inf, values)
        return values if labels is None else xp.where(labels == SKIP, 0.0, values)

    mean_log_prob = None
    if mean:
        share = live_share(rows)
        mean_shifted = backend.sum(share * xp.where(share == 0, 0.0, summary.shifted), rows.axis)
        mean_log_prob = finished(mean_shifted - log_total)
    return Scores(
        None if labels is None else finished(summary.picked - log_total),
        finished(summary.peak + log_total) if logsumexp else None,
        mean_log_prob,
    )
