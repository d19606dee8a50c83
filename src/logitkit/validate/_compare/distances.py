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
# Entries further than this below the maximum hold no mass, and may be a mask of -100.
LIKELY = -50.0

# Each call walks the same rows once, a stretch of classes at a time, and yields the stretch's
# first class and its values: shape (2, rows, classes), for the two arrays.
Tiles = Callable[[], Iterable[tuple[int, Floats]]]
PASSES, ENTRYWISE_PASSES = 4, 2


class Distances(NamedTuple):
    """One value a row, or (2, rows) for each side's. Rows that hold NaN have distance 0."""

    total_variation: Floats
    kl: Floats
    centred: Floats  # the largest magnitude of a centred difference
    centred_squares: Floats  # the sum of their squares
    entries: Floats  # how many are unmasked on both sides
    regression: Floats  # (4, rows): the sums that `_regression_sums` lists
    top: NDArray[np.intp]  # (2, rows)
    margin: Floats
    nan: NDArray[np.bool_]  # (2, rows)
    mask_mismatch: NDArray[np.bool_]
    impurity: Floats  # 1 - sum(p q), which is near 0 in a confident row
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


@np.errstate(all="ignore")
def distances(
    tiles: Tiles, rows: int, class_sums: Floats, masked: float = MASKED, live: float = LIVE
) -> Distances:
    """Compare the rows as distributions. Each class's differences are added to `class_sums`."""
    peak, top, margin, nan = _peaks(tiles, rows)

    def shifted(tile: Floats) -> Floats:
        result = tile - peak[..., None]
        if not np.isfinite(peak).all():
            result[np.isnan(result)] = -np.inf
            result[tile == np.inf] = 0.0
            result[:, nan.any(axis=0)] = -np.inf
        return result

    total, sizes = np.zeros((2, rows)), [_Moments(2, rows), _Moments(2, rows)]
    for _, tile in tiles():
        both = shifted(tile)
        total += np.exp(both).sum(axis=-1)
        for size, lowest in zip(sizes, (MASKED, LIKELY), strict=True):
            size.add(both, both > lowest)
    log_total = np.log(np.maximum(total, 1.0))  # a row with no live entry sums to 0

    variation, kl, purity, entries, gap_sum = np.zeros((5, rows))
    mismatch, regression = np.zeros(rows, dtype=bool), np.zeros((4, rows))
    likely_sums = np.zeros((2, rows))
    for _, tile in tiles():
        a, b = both = shifted(tile)
        logs = both - log_total[..., None]
        p, q = np.exp(logs)
        variation += np.abs(p - q).sum(axis=-1) / 2
        kl += _kl_terms(p, q, logs[0] - logs[1]).sum(axis=-1)
        purity += np.vecdot(p, q)
        unmasked = logs.min(axis=0) > masked
        mismatch |= (~unmasked & (logs.max(axis=0) > live)).any(axis=-1)
        gap, likely = np.where(unmasked, b - a, 0), unmasked & (a > LIKELY)
        entries += unmasked.sum(axis=-1)
        gap_sum += gap.sum(axis=-1)
        x, y = np.where(likely, a, 0), gap * likely
        regression += _regression_sums(x, y, likely)
        likely_sums += x.sum(axis=-1), y.sum(axis=-1)
    variation[(total[0] == 0) != (total[1] == 0)] = 1.0
    # Centre the regression on each row's means, which uses up one of its entries.
    (x, y), count = likely_sums, np.maximum(regression[3], 1)
    regression -= x * x / count, x * y / count, y * y / count, regression[3] > 0

    largest, squares = np.zeros((2, rows))
    for start, tile in tiles():
        a, b = both = shifted(tile)
        unmasked = (both - log_total[..., None]).min(axis=0) > masked
        centred = np.where(unmasked, b - a - (gap_sum / entries)[:, None], 0)
        _add_differences(centred, largest, squares, class_sums[start:])
    return Distances(
        total_variation=variation,
        kl=np.maximum(kl, 0.0),
        centred=largest,
        centred_squares=squares,
        entries=entries,
        regression=regression,
        top=top,
        margin=margin,
        nan=nan,
        mask_mismatch=mismatch,
        impurity=(1 - purity).clip(min=0),
        logsumexp=peak + log_total,
        mean=np.stack([size.mean for size in sizes]) + peak,
        spread=np.sqrt([size.squares / np.maximum(size.count, 1) for size in sizes]),
    )


@np.errstate(all="ignore")
def entrywise_distances(tiles: Tiles, rows: int, class_sums: Floats) -> Distances:
    """Compare the logits as they are: nothing is centred, so sizes are measured from 0.

    Each entry is taken for a sigmoid's logit. A row's total variation is the largest of its
    entries', and its KL their sum.
    """
    _, top, margin, nan = _peaks(tiles, rows)
    variation, kl, largest, squares, entries = np.zeros((5, rows))
    mismatch, regression = np.zeros(rows, dtype=bool), np.zeros((4, rows))
    for start, tile in tiles():
        a, b = both = np.where((nan[0] | nan[1])[:, None], -np.inf, tile)
        finite = np.isfinite(both).all(axis=0)
        mismatch |= (~finite & (a != b) & (both.max(axis=0) > MASKED)).any(axis=-1)
        logs = -np.logaddexp(0, np.stack([-both, both], axis=1))  # log p and log(1 - p)
        p, q = np.exp(logs)
        variation = np.maximum(variation, np.abs(p[0] - q[0]).max(axis=-1))
        kl += _kl_terms(p, q, logs[0] - logs[1]).sum(axis=(0, 2))
        gap, sized = np.where(finite, b - a, 0), finite & (a > MASKED)
        entries += finite.sum(axis=-1)
        _add_differences(gap, largest, squares, class_sums[start:])
        regression += _regression_sums(np.where(sized, a, 0), gap * sized, sized)
    zeros, size = np.zeros((2, 2, rows)), np.sqrt(regression[0] / np.maximum(regression[3], 1))
    return Distances(
        total_variation=variation,
        kl=np.maximum(kl, 0.0),
        centred=largest,
        centred_squares=squares,
        entries=entries,
        regression=regression,
        top=top,
        margin=margin,
        nan=nan,
        mask_mismatch=mismatch,
        impurity=zeros[0, 0],
        logsumexp=zeros[0],
        mean=zeros,
        spread=zeros + size,
    )


def _peaks(tiles: Tiles, rows: int) -> tuple[Floats, NDArray[np.intp], Floats, NDArray[np.bool_]]:
    """Each side's maximum and top class, a flip's margin, and whether each side holds NaN."""
    peak, top = np.full((2, rows), -np.inf), np.zeros((2, rows), dtype=np.intp)
    rival = np.full(rows, -np.inf)  # a's logit at b's top class
    for start, tile in tiles():
        tile_peak, tile_top = tile.max(axis=-1), tile.argmax(axis=-1)
        top = np.where(tile_peak > peak, start + tile_top, top)
        rival = np.where(tile_peak[1] > peak[1], tile[0, np.arange(rows), tile_top[1]], rival)
        peak = np.maximum(peak, tile_peak)
    nan = np.isnan(peak)
    top[:, nan.any(axis=0)] = 0
    return peak, top, np.where((top[0] != top[1]) & (peak[0] != rival), peak[0] - rival, 0), nan


def _add_differences(values: Floats, largest: Floats, squares: Floats, class_sums: Floats) -> None:
    np.maximum(largest, np.abs(values).max(axis=-1), out=largest)
    squares += np.vecdot(values, values)
    if class_sums.size:
        class_sums[: values.shape[1]] += values.sum(axis=0)


def _regression_sums(x: Floats, y: Floats, counted: NDArray[np.bool_]) -> Floats:
    """sum(x x), sum(x y), sum(y y) and the count, which fit y = b - a to a multiple of x = a."""
    return np.stack([np.vecdot(x, x), np.vecdot(x, y), np.vecdot(y, y), counted.sum(axis=-1)])


def _kl_terms(p: Floats, q: Floats, log_ratio: Floats) -> Floats:
    # Adding q - p, which sums to 0, makes every term non-negative, so nothing cancels.
    near = p * (log_ratio + np.expm1(-log_ratio))
    return np.where(p > 0, np.where(log_ratio > -1, near, p * log_ratio + (q - p)), q)
