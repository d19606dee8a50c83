"""Per-row distances between two blocks of logits, in float64.

They are written out in NumPy, so a fault in a logitkit kernel cannot hide a difference.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._common.host import Floats

# Models also mask with -1e4, -1e9 or the dtype's minimum, so a log-probability below MASKED counts
# as masked. Entries below LIVE have no probability in float64. The gap between the two keeps
# rounding from looking like a mask mismatch.
MASKED = -5000.0
LIVE = -745.0
# Entries further than this below the maximum move no mass, and may be a mask of -100.
LIKELY = -50.0

# Each call walks the same rows once, a stretch of classes at a time, and yields the stretch's
# first class and its values: shape (2, rows, classes), for the two arrays.
Tiles = Callable[[], Iterable[tuple[int, Floats]]]
PASSES = 3


class Distances(NamedTuple):
    """One value a row, or (2, rows) for each side's. Rows that hold NaN have distance 0."""

    total_variation: Floats
    kl: Floats
    centred: Floats  # the largest
    centred_squares: Floats  # summed
    entries: Floats  # that are unmasked on both sides
    top: NDArray[np.intp]  # (2, rows)
    margin: Floats
    nan: NDArray[np.bool_]  # (2, rows)
    mask_mismatch: NDArray[np.bool_]
    impurity: Floats
    logsumexp: Floats  # (2, rows)
    mean: Floats  # (2, 2, rows): of the unmasked, then the likely, entries of each side
    spread: Floats  # their standard deviation, or 0 in a row with NaN or +inf


class _Moments:
    """Each row's mean and sum of squared deviations, merged a tile at a time."""

    def __init__(self, *shape: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, *shape))

    def add(self, values: Floats, where: NDArray[np.bool_]) -> None:
        # Masked reductions are slow, and most tiles need none.
        keep = True if where.all() else where
        count = values.shape[-1] if keep is True else where.sum(axis=-1)
        mean = values.sum(axis=-1, where=keep) / np.maximum(count, 1)
        squares = np.square(values - mean[..., None]).sum(axis=-1, where=keep)
        step, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self.squares += squares + step**2 * self.count * share
        self.mean += step * share
        self.count += count


def distances(tiles: Tiles, rows: int, masked: float = MASKED, live: float = LIVE) -> Distances:
    with np.errstate(all="ignore"):
        peak, top = _peaks(tiles, rows)
        nan = np.isnan(peak)
        skipped = nan.any(axis=0)
        top[:, skipped] = 0

        def shifted(tile: Floats) -> Floats:
            result = tile - peak[..., None]
            if not np.isfinite(peak).all():
                result[np.isnan(result)] = -np.inf
                result[tile == np.inf] = 0.0
                result[:, skipped] = -np.inf
            return result

        total, sizes = np.zeros((2, rows)), [_Moments(2, rows), _Moments(2, rows)]
        for _, tile in tiles():
            both = shifted(tile)
            total += np.exp(both).sum(axis=-1)
            for size, lowest in zip(sizes, (MASKED, LIKELY), strict=True):
                size.add(both, both > lowest)
        log_total = np.log(np.maximum(total, 1.0))  # a row with no live entry sums to 0

        variation, kl, margin, purity = np.zeros((4, rows))
        low, high = np.full(rows, np.inf), np.full(rows, -np.inf)
        gaps, mismatch = _Moments(rows), np.zeros(rows, dtype=bool)
        for start, tile in tiles():
            a, b = both = shifted(tile)
            logs = both - log_total[..., None]
            p, q = np.exp(logs)
            variation += np.abs(p - q).sum(axis=-1) / 2
            kl += _kl(p, q, logs[0] - logs[1])
            purity += (p * q).sum(axis=-1)
            gap, unmasked = a - b, logs.min(axis=0) > masked
            mismatch |= (~unmasked & (logs.max(axis=0) > live)).any(axis=-1)
            gaps.add(gap, unmasked)
            low = np.minimum(low, gap.min(axis=-1, where=unmasked, initial=np.inf))
            high = np.maximum(high, gap.max(axis=-1, where=unmasked, initial=-np.inf))
            rival = top[1] - start
            (flipped,) = np.nonzero((top[0] != top[1]) & (rival >= 0) & (rival < a.shape[1]))
            margin[flipped] = np.abs(a[flipped, rival[flipped]])
        variation[(total[0] == 0) != (total[1] == 0)] = 1.0
        return Distances(
            total_variation=variation,
            kl=np.maximum(kl, 0.0),
            centred=np.maximum(high - gaps.mean, gaps.mean - low).clip(min=0),
            centred_squares=gaps.squares,
            entries=gaps.count,
            top=top,
            margin=margin,
            nan=nan,
            mask_mismatch=mismatch,
            impurity=(1 - purity).clip(min=0),
            logsumexp=peak + log_total,
            mean=np.stack([size.mean for size in sizes]) + peak,
            spread=np.sqrt([size.squares / np.maximum(size.count, 1) for size in sizes]),
        )


def _peaks(tiles: Tiles, rows: int) -> tuple[Floats, NDArray[np.intp]]:
    peak, top = np.full((2, rows), -np.inf), np.zeros((2, rows), dtype=np.intp)
    for start, tile in tiles():
        tile_peak = tile.max(axis=-1)
        top = np.where(tile_peak > peak, start + tile.argmax(axis=-1), top)
        peak = np.maximum(peak, tile_peak)
    return peak, top


def _kl(p: Floats, q: Floats, gap: Floats) -> Floats:
    # Adding q - p, which sums to 0, makes every term non-negative, so nothing cancels.
    terms = np.where(gap > -1, p * (gap + np.expm1(-gap)), p * gap + (q - p))
    return np.where(p > 0, terms, q).sum(axis=-1)
