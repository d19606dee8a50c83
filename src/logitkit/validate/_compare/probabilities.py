"""Tell rows of probabilities from logits, and read them as logits where they are declared."""

import math
from typing import Any

import numpy as np

from .._common.host import FORMATS, Floats
from .distances import LIVE, MASKED
from .pair import Pair

_SIDES = {True: "ab", False: "", "a": "a", "b": "b", None: ""}
_NEARLY_1 = 0.02  # a softmax in bfloat16 sums to 1 within 0.004


class Probabilities:
    """Watches the rows of a pair as they are read."""

    def __init__(self, declared: Any, pair: Pair) -> None:
        if not isinstance(declared, bool | np.bool_ | str | None) or declared not in _SIDES:
            raise ValueError(
                f"probabilities is {declared!r}, but it must be True, False, 'a' or 'b'"
            )
        self.pair, self.guessing = pair, declared is None
        self.sides = [side for side, name in enumerate("ab") if name in _SIDES[declared]]
        self.alike, self.rows = np.zeros((2, 2), dtype=int)

    def thresholds(self) -> tuple[float, float]:
        """Return the log-probabilities below which an entry is masked, and above which live."""
        if not self.sides:
            return MASKED, LIVE
        # A probability loses its digits as it underflows. Only float16 is sure to do so gradually.
        precisions = [self.pair.precisions[side] for side in self.sides]
        floor = max(FORMATS[p].smallest_normal / (8 if p == "float16" else 1) for p in precisions)
        return math.log(floor), math.log(4 * floor)

    def to_logits(self, tile: Floats) -> Floats:
        for side in self.sides:
            if (outside := (tile[side] < 0) & (tile[side] > -np.inf)).any():
                raise ValueError(f"{'ab'[side]} holds {tile[side][outside][0]:g}: no probability")
            with np.errstate(divide="ignore"):
                tile[side] = np.log(tile[side].clip(min=0))  # a masked array gives -inf
        return tile

    @staticmethod
    def totals(tile: Floats) -> Floats:
        """Return each row's sum, -inf if an entry is negative, and its count of nonzero entries."""
        with np.errstate(all="ignore"):
            live = np.where(tile == -np.inf, 0, tile) if np.isinf(tile).any() else tile
            sums = np.where(live.min(axis=-1) < 0, -np.inf, live.sum(axis=-1))
        return np.stack([sums, np.count_nonzero(live, axis=-1)])

    def watch(self, totals: Floats) -> None:
        """Take the totals of whole rows."""
        sums, nonzero = totals
        present = (sums != 0) & ~np.isnan(sums)  # rows of zeros or NaN are padding
        # A row such as [0, 1] could be either, and hides no difference if it is read as logits.
        telling = present & ((sums != 1) | (nonzero > 1))
        self.rows += telling.sum(axis=1)
        self.alike += (telling & (np.abs(sums - 1) <= _NEARLY_1)).sum(axis=1)
        for side in self.sides:
            # Reading them as logits would normalise them, and hide a wrong sum.
            excess = sums[side][present[side]] - 1
            cut = self.pair.arrays[side].shape[self.pair.axis] > self.pair.classes
            slack = math.sqrt(FORMATS[self.pair.precisions[side]].eps)
            if (wrong := (excess if cut else np.abs(excess)) > slack).any():
                raise ValueError(
                    f"a row of {'ab'[side]} sums to {1 + excess[wrong][0]:.9g}, but"
                    f" {self.pair.precisions[side]} probabilities sum to 1 within {slack:.1g}"
                )

    def refuse_undeclared(self) -> None:
        # A short row of logits can sum to 1 by chance, but most rows do not.
        sides = [
            name for name, found in zip("ab", 2 * self.alike > self.rows, strict=True) if found
        ]
        if self.guessing and sides:
            value, word = ("True", "both") if len(sides) == 2 else (repr(sides[0]), sides[0])
            raise ValueError(
                f"the rows of {' and '.join(sides)} look like probabilities, not logits: pass"
                f" probabilities={value} (--probabilities {word}), or False (neither) for logits"
            )
