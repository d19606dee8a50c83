"""Bar charts of one row of logits. They need matplotlib, which the extra `plot` installs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import logitkit as lk

from .validate._host import Floats, as_array, require_real, to_logits

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import PercentFormatter
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "logitkit.plot needs matplotlib: pip install matplotlib", name=error.name
    ) from error

__all__ = ["filtered", "probabilities", "temperatures"]

_GREY = "0.72"
_POINTS_A_CHARACTER = 0.62  # of the font size, on average


def probabilities(
    logits: Any,
    labels: Sequence[Any] | None = None,
    *,
    temperature: float = 1.0,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probability of each class, with the percentage on its bar.

    Args:
        logits: One row, from any library and device.
        labels: One name a class, drawn as typed. By default the class indices.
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
    row = _Row(logits, labels, top)
    heights = row.fold(lk.softmax(row.logits, temperature=temperature))
    ax = row.prepare(ax)
    colours = ["C0"] * len(row.shown) + [_GREY]
    _write_percentages(ax, ax.bar(row.places, heights, color=colours), heights, len(heights))
    return _finish(ax)


def temperatures(
    logits: Any,
    labels: Sequence[Any] | None = None,
    *,
    temperatures: Sequence[float] = (0.5, 1.0, 2.0),
    top: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probabilities of the same logits at several temperatures, side by side.

    Args:
        logits: One row, from any library and device.
        labels: One name a class, drawn as typed. By default the class indices.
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
    row = _Row(logits, labels, top)
    values = to_logits(as_array(temperatures))
    if values.ndim != 1 or not values.size:
        raise ValueError(f"temperatures is {temperatures!r}, but it must list one or more numbers")
    series = [row.fold(lk.softmax(row.logits, temperature=value)) for value in values.tolist()]
    ax = row.prepare(ax)
    width = 0.84 / len(series)
    for i, (value, heights) in enumerate(zip(values, series, strict=True)):
        places = row.places + (i - (len(series) - 1) / 2) * width
        bars = ax.bar(places, heights, width, label=f"T = {value:g}")
        _write_percentages(ax, bars, heights, len(heights) / width)
    return _finish(ax, legend_entries=len(series))


def filtered(
    logits: Any,
    labels: Sequence[Any] | None = None,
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
        labels: One name a class, drawn as typed. By default the class indices.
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
    row = _Row(logits, labels, top, ranked=True)
    mass = lk.softmax(row.logits, temperature=temperature)
    kept = np.isfinite(
        lk.filter_logits(row.logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    )
    ax = row.prepare(ax)
    stacked = np.zeros(len(row.places))  # the bar for the rest can hold both kinds
    for name, members, colour in ("kept", kept, "C0"), ("cut", ~kept, _GREY):
        heights = row.fold(mass * members)
        label = f"{name}: {members.sum():,} of {members.size:,}, {_percent(heights.sum())}"
        bars = ax.bar(row.places, heights, bottom=stacked, color=colour, label=label)
        stacked = stacked + heights
    for bar in bars:
        bar.sticky_edges.y.clear()  # or the top of a kept bar would be the top of the axes
    _write_percentages(ax, bars, stacked, len(stacked))
    return _finish(ax, legend_entries=2)


class _Row:
    """A row of logits, and which of its entries get a bar of their own."""

    def __init__(self, logits: Any, labels: Any, top: int, ranked: bool = False) -> None:
        logits = as_array(logits)
        require_real(logits, "logits")
        shape = tuple(logits.shape)
        if not shape or 0 in shape or any(size != 1 for size in shape[:-1]):
            raise ValueError(f"logits has shape {shape}, but a plot takes one row of classes")
        self.logits = to_logits(logits).ravel()
        classes = self.logits.size
        if np.isnan(self.logits).any():
            raise ValueError(f"logits[{np.isnan(self.logits).argmax()}] is NaN: nothing to plot")
        labels = range(classes) if labels is None else labels
        if len(labels) != classes:
            raise ValueError(f"labels has {len(labels)} entries, but logits has {classes}")
        if not isinstance(top, int | np.integer) or top < 1:
            raise ValueError(f"top is {top!r}, but it must be an integer of 1 or more")

        folds = classes > top + 1  # one left over may as well have its name
        order = np.argsort(-self.logits, kind="stable") if folds or ranked else np.arange(classes)
        self.shown, self.rest = np.split(order, [top if folds else classes])
        self.names = [str(labels[i]) for i in self.shown.tolist()]
        if folds:
            self.names.append(f"{self.rest.size:,} others")
        self.places = np.arange(len(self.names))

    def fold(self, mass: Floats) -> Floats:
        """Return the height of each bar."""
        heights = mass[self.shown]
        return np.append(heights, mass[self.rest].sum()) if self.rest.size else heights

    def prepare(self, ax: Axes | None) -> Axes:
        if ax is None:
            _, ax = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
        # A line break would otherwise be an invisible label, and other controls a missing glyph.
        names = ["".join(c if c.isprintable() else repr(c)[1:-1] for c in n) for n in self.names]
        ax.set_xticks(self.places, names, parse_math=False, usetex=False)
        ticks = ax.get_xticklabels()
        if not _fits(ax, max(map(len, names)), float(ticks[0].get_fontsize()), len(names)):
            pyplot.setp(ticks, rotation=40, ha="right", rotation_mode="anchor")
        return ax


def _fits(ax: Axes, characters: int, font_size: float, slots: float) -> bool:
    """Whether level text of this length fits in one of `slots` equal parts of the x axis."""
    width_in_points = ax.bbox.width * 72 / ax.figure.dpi
    return characters * font_size * _POINTS_A_CHARACTER <= width_in_points / slots


def _percent(probability: float) -> str:
    return "<0.1%" if 0 < probability < 0.0005 else f"{probability:.1%}"


def _write_percentages(ax: Axes, bars: Any, heights: Floats, slots: float) -> None:
    size = 8
    rotation = 0 if _fits(ax, len("10.0%"), size, slots) else 90
    texts = [_percent(height) for height in heights]
    ax.bar_label(bars, texts, padding=2, fontsize=size, rotation=rotation, usetex=False)


def _finish(ax: Axes, legend_entries: int = 0) -> Axes:
    # The bar for the rest can be the tallest, so no corner is safe: the legend goes above the bars.
    ax.margins(x=0.02, y=0.34 if legend_entries else 0.16)
    if legend_entries:
        ax.legend(loc="upper center", ncols=min(legend_entries, 5), frameon=False, borderaxespad=0)
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= min(ax.get_ylim()[1], 1.001)])
    ax.set_ylabel("probability")
    ax.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    ax.spines[["top", "right"]].set_visible(False)
    return ax
