"""The definitions of softmax and log_softmax."""

from math import inf

from .._types import Array, DType, Rows
from .shift import CONFIDENT, constant_at, shift


def normalise(rows: Rows, log: bool, dtype: DType) -> Array:
    backend, xp = rows.backend, rows.backend.xp
    shifted, _ = shift(rows)
    if log:
        result = constant_at(backend, -inf, shifted - xp.log1p(excess_mass(rows, shifted)))
    else:
        masses = xp.exp(shifted)
        del shifted
        total = backend.sum(masses, rows.axis)
        result = constant_at(backend, 0.0, masses / xp.where(total == 0, 1.0, total))
    return xp.astype(result, dtype, copy=False)


def excess_mass(rows: Rows, shifted: Array) -> Array:
    """`sum(exp(shifted)) - 1`, accurate when it is small; 0 for a row with no live entry."""
    backend, xp = rows.backend, rows.backend.xp
    masses = xp.exp(shifted)
    total = backend.sum(masses, rows.axis)
    confident = total < CONFIDENT
    if not backend.may_hold(confident):
        return total - 1
    rest = backend.sum(xp.where(shifted == 0, 0.0, backend.stop_gradient(masses)), rows.axis)
    fixed = backend.stop_gradient(total)
    return xp.where(confident, rest, fixed - 1) + (total - fixed)  # The derivative is the total's.
