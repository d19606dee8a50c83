"""cross_entropy and log_prob: checking their arguments."""

from collections.abc import Sequence
from typing import Any, Literal

from . import _loss
from ._alignment import align, batch_shape, per_row
from ._arguments import REAL, accept, follower, integer, parameter
from ._backends.base import Backend
from ._loss import LossOptions
from ._types import Array, ArrayT, PerRow, Rows

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: ArrayT | Sequence[Any],
    targets: Array,
    *,
    axis: int = -1,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    class_weight: Array = None,
    sample_weight: PerRow = None,
    label_smoothing: PerRow = 0.0,
    z_loss: PerRow = 0.0,
    temperature: PerRow = 1.0,
    where: Array = None,
) -> ArrayT:
    """Compute the loss `-sum(targets * log_softmax(logits))` from raw logits.

    A row that is ignored, has `sample_weight` 0, an all-False `where` or an all-zero target has
    loss 0 and gradient 0, whatever its logits hold. A target on a dead class gives `+inf`.

    Args:
        logits: Raw scores, not probabilities.
        targets: Class indices of the batch shape, or probabilities of the logits' shape.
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
    rows = accept("logits", logits, axis, temperature, where)
    backend, x = rows.backend, rows.x
    targets = follower(backend, x, "targets", targets, ("integer", "float"))
    options = loss_options(
        backend, x, reduction, ignore_index, class_weight, sample_weight, label_smoothing, z_loss
    )
    return backend.run(_cross_entropy, rows, targets, options)


def log_prob(
    logits: ArrayT | Sequence[Any],
    indices: Array,
    axis: int = -1,
    *,
    temperature: PerRow = 1.0,
    where: Array = None,
) -> ArrayT:
    """Return the log-probability of one entry a row, without building the whole `log_softmax`.

    Args:
        logits: Raw scores, or the result of `filter_logits` to score a filtered draw.
        indices: One class index a row.
        axis: The axis of the classes.
        temperature: A number, or one value a row.
        where: Booleans that broadcast to `logits`. False removes a class.

    Examples:
        >>> lk.log_prob([[2.0, 1.0, 0.1]], [0])
        array([-0.41703002])
    """
    rows = accept("logits", logits, axis, temperature, where)
    indices = follower(rows.backend, rows.x, "indices", indices, ("integer",))
    return rows.backend.run(_log_prob, rows, indices)


def loss_options(
    backend: Backend,
    x: Array,
    reduction: str,
    ignore_index: int,
    class_weight: Array,
    sample_weight: PerRow,
    label_smoothing: PerRow,
    z_loss: PerRow,
) -> LossOptions:
    """Check the options of a loss. Those that change nothing become None, and cost nothing."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if class_weight is not None:
        class_weight = follower(backend, x, "class_weight", class_weight, (*REAL, "bool"))
    if sample_weight is not None:
        sample_weight = parameter(backend, x, "sample_weight", sample_weight, kinds=(*REAL, "bool"))
    label_smoothing = parameter(backend, x, "label_smoothing", label_smoothing, 1.0)
    z_loss = parameter(backend, x, "z_loss", z_loss)
    return LossOptions(
        reduction,
        integer("ignore_index", ignore_index, -(2**63), 2**63),
        class_weight,
        sample_weight,
        None if isinstance(label_smoothing, float) and label_smoothing == 0 else label_smoothing,
        None if isinstance(z_loss, float) and z_loss == 0 else z_loss,
    )


def _cross_entropy(rows: Rows, targets: Array, options: LossOptions) -> Array:
    rows = align(rows)
    backend, shape, axis = rows.backend, tuple(rows.x.shape), rows.axis
    floating = backend.kind(targets.dtype) == "float"
    if floating and tuple(targets.shape) == shape:
        if shape[axis] == 1:
            raise ValueError(
                f"targets are probabilities over a single class (logits shape {shape}), where the "
                "loss is always 0; use a binary cross-entropy, or logits for both classes"
            )
        return _loss.of_probabilities(rows, targets, options)
    if tuple(targets.shape) != shape[:axis] + shape[axis + 1 :] or floating:
        raise ValueError(_explain_targets(targets, floating, shape, axis))
    if options.plain and rows.where is None and rows.temperature is None:
        mean = options.reduction == "mean"
        loss = backend.primitives(rows).label_loss(rows, targets, options.ignore_index, mean)
        if loss is not None:
            return loss
    return _loss.of_labels(rows, targets, options)


def _explain_targets(targets: Array, floating: bool, shape: tuple[int, ...], axis: int) -> str:
    given = tuple(targets.shape)
    message = (
        f"targets has shape {given} and dtype {targets.dtype}, but logits of shape {shape} need "
        f"integer class indices of shape {batch_shape(shape, (axis,))} or floating probabilities "
        f"of shape {shape}"
    )
    fitting = [other for other in range(len(shape)) if batch_shape(shape, (other,)) == given]
    if fitting and not floating:
        message += f"; the targets fit axis={1 if 1 in fitting else fitting[0]}"
    return message


def _log_prob(rows: Rows, indices: Array) -> Array:
    rows = align(rows)
    backend, xp = rows.backend, rows.backend.xp
    indices = per_row("indices", indices, rows.x.shape, (rows.axis,))
    labels = _loss.checked_labels(rows, "indices", indices, None)
    scores = backend.primitives(rows).score(rows, labels, False, False)
    return xp.squeeze(scores.log_prob, axis=rows.axis)
