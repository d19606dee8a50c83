"""Compare two arrays of logits a tile at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from .._common.host import Floats
from .._common.tiles import Block, blocks, read, slices, stretches
from . import advice
from .distances import ENTRYWISE_PASSES, PASSES, distances, entrywise_distances
from .limits import judged_limits
from .pair import Pair, line_up
from .probabilities import Probabilities
from .report import Comparison
from .tally import Tally


def compare(
    a: Any,
    b: Any,
    axis: int = -1,
    precision: Any = None,
    *,
    baseline: Any = None,
    entrywise: bool = False,
    mask: Any = None,
    classes: int | None = None,
    probabilities: bool | Literal["a", "b"] | None = None,
    mean_tv: float | None = None,
    max_tv: float | None = None,
    rms_centred: float | None = None,
    max_centred: float | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    progress: Callable[[float], None] | None = None,
) -> Comparison:
    """Tell whether two arrays of logits describe the same distributions.

    The work is done in float64, in tiles, so memory does not grow with the rows. Adding a
    constant to a row is no difference. One row that is out of its limits fails the verdict.
    Without a baseline, the limits guess at the rounding from the logits' size and precision.

    Args:
        a: The reference logits, from any library and device, in any real dtype.
        b: The logits under test, with the same shape but for a leading axis of size 1.
        axis: The class axis.
        precision: The dtype that the logits were computed in, or its name. By default each
            array's own; give it for upcast logits. Under "bfloat16", 16-bit integers are its bits.
        baseline: The logits of a run that is known to be right, such as `a`'s model at another
            precision. The limits are then 3.75 times its distance from `a`.
        entrywise: Compare the logits as they are, for a sigmoid or regression head. A row's
            offset is then a difference, and one class is allowed.
        mask: One value a row: True or 1 at the positions to compare, as in an attention mask.
        classes: Compare only this many leading classes, where a vocabulary is padded.
        probabilities: True if both arrays hold probabilities, "a" or "b" if one does, False if
            neither. By default, rows that look like probabilities are refused.
        mean_tv: The limit on the mean total variation, in place of the default.
        max_tv: The limit on any row's total variation.
        rms_centred: The limit on the root mean square of the centred differences.
        max_centred: The limit on any centred difference. It lifts the default limits on their
            root mean square, on a scale and on a class's offset.
        max_kl: The limit on the mean KL(a || b), in nats, for a quantised model.
        min_top1: The least share of the rows whose top class must agree. With this or `max_kl`,
            only the limits on NaN and masks and those from a `baseline` also apply.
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
    given = _given_limits(
        mean_tv=mean_tv,
        max_tv=max_tv,
        rms_centred=rms_centred,
        max_centred=max_centred,
        max_kl=max_kl,
    )
    others = {"b": b} if baseline is None else {"b": b, "baseline": baseline}
    pairs = [
        line_up(a, x, name, axis, precision, mask, classes, entrywise) for name, x in others.items()
    ]
    pair = pairs[0]
    if min_top1 is not None and not 0 <= float(min_top1) <= 1:
        raise ValueError(f"min_top1 is {min_top1}, but it must be a share from 0 to 1")
    if min_top1 is not None and pair.classes == 1:
        raise ValueError("min_top1 needs two classes or more; set max_kl")
    work = len(pairs) * (ENTRYWISE_PASSES if entrywise else PASSES) * pair.rows * pair.classes
    done = 0

    def advance(entries: int) -> None:
        nonlocal done
        done += entries
        if progress:
            progress(done / work)

    tally = _measure(pair, probabilities, advance)
    known = None if baseline is None else _measure(pairs[1], probabilities, advance)
    if known and (faulty := known.counts["nan_mismatches"] + known.counts["mask_mismatches"]):
        raise ValueError(
            f"baseline differs from a in its NaN or masked entries, in {faulty:,} of the rows, but"
            " it must come from a run that is right"
        )
    limits = judged_limits(tally, known, given, min_top1)
    guessed = known is None and max_kl is None and min_top1 is None
    report = Comparison(
        **tally.measures(),
        classes=pair.classes,
        precision=pair.precision,
        limits=limits,
        worst_rows=tally.worst_rows(limits),
        widest_flips=tuple(row for _, row in tally.by_margin),
        masked_out=math.prod(pair.batch) - pair.rows,
        read_as_integers=advice.holds_16_bit_integers(pair),
        entrywise=bool(entrywise),
        has_baseline=known is not None,
        unproven=advice.why_unproven(tally, known, guessed and max_tv is None),
    )
    if not report.differs:
        return report
    return dataclasses.replace(report, hints=tuple(advice.hints(tally, known, guessed)))


def _measure(pair: Pair, probabilities: Any, advance: Callable[[int], None]) -> Tally:
    tally, reader = Tally(pair), Probabilities(probabilities, pair)

    @functools.lru_cache(maxsize=1)  # rows that fit in one tile are read once
    def read_pair(block: Block, stretch: range) -> tuple[Floats, Floats]:
        kept = np.ravel(pair.mask[slices(block)])
        tile = np.stack([read(x, pair.axis, block, stretch, pair.bits)[kept] for x in pair.arrays])
        totals = reader.totals(tile)
        return reader.to_logits(tile), totals

    def tiles(block: Block) -> Iterator[tuple[int, Floats]]:
        for stretch in stretches(pair.classes):
            tile, _ = read_pair(block, stretch)
            yield stretch.start, tile
            advance(tile.size // 2)

    start = 0
    for block in blocks(pair.batch, pair.classes):
        places = start + np.flatnonzero(pair.mask[slices(block)])
        start += math.prod(map(len, block))
        if places.size:
            with np.errstate(invalid="ignore"):
                totals = np.sum([read_pair(block, s)[1] for s in stretches(pair.classes)], axis=0)
            reader.watch(totals)
            walk = functools.partial(tiles, block), places.size, tally.class_sums
            if pair.entrywise:
                tally.add(entrywise_distances(*walk), places)
            else:
                tally.add(distances(*walk, *reader.thresholds()), places)
    reader.refuse_undeclared()
    return tally


def _given_limits(**limits: float | None) -> dict[str, float]:
    """Key the caller's limits by the measure that each bounds."""
    for name, limit in limits.items():
        if limit is not None and not float(limit) >= 0:
            raise ValueError(f"{name} is {limit}, but a limit must be 0 or more")
    limits["mean_kl"] = limits.pop("max_kl")
    return {name: float(limit) for name, limit in limits.items() if limit is not None}
