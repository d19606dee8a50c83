"""binary_cross_entropy and fit_temperature. Their maths is in `binary.py` and `calibration.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._core.alignment import one_axis
from .._definitions import binary, calibration
from .._definitions.probabilities import check_declaration, check_survey
from .arguments import (
    WEIGHTS,
    accept,
    as_operand,
    check_broadcast,
    reduction_of,
    refuse_mask,
    weights,
)
from .hints import ArrayLike, ArrayT, Reduction
from .losses import loss_options
from .planned import planned


@planned()
def binary_cross_entropy(
    logits: ArrayT | Sequence[Any],
    targets: ArrayLike,
    *,
    reduction: Reduction = "mean",
    sample_weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
) -> ArrayT:
    """Compute `-(y * log(sigmoid(x)) + (1 - y) * log(sigmoid(-x)))` for each entry.

    It keeps small losses and takes infinite logits. An entry with `sample_weight` 0 has loss 0 and
    gradient 0, whatever it holds.

    Args:
        logits: Raw scores, not probabilities.
        targets: Between 0 and 1, in the logits' shape. Integers and booleans work.
        reduction: `"mean"` divides the sum by the total `sample_weight`.
        sample_weight: Broadcasts to `logits`, and multiplies each entry's loss.
        pos_weight: Broadcasts to `logits`, and multiplies the term of the positive class.

    Returns:
        A scalar, or one loss an entry for `reduction="none"`; float32 for half precision.

    Examples:
        >>> lk.binary_cross_entropy([0.0, 40.0], [1, 1], reduction="none")
        array([6.93147181e-01, 4.24835426e-18])
    """
    backend, rows = accept("logits", logits, -1, 1.0, None)
    refuse_mask("logits", rows)
    x, mean = rows.x, reduction_of(reduction) == "mean"
    given = as_operand(backend, x, "targets", targets, WEIGHTS)
    if tuple(given.shape) != tuple(x.shape):
        raise ValueError(
            f"targets has shape {tuple(given.shape)}, but must have the logits' shape, "
            f"{tuple(x.shape)}"
        )
    factors = {
        "sample_weight": weights(backend, x, "sample_weight", sample_weight, mean),
        "pos_weight": weights(backend, x, "pos_weight", pos_weight, False),
    }
    for name, factor in factors.items():
        if factor is not None and not isinstance(factor, float):
            check_broadcast(name, factor.shape, x.shape)
    return backend.run(binary.binary_cross_entropy, rows, given, reduction, *factors.values())


def fit_temperature(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    sample_weight: ArrayLike | None = None,
    probabilities: bool | None = None,
) -> float:
    """Return the temperature that minimises the mean cross-entropy, to 1e-4 relatively.

    Fit it on held-out examples, then pass it as `temperature=`. It reads values back, so it cannot
    be traced.

    Args:
        logits: Raw scores. One an example, of shape `(n,)` or `(n, 1)`, is a binary classifier's.
        targets: Class indices, or booleans, of the batch shape.
        axis: The axis of the classes.
        ignore_index: The index that marks a row to ignore.
        sample_weight: One weight, or boolean, a row.
        probabilities: True if `logits` holds probabilities, and False if it does not. By default,
            rows that look like probabilities are refused.

    Raises:
        ValueError: If the minimum lies at 0 (no mistakes) or at infinity (no signal).

    Examples:
        >>> print(f"{lk.fit_temperature([[2.0, 0.0]] * 4, [0, 0, 0, 1]):.4f}")  # 2 / log(3)
        1.8205
    """
    backend, rows = accept("logits", logits, axis, 1.0, None)
    given = as_operand(backend, rows.x, "targets", targets, ("integer", "bool"))
    options = loss_options(backend, rows.x, "mean", ignore_index, None, sample_weight, 0.0, 0.0)
    check_declaration(probabilities)
    rows = rows.replace(axis=one_axis(rows.axis, rows.x.shape))
    if rows.x.ndim == 1 and tuple(given.shape) == tuple(rows.x.shape):
        rows = rows.map(lambda array: array[:, None], axis=1)
    outputs, is_binary = rows.x, rows.x.shape[rows.axis] == 1
    if is_binary:
        refuse_mask("logits", rows)
    if is_binary or probabilities:
        rows = rows.replace(x=backend.run(calibration.classifier_logits, rows, bool(probabilities)))
    labels, weight, *counts = backend.run(calibration.examples, rows, outputs, given, options)
    if float(counts[-1]) == 0:
        raise ValueError("no row counts: every target is ignored or has a sample_weight of 0")
    check_survey(probabilities, *map(float, counts))

    def excess_at(temperature: float, over: str) -> float:
        tempered = rows.replace(temperature=temperature)
        return float(backend.run(calibration.excess, tempered, labels, weight, over))

    return calibration.fit_temperature(excess_at)
