"""Binary cross-entropy. With y the target, c its `pos_weight` and w its `sample_weight`,

    loss = w ((1 - y) softplus(x) + c y softplus(-x)),  softplus(x) = max(x, 0) + log1p(exp(-|x|))

An entry with no weight has no loss, whatever it holds. A target outside 0 to 1 gives NaN.
"""

from __future__ import annotations

import math

from .._core.alignment import align_operand, with_full_rank
from .._core.call import apply_whole
from .._core.dtypes import as_array, as_float, cast
from .._core.errors import known_finite, may_hold, nan_where, reject, within
from .._core.operation import FLAG, LIKE_X, PER_ROW, Operand, Operation, Range, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names, PerRow
from .loss_weights import kept_above_zero, total_weight
from .score import TARGETS, mul_no_nan
from .shift import live_logits

_WEIGHT = Operand("entry", "real", Range())


def binary_cross_entropy(
    rows: Rows,
    targets: Array,
    reduction: str,
    sample_weight: PerRow | None,
    pos_weight: PerRow | None,
) -> Array:
    backend, xp = rows.backend, rows.backend.xp
    if rows.x.ndim == 0:  # An operation needs an axis.
        one = rows.replace(x=xp.reshape(rows.x, (1,))), xp.reshape(targets, (1,))
        return xp.reshape(binary_cross_entropy(*one, reduction, sample_weight, pos_weight), ())
    axis = max([0] + [at for at, size in enumerate(rows.x.shape) if size != 1])
    rows = rows.replace(x=as_float(backend, rows.x), axis=axis)
    if reduction == "mean":
        sample_weight = kept_above_zero(rows, sample_weight)
    sample_weight = align_operand(rows, "sample_weight", sample_weight, _WEIGHT)
    pos_weight = align_operand(rows, "pos_weight", pos_weight, _WEIGHT)
    operands = {"targets": targets, "sample_weight": sample_weight, "pos_weight": pos_weight}
    if reduction == "none":
        result = backend.apply(BINARY_LOSS, rows, **operands)["output"]
    else:
        mean = reduction == "mean" or None
        result = apply_whole(BINARY_TOTAL, rows, "loss", {**operands, "mean": mean})

    def outside() -> Array:
        y = cast(backend, targets, result.dtype)
        bad = ~((y >= 0) & (y <= 1))
        return bad if sample_weight is None else bad & (as_array(rows, sample_weight, y.dtype) != 0)

    if not backend.is_concrete_on_cpu(result):
        backend.defer(outside)
    elif not known_finite(backend, result):
        reject(rows, outside(), "targets", targets, "between 0 and 1", "entry")
    return result


def _terms(
    rows: Rows, targets: Array, pos_weight: PerRow | None, sample_weight: PerRow | None
) -> tuple[Array, Array, Array]:
    """x, 1 - y and c y. An entry with no weight becomes x = -inf and y = 0, whose loss is 0."""
    backend, xp, x = rows.backend, rows.backend.xp, live_logits(rows)
    y = cast(backend, targets, x.dtype)
    if sample_weight is not None:
        hidden = as_array(rows, sample_weight, x.dtype) == 0
        if may_hold(backend, hidden):
            if backend.differentiating(sample_weight):  # Its gradient is the loss, if finite.
                hidden = hidden & ~_is_ordinary(rows, y)
            x, y = xp.where(hidden, -math.inf, x), xp.where(hidden, 0.0, y)
    if not within(backend, y, 0, 1):
        y = nan_where(backend, (y < 0) | (y > 1), y)
    return x, 1 - y, y if pos_weight is None else y * pos_weight


def _is_ordinary(rows: Rows, targets: Array) -> Array:
    y = cast(rows.backend, targets, rows.backend.dtypes.compute(rows.x.dtype))
    return rows.backend.xp.isfinite(rows.x) & (y >= 0) & (y <= 1)


def binary_loss(
    rows: Rows,
    want: Names,
    *,
    targets: Array,
    pos_weight: PerRow | None = None,
    sample_weight: PerRow | None = None,
) -> Arrays:
    """`output` is each entry's loss, and `row_loss` their sum."""
    backend, xp = rows.backend, rows.backend.xp
    x, negative, positive = _terms(rows, targets, pos_weight, sample_weight)
    plain = not backend.differentiating(x, positive, sample_weight) and known_finite(backend, x)
    if plain:
        zero = backend.scalar(0.0, x.dtype, x)
        linear, below = xp.maximum(x, zero), xp.minimum(x, zero)
        tail = xp.log1p(xp.exp(below - linear))
        linear *= negative
        below *= positive
        linear -= below
    else:
        size = xp.where(x > 0, x, -x)  # Unlike abs, it has a slope at 0.
        linear = mul_no_nan(backend, xp.where(x > 0, negative, positive), size)
        tail = xp.log1p(xp.exp(-size))
    losses = linear + (tail if pos_weight is None else tail * (negative + positive))
    if sample_weight is not None:
        weight = as_array(rows, sample_weight, x.dtype)
        losses = weight * losses if plain else mul_no_nan(backend, weight, losses)
    if "row_loss" not in want:
        return {"output": losses}
    return {"output": losses, "row_loss": backend.reduce.sum(losses, rows.axis)}


def binary_loss_grad(
    rows: Rows,
    want: Names,
    *,
    targets: Array,
    pos_weight: PerRow | None = None,
    sample_weight: PerRow | None = None,
    grad_output: Array | None = None,
    grad_row_loss: Array | None = None,
) -> Arrays:
    """w ((1 - y) sigmoid(x) - c y sigmoid(-x)). An infinite logit gets no gradient."""
    backend, xp = rows.backend, rows.backend.xp
    x, negative, positive = _terms(rows, targets, pos_weight, sample_weight)
    given = [g for g in (grad_output, grad_row_loss) if g is not None]
    g, odds = sum(given[1:], given[0]), xp.exp(x)
    gradient = negative / (1 + 1 / odds) - positive / (1 + odds)
    gradient = gradient * (g if sample_weight is None else sample_weight * g)
    finite = known_finite(backend, x)
    return {"grad_x": gradient if finite else xp.where(xp.isinf(x), 0.0, gradient)}


def binary_total(
    rows: Rows,
    want: Names,
    *,
    targets: Array,
    pos_weight: PerRow | None = None,
    sample_weight: PerRow | None = None,
    mean: bool | None = None,
) -> Arrays:
    """The sum or mean of `binary_loss`. A mean divides the weights, as a sum could overflow."""
    backend, dtype, results = rows.backend, rows.backend.dtypes.compute(rows.x.dtype), {}
    if mean:
        weight = as_array(rows, 1.0 if sample_weight is None else sample_weight, dtype)
        total = total_weight(rows, weight, _entries_weighed(rows, targets, sample_weight))
        sample_weight, results = weight / total, {"factor": as_array(rows, 1 / total, dtype)}
        sample_weight = with_full_rank(sample_weight, "entry", rows.x.ndim, rows.axis)
    operands = {"targets": targets, "pos_weight": pos_weight, "sample_weight": sample_weight}
    losses = backend.apply(BINARY_LOSS, rows, ("row_loss",), **operands)["row_loss"]
    return {**results, "loss": backend.reduce.total(losses)}


def _entries_weighed(rows: Rows, targets: Array, weight: PerRow | None) -> Array:
    """How many entries each weight counts for in the total. A hidden entry with no finite loss
    counts for none, so that it adds nothing to the weight's gradient.
    """
    backend, xp, dtype = rows.backend, rows.backend.xp, rows.backend.dtypes.compute(rows.x.dtype)
    if weight is None or isinstance(weight, float):
        return backend.scalar(1.0, dtype, rows.x) * math.prod(rows.x.shape)
    if not backend.differentiating(weight):
        repeats = math.prod(rows.x.shape) / max(math.prod(weight.shape), 1)
        return backend.scalar(1.0, dtype, rows.x) * repeats
    every = xp.ones_like(rows.x, dtype=xp.bool)
    shown = backend.if_differentiated(
        weight, lambda: (weight != 0) | _is_ordinary(rows, targets), every
    )
    return xp.astype(shown, dtype)


def binary_total_grad(
    rows: Rows,
    want: Names,
    *,
    targets: Array,
    grad_loss: Array,
    pos_weight: PerRow | None = None,
    sample_weight: PerRow | None = None,
    factor: Array | None = None,
) -> Arrays:
    weights = {"pos_weight": pos_weight, "sample_weight": sample_weight}
    g = grad_loss if factor is None else grad_loss * factor
    return binary_loss_grad(
        rows, want, targets=targets, grad_row_loss=g, grad_output=None, **weights
    )


_OPERANDS = {"targets": TARGETS, "pos_weight": _WEIGHT, "sample_weight": _WEIGHT}
BINARY_LOSS = Operation(
    "binary_loss",
    binary_loss,
    {"output": Result("x"), "row_loss": PER_ROW},
    operands=_OPERANDS,
    gradients=[Operation("binary_loss_grad", binary_loss_grad, {"grad_x": LIKE_X})],
)
BINARY_TOTAL = Operation(
    "binary_total",
    binary_total,
    {"loss": Result(None), "factor": Result(None, saved_for="any", only_with=("mean",))},
    operands={**_OPERANDS, "mean": FLAG},
    gradients=[
        Operation("binary_total_grad", binary_total_grad, {"grad_x": LIKE_X}, rowwise=False)
    ],
    rowwise=False,
)
