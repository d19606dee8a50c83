"""entropy and kl_divergence."""

import math
from collections.abc import Sequence
from math import inf
from typing import Any

from ._alignment import align
from ._arguments import REAL, accept, follower, without
from ._backends.numpy import is_masked, to_plain
from ._primitives.shift import live_logits, split_temperature
from ._types import Array, ArrayT, PerRow, Rows

# Below this log-ratio a KL term is summed as a series, since its closed form cancels.
_NEAR = 0.5


def entropy(
    logits: ArrayT | Sequence[Any],
    axis: int = -1,
    *,
    temperature: PerRow = 1.0,
    where: Array = None,
) -> ArrayT:
    """Return the entropy of each row's softmax, in nats: `-sum(p * log(p))`.

    Args:
        logits: Raw scores, not probabilities.
        axis: The axis of the classes.
        temperature: A number, or one value a row.
        where: Booleans that broadcast to `logits`. False removes a class.

    Examples:
        >>> lk.entropy([[0.0, 0.0], [0.0, float("-inf")]])
        array([0.69314718, 0.        ])
    """
    rows = accept("logits", logits, axis, temperature, where)
    return rows.backend.run(_entropy, rows)


def kl_divergence(
    p_logits: ArrayT | Sequence[Any],
    q_logits: Array,
    axis: int = -1,
    *,
    temperature: PerRow = 1.0,
    where: Array = None,
) -> ArrayT:
    """Return KL(p || q) for each row, in nats: `sum(p * log(p / q))`.

    It is never negative, stays accurate for nearly equal rows, and is `+inf` where p is live and q
    is dead. Gradients reach both arguments.

    Args:
        p_logits: Logits of the reference, such as a teacher.
        q_logits: Logits of the same shape, such as a student.
        axis: The axis of the classes.
        temperature: A number, or one value a row, for both. The result is not scaled by its square.
        where: Booleans that broadcast to the logits. False removes a class from both.

    Examples:
        >>> lk.kl_divergence([[2.0, 1.0, 0.1]], [[1.0, 1.2, 0.9]])
        array([0.25446288])
    """
    rows, mask = accept("p_logits", p_logits, axis, temperature, where), None
    if is_masked(q_logits):
        q_logits, mask = to_plain("q_logits", q_logits)
    q_logits = follower(rows.backend, rows.x, "q_logits", q_logits, (*REAL, "bool"))
    if tuple(q_logits.shape) != tuple(rows.x.shape):
        raise ValueError(
            f"q_logits has shape {tuple(q_logits.shape)}, but must have the shape of p_logits, "
            f"{tuple(rows.x.shape)}"
        )
    return rows.backend.run(_kl_divergence, rows if mask is None else without(rows, mask), q_logits)


def _distribution(rows: Rows) -> tuple[Array, Array]:
    """Probabilities and log-probabilities. Neither is as accurate when made from the other."""
    primitives, dtype = rows.backend.primitives(rows), rows.backend.compute_dtype(rows.x.dtype)
    return primitives.normalise(rows, False, dtype), primitives.normalise(rows, True, dtype)


def _entropy(rows: Rows) -> Array:
    rows = align(rows)
    backend, xp = rows.backend, rows.backend.xp
    p, log_p = _distribution(rows)
    return 0 - xp.squeeze(backend.sum(p * xp.where(p == 0, 0.0, log_p), rows.axis), axis=rows.axis)


def _kl_divergence(p_rows: Rows, q_logits: Array) -> Array:
    backend, xp = p_rows.backend, p_rows.backend.xp
    p_logits, q_logits = backend.as_float(p_rows.x), backend.as_float(q_logits)
    p_dtype, q_dtype = backend.compute_dtype(p_logits.dtype), backend.compute_dtype(q_logits.dtype)
    if p_dtype != q_dtype:
        p_logits, q_logits = xp.astype(p_logits, xp.float64), xp.astype(q_logits, xp.float64)
    p_rows = align(p_rows._replace(x=p_logits))
    q_rows, axis = p_rows._replace(x=q_logits), p_rows.axis
    (p, log_p), (q, log_q) = _distribution(p_rows), _distribution(q_rows)

    # With r = log(q / p), each term q - p - p * r is at least 0, and the q - p sum to 0.
    p_dead, q_dead = log_p == -inf, log_q == -inf
    either_dead = p_dead | q_dead
    ratio = xp.where(either_dead, 0.0, log_q) - xp.where(either_dead, 0.0, log_p)
    near = ~either_dead & (xp.abs(ratio) < _NEAR)
    small = xp.where(near, ratio, 0.0)
    rough = backend.stop_gradient(small)
    if p.shape[axis]:
        fixed = [backend.stop_gradient(array) for array in (p, q)]
        small = _refined_ratio(p_rows, q_rows, fixed[0], fixed[1], rough, near) + (small - rough)
    terms = xp.where(near, p * _expm1_excess(p_rows, small), q - p - p * ratio)
    result = backend.sum(terms, axis)

    known = ~xp.isnan(result)
    result = xp.where(known & ~backend.any(~p_dead, axis), 0.0, result)
    result = xp.where(known & backend.any(q_dead & ~p_dead, axis), inf, result)
    return xp.squeeze(result, axis=axis)


def _refined_ratio(
    p_rows: Rows, q_rows: Rows, p: Array, q: Array, rough: Array, near: Array
) -> Array:
    """log(q / p) for the `near` entries, from the logits' exact differences; 0 elsewhere."""
    backend, axis, xp = p_rows.backend, p_rows.axis, p_rows.backend.xp
    p_logits, q_logits = (backend.stop_gradient(live_logits(rows)) for rows in (p_rows, q_rows))
    bound = backend.limits(p.dtype).largest / 8
    usable = near & (xp.abs(p_logits) < bound) & (xp.abs(q_logits) < bound)
    if p_rows.temperature is not None:
        cold, divisor = split_temperature(p_rows, p.dtype)
        usable = usable & ~cold
    a, b = xp.where(usable, q_logits, 0.0), xp.where(usable, -p_logits, 0.0)
    difference = a + b
    b_part = difference - a
    rounded_off = (a - (difference - b_part)) + (b - b_part)

    # Any one entry's difference takes out the constant between the rows, and does so exactly.
    def less_largest(values: Array) -> Array:
        largest = backend.max(xp.where(usable, values, -inf), axis)
        return xp.where(usable, values - xp.where(largest == -inf, 0.0, largest), 0.0)

    fine = less_largest(less_largest(difference) + rounded_off)
    if p_rows.temperature is not None:
        fine = fine / backend.stop_gradient(divisor)

    # What is left of that constant follows from p and q having the same total.
    held = xp.where(usable, p, 0.0)
    mass = backend.sum(held, axis)
    dominant = mass > 0.5
    surplus = backend.sum(xp.where(usable, p * xp.expm1(fine), 0.0), axis)
    outside = backend.sum(xp.where(usable, 0.0, p - q), axis)
    mass = xp.where(dominant, mass, 1.0)
    surplus, outside = xp.where(dominant, surplus, 0.0), xp.where(dominant, outside, 0.0)
    offset = xp.log1p(outside / mass) - xp.log1p(surplus / mass)
    return xp.where(usable & dominant, fine + offset, rough)


def _expm1_excess(rows: Rows, r: Array) -> Array:
    """`exp(r) - 1 - r` for |r| up to about `_NEAR`."""
    last = 9 if r.dtype == rows.backend.xp.float32 else 16
    series = r * (1 / math.factorial(last))
    for power in range(last - 1, 1, -1):
        series = r * (series + 1 / math.factorial(power))
    return r * series
