"""How well a classifier's confidence matches its accuracy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from logitkit import softmax

from .._api.arguments import ignored_index
from .._backends.numpy import NUMPY
from .._definitions.probabilities import as_logits, check_declaration, check_survey, survey
from ._common.host import (
    dtype_name,
    require_array,
    require_count,
    require_real,
    to_logits,
    to_numpy,
)
from ._common.report import plain, table
from ._common.tiles import blocks, one_a_row, read, slices


@dataclass(frozen=True)
class Bin:
    """The rows whose top class has a probability above `lower` and at most `upper`.

    Attributes:
        lower: The lower edge.
        upper: The upper edge.
        count: The number of rows.
        confidence: Their mean probability of the top class, or NaN if there is no row.
        accuracy: The share of them whose top class is the target, or NaN if there is no row.
    """

    lower: float
    upper: float
    count: int
    confidence: float
    accuracy: float


@dataclass(frozen=True, repr=False)
class Calibration:
    """What `calibration` found. It prints as a table.

    Attributes:
        ece: The expected calibration error: the mean over rows of their bin's
            `|accuracy - confidence|`.
        rows: The number of rows that are not ignored.
        confidence: Their mean probability of the top class.
        accuracy: The share of them whose top class is the target.
        bins: Every bin, empty ones too, from the least confident.
    """

    ece: float
    rows: int
    confidence: float
    accuracy: float
    bins: tuple[Bin, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return every field as plain data that is valid JSON, with NaN as the string "nan"."""
        return plain({**vars(self), "bins": list(map(vars, self.bins))})

    def __repr__(self) -> str:
        rows = [
            [f"({b.lower:.3g}, {b.upper:.3g}]", f"{b.count:,}", *_percents(b)]
            for b in self.bins
            if b.count
        ]
        header = ["bin", "rows", "confidence", "accuracy"]
        total = ["all", f"{self.rows:,}", *_percents(self)]
        return f"expected calibration error {self.ece:.2%}\n{table([header, *rows, total])}"


def _percents(rows: Bin | Calibration) -> list[str]:
    return [f"{rows.confidence:.1%}", f"{rows.accuracy:.1%}"]


def calibration(
    logits: Any,
    targets: Any,
    *,
    axis: int = -1,
    temperature: Any = 1.0,
    bins: int = 15,
    ignore_index: int = -100,
    probabilities: bool | None = None,
) -> Calibration:
    """Measure the expected calibration error (ECE) of the top class over equal-width bins.

    The work is done in float64 on the host, a block of rows at a time.

    Args:
        logits: From any library and device. The first of equal maxima is the top class. One
            logit an example, of shape `(n,)` or `(n, 1)`, is a binary classifier's.
        targets: One class index, or boolean, a row.
        axis: The axis of the classes.
        temperature: Divides the logits. A number, or one value a row.
        bins: How many bins divide the confidences from 0 to 1.
        ignore_index: The target that marks a row to leave out.
        probabilities: True if `logits` holds probabilities, and False if it does not. By default,
            rows that look like probabilities are refused.

    Returns:
        The error, and each bin's rows, confidence and accuracy.

    Examples:
        >>> import numpy as np
        >>> import logitkit as lk
        >>> logits = np.log([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.5, 0.5]])
        >>> round(lk.validate.calibration(logits, [0, 1, 1, -100]).ece, 4)
        0.3667
    """
    logits, targets = require_array(logits, "logits"), require_array(targets, "targets")
    require_real(logits, "logits")
    require_count(bins, "bins", 1)
    check_declaration(probabilities)
    ignore_index, axis = ignored_index(ignore_index), normalize_axis_index(axis, logits.ndim)
    if logits.ndim == targets.ndim == 1 and logits.shape == targets.shape:
        logits, axis = logits[:, None], 1
    shape = tuple(logits.shape)
    classes, batch = shape[axis], shape[:axis] + shape[axis + 1 :]
    if 0 in shape:
        raise ValueError("there is no row to measure: logits is empty")
    if classes == 1 and np.ma.is_masked(logits):
        raise TypeError("logits has masked entries; leave their rows out with ignore_index")
    labels = _read_targets(targets, shape, axis, ignore_index)
    temperatures = _read_temperature(temperature, batch, axis)

    edges = np.arange(bins + 1) / bins
    counts, confidences, hits = sums = np.zeros((3, bins))
    surveyed = np.zeros(4)
    for block in blocks(batch, classes):
        box = slices(block)
        kept = np.ravel(labels[box] != ignore_index)
        if not kept.any():
            continue
        rows: Any = read(logits, axis, block, range(classes))[kept]
        with np.errstate(all="ignore"):
            surveyed += np.array(survey(NUMPY, rows, 1, NUMPY.xp.asarray(True)))
            if probabilities:
                check_survey(True, *surveyed)
            rows = as_logits(NUMPY.xp, rows, 1, bool(probabilities))
        if (bad := ~(rows.max(axis=1) > -np.inf)).any():
            within = np.unravel_index(np.flatnonzero(kept)[bad.argmax()], tuple(map(len, block)))
            row = [span[i] for span, i in zip(block, within, strict=True)]
            raise ValueError(
                f"logits holds NaN or no live entry in row {row}; a target of {ignore_index}"
                " leaves it out"
            )
        confidence = softmax(rows, temperature=np.ravel(temperatures[box])[kept]).max(axis=1)
        right = rows.argmax(axis=1) == np.ravel(labels[box])[kept]
        places = edges[1:-1].searchsorted(confidence)
        sums += [np.bincount(places, weights, bins) for weights in (None, confidence, right)]
    check_survey(probabilities, *surveyed)

    total = int(counts.sum())
    with np.errstate(invalid="ignore"):
        columns = edges[:-1], edges[1:], counts.astype(int), confidences / counts, hits / counts
    return Calibration(
        ece=float(np.abs(hits - confidences).sum() / total),
        rows=total,
        confidence=float(confidences.sum() / total),
        accuracy=float(hits.sum() / total),
        bins=tuple(map(Bin, *(column.tolist() for column in columns))),
    )


def _read_targets(targets: Any, shape: tuple[int, ...], axis: int, ignored: int) -> NDArray[Any]:
    batch, classes = shape[:axis] + shape[axis + 1 :], max(shape[axis], 2)
    if tuple(targets.shape) not in (batch, shape if shape[axis] == 1 else batch):
        raise ValueError(
            f"targets has shape {tuple(targets.shape)}, but it must have one class index a row:"
            f" {batch}"
        )
    if not (name := dtype_name(targets.dtype)).startswith(("int", "uint", "bool")):
        raise TypeError(f"targets has dtype {name}, but it must hold integer class indices")
    if np.ma.is_masked(targets):
        raise TypeError(f"targets has masked entries; fill them with {ignored} to leave them out")
    labels = to_numpy(targets).reshape(batch)
    if (bad := (labels != ignored) & ((labels < 0) | (labels >= classes))).any():
        raise ValueError(
            f"targets is {labels[bad][0]} in row {np.argwhere(bad)[0].tolist()}, but it must be a"
            f" class index from 0 to {classes - 1}, or {ignored}"
        )
    if (labels == ignored).all():
        raise ValueError(f"there is no row to measure: every target is {ignored}")
    return labels


def _read_temperature(temperature: Any, batch: tuple[int, ...], axis: int) -> NDArray[Any]:
    temperature = require_array(temperature, "temperature")
    require_real(temperature, "temperature")
    values = to_logits(temperature)
    if (bad := ~np.isfinite(values) | (values < 0)).any():
        raise ValueError(f"temperature is {values[bad][0]}, but it must be finite and 0 or more")
    if values.size == 1:
        return np.broadcast_to(values.item(), batch)
    return one_a_row(values, "temperature", batch, axis)
