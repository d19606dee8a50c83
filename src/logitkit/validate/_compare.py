"""Compare two arrays of logits a tile at a time."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ._comparison import Comparison, RowDifference
from ._distances import Distances, distances
from ._host import RAW_16_BITS, Floats, as_array, dtype_name, is_floating, require_real, to_logits

TILE_ENTRIES = 2**18
ROWS_LISTED = 5

# Coarsest first. docs/validation.md has the measurements behind them.
LIMITS = {
    "bfloat16": {"mean_tv": 5e-2, "max_tv": 0.25, "max_centred": 3.0},
    "float16": {"mean_tv": 1e-2, "max_tv": 5e-2, "max_centred": 0.5},
    "float32": {"mean_tv": 2e-5, "max_tv": 1e-4, "max_centred": 2e-3},
    "float64": {"mean_tv": 1e-12, "max_tv": 5e-12, "max_centred": 1e-10},
}


def compare(
    a: Any,
    b: Any,
    axis: int = -1,
    precision: Any = None,
    *,
    mean_tv: float | None = None,
    max_tv: float | None = None,
    max_centred: float | None = None,
    progress: Callable[[float], None] | None = None,
) -> Comparison:
    """Tell whether two arrays of logits describe the same distributions.

    The work is done in float64, in tiles, so memory does not grow with the input. Adding a
    constant to a row is no difference. One row that is out of its limits fails the verdict.

    Args:
        a: The reference logits, from any library and device, in any real dtype.
        b: The logits under test, with the same shape.
        axis: The class axis.
        precision: The dtype that the logits were computed in, or its name, which picks the default
            limits. By default it is the coarser dtype of the two; give it for upcast logits.
        mean_tv: The limit on the mean total variation, in place of the default.
        max_tv: The limit on any row's total variation.
        max_centred: The limit on any centred difference.
        progress: Called now and then with the share of the work that is done, up to 1.

    Returns:
        The measures, the worst rows and the verdict.

    Examples:
        >>> import numpy as np
        >>> from logitkit.validate import compare
        >>> a = np.random.default_rng(0).normal(size=(2000, 50)).astype(np.float32)
        >>> b = a + 3
        >>> compare(a, b).ok
        True
        >>> b[1234, 7] += 0.5
        >>> report = compare(a, b)
        >>> report.ok, report.worst_rows[0].index
        (False, (1234,))
    """
    a, b = as_array(a), as_array(b)
    shape = tuple(a.shape)
    if shape != tuple(b.shape):
        raise ValueError(f"the shapes differ: a is {shape} and b is {tuple(b.shape)}")
    axis = normalize_axis_index(axis, len(shape))
    if 0 in shape:
        raise ValueError(f"there is nothing to compare: a and b have shape {shape}")
    precision = _choose_precision(precision, a=a, b=b)
    limits = _choose_limits(precision, mean_tv=mean_tv, max_tv=max_tv, max_centred=max_centred)

    classes, batch = shape[axis], shape[:axis] + shape[axis + 1 :]
    tally = _Tally(batch, limits)
    work, done = 3 * math.prod(shape), 0  # `distances` walks each tile three times

    @functools.lru_cache(maxsize=1)  # rows that fit in one tile are read once
    def read(block: tuple[range, ...], start: int) -> Floats:
        spans = (*block[:axis], range(classes)[start : start + TILE_ENTRIES], *block[axis:])
        index = tuple(slice(span.start, span.stop) for span in spans)
        pair = np.stack([np.moveaxis(to_logits(x[index]), axis, -1) for x in (a, b)])
        return np.ascontiguousarray(pair).reshape(2, -1, pair.shape[-1])

    def tiles(block: tuple[range, ...]) -> Iterator[tuple[int, Floats]]:
        nonlocal done
        for start in range(0, classes, TILE_ENTRIES):
            tile = read(block, start)
            yield start, tile
            done += tile.size // 2
            if progress:
                progress(done / work)

    for block in _blocks(batch, max(1, TILE_ENTRIES // classes)):
        tally.add(distances(functools.partial(tiles, block), math.prod(map(len, block))))
    return tally.report(classes, precision)


def _choose_precision(precision: Any, **arrays: Any) -> str:
    chosen = None if precision is None else dtype_name(precision)
    if chosen is not None and chosen not in LIMITS:
        raise ValueError(f"precision is {precision!r}, but it must be one of {', '.join(LIMITS)}")
    for argument, x in arrays.items():
        name = dtype_name(x.dtype)
        if name != RAW_16_BITS:
            require_real(x, argument)
        elif chosen != "bfloat16":
            raise TypeError(
                f"{argument} holds untyped 16-bit values, as np.save writes for bfloat16;"
                " set the precision to bfloat16 to read them as such"
            )
        if chosen is None and is_floating(name) and name not in (*LIMITS, "float96", "float128"):
            raise TypeError(f"{argument} is {name}, which has no default limits; set the precision")
    names = {dtype_name(x.dtype) for x in arrays.values()}
    return chosen or next((name for name in LIMITS if name in names), "float64")


def _choose_limits(precision: str, **overrides: float | None) -> dict[str, float]:
    limits = {**LIMITS[precision], "nan_mismatches": 0, "mask_mismatches": 0}
    for name, limit in overrides.items():
        if limit is not None:
            if not limit >= 0:
                raise ValueError(f"{name} is {limit}, but a limit must be 0 or more")
            limits[name] = float(limit)
    return limits


def _blocks(batch: tuple[int, ...], most_rows: int) -> Iterator[tuple[range, ...]]:
    """Cover the batch shape with boxes in C order. A reshape could copy the whole input."""
    spans: list[list[range]] = []
    for size in reversed(batch):
        step = min(size, most_rows)
        spans.insert(0, [range(size)[start : start + step] for start in range(0, size, step)])
        most_rows //= step
    return itertools.product(*spans)


class _Tally:
    """Running totals and the worst rows so far."""

    def __init__(self, batch: tuple[int, ...], limits: dict[str, float]) -> None:
        self.batch, self.limits = batch, limits
        self.rows = 0
        self.sums, self.peaks = np.zeros((2, 3))  # of total variation, KL and centred difference
        self.counts: Counter[str] = Counter()
        self.worst: list[tuple[float, RowDifference]] = []
        self.widest: list[tuple[float, RowDifference]] = []

    def add(self, found: Distances) -> None:
        measures = np.stack([found.total_variation, found.kl, found.centred])
        self.sums += measures.sum(axis=1)
        self.peaks = np.maximum(self.peaks, measures.max(axis=1))
        flipped, one_nan = found.top[0] != found.top[1], found.nan[0] != found.nan[1]
        self.counts.update(
            flips=int(flipped.sum()),
            nan_mismatches=int(one_nan.sum()),
            mask_mismatches=int(found.mask_mismatch.sum()),
            nan_in_both=int(found.nan.all(axis=0).sum()),
        )
        badness = np.maximum(
            found.total_variation / max(self.limits["max_tv"], 1e-300),
            found.centred / max(self.limits["max_centred"], 1e-300),
        )
        badness[one_nan | found.mask_mismatch] = np.inf
        self._rank(self.worst, found, badness, badness > 0)
        self._rank(self.widest, found, found.margin, flipped)
        self.rows += len(badness)

    def _rank(
        self, ranking: list[tuple[float, RowDifference]], found: Distances, score: Floats, keep: Any
    ) -> None:
        if len(ranking) == ROWS_LISTED:
            keep = keep & (score > ranking[-1][0])
        (candidates,) = np.nonzero(keep)
        for row in candidates[np.argsort(-score[candidates], kind="stable")[:ROWS_LISTED]]:
            masked = "mask" if found.mask_mismatch[row] else ""
            difference = RowDifference(
                index=tuple(map(int, np.unravel_index(self.rows + row, self.batch))),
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

    def report(self, classes: int, precision: str) -> Comparison:
        compared = self.rows - self.counts["nan_mismatches"] - self.counts["nan_in_both"]
        mean_tv, mean_kl, _ = (self.sums / max(compared, 1)).tolist()
        max_tv, max_kl, max_centred = self.peaks.tolist()
        return Comparison(
            rows=self.rows,
            classes=classes,
            precision=precision,
            limits=self.limits,
            mean_tv=mean_tv,
            max_tv=max_tv,
            mean_kl=mean_kl,
            max_kl=max_kl,
            max_centred=max_centred,
            worst_rows=tuple(row for _, row in self.worst),
            widest_flips=tuple(row for _, row in self.widest),
            **self.counts,
        )
