"""Binary cross-entropy. With y the target, c its class weight and w the entry's weight,

    loss = w ((1 - y) softplus(x) + c y softplus(-x)),  softplus(x) = max(x, 0) + log1p(exp(-|x|))

An entry with no weight has no loss, whatever it holds. A target outside 0 to 1 gives NaN.
"""

from __future__ import annotations

import math

from .._core.alignment import as_array, as_float, cast, limits, within
from .._core.errors import known_finite, may_hold, nan_where, reject
from .._core.operation import LIKE_X, PER_ROW, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names, PerRow
from .losses import kept_above_zero, mean_scale
from .score import mul_no_nan
from .shift import live_logits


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
    # With the axis past the last, an error names an entry as its row.
    entries = rows.replace(x=as_float(backend, rows.x), axis=rows.x.ndim)
    x, dtype = entries.x, backend.dtypes.compute(entries.x.dtype)
    targets = targets if targets.dtype == x.dtype else cast(backend, targets, dtype)
    if reduction == "mean":
        sample_weight = kept_above_zero(entries, sample_weight)
    weights = _checked(entries, "sample_weight", sample_weight)
    if weights is not None and reduction == "mean":
        repeats = backend.scalar(math.prod(x.shape) / max(math.prod(weights.shape), 1), dtype, x)
        weights = as_array(entries, mean_scale(entries, weights, repeats), dtype)

    axis = max([0] + [at for at, size in enumerate(x.shape) if size != 1])
    name = "output" if reduction == "none" else "row_loss"
    operands = {"weights": weights, "class_weight": _checked(entries, "pos_weight", pos_weight)}
    found = backend.apply(
        BINARY_LOSS, entries.replace(axis=axis), (name,), targets=targets, **operands
    )
    result = found[name] if reduction == "none" else backend.reduce.total(found[name])

    def outside() -> Array:
        bad = ~((targets >= 0) & (targets <= 1))
        return bad if weights is None else bad & (weights != 0)

    if not backend.is_concrete_on_cpu(result):
        backend.defer(outside)
    elif not known_finite(backend, result):
        reject(entries, outside(), "targets", targets, "between 0 and 1")
    unweighted_mean = reduction == "mean" and weights is None
    return result / max(math.prod(x.shape), 1) if unweighted_mean else result


def _checked(entries: Rows, name: str, given: PerRow | None) -> Array | None:
    """Weights in the logits' rank and compute dtype."""
    if given is None:
        return None
    backend, dtype = entries.backend, entries.backend.dtypes.compute(entries.x.dtype)
    values, most = as_array(entries, given, dtype), limits(backend, dtype).largest
    values = values[(None,) * (entries.x.ndim - values.ndim) + (...,)]
    if within(backend, values, 0, most):
        return values
    bad, right = ~((values >= 0) & (values <= most)), f"finite and at least 0 in {dtype}"
    return nan_where(backend, reject(entries, bad, name, values, right), values)


def _terms(
    rows: Rows, targets: Array, class_weight: Array | None, weights: Array | None
) -> tuple[Array, Array, Array]:
    """x, 1 - y and c y."""
    backend, xp, x = rows.backend, rows.backend.xp, live_logits(rows)
    y = cast(backend, targets, x.dtype)
    if weights is not None and may_hold(backend, weights == 0):
        x, y = xp.where(weights == 0, -math.inf, x), xp.where(weights == 0, 0.0, y)
    if not within(backend, y, 0, 1):
        y = nan_where(backend, (y < 0) | (y > 1), y)
    return x, 1 - y, y if class_weight is None else y * class_weight


def binary_loss(
    rows: Rows,
    want: Names,
    *,
    targets: Array,
    class_weight: Array | None = None,
    weights: Array | None = None,
) -> Arrays:
    """`output` is each entry's loss, and `row_loss` their sum."""
    backend, xp = rows.backend, rows.backend.xp
    x, negative, positive = _terms(rows, targets, class_weight, weights)
    plain = not backend.differentiating(x, positive, weights) and known_finite(backend, x)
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
    losses = linear + (tail if class_weight is None else tail * (negative + positive))
    if weights is not None:
        losses = weights * losses if plain else mul_no_nan(backend, weights, losses)
    if "row_loss" not in want:
        return {"output": losses}
    return {"output": losses, "row_loss": backend.reduce.sum(losses, rows.axis)}


def binary_loss_grad(
    rows: Rows,
    want: Names,
    *,
    targets: Array,
    class_weight: Array | None = None,
    weights: Array | None = None,
    grad_output: Array | None = None,
    grad_row_loss: Array | None = None,
) -> Arrays:
    """w ((1 - y) sigmoid(x) - c y sigmoid(-x)). An infinite logit has none."""
    backend, xp = rows.backend, rows.backend.xp
    x, negative, positive = _terms(rows, targets, class_weight, weights)
    given = [g for g in (grad_output, grad_row_loss) if g is not None]
    g, odds = sum(given[1:], given[0]), xp.exp(x)
    gradient = negative / (1 + 1 / odds) - positive / (1 + odds)
    gradient = gradient * (g if weights is None else weights * g)
    finite = known_finite(backend, x)
    return {"grad_x": gradient if finite else xp.where(xp.isinf(x), 0.0, gradient)}


BINARY_LOSS = Operation(
    "binary_loss",
    binary_loss,
    {"output": Result("x"), "row_loss": PER_ROW},
    gradients=[Operation("binary_loss_grad", binary_loss_grad, {"grad_x": LIKE_X})],
)
