"""Per-row distances between two blocks of logits, in float64.

They are written out in NumPy, so a fault in a logitkit kernel cannot hide a difference.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._host import Floats

# Models also mask with -1e4, -1e9 or the dtype's minimum, so this far below the row's maximum
# counts as masked. Entries beyond LIVE have no probability in float64. The gap between the two
# keeps rounding from looking like a mask mismatch.
MASKED = -5000.0
LIVE = -745.0

# Each call walks the same rows once, a stretch of classes at a time, and yields the stretch's
# first class and its values: shape (2, rows, classes), for the two arrays.
Tiles = Callable[[], Iterable[tuple[int, Floats]]]


class Distances(NamedTuple):
    """One value a row. Rows that hold NaN have distance 0 and are flagged."""

    total_variation: Floats
    kl: Floats
    centred: Floats
    top: NDArray[np.intp]  # (2, rows)
    margin: Floats
    nan: NDArray[np.bool_]  # (2, rows)
    mask_mismatch: NDArray[np.bool_]


def distances(tiles: Tiles, rows: int) -> Distances:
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

        total, centred, margin, mismatch = _scan_logits(tiles, shifted, top)
        log_total = np.log(np.maximum(total, 1.0))  # a row with no live entry sums to 0
        variation, kl = np.zeros((2, rows))
        for _, tile in tiles():
            log_p, log_q = logs = shifted(tile) - log_total[..., None]
            p, q = np.exp(logs)
            variation += np.abs(p - q).sum(axis=-1) / 2
            # Adding q - p, which sums to 0, makes every term non-negative, so nothing cancels.
            gap = log_p - log_q
            terms = np.where(gap > -1, p * (gap + np.expm1(-gap)), p * gap + (q - p))
            kl += np.where(p > 0, terms, q).sum(axis=-1)
    variation[(total[0] == 0) != (total[1] == 0)] = 1.0
    return Distances(variation, np.maximum(kl, 0.0), centred, top, margin, nan, mismatch)


def _peaks(tiles: Tiles, rows: int) -> tuple[Floats, NDArray[np.intp]]:
    peak, top = np.full((2, rows), -np.inf), np.zeros((2, rows), dtype=np.intp)
    for start, tile in tiles():
        tile_peak = tile.max(axis=-1)
        top = np.where(tile_peak > peak, start + tile.argmax(axis=-1), top)
        peak = np.maximum(peak, tile_peak)
    return peak, top


def _scan_logits(
    tiles: Tiles, shifted: Callable[[Floats], Floats], top: NDArray[np.intp]
) -> tuple[Floats, Floats, Floats, NDArray[Any]]:
    """Return each row's two sums of exponentials, centred difference, margin and mask verdict."""
    rows = top.shape[1]
    total = np.zeros((2, rows))
    gap_sum, count, margin = np.zeros((3, rows))
    low, high = np.full(rows, np.inf), np.full(rows, -np.inf)
    mismatch = np.zeros(rows, dtype=bool)
    for start, tile in tiles():
        a, b = both = shifted(tile)
        total += np.exp(both).sum(axis=-1)
        unmasked = np.minimum(a, b) > MASKED
        mismatch |= (~unmasked & (np.maximum(a, b) > LIVE)).any(axis=-1)
        gap = a - b
        count += unmasked.sum(axis=-1)
        gap_sum += gap.sum(axis=-1, where=unmasked)
        low = np.minimum(low, gap.min(axis=-1, where=unmasked, initial=np.inf))
        high = np.maximum(high, gap.max(axis=-1, where=unmasked, initial=-np.inf))
        rival = top[1] - start
        (flipped,) = np.nonzero((top[0] != top[1]) & (rival >= 0) & (rival < a.shape[1]))
        margin[flipped] = np.abs(a[flipped, rival[flipped]])
    centre = gap_sum / count
    centred = np.where(count > 0, np.maximum(high - centre, centre - low), 0.0)
    return total, centred, margin, mismatch
