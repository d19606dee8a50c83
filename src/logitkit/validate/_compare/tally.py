"""The running totals and worst rows of a comparison."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._common.host import FORMATS, Floats
from .distances import Distances
from .limits import Size, allowed_error, default_limits
from .pair import Pair, holds_16_bit_integers
from .report import Comparison, RowDifference

ROWS_LISTED = 5
_Ranking = list[tuple[float, RowDifference]]


class Tally:
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.sums, self.peaks = np.zeros((2, 3))  # of total variation, KL and centred difference
        self.squares = self.impurity = 0.0
        self.entries = self.informative = 0
        self.counts: Counter[str] = Counter()
        self.unmasked, self.likely = [Size(), Size()], [Size(), Size()]
        # The limits that weigh one measure against the other are known only at the end.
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
        informative = (found.spread[0] > 0).any(axis=0)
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
        self.squares += found.centred_squares.sum()
        self.entries += int((found.entries[informative] - 1).clip(min=0).sum())  # less each mean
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

    def _limits(self, explicit: dict[str, float]) -> dict[str, float]:
        limits = default_limits(
            allowed_error(self.unmasked, self.pair.precisions),
            allowed_error(self.likely, self.pair.precisions),
            self.impurity / max(self.informative, 1),
            self.informative,
            self.entries,
        )
        # Whoever limits the largest centred difference has said how large they may all be.
        if "max_centred" in explicit:
            del limits["rms_centred"]
        return {**limits, **explicit, "nan_mismatches": 0, "mask_mismatches": 0}

    def report(self, explicit: dict[str, float]) -> Comparison:
        limits = self._limits(explicit)

        def badness(row: RowDifference) -> float:
            shares = (
                row.tv / max(limits["max_tv"], 1e-300),
                row.centred / max(limits["max_centred"], 1e-300),
            )
            return math.inf if row.mismatch else max(shares)

        worst = dict.fromkeys(row for _, row in self.by_variation + self.by_centred)
        # Blank rows would only dilute the means.
        mean_tv, mean_kl, _ = (self.sums / max(self.informative, 1)).tolist()
        max_tv, max_kl, max_centred = self.peaks.tolist()
        return Comparison(
            classes=self.pair.classes,
            precision=next(name for name in FORMATS if name in self.pair.precisions),
            limits=limits,
            mean_tv=min(mean_tv, max_tv),
            max_tv=max_tv,
            mean_kl=min(mean_kl, max_kl),
            max_kl=max_kl,
            rms_centred=math.sqrt(self.squares / max(self.entries + self.informative, 1)),
            max_centred=max_centred,
            worst_rows=tuple(sorted(worst, key=badness, reverse=True)[:ROWS_LISTED]),
            widest_flips=tuple(row for _, row in self.by_margin),
            masked_out=math.prod(self.pair.batch) - self.counts["rows"],
            read_as_integers=holds_16_bit_integers(self.pair),
            **self.counts,
        )
