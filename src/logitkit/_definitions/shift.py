"""Shifting a row so that its maximum is 0: where masks, infinities and temperature are settled.

A row is *saturated* if it holds +inf or is at temperature 0: no finite change of the logits moves
its probabilities. Shifted, it is 0 at its maxima and -inf elsewhere. A NaN stays where it is, so
every sum over its row is NaN.
"""

from math import inf, nan

from .._core.dtypes import cast, limits
from .._core.errors import may_hold
from .._core.protocols import Backend, Rows
from .._core.types import Array

CONFIDENT = 1.9
"""Exponentials that sum to less than this have a single maximum, which holds most of the mass."""

_NEGLIGIBLE = -(2.0**15)


def live_logits(rows: Rows) -> Array:
    """The logits in the compute dtype, with -inf under the mask."""
    backend, xp = rows.backend, rows.backend.xp
    x = cast(backend, rows.x, backend.dtypes.compute(rows.x.dtype))
    return x if rows.where is None else xp.where(cast(backend, rows.where, xp.bool), x, -inf)


def split_temperature(rows: Rows) -> tuple[Array, Array]:
    """Which rows are at the limit of temperature 0, and a divisor that is safe in every row."""
    backend, xp, temperature = rows.backend, rows.backend.xp, rows.temperature
    dtype, tiny = backend.dtypes.compute(rows.x.dtype), limits(backend, rows.x.dtype).tiny
    assert temperature is not None
    # Some compilers multiply by the reciprocal, which must not underflow.
    if isinstance(temperature, float):
        temperature = backend.scalar(min(temperature, 1 / tiny), dtype, rows.x)
    temperature = cast(backend, temperature, dtype)
    cold = temperature < tiny
    return cold, xp.where(cold, 1.0, xp.where(temperature > 1 / tiny, 1 / tiny, temperature))


def is_saturated(rows: Rows, row_max: Array) -> Array:
    if rows.temperature is None:
        return row_max == inf
    return (row_max == inf) | (split_temperature(rows)[0] & (row_max > -inf))


def over_temperature(rows: Rows, values: Array) -> Array:
    return values if rows.temperature is None else values / split_temperature(rows)[1]


def row_maximum(rows: Rows, x: Array) -> Array:
    """The maximum of the live logits `x`, as a constant. A NaN temperature makes it NaN."""
    backend, xp = rows.backend, rows.backend.xp
    if x.shape[rows.axis] == 0:
        return xp.sum(backend.stop_gradient(x), axis=rows.axis, keepdims=True) - inf
    # XLA would write out widened logits only to reduce them.
    source = rows.x if rows.where is None and getattr(rows.x.dtype, "itemsize", 0) == 2 else x
    row_max = cast(backend, backend.reduce.max(backend.stop_gradient(source), rows.axis), x.dtype)
    if rows.temperature is None or isinstance(rows.temperature, float):
        return row_max
    return xp.where(xp.isnan(rows.temperature), nan, row_max)


def shift_by(rows: Rows, x: Array, row_max: Array) -> Array:
    """`(x - row_max) / temperature`, for some or all of the live logits."""
    backend, xp = rows.backend, rows.backend.xp
    saturated = is_saturated(rows, row_max)
    shifted = x - xp.where(saturated, inf, xp.where(row_max == -inf, 0.0, row_max))
    if may_hold(backend, saturated):
        shifted = xp.where(x == xp.where(saturated, row_max, nan), 0.0, shifted)
    return over_temperature(rows, shifted)


def shift(
    rows: Rows,
    *,
    skipped: Array | None = None,
    invalid: Array | None = None,
    anchor: Array | None = None,
    moving_max: bool = False,
) -> tuple[Array, Array]:
    """Return `(x - maximum) / temperature` and the maximum.

    `invalid` rows are NaN. `skipped` rows have a maximum of -inf, pass no gradient, and are the
    caller's to ignore. Derivatives are those of a shift by the `anchor` entry; with none they are
    those of some shift, which suits any result that no shift changes. The maximum is a constant,
    unless it is a `moving_max`, which follows that shift.
    """
    backend, xp = rows.backend, rows.backend.xp
    x, differentiating = live_logits(rows), backend.differentiating(rows.x, rows.temperature)
    row_max = row_maximum(rows, x)
    if invalid is not None:
        row_max = xp.where(invalid, nan, row_max)
    if skipped is not None:
        row_max = xp.where(skipped, -inf, row_max)
        x = xp.where(skipped, -inf, x) if differentiating else x
    plain = rows.temperature is None and skipped is None and invalid is None
    if plain and backend.reduce.fuses_rows and not differentiating:
        # Guard each entry, since XLA splits the kernel if much is done to the per-row values.
        return xp.where(x == inf, 0.0, xp.where(x == -inf, -inf, x - row_max)), row_max
    if not differentiating or x.shape[rows.axis] == 0:
        return shift_by(rows, x, row_max), row_max
    shifted, pivot = _stable_gradient(rows, x, row_max, anchor)
    return shifted, moving_maximum(rows, x, row_max, pivot) if moving_max else row_max


def _stable_gradient(
    rows: Rows, x: Array, row_max: Array, anchor: Array | None
) -> tuple[Array, Array]:
    """Shifted logits whose derivatives are finite and accurate, and the anchor's shifted logit."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    shifted = shift_by(rows.map(backend.stop_gradient), x, row_max)
    dead = shifted == -inf
    finite = xp.where(dead, 0.0, shifted)
    if rows.temperature is not None:
        # This factor is 1, and carries the derivative of 1 / T, which overflows if taken directly.
        log_divisor = xp.log(split_temperature(rows)[1])
        finite = finite * xp.exp(backend.stop_gradient(log_divisor) - log_divisor)
    if anchor is None:
        # The derivative at a confident maximum has the factor 1 - p, which loses its digits. If the
        # row is shifted by that entry, autograd gives it minus the sum of the others' gradients,
        # which does not. In a flat row that sum would be the inaccurate one.
        total = backend.reduce.sum(xp.exp(backend.stop_gradient(shifted)), axis)
        anchor = (shifted == 0) & (total < CONFIDENT)
    pivot = backend.reduce.sum(xp.where(anchor, finite, 0.0), axis)
    moved = xp.where(anchor, backend.stop_gradient(finite), finite - pivot)
    return xp.where(dead, -inf, moved), pivot


def moving_maximum(rows: Rows, x: Array, row_max: Array, pivot: Array) -> Array:
    """The maximum, with a gradient. Where several entries are +inf, they share that gradient."""
    backend, xp, infinite = rows.backend, rows.backend.xp, row_max == inf
    if not may_hold(backend, infinite):
        return row_max + pivot
    top = infinite & (x == inf)
    count = backend.reduce.sum(xp.astype(top, x.dtype), rows.axis)
    mean = backend.reduce.sum(xp.where(top, x, 0.0), rows.axis) / xp.where(infinite, count, 1.0)
    return xp.where(infinite, mean, row_max + pivot)


def sum_exp_minus_1(rows: Rows, exps: Array) -> Array:
    """`sum(exps) - 1`, accurate when it is small; 0 for a row with no live entry."""
    backend, xp = rows.backend, rows.backend.xp
    if backend.reduce.fuses_rows and not backend.differentiating(exps):
        maxima = xp.floor(exps)  # 1 at each maximum, and 0 elsewhere
        count = backend.reduce.sum(maxima, rows.axis)
        return backend.reduce.sum(exps - maxima, rows.axis) + at_least(backend, count - 1, 0.0)
    total = backend.reduce.sum(exps, rows.axis)
    confident = total < CONFIDENT
    if not may_hold(backend, confident):
        return total - 1
    exps, fixed = backend.stop_gradient(exps), backend.stop_gradient(total)
    rest = backend.reduce.sum(exps - xp.floor(exps), rows.axis)  # Drops the maximum's 1.
    return with_derivative_of(backend, total, xp.where(confident, rest, fixed - 1))


def with_derivative_of(backend: Backend, rough: Array, value: Array) -> Array:
    """`value`, with the derivative of `rough`: a finite, less accurate form of the same."""
    if not backend.differentiating(rough):
        return value
    return value + (rough - backend.stop_gradient(rough))


def constant_at(backend: Backend, value: float, array: Array) -> Array:
    """Let no gradient, not even NaN, through the entries of `array` that equal `value`."""
    if not backend.differentiating(array):
        return array
    return backend.xp.where(array == value, value, array)


def finite_part(rows: Rows, shifted: Array) -> Array:
    """Shifted logits that are safe to multiply by their probabilities, as 0 * -inf is not."""
    return at_least(rows.backend, shifted, _NEGLIGIBLE)


def at_least(backend: Backend, values: Array, least: float) -> Array:
    """`maximum(values, least)`, but with all of the gradient, not half, where they are equal."""
    if backend.differentiating(values):
        return backend.xp.where(values < least, least, values)
    return backend.xp.maximum(values, backend.scalar(least, values.dtype, values))


def pack(rows: Rows, *columns: Array) -> Array:
    """Join per-row values on the axis, to save them for a gradient."""
    return rows.backend.stop_gradient(rows.backend.xp.concat(columns, axis=rows.axis))


def pack_stats(rows: Rows, row_max: Array, sum_exp_m1: Array, *more: Array) -> Array:
    """`pack`, with the maximum made NaN in a row that holds NaN."""
    xp = rows.backend.xp
    return pack(rows, xp.where(xp.isnan(sum_exp_m1), nan, row_max), sum_exp_m1, *more)


def unpack(rows: Rows, stats: Array) -> list[Array]:
    before = (slice(None),) * rows.axis
    return [stats[(*before, slice(at, at + 1), ...)] for at in range(stats.shape[rows.axis])]


def logit_gradients(
    rows: Rows, want: tuple[str, ...], row_max: Array, shifted: Array, grad_shifted: Array
) -> dict[str, Array]:
    """Carry a gradient back through z = (x - max) / T: grad_x = grad_z / T, grad_T = -grad_x . z"""
    backend, xp = rows.backend, rows.backend.xp
    grad_x = over_temperature(rows, grad_shifted)
    if may_hold(backend, ~xp.isfinite(row_max)):
        grad_x = xp.where((row_max == -inf) | (live_logits(rows) == -inf), 0.0, grad_x)
    results = {"grad_x": grad_x}
    if "grad_temperature" in want:
        terms = xp.where((grad_x == 0) | (shifted == -inf), 0.0, grad_x * shifted)
        results["grad_temperature"] = 0 - backend.reduce.sum(terms, rows.axis)
    return results
