"""A loss's options, and the weight that they give each term of each row."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from .._core.alignment import align_operand
from .._core.dtypes import as_array, limits
from .._core.errors import may_hold, nan_where, number, within
from .._core.operation import FRACTION, SETTING, Operand, Range
from .._core.protocols import Rows
from .._core.ranges import in_range
from .._core.types import Array, Operands, PerRow
from .labels import as_indices

LEAST_TOTAL = 2.0**26
"""A mean's total weight is at least this times the smallest normal number, so that no weight that
matters is rounded."""

OPTIONS = {
    "class_weight": Operand("class", "real", Range()),
    "sample_weight": SETTING,
    "label_smoothing": FRACTION,
    "z_loss": SETTING,
}


class LossOptions(NamedTuple):
    """An option that changes nothing is None, and costs nothing."""

    reduction: str
    ignore_index: int
    class_weight: Array | None
    sample_weight: PerRow | None
    label_smoothing: PerRow | None
    z_loss: PerRow | None


class Weights(NamedTuple):
    """What multiplies each term of a row's loss. None is 1 for the first, and 0 for the others."""

    of_target: PerRow | None
    of_mean: PerRow | None
    of_square: PerRow | None


class Totals(NamedTuple):
    """What a mean divides by. None for the other reductions."""

    of_loss: PerRow | None = None
    of_z_loss: PerRow | None = None


def option_operands(rows: Rows, options: LossOptions) -> Operands:
    """The options that are given, lined up with the rows."""
    operands = {}
    for name, value in zip(OPTIONS, tuple(options)[2:], strict=True):
        if value is not None:
            if options.reduction == "mean" and name in ("class_weight", "sample_weight"):
                value = kept_above_zero(rows, value)
            operands[name] = align_operand(rows, name, value, OPTIONS[name])
    return operands


def align_options(rows: Rows, options: LossOptions) -> LossOptions:
    """The same for use outside an operation: in the compute dtype, and NaN where they are bad."""
    given, quiet = option_operands(rows, options), rows.replace(raises=False)
    for name, value in given.items():
        if not isinstance(value, float):
            given[name] = in_range(quiet, name, value, OPTIONS[name])
    return LossOptions(options.reduction, options.ignore_index, *[given.get(n) for n in OPTIONS])


def kept_above_zero(rows: Rows, weights: Any) -> Any:
    """Rounded to 0 in float32, a mean's small weights would remove their rows."""
    backend, xp = rows.backend, rows.backend.xp
    if weights is None or isinstance(weights, float) or weights.dtype != xp.float64:
        return weights
    if backend.dtypes.compute(rows.x.dtype) == xp.float64:
        return weights
    tiny = limits(backend, rows.x.dtype).tiny
    return xp.where((weights > 0) & (weights < tiny), tiny, weights)


def active_rows(
    rows: Rows, options: LossOptions, unweighted: Callable[[], Array] | None = None
) -> Array | None:
    """The rows that have a weight and an unmasked class, or None if all are known to.

    The gradient of a sample weight is its row's loss, even if the weight is 0. So if that gradient
    is needed, such a row stays active, provided that its `unweighted` loss is finite.
    """
    backend, weight, active = rows.backend, options.sample_weight, None
    if weight is not None and not (isinstance(weight, float) and weight > 0):
        weight = as_array(rows, weight, backend.dtypes.compute(rows.x.dtype))
        active = weighed = weight != 0
        if unweighted is not None and may_hold(backend, ~weighed):
            finite = backend.xp.isfinite
            active = backend.if_differentiated(
                weight, lambda: weighed | finite(unweighted()), active
            )
    if rows.where is not None:
        active = both(active, backend.reduce.any(rows.where, rows.axis))
    return active if active is not None and may_hold(backend, ~active) else None


def both(first: Array | None, second: Array) -> Array:
    return second if first is None else first & second


def weight_of_class(rows: Rows, labels: Array, class_weight: Array | None) -> Array | None:
    if class_weight is None:
        return None
    backend, xp, (labels, outside) = rows.backend, rows.backend.xp, as_indices(rows, labels)
    return backend.reduce.lookup(xp.reshape(class_weight, (-1,)), xp.where(outside, 0, labels))


def label_weights(rows: Rows, labels: Array, active: Array | None, options: LossOptions) -> Weights:
    """`active` is needed only for a mean."""
    of_class = weight_of_class(rows, labels, options.class_weight)
    return term_weights(options, of_class, totals(rows, options, active, of_class))


def term_weights(options: LossOptions, of_class: Array | None, divisors: Totals) -> Weights:
    """Dividing the weights by their total, before any loss is multiplied, keeps them in range."""
    smoothing, z_loss = options.label_smoothing, options.z_loss

    def product(total: PerRow | None, *factors: PerRow | None) -> PerRow | None:
        scale = options.sample_weight
        if total is not None:
            scale = (1.0 if scale is None else scale) / total
        found = None
        for factor in (*factors, scale):
            found = found if factor is None else factor if found is None else found * factor
        return found

    return Weights(
        product(divisors.of_loss, None if smoothing is None else 1 - smoothing, of_class),
        None if smoothing is None else product(divisors.of_loss, smoothing),
        None if z_loss is None else product(divisors.of_z_loss, z_loss),
    )


def totals(rows: Rows, options: LossOptions, active: Array | None, of_row: Array | None) -> Totals:
    """`of_row` is each row's class weight. The z-loss has none, so its total leaves them out."""
    if options.reduction != "mean" or active is None:
        return Totals()
    xp, weight, of_count = rows.backend.xp, options.sample_weight, None
    if of_row is None or options.z_loss is not None:
        count = xp.astype(active, rows.backend.dtypes.compute(rows.x.dtype))
        of_count = total_weight(rows, weight, count)
    if of_row is None:
        return Totals(of_count, of_count)
    return Totals(total_weight(rows, weight, xp.where(active, of_row, 0.0)), of_count)


def mean_scale(rows: Rows, sample_weight: PerRow | None, row_weight: Array) -> PerRow:
    """Each sample weight over the total weight."""
    total = total_weight(rows, sample_weight, row_weight)
    return (1.0 if sample_weight is None else sample_weight) / total


def total_weight(rows: Rows, sample_weight: PerRow | None, row_weight: Array) -> PerRow:
    """sum(sample_weight * row_weight). In place of 0 it is infinite, so that the mean is 0."""
    backend, xp = rows.backend, rows.backend.xp
    tiny = limits(backend, row_weight.dtype).tiny
    each = row_weight if sample_weight is None else row_weight * sample_weight
    if backend.is_concrete_on_cpu(each):
        total = backend.reduce.total(each)
        if within(backend, total, LEAST_TOTAL * tiny, 1 / tiny):
            return total if backend.differentiating(total) else number(total)
    # A bad weight is NaN. Kept out of the total, it spoils the gradient of its row alone.
    row_weight = xp.where(xp.isnan(row_weight), 0.0, row_weight)
    positive = row_weight > 0
    if sample_weight is not None:
        weight = as_array(rows, sample_weight, row_weight.dtype)
        positive, row_weight = (
            positive & (weight > 0),
            row_weight * xp.where(weight >= 0, weight, 0.0),
        )
    total = backend.reduce.total(xp.where(positive & (row_weight < tiny), tiny, row_weight))
    bad = (total > 0) & ~((total >= LEAST_TOTAL * tiny) & (total <= 1 / tiny))
    if rows.raises and not backend.is_concrete_on_cpu(bad):
        backend.defer(lambda: bad)
    elif rows.raises and bad:
        raise ValueError(
            "the total of sample_weight and class_weight is too "
            f"{'large' if total > 1 else 'small'} for a mean in {total.dtype}; scale them towards 1"
        )
    return nan_where(backend, bad, xp.where(total > 0, total, inf))
