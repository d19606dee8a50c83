"""Losses and scores. Their maths is in `_definitions/losses.py` and `score.py`."""

from collections.abc import Sequence
from typing import Any

from .._backends.generic import GenericBackend
from .._core.alignment import batch_shape, one_axis
from .._core.types import Array, Shape
from .._definitions import losses, pick
from .._definitions.loss_weights import LossOptions
from .arguments import (
    WEIGHTS,
    accept,
    as_labels,
    as_operand,
    ignored_index,
    parameter,
    reduction_of,
    weights,
)
from .hints import ArrayLike, ArrayT, Reduction
from .planned import planned


@planned(labels="targets")
def cross_entropy(
    logits: ArrayT | Sequence[Any],
    targets: ArrayLike,
    *,
    axis: int = -1,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    class_weight: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> ArrayT:
    """Compute the loss `-sum(targets * log_softmax(logits))` from raw logits.

    A row that is ignored, has `sample_weight` 0, an all-False `where` or an all-zero target has
    loss 0 and gradient 0, whatever its logits hold. A target on a dead class gives `+inf`.

    Args:
        logits: Raw scores, not probabilities.
        targets: Class indices of the batch shape, or probabilities or one-hot rows of the logits'
            shape.
        axis: The axis of the classes.
        reduction: `"mean"` divides the sum by the total weight of the rows that count.
        ignore_index: The index that marks a row to ignore.
        class_weight: One weight a class.
        sample_weight: One weight, or boolean, a row.
        label_smoothing: The share of each target to spread over the live classes.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each row.
        temperature: A number, or one value a row.
        where: Booleans that broadcast to `logits`. False removes a class.

    Returns:
        A scalar, or one loss a row for `reduction="none"`; float32 for half precision.

    Examples:
        >>> print(f"{lk.cross_entropy([[2.5, 1.2, 0.3], [-1.0, 3.0, 0.5]], [0, 1]):.4f}")
        0.2101
    """
    backend, rows = accept("logits", logits, axis, temperature, where)
    x = rows.x
    given = as_operand(backend, x, "targets", targets, WEIGHTS)
    if given.ndim < x.ndim and backend.dtypes.kind(given.dtype) == "bool":
        given = as_labels(backend, x, "targets", given)
    _check_targets(backend, given, tuple(x.shape), one_axis(rows.axis, x.shape))
    options = loss_options(
        backend, x, reduction, ignore_index, class_weight, sample_weight, label_smoothing, z_loss
    )
    return backend.run(losses.cross_entropy, rows, given, options)


@planned(labels="indices", tokens="indices")
def log_prob(
    logits: ArrayT | Sequence[Any],
    indices: ArrayLike,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    ignore_index: int = -100,
) -> ArrayT:
    """Return the log-probabilities of chosen entries, without building the whole `log_softmax`.

    Args:
        logits: Raw scores, or the result of `filter_logits` to score a filtered draw.
        indices: One class index a row, in the batch shape. With the logits' rank they name any
            number of entries a row, as in `take_along_axis`, and the result has their shape.
        axis: The axis of the classes.
        temperature: A number, or one value a row.
        where: Booleans that broadcast to `logits`. False removes a class.
        ignore_index: This index scores 0 and passes no gradient.

    Examples:
        >>> lk.log_prob([[2.0, 1.0, 0.1]], [0])
        array([-0.41703002])
        >>> lk.log_prob([[2.0, 1.0, 0.1]], [[2, 0, -100]])
        array([[-2.31703002, -0.41703002,  0.        ]])
    """
    backend, rows = accept("logits", logits, axis, temperature, where)
    given = as_labels(backend, rows.x, "indices", indices)
    return backend.run(pick.log_prob, rows, given, ignored_index(ignore_index))


def _check_targets(backend: GenericBackend, targets: Array, shape: Shape, axis: int) -> None:
    given, batch = tuple(targets.shape), batch_shape(shape, (axis,))
    floating = backend.dtypes.kind(targets.dtype) == "float"
    if given == shape and shape[axis] == 1:
        raise ValueError(
            f"targets are probabilities over a single class (logits shape {shape}), where the "
            "loss is always 0; use binary_cross_entropy, or logits for both classes"
        )
    if given == shape or (given == batch and not floating):
        return
    message = (
        f"targets has shape {given} and dtype {targets.dtype}, but logits of shape {shape} need "
        f"integer class indices of shape {batch} or probabilities of shape {shape}"
    )
    fitting = [other for other in range(len(shape)) if batch_shape(shape, (other,)) == given]
    if fitting and not floating:
        message += f"; the targets fit axis={1 if 1 in fitting else fitting[0]}"
    raise ValueError(message)


def loss_options(
    backend: GenericBackend,
    x: Array,
    reduction: str,
    ignore_index: int,
    class_weight: Any,
    sample_weight: Any,
    label_smoothing: Any,
    z_loss: Any,
) -> LossOptions:
    mean = reduction_of(reduction) == "mean"
    if class_weight is not None:
        class_weight = as_operand(backend, x, "class_weight", class_weight, WEIGHTS, mean)
    label_smoothing = parameter(backend, x, "label_smoothing", label_smoothing, most=1.0)
    z_loss = parameter(backend, x, "z_loss", z_loss)
    return LossOptions(
        reduction,
        ignored_index(ignore_index),
        class_weight,
        weights(backend, x, "sample_weight", sample_weight, mean),
        None if isinstance(label_smoothing, float) and label_smoothing == 0 else label_smoothing,
        None if isinstance(z_loss, float) and z_loss == 0 else z_loss,
    )
