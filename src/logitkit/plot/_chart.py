"""Lay out a bar chart so that its names, percentages and legend all have room."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import PercentFormatter

from ..validate._common.host import Floats

GREY = "0.72"

_WIDTH, _HEIGHT = 7.0, 3.6  # inches
_GROUP = 0.84  # a group of bars fills this share of the distance between two names
_SMALL = 8  # the font size of percentages
_LEGEND_FONT = 9
_POINTS_A_CHARACTER = 0.62  # of the font size, on average
_LINE = 1.25  # the height of a line, in font sizes
_LONGEST_SLANTED = 14  # characters; longer names turn the chart on its side
_LINE_LENGTH, _MOST_LINES = 32, 4


def percent(probability: float) -> str:
    return "<0.1%" if 0 < probability < 0.0005 else f"{probability:.1%}"


def _text_width(characters: int, font_size: float) -> float:
    return characters * font_size * _POINTS_A_CHARACTER


def _wrap(name: str) -> str:
    """Break a long name into lines. A very long one loses its middle: paths differ at the end."""
    lines = textwrap.wrap(name, _LINE_LENGTH)
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], f"\N{HORIZONTAL ELLIPSIS}{name[1 - _LINE_LENGTH :]}"]
    return "\n".join(lines)


class Chart:
    """One group of `series` bars for each name: upright, or on its side where names are long."""

    def __init__(self, names: list[str], ax: Axes | None, series: int = 1) -> None:
        self.series, self.groups, self.peak = series, len(names), 0.0
        longest = max(map(len, names))
        self.sideways = longest > _LONGEST_SLANTED
        names = list(map(_wrap, names))
        if ax is None:
            _, ax = pyplot.subplots(figsize=self._figure_size(names), layout="constrained")
        self.ax = ax
        self.name_axis: Axis = ax.yaxis if self.sideways else ax.xaxis
        self.value_axis: Axis = ax.xaxis if self.sideways else ax.yaxis
        self.name_axis.set_ticks(range(self.groups), names, parse_math=False, usetex=False)
        ticks = self.name_axis.get_ticklabels()
        needed = _text_width(longest, float(ticks[0].get_fontsize()))
        if not self.sideways and needed > self._points()[0] / self.groups:
            pyplot.setp(ticks, rotation=40, ha="right", rotation_mode="anchor")

    def _figure_size(self, names: list[str]) -> tuple[float, float]:
        """A size at which each bar is at least as thick as a line of text."""
        lines = max(name.count("\n") + 1 for name in names)
        group = max(self.series * _SMALL * _LINE / _GROUP, 12 * _LINE * lines + 4)
        inches = min(self.groups * group / 72 + 1.2, 60)
        return (_WIDTH, max(inches, 2.4)) if self.sideways else (max(inches, _WIDTH), _HEIGHT)

    def _points(self) -> tuple[float, float]:
        """Return the lengths of the axis of names and the axis of values."""
        width, height = (pixels * 72 / self.ax.figure.dpi for pixels in self.ax.bbox.size)
        return (height, width) if self.sideways else (width, height)

    def bars(self, lengths: Floats, series: int = 0, base: Floats | float = 0, **style: Any) -> Any:
        width = _GROUP / self.series
        places = np.arange(self.groups) + (series - (self.series - 1) / 2) * width
        self.peak = max(self.peak, float(np.max(base + lengths)))
        draw: Any = self.ax.barh if self.sideways else self.ax.bar
        return draw(places, lengths, width, base, **style)

    def write(self, bars: Any, probabilities: Floats) -> None:
        """Put each bar's percentage at its end."""
        pitch = self._points()[0] / self.groups * (_GROUP / self.series if self.series > 1 else 1)
        horizontal = self.sideways or _text_width(len("10.0%"), _SMALL) <= pitch
        self.ax.bar_label(
            bars,
            [percent(probability) for probability in probabilities],
            padding=2,
            fontsize=min(_SMALL, pitch / 1.1),  # shrink to fit the caller's own axes
            rotation=0 if horizontal else 90,
            usetex=False,
        )

    def finish(self, legend: bool = False) -> Axes:
        ax = self.ax
        along, across = self._points()
        if self.sideways:
            across *= 0.65  # the layout will give about a third of the width to the names
        horizontal = not self.sideways and not ax.texts[-1].get_rotation()
        room = 6 + (_SMALL if horizontal else _text_width(len("100.0%"), _SMALL))
        # A bar could reach any corner, so the legend gets an empty strip at the top. That is
        # inside the axes, to leave room for a title.
        strip = self._add_legend(across if self.sideways else along) if legend else 0
        if self.sideways:
            top = (self.peak or 1) / max(1 - room / across, 0.3)
            first = -0.55 - self.groups * strip / max(along - strip, strip, 1)
            ax.set(xlim=(0, top), ylim=(self.groups - 0.45, first))
        else:
            top = (self.peak or 1) / max(1 - (room + strip) / (0.9 * across), 0.3)
            ax.set(xlim=(-0.55, self.groups - 0.45), ylim=(0, top))
        ticks = self.value_axis.get_majorticklocs()
        self.value_axis.set_ticks([tick for tick in ticks if 0 <= tick <= min(top, 1.001)])
        self.value_axis.set_label_text("probability")
        self.value_axis.set_major_formatter(PercentFormatter(xmax=1))
        ax.spines[["top", "right"]].set_visible(False)
        return ax

    def _add_legend(self, width: float) -> float:
        """Add a legend of at most this width, and return its height. Both are in points."""
        labels = self.ax.get_legend_handles_labels()[1]
        entry = _text_width(max(map(len, labels)) + 3, _LEGEND_FONT)
        rows = math.ceil(len(labels) / max(1, int(width / entry)))
        legend = self.ax.legend(
            loc="upper center",
            ncols=math.ceil(len(labels) / rows),
            fontsize=_LEGEND_FONT,
            frameon=False,
            borderaxespad=0,
            handlelength=1,
            handletextpad=0.4,
            columnspacing=1.2,
        )
        return legend.get_window_extent().height * 72 / self.ax.figure.dpi + 2
