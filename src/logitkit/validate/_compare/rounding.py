"""A guess at a logit's rounding error, from the size and precision of the logits."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from .._common.host import FORMATS, Floats


class _Growth(NamedTuple):
    """The error that a model's layers may build up, in epsilons."""

    logits: float  # times the size of the logits
    offset: float  # times the size of an offset that a whole row shares


# Half precision sums in float32, so it rounds only once a layer, and a shared offset only once.
_GROWTH = {
    "bfloat16": _Growth(3.0, 0.5),
    "float16": _Growth(3.0, 0.5),
    "float32": _Growth(11.0, 3.5),
    "float64": _Growth(20.0, 7.0),
}
# Up to this many standard deviations, an offset rounds as the logits themselves do.
_ORDINARY_OFFSET = 4
_NEARLY_0 = 0.1
# An error above this share of the logits' standard deviation swamps them.
MOST_OF_SPREAD = 0.25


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
        # Only the raw side shows the size at which the model rounded. Normalising rounds again.
        logs = int(sizes[1].normalised)
        rounding = max(map(sizes[1 - logs].rounding, precisions))
        rounding += FORMATS[precisions[logs]].eps / 2 * sizes[logs].magnitude.value
    return min(rounding, MOST_OF_SPREAD * min(size.spread.value for size in sizes))
