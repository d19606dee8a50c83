"""The running totals and worst rows of a comparison."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._common.host import Floats
from .distances import Distances
from .pair import Pair
from .report import RowDifference
from .rounding import Size

ROWS_LISTED = 5
# Fewer rows or entries than this cannot tell an offset or a scale from noise.
LEAST_SAMPLE = 8
_Ranking = list[tuple[float, RowDifference]]


class Tally:
    """A row is *informative* unless it is constant, infinite or masked on both sides."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.sums, self.peaks = np.zeros((2, 3))  # of total variation, KL and centred difference
        self.squares = self.impurity = self.most_impurity = 0.0
        self.entries = self.informative = 0
        self.regression = np.zeros(4)
        self.class_sums = np.zeros(pair.classes if pair.rows >= LEAST_SAMPLE else 0)
        self.counts: Counter[str] = Counter()
        self.unmasked, self.likely = [Size(), Size()], [Size(), Size()]
        # Which rows are the worst depends on the limits, which are known only at the end.
        self.by_variation: _Ranking = []
        self.by_centred: _Ranking = []
        self.by_margin: _Ranking = []

    def add(self, found: Distances, places: NDArray[np.intp]) -> None:
        """Count the rows that lie at these flat places of the batch shape."""
        measures = np.stack([found.total_variation, found.kl, found.centred])
        self.sums += measures.sum(axis=1)
        self.peaks = np.maximum(self.peaks, measures.max(axis=1))
        flipped, one_nan = found.top[0] != found.top[1], found.nan[0] != found.nan[1]
        mismatch = one_nan | found.mask_mismatch
        informative = (found.spread[0] > 0).any(axis=0) | (found.centred > 0)
        self.counts.update(
            rows=len(places),
            flips=int(flipped.sum()),
            nan_mismatches=int(one_nan.sum()),
            mask_mismatches=int(found.mask_mismatch.sum()),
            nan_in_both=int(found.nan.all(axis=0).sum()),
            blank_in_both=int((~informative & ~mismatch & ~found.nan.any(axis=0)).sum()),
        )
        self.informative += int(informative.sum())
        self.impurity += found.impurity[informative].sum()
        self.most_impurity = found.impurity[informative].max(initial=self.most_impurity)
        self.squares += found.centred_squares.sum()
        self.entries += int(found.entries[informative].sum())
        self.regression += found.regression[:, informative].sum(axis=1)
        for sizes, means, spreads in zip(
            (self.unmasked, self.likely), found.mean, found.spread, strict=True
        ):
            for size, *fields in zip(sizes, means, spreads, found.logsumexp, strict=True):
                size.add(*(field[informative] for field in fields))

        variation = np.where(mismatch, np.inf, found.total_variation)
        self._rank(self.by_variation, found, places, variation, variation > 0)
        self._rank(self.by_centred, found, places, found.centred, found.centred > 0)
        self._rank(self.by_margin, found, places, found.margin, flipped)

    def _rank(
        self, ranking: _Ranking, found: Distances, places: Any, score: Floats, keep: Any
    ) -> None:
        if len(ranking) == ROWS_LISTED:
            keep = keep & (score > ranking[-1][0])
        (candidates,) = np.nonzero(keep)
        for row in candidates[np.argsort(-score[candidates], kind="stable")[:ROWS_LISTED]]:
            masked = "mask" if found.mask_mismatch[row] else ""
            difference = RowDifference(
                index=tuple(map(int, np.unravel_index(places[row], self.pair.batch))),
                tv=float(found.total_variation[row]),
                centred=float(found.centred[row]),
                top_a=int(found.top[0, row]),
                top_b=int(found.top[1, row]),
                margin=float(found.margin[row]),
                mismatch="NaN" if found.nan[:, row].any() else masked,
            )
            ranking.append((float(score[row]), difference))
        ranking.sort(key=lambda entry: -entry[0])
        del ranking[ROWS_LISTED:]

    @property
    def rows(self) -> int:
        """What a mean divides by. Rows that are not informative would only dilute it."""
        return max(self.informative, 1)

    def measures(self) -> dict[str, Any]:
        """The fields of `Comparison` that are measured."""
        mean_tv, mean_kl, _ = (self.sums / self.rows).tolist()
        max_tv, max_kl, max_centred = self.peaks.tolist()
        return {
            "mean_tv": min(mean_tv, max_tv),
            "max_tv": max_tv,
            "mean_kl": min(mean_kl, max_kl),
            "max_kl": max_kl,
            "rms_centred": math.sqrt(self.squares / max(self.entries, 1)),
            "max_centred": max_centred,
            "scale": self.fitted_scale()[0],
            "class_offset": float(np.abs(self.class_sums).max(initial=0) / self.rows),
            **self.counts,
        }

    def fitted_scale(self) -> tuple[float, float]:
        """The least-squares k in b - a = k a, and the size of the residual relative to a."""
        xx, xy, yy, _ = self.regression.tolist()
        if not 0 < xx < math.inf:
            return 0.0, 0.0
        return xy / xx, math.sqrt(max(yy - xy / xx * xy, 0) / xx)

    def worst_rows(self, limits: dict[str, float]) -> tuple[RowDifference, ...]:
        def badness(row: RowDifference) -> tuple[bool, float, float]:
            shares = (
                row.tv / max(limits.get("max_tv", math.inf), 1e-300),
                row.centred / max(limits.get("max_centred", math.inf), 1e-300),
            )
            return bool(row.mismatch), max(shares), row.tv

        worst = dict.fromkeys(row for _, row in self.by_variation + self.by_centred)
        return tuple(sorted(worst, key=badness, reverse=True)[:ROWS_LISTED])
