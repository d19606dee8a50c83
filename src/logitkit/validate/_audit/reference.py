"""Exact answers for `audit`, from the standard library's decimal arithmetic."""

import decimal
import functools
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from .._common.host import Floats

# Our own context, so that the caller's has no effect. With no traps, exp underflows quietly.
_CONTEXT = decimal.Context(50, decimal.ROUND_HALF_EVEN, Emin=-9999, Emax=9999, clamp=0, traps=[])


class Exact(NamedTuple):
    """Results to about 32 digits, as `value + residual`, with what their error bound needs."""

    value: Floats
    residual: Floats
    distance: Floats  # from the row's maximum, of the entries that decide the result
    scale: Floats  # the magnitude that the error is relative to


def exact(op: str, logits: Floats, labels: tuple[int, ...]) -> Exact:
    """Evaluate `op` on each row of a matrix."""
    # Evaluate each distinct row once: the tall cases repeat a few.
    distinct: dict[bytes, int] = {}
    places = [distinct.setdefault(row.tobytes(), len(distinct)) for row in logits]
    fields = np.stack([_row(op, np.frombuffer(data)) for data in distinct], axis=1)
    if op == "cross_entropy":
        value, residual, distance, scale = fields[:, places, labels]
        return Exact(0.0 - value, -residual, distance, scale)
    return Exact(*(fields if len(distinct) == len(places) else fields.take(places, axis=1)))


def _row(op: str, row: Floats) -> Floats:
    # Evaluate each distinct value once: the long cases repeat a few.
    values, counts = np.unique(row, return_counts=True)
    softmax, log_softmax, logsumexp = _evaluate(tuple(values.tolist()), tuple(counts.tolist()))
    if op == "logsumexp":
        return logsumexp
    return (softmax if op == "softmax" else log_softmax).take(values.searchsorted(row), axis=1)


@functools.lru_cache(maxsize=2048)
def _evaluate(values: tuple[float, ...], counts: tuple[int, ...]) -> tuple[Floats, Floats, Floats]:
    """The fields of `Exact` for a row that holds each ascending value `counts` times."""
    peak = values[-1]
    with decimal.localcontext(_CONTEXT):
        if np.isnan(peak) or peak == -np.inf:
            log = _fields(Decimal(peak), 0)
            probability = log if np.isnan(peak) else _fields(Decimal(0), 0)
            return np.array([probability] * len(values)).T, np.array([log] * len(values)).T, log
        gaps = [Decimal(0) if value == peak else Decimal(peak) - Decimal(value) for value in values]
        masses = [(-gap).exp() for gap in gaps]
        # One maximum stays out of the sum, so a confident row keeps its small logarithm.
        others = [m * n for m, n in zip(masses, (*counts[:-1], counts[-1] - 1), strict=True)]
        rest = sum(others, Decimal(0))
        log_total = (1 + rest).ln() if rest > Decimal("1e-18") else rest - rest * rest / 2
        moment = sum((m * gap for m, gap in zip(others, gaps, strict=True) if m), Decimal(0))
        mean_gap, mean_other_gap = moment / (1 + rest), moment / rest if rest else 0
        softmax = [
            _fields(mass / (1 + rest), max(gap, mean_gap))
            for mass, gap in zip(masses, gaps, strict=True)
        ]
        logs = [_fields(-gap - log_total, mean_gap if gap else mean_other_gap) for gap in gaps]
        logsumexp = _fields(Decimal(peak) + log_total, mean_other_gap, at_least=abs(peak))
    return np.array(softmax).T, np.array(logs).T, logsumexp


def _fields(result: Decimal, distance: Decimal | int, at_least: float = 0.0) -> Floats:
    value = float(result)
    residual = float(result - Decimal(value)) if np.isfinite(value) else 0.0
    # Further than 745 from the maximum, an entry is 0 in float64 and decides nothing.
    return np.array([value, residual, min(float(distance), 745.0), max(abs(value), at_least)])
