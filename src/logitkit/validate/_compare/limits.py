"""The default limits of `compare`: the rounding that logits of this size could carry.

docs/validation.md has the measurements behind the constants.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from .._common.host import FORMATS, Floats


class _Growth(NamedTuple):
    """How many epsilons of a magnitude a model's layers may lose."""

    logits: float
    offset: float  # of what a whole row has in common


# Half precision sums in float32, so it rounds once a layer, and an offset only once in all.
_GROWTH = {
    "bfloat16": _Growth(3.0, 0.5),
    "float16": _Growth(3.0, 0.5),
    "float32": _Growth(11.0, 3.5),
    "float64": _Growth(20.0, 7.0),
}
# Up to this many standard deviations, an offset rounds as the logits themselves do.
_ORDINARY_OFFSET = 4
_NEARLY_0 = 0.1
# However coarse the rounding, distributions that are further apart than this do not agree.
_MOST_MEAN_TV, _MOST_TV, _MOST_OF_SPREAD = 0.1, 0.5, 0.25
# The total variation is itself computed in float64.
_LEAST_TV = 4 * FORMATS["float64"].eps


class Median:
    """The median of positive values to about 1%, in constant memory."""

    _STEPS_AN_OCTAVE = 32

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()

    def add(self, values: Floats) -> None:
        octaves = np.log2(values[(values > 0) & np.isfinite(values)])
        steps, counts = np.unique(np.rint(octaves * self._STEPS_AN_OCTAVE), return_counts=True)
        self.counts.update(dict(zip(steps.tolist(), counts.tolist(), strict=True)))

    @property
    def value(self) -> float:
        remaining = self.counts.total() / 2
        for step in sorted(self.counts):
            remaining -= self.counts[step]
            if remaining <= 0:
                return 2.0 ** (step / self._STEPS_AN_OCTAVE)
        return 0.0


class Size:
    """The size of one array's typical row. A few wild rows must not excuse all the others."""

    def __init__(self) -> None:
        self.magnitude, self.spread = Median(), Median()
        self.normalised = True  # whether the rows are log-probabilities

    def add(self, mean: Floats, spread: Floats, logsumexp: Floats) -> None:
        self.normalised &= bool((np.abs(logsumexp) < _NEARLY_0).all())
        self.magnitude.add(np.hypot(mean, spread))
        self.spread.add(spread)

    def rounding(self, precision: str) -> float:
        growth, magnitude = _GROWTH[precision], self.magnitude.value
        shifted = growth.offset * magnitude + growth.logits * _ORDINARY_OFFSET * self.spread.value
        return FORMATS[precision].eps * min(growth.logits * magnitude, shifted)


def allowed_error(sizes: list[Size], precisions: tuple[str, str]) -> float:
    """Return the typical error of a logit that rounding on either side explains."""
    if sizes[0].normalised == sizes[1].normalised:
        rounding = max(map(Size.rounding, sizes, precisions))
    else:
        # The logits show the size that the model rounded at. Normalising them rounds once more.
        logs = int(sizes[1].normalised)
        rounding = max(map(sizes[1 - logs].rounding, precisions))
        rounding += FORMATS[precisions[logs]].eps / 2 * sizes[logs].magnitude.value
    return min(rounding, _MOST_OF_SPREAD * min(size.spread.value for size in sizes))


def default_limits(
    error: float, likely_error: float, impurity: float, rows: int, entries: int
) -> dict[str, float]:
    """Turn an allowed error into a limit on each measure.

    Args:
        error: What `allowed_error` gives for all unmasked entries.
        likely_error: The same for the entries that hold mass.
        impurity: The mean of `1 - sum(p**2)`. An error moves little mass in a confident row.
        rows: How many rows were averaged. A mean of few scatters, and so gets more room.
        entries: How many independent centred differences were.
    """
    moved = likely_error * min(2 * impurity, 1) * (0.5 + 1.5 / math.sqrt(max(rows, 1)))
    limits = {
        "mean_tv": min(moved + _LEAST_TV, _MOST_MEAN_TV),
        "max_tv": min(1.5 * likely_error + _LEAST_TV, _MOST_TV),
        "rms_centred": error * (1 + 1 / math.sqrt(max(entries, 1))),
        "max_centred": 10 * error,
    }
    return {name: float(f"{limit:.2g}") for name, limit in limits.items()}
