"""Compare two arrays of logits a tile at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from .._common.host import Floats
from .._common.tiles import Block, blocks, read, slices, stretches
from .distances import PASSES, distances
from .pair import line_up
from .probabilities import Probabilities
from .report import Comparison
from .tally import Tally


def compare(
    a: Any,
    b: Any,
    axis: int = -1,
    precision: Any = None,
    *,
    mask: Any = None,
    classes: int | None = None,
    probabilities: bool | Literal["a", "b"] | None = None,
    mean_tv: float | None = None,
    max_tv: float | None = None,
    rms_centred: float | None = None,
    max_centred: float | None = None,
    progress: Callable[[float], None] | None = None,
) -> Comparison:
    """Tell whether two arrays of logits describe the same distributions.

    The work is done in float64, in tiles, so memory does not grow with the input. Adding a
    constant to a row is no difference. One row that is out of its limits fails the verdict.
    The default limits are the rounding that logits of this size and precision could carry.

    Args:
        a: The reference logits, from any library and device, in any real dtype.
        b: The logits under test, with the same shape but for a leading axis of size 1.
        axis: The class axis.
        precision: The dtype that the logits were computed in, or its name. By default each
            array's own; give it for upcast logits. Under "bfloat16", 16-bit integers are its bits.
        mask: One value a row: True or 1 at the positions to compare, as in an attention mask.
        classes: Compare only this many leading classes, where a vocabulary is padded.
        probabilities: True if both arrays hold probabilities, "a" or "b" if one does, False if
            neither. By default, rows that look like probabilities are refused.
        mean_tv: The limit on the mean total variation, in place of the default.
        max_tv: The limit on any row's total variation.
        rms_centred: The limit on the root mean square of the centred differences.
        max_centred: The limit on any centred difference. It replaces the default `rms_centred` too.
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
    explicit = _explicit_limits(
        mean_tv=mean_tv, max_tv=max_tv, rms_centred=rms_centred, max_centred=max_centred
    )
    pair = line_up(a, b, axis, precision, mask, classes)
    tally, reader = Tally(pair), Probabilities(probabilities, pair)
    work, done = PASSES * int(np.count_nonzero(pair.mask)) * pair.classes, 0

    @functools.lru_cache(maxsize=1)  # rows that fit in one tile are read once
    def read_pair(block: Block, stretch: range) -> tuple[Floats, Floats]:
        kept = np.ravel(pair.mask[slices(block)])
        tile = np.stack([read(x, pair.axis, block, stretch, pair.bits)[kept] for x in pair.arrays])
        totals = reader.totals(tile)
        return reader.to_logits(tile), totals

    def tiles(block: Block) -> Iterator[tuple[int, Floats]]:
        nonlocal done
        for stretch in stretches(pair.classes):
            tile, _ = read_pair(block, stretch)
            yield stretch.start, tile
            done += tile.size // 2
            if progress:
                progress(done / work)

    start = 0
    for block in blocks(pair.batch, pair.classes):
        places = start + np.flatnonzero(pair.mask[slices(block)])
        start += math.prod(map(len, block))
        if places.size:
            with np.errstate(invalid="ignore"):
                totals = np.sum([read_pair(block, s)[1] for s in stretches(pair.classes)], axis=0)
            reader.watch(totals)
            walk = functools.partial(tiles, block)
            tally.add(distances(walk, places.size, *reader.thresholds()), places)
    reader.refuse_undeclared()
    return tally.report(explicit)


def _explicit_limits(**limits: float | None) -> dict[str, float]:
    for name, limit in limits.items():
        if limit is not None and not float(limit) >= 0:
            raise ValueError(f"{name} is {limit}, but a limit must be 0 or more")
    return {name: float(limit) for name, limit in limits.items() if limit is not None}
