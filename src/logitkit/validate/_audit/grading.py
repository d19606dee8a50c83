"""Grade results against exact ones."""

from typing import NamedTuple

import numpy as np

from .._common.host import FORMATS, Floats
from .reference import Exact

RIGHT, IMPRECISE, WRONG = range(3)


class Grade(NamedTuple):
    """The verdict on the worst entry."""

    level: int
    ulp: float  # the largest error of any entry
    place: tuple[int, ...]


def grade(got: Floats, want: Exact, dtype: str, logarithmic: bool, terms: int = 0) -> Grade:
    """RIGHT within `(8 + 2d) eps`, IMPRECISE within the textbook formula's error, else WRONG.

    d is an entry's distance from the maximum. A gradient is also allowed the error of a sequential
    sum of `terms` numbers.
    """
    eps, smallest_normal, largest = FORMATS[dtype]
    with np.errstate(all="ignore"):
        overflows = np.where(want.scale > largest, np.sign(want.value) * np.inf, want.value)
        exempt = (
            (np.isinf(got) & (got == overflows))
            | (np.isnan(got) & np.isnan(want.value))
            # Only float32's subnormals may be flushed to 0, as half precision is computed in it.
            | (np.maximum(np.abs(got), want.scale) < min(smallest_normal, 2.0**-126))
        )
        error = np.where(exempt, 0.0, np.abs((got - want.value) - want.residual))
        error = np.where(np.isnan(error), np.inf, error)
        scale = np.maximum(np.where(np.isfinite(want.scale), want.scale, 1.0), smallest_normal)
        ulp = error / np.ldexp(eps, np.frexp(scale)[1] - 1)
        # Further from the maximum than this, an entry underflows, so the bound stops growing.
        distance = np.minimum(want.distance, -np.log(smallest_normal * eps))
        bound = (8 + 2 * distance) * eps
        # log(1 + tiny) has an absolute error, not a relative one, and long sums lose digits.
        textbook = np.maximum(bound, eps**0.5) * (np.maximum(scale, 1) if logarithmic else scale)
        summed = bound + terms / 2 * min(eps, FORMATS["float32"].eps)
        level = (error > np.minimum(summed * scale, textbook)).astype(int) + (error > textbook)
    worst = np.where(level == level.max(), ulp, -1).argmax()
    index = tuple(map(int, np.unravel_index(worst, got.shape)))
    return Grade(int(level.max()), float(ulp.max()), index)
