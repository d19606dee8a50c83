"""Shifting a row so that its maximum is 0: where masks, infinities and temperature are settled."""

import functools
from math import inf, nan
from typing import TYPE_CHECKING

from .._types import Array, DType, Rows

if TYPE_CHECKING:
    from .._backends.base import Backend

CONFIDENT = 1.9
"""Masses that sum to less than this have a single maximum, which holds most of the mass."""


def live_logits(rows: Rows) -> Array:
    """The logits in the compute dtype, with -inf under the mask."""
    xp = rows.backend.xp
    x = xp.astype(rows.x, rows.backend.compute_dtype(rows.x.dtype), copy=False)
    return x if rows.where is None else xp.where(rows.where, x, -inf)


def split_temperature(rows: Rows, dtype: DType) -> tuple[Array, Array]:
    """Which rows are at the limit of temperature 0, and a divisor that is safe in every row."""
    backend, temperature = rows.backend, rows.temperature
    xp, tiny = backend.xp, backend.limits(backend.compute_dtype(rows.x.dtype)).tiny
    # Some compilers multiply by the reciprocal, which must not underflow.
    if isinstance(temperature, float):
        temperature = backend.scalar(min(temperature, 1 / tiny), dtype, rows.x)
    temperature = xp.astype(temperature, dtype, copy=False)
    cold = temperature < tiny
    return cold, xp.where(cold, 1.0, xp.where(temperature > 1 / tiny, 1 / tiny, temperature))


def shift(
    rows: Rows,
    skipped: Array = None,
    spoiled: Array = None,
    anchor: Array = None,
    moving_peak: bool = False,
) -> tuple[Array, Array]:
    """Return `(x - maximum) / temperature` and the maximum.

    Dead entries and `skipped` rows are -inf, and `spoiled` rows NaN. A frozen row, one with +inf or
    at temperature 0, is 0 at its maxima and -inf elsewhere. Derivatives are those of a shift by the
    `anchor` entry; with none they are those of some shift, which suits any result that no shift
    changes. The maximum is a constant, unless it is a `moving_peak`, which follows that shift.
    """
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    x = live_logits(rows)
    if x.shape[axis] == 0:
        return x, xp.sum(x, axis=axis, keepdims=True) - inf
    peak = backend.peak(backend.stop_gradient(x), rows)
    if skipped is not None:
        peak = xp.where(skipped, -inf, peak)
    if spoiled is not None:
        peak = xp.where(spoiled, nan, peak)
    frozen, divisor = peak == inf, None
    if rows.temperature is not None:
        cold, divisor = split_temperature(rows, x.dtype)
        frozen = frozen | (cold & (peak > -inf))

    mended = frozen if skipped is None else frozen | skipped
    shifted = backend.quietly("subtract", x, xp.where(mended | (peak == -inf), 0.0, peak))
    if backend.may_hold(mended):
        limit = xp.where(x == peak, xp.where(frozen, xp.zeros_like(peak), -inf), -inf)
        shifted = xp.where(mended, limit, shifted)
    scaled = shifted if divisor is None else backend.quietly("divide", shifted, divisor)
    steady = functools.partial(_steady, backend, axis, moving_peak)
    return backend.for_derivatives(steady, (scaled, peak), x, shifted, divisor, anchor)


def _steady(
    backend: "Backend",
    axis: int,
    moving_peak: bool,
    result: tuple[Array, Array],
    x: Array,
    shifted: Array,
    divisor: Array,
    anchor: Array,
) -> tuple[Array, Array]:
    """Return `result` with the same values, and derivatives that are finite and accurate."""
    xp, peak = backend.xp, result[1]
    if divisor is not None:
        shifted = shifted / backend.stop_gradient(divisor)
    dead = shifted == -inf
    finite = xp.where(dead, 0.0, shifted)
    if divisor is not None:
        # A factor of 1. The quotient's own derivative overflows at a tiny temperature.
        log_divisor = xp.log(divisor)
        finite = finite * xp.exp(backend.stop_gradient(log_divisor) - log_divisor)
    if anchor is None:
        # A confident maximum's derivative is 1 - p, which cancels. Held fixed, it gets minus the
        # sum of the others instead. In a flat row it is that sum that would cancel.
        total = backend.sum(xp.exp(backend.stop_gradient(shifted)), axis)
        anchor = (shifted == 0) & (total < CONFIDENT)
    pivot = backend.sum(xp.where(anchor, finite, 0.0), axis)
    shifted = xp.where(dead, -inf, xp.where(anchor, backend.stop_gradient(finite), finite - pivot))
    if not moving_peak:
        return shifted, peak
    infinite = peak == inf
    peak = peak + pivot
    if backend.may_hold(infinite):
        top = infinite & (x == inf)
        count = xp.maximum(backend.sum(xp.astype(top, x.dtype), axis), xp.ones_like(peak))
        peak = xp.where(infinite, backend.sum(xp.where(top, x, 0.0), axis) / count, peak)
    return shifted, peak


def constant_at(backend: "Backend", value: float, array: Array) -> Array:
    """Let no gradient, not even NaN, through the entries of `array` that equal `value`."""
    return backend.for_derivatives(lambda a: backend.xp.where(a == value, value, a), array)
