"""Bar charts of one row of logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from logitkit import filter_logits, softmax

from ..validate._common.host import require_array, require_real, to_logits
from ._chart import GREY, Chart, percent
from ._row import Labels, Row

_COLOURS_IN_CYCLE = 10


def probabilities(
    logits: Any,
    labels: Labels | None = None,
    *,
    temperature: float = 1.0,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probability of each class, with the percentage on its bar.

    Args:
        logits: One row, from any library and device.
        labels: One name a class, in order. By default the class indices.
        temperature: Divides the logits.
        top: A longer row shows this many of its top entries, and one bar for the rest.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Examples:
        >>> import logitkit as lk
        >>> ax = lk.plot.probabilities([2.5, 1.2, 0.3], ["cat", "dog", "fox"])
        >>> [text.get_text() for text in ax.texts]
        ['72.3%', '19.7%', '8.0%']
    """
    row = Row(logits, labels, top)
    heights = row.fold(softmax(row.logits, temperature=temperature))
    chart = Chart(row.names, ax)
    chart.write(chart.bars(heights, color=["C0"] * len(row.shown) + [GREY]), heights)
    return chart.finish()


def temperatures(
    logits: Any,
    labels: Labels | None = None,
    *,
    temperatures: Sequence[float] = (0.5, 1.0, 2.0),
    top: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probabilities of the same logits at several temperatures, side by side.

    Args:
        logits: One row, from any library and device.
        labels: One name a class, in order. By default the class indices.
        temperatures: Each gets one bar a class.
        top: A longer row shows this many of its top entries, and one bar for the rest.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Examples:
        >>> import logitkit as lk
        >>> ax = lk.plot.temperatures([2.0, 1.0, 0.1], temperatures=[0.5, 2])
        >>> [text.get_text() for text in ax.texts]
        ['86.4%', '11.7%', '1.9%', '50.2%', '30.4%', '19.4%']
    """
    row = Row(logits, labels, top)
    array = require_array(temperatures, "temperatures")
    require_real(array, "temperatures")
    if array.ndim != 1 or not array.shape[0]:
        raise ValueError(f"temperatures is {temperatures!r}, but it must list one or more numbers")
    values = to_logits(array).tolist()
    series = [row.fold(softmax(row.logits, temperature=value)) for value in values]
    chart = Chart(row.names, ax, len(series))
    for i, (value, heights) in enumerate(zip(values, series, strict=True)):
        repeats = len(series) > _COLOURS_IN_CYCLE
        colour = colormaps["viridis"](i / (len(series) - 1)) if repeats else f"C{i}"
        chart.write(chart.bars(heights, i, color=colour, label=f"T = {value:g}"), heights)
    return chart.finish(legend=True)


def filtered(
    logits: Any,
    labels: Labels | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw what a sampling filter keeps and cuts, the likeliest entry first.

    The bars are the probabilities after temperature and before the cut.

    Args:
        logits: One row, from any library and device.
        labels: One name a class, in order. By default the class indices.
        temperature: As in `filter_logits`.
        top_k: As in `filter_logits`.
        top_p: As in `filter_logits`.
        min_p: As in `filter_logits`.
        top: A longer row shows this many of its top entries, and one bar for the rest.
        ax: Where to draw. By default a new figure.

    Returns:
        The axes.

    Examples:
        >>> import logitkit as lk
        >>> ax = lk.plot.filtered([2.0, 2.5, 0.1, -1.0], top_p=0.9)
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['kept: 2 of 4, 93.0%', 'cut: 2 of 4, 7.0%']
    """
    row = Row(logits, labels, top, ranked=True)
    mass = softmax(row.logits, temperature=temperature)
    kept = np.isfinite(
        filter_logits(row.logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    )
    chart = Chart(row.names, ax)
    stacked = np.zeros(len(row.names))  # the bar for the rest can hold both kinds
    for name, members, colour in ("kept", kept, "C0"), ("cut", ~kept, GREY):
        heights = row.fold(mass * members)
        label = f"{name}: {members.sum():,} of {members.size:,}, {percent(heights.sum())}"
        bars = chart.bars(heights, base=stacked, color=colour, label=label)
        stacked = stacked + heights
    chart.write(bars, stacked)
    return chart.finish(legend=True)
