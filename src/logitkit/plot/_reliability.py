"""The reliability diagram."""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ..validate import calibration


def reliability(
    logits: Any,
    targets: Any,
    *,
    axis: int = -1,
    temperature: Any = 1.0,
    bins: int = 15,
    ignore_index: int = -100,
    probabilities: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each bin's accuracy, its gap to the bin's confidence, and its share of the rows.

    Args:
        logits: As in `validate.calibration`.
        targets: One class index, or boolean, a row.
        axis: The axis of the classes.
        temperature: Divides the logits.
        bins: How many bins divide the confidences from 0 to 1.
        ignore_index: The target that marks a row to leave out.
        probabilities: As in `validate.calibration`.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Examples:
        >>> import logitkit as lk
        >>> ax = lk.plot.reliability([[2.0, 0.0], [0.0, 1.0], [3.0, 0.0]], [0, 0, 0])
        >>> ax.get_legend().get_title().get_text()
        'ECE 29.9%, 3 rows'
    """
    found = calibration(
        logits,
        targets,
        axis=axis,
        temperature=temperature,
        bins=bins,
        ignore_index=ignore_index,
        probabilities=probabilities,
    )
    lower, count, confidence, accuracy = np.array(
        [(b.lower, b.count, b.confidence, b.accuracy) for b in found.bins if b.count]
    ).T
    if ax is None:
        _, ax = pyplot.subplots(figsize=(4.8, 5.2), layout="constrained")
    centres, width = lower + 0.5 / bins, 1 / bins
    handles = [
        ax.bar(centres, accuracy, width, color="C0", edgecolor="white", label="accuracy"),
        ax.bar(
            centres,
            confidence - accuracy,
            width,
            accuracy,
            fill=False,  # where the gap lies over a bar, a fill would mix a third colour
            edgecolor="C1",
            hatch="///",
            label="gap to confidence",
        ),
        *ax.plot([0, 1], [0, 1], "--", color="0.4", linewidth=1, label="calibrated"),
        # Each bin's share of the rows shows whether its gap is just noise.
        *ax.plot(
            centres, count / found.rows, "ko", mec="white", clip_on=False, label="share of rows"
        ),
    ]
    legend = ax.legend(
        handles=handles,
        title=f"ECE {found.ece:.1%}, {found.rows:,} row{'s' * (found.rows > 1)}",
        loc="upper center",
        ncols=2,
        fontsize=9,
        frameon=False,
        borderaxespad=0,
        columnspacing=1.2,
    )
    # Any bar could reach 100%, so the legend gets an empty strip above that.
    strip = min(legend.get_window_extent().height / ax.bbox.height + 0.02, 0.6)
    ax.set(xlim=(0, 1), ylim=(0, 1 / (1 - strip)), xlabel="confidence", ylabel="accuracy")
    for scale in ax.xaxis, ax.yaxis:
        scale.set_ticks(np.linspace(0, 1, 6))
        scale.set_major_formatter(PercentFormatter(xmax=1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines["left"].set_bounds(0, 1)
    return ax
