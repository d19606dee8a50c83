"""Telling probabilities from logits, and turning a classifier's output into logits.

Probabilities that are read as logits give plausible, wrong numbers. So each row votes on what the
array holds, and the tools that judge a model refuse probabilities that were not declared.
"""

from math import inf
from typing import Any

from .._core.errors import may_hold
from .._core.protocols import Backend
from .._core.types import Array

_SUM_TOLERANCE = 0.02  # A softmax in bfloat16 sums to 1 within 0.004.


def row_totals(backend: Backend, x: Array, axis: int) -> tuple[Array, Array]:
    """Each row's sum, or -inf if an entry is negative, and its number of nonzero entries.

    A masked entry, which is -inf, counts as 0. The totals of a row's parts add up to the row's.
    """
    xp = backend.xp
    lowest = xp.min(x, axis=axis, keepdims=True)
    if not may_hold(backend, ~((lowest < 0) & (lowest > -inf))):  # As in most logits.
        return lowest - inf, xp.ones_like(lowest)
    if may_hold(backend, lowest == -inf):
        x = xp.where(x == -inf, 0.0, x)
        lowest = xp.min(x, axis=axis, keepdims=True)
    sums = xp.where(lowest < 0, -inf, backend.reduce.sum(x, axis))
    return sums, backend.reduce.sum(xp.astype(x != 0, x.dtype), axis)


def vote(xp: Any, sums: Array, nonzero: Array) -> Array:
    """1 for a row that looks like probabilities, and -1 for logits. The majority decides.

    Padding, which is zeros or NaN, gives 0. So does a one-hot row, which could be either.
    """
    abstains = (sums == 0) | xp.isnan(sums) | ((sums == 1) & (nonzero == 1))
    return xp.where(abstains, 0.0, 2 * xp.astype(_near_1(xp, sums), sums.dtype) - 1)


def _near_1(xp: Any, sums: Array) -> Array:
    return xp.abs(sums - 1) <= _SUM_TOLERANCE


def survey(backend: Backend, x: Array, axis: int, active: Array) -> list[Array]:
    """Count what `check_survey` needs, over the active rows of a classifier's output.

    Returns the sum of the votes, and the numbers of rows that are no probabilities, that are
    one-hot, and in all.
    """
    xp = backend.xp
    if x.shape[axis] == 1:  # A binary classifier: one number outside [0, 1] shows logits.
        inside = (x >= 0) & (x <= 1)
        columns = [xp.where(inside, xp.ones_like(x), -inf), ~inside, xp.zeros_like(inside)]
    else:
        sums, nonzero = row_totals(backend, x, axis)
        one_hot = (sums == 1) & (nonzero == 1)
        if may_hold(backend, one_hot):  # [1, 0, -inf] is masked logits.
            one_hot = one_hot & (xp.min(x, axis=axis, keepdims=True) == 0)
        columns = [vote(xp, sums, nonzero), ~_near_1(xp, sums), one_hot]
    columns.append(xp.ones_like(columns[0]))
    return [backend.reduce.total(xp.where(active, xp.astype(c, x.dtype), 0.0)) for c in columns]


def check_declaration(probabilities: Any) -> None:
    if probabilities not in (None, True, False):
        raise ValueError(f"probabilities is {probabilities!r}, but must be True, False or None")


def check_survey(
    probabilities: bool | None, votes: float, invalid: float, one_hot: float, rows: float
) -> None:
    # A decision tree's `predict_proba` gives only one-hot rows. A few may be a toy's logits.
    if probabilities is None and (votes > 0 or one_hot == rows >= 10):
        raise ValueError(
            "the rows of logits look like probabilities: pass probabilities=True, or False if "
            "they are logits"
        )
    if probabilities and invalid:
        raise ValueError(
            f"probabilities is True, but {invalid:,.0f} of the rows are no probabilities: they "
            f"must lie between 0 and 1, and sum to 1 over the classes within {_SUM_TOLERANCE}"
        )


def as_logits(xp: Any, x: Array, axis: int, probabilities: bool) -> Array:
    """Logits of two classes or more. A single number a row is that of class 1."""
    if x.shape[axis] == 1 and probabilities:
        return xp.concat([xp.log1p(-x), xp.log(x)], axis=axis)
    if x.shape[axis] == 1:  # [0, x] less its maximum, so that +inf needs no care
        return xp.concat([xp.where(x > 0, -x, 0.0), xp.where(x > 0, 0.0, x)], axis=axis)
    return xp.log(xp.where(x == -inf, 0.0, x)) if probabilities else x
