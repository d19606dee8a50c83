"""Tell rows of probabilities from logits, and read them as logits where they are declared."""

import math
from typing import Any

import numpy as np

from ..._backends.numpy import NUMPY
from ..._definitions.probabilities import row_totals, vote
from .._common.host import FORMATS, Floats
from .distances import LIVE, MASKED
from .pair import Pair

_SIDES = {True: "ab", False: "", "a": "a", "b": "b", None: ""}


class Probabilities:
    """Takes logarithms of a declared side, and collects the rows' votes on the others."""

    def __init__(self, declared: Any, pair: Pair) -> None:
        if not isinstance(declared, bool | np.bool_ | str | None) or declared not in _SIDES:
            raise ValueError(
                f"probabilities is {declared!r}, but it must be True, False, 'a' or 'b'"
            )
        if declared and pair.entrywise:
            raise ValueError("entrywise=True compares values as they are; leave probabilities out")
        self.pair, self.guessing = pair, declared is None and not pair.entrywise
        # A baseline comes from a's model, so it holds what `a` does.
        models = ["b" if name == "b" else "a" for name in pair.names]
        self.sides = [side for side, model in enumerate(models) if model in _SIDES[declared]]
        self.votes = np.zeros(2)

    def thresholds(self) -> tuple[float, float]:
        """Return the log-probabilities below which an entry is masked, and above which live."""
        if not self.sides:
            return MASKED, LIVE
        # Tiny probabilities may be flushed to 0, except in float16, which keeps its subnormals.
        precisions = [self.pair.precisions[side] for side in self.sides]
        floor = max(FORMATS[p].smallest_normal / (8 if p == "float16" else 1) for p in precisions)
        return math.log(floor), math.log(4 * floor)

    def to_logits(self, tile: Floats) -> Floats:
        for side in self.sides:
            if (outside := (tile[side] < 0) & (tile[side] > -np.inf)).any():
                raise ValueError(
                    f"{self.pair.names[side]} holds {tile[side][outside][0]:g}: no probability"
                )
            with np.errstate(divide="ignore"):
                tile[side] = np.log(tile[side].clip(min=0))  # a masked array gives -inf
        return tile

    @staticmethod
    def totals(tile: Any) -> Floats:
        """Return `row_totals`, in the shape (totals, sides, rows)."""
        with np.errstate(all="ignore"):
            return np.array(row_totals(NUMPY, tile, 2))[..., 0]

    def watch(self, totals: Floats) -> None:
        """Count the votes of whole rows, and check that declared probabilities sum to 1."""
        sums, nonzero = totals
        self.votes += np.array(vote(NUMPY.xp, sums, nonzero)).sum(axis=1)
        present = (sums != 0) & ~np.isnan(sums)  # rows of zeros or NaN are padding
        for side in self.sides:
            # The comparison normalises each row, which would hide a wrong sum.
            excess = sums[side][present[side]] - 1
            cut = self.pair.arrays[side].shape[self.pair.axis] > self.pair.classes
            slack = math.sqrt(FORMATS[self.pair.precisions[side]].eps)
            if (wrong := (excess if cut else np.abs(excess)) > slack).any():
                raise ValueError(
                    f"a row of {self.pair.names[side]} sums to {1 + excess[wrong][0]:.9g}, but"
                    f" {self.pair.precisions[side]} probabilities sum to 1 within {slack:.1g}"
                )

    def refuse_undeclared(self) -> None:
        sides = [name for name, votes in zip(self.pair.names, self.votes, strict=True) if votes > 0]
        if self.guessing and sides == ["baseline"]:
            raise ValueError("the rows of baseline look like probabilities, but a holds logits")
        if self.guessing and sides:
            value, word = ("True", "both") if len(sides) == 2 else (repr(sides[0]), sides[0])
            raise ValueError(
                f"the rows of {' and '.join(sides)} look like probabilities, not logits: pass"
                f" probabilities={value} (--probabilities {word}), or False (neither) for logits"
            )
