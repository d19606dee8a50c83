"""Listing the entries near the cut of top-p, or of a large top-k, with the whole card.

`histogram` puts a row's counts and masses in bins by their distance from its maximum. `collect`
then lists the entries of the few bins that can hold a cut, and adds up those above them. The width
of the bins decides only how long that list is, and never the result.
"""

import triton
import triton.language as tl

from .blocks import (
    BIN_RATE,
    BINS,
    COUNT_IN_K,
    LIST_LENGTH,
    MASS_IN_K,
    MASS_IN_P,
    TOP,
    UNIT,
    Work,
    append,
    columns_of,
    locate_row,
    read_columns,
    summarise_row,
    work_of,
)
from .ranking import (
    LIVE,
    NO_KEY,
    Filters,
    column_of,
    integer_mass,
    key_of,
    load_keys,
    logit_of,
    nucleus_mass,
    read_filters,
    unit_for,
)
from .shift import exp_shifted, shift
from .tiles import INF, Operand, Tile, Values

_LAST = tl.constexpr(BINS.value - 1)  # This bin takes all that lies beyond the others.


@triton.jit
def _bin_rate(
    work: Work, tile: Tile, filters: Filters, top: Values, total: Values, SHAPE: tl.constexpr
) -> Values:
    """How many bins there are to a unit of the logits."""
    lowest, start = tl.full((SHAPE.keys,), top, tl.int64), tl.full((), 0, tl.int32)
    while start < work.blocks:
        maxima = load_keys(work.maxima, work.blocks, start, SHAPE.keys)
        lowest = tl.minimum(lowest, tl.where(maxima >= LIVE, maxima, top))
        start += SHAPE.keys
    # Most of a row lies within a few times the spread of its blocks' maxima.
    spread = -4 * shift(logit_of(tl.min(lowest, 0)), logit_of(top), 1.0)
    # Entries lighter than (1 - p) total / length are outside the nucleus, even all together.
    left_out = tl.maximum((1 - filters.top_p).to(tl.float32), 2.0**-22)
    reach = (0.1 + tl.log(tile.length / (left_out * total))) / filters.scale
    reach = tl.where(filters.top_k > 0, 64 / tl.minimum(filters.scale, 1.0), reach)
    reach = tl.where(spread > 0, tl.minimum(spread, reach), reach)
    return 1 / tl.minimum(tl.maximum(reach / _LAST, 1e-30), 1e30)


@triton.jit
def _bins_of(logits: Values, top: Values, rate: Values) -> Values:
    return tl.minimum(-shift(logits, logit_of(top), rate), _LAST).to(tl.int32)


@triton.jit
def histogram(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    top_k: Operand, top_p: Operand, min_p: Operand, scratch: Operand, small_k: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """A row that is greedy, dead or NaN, or has a `small_k`, needs none, and keeps a rate of 0."""
    tile = locate_row(extent)
    work, filters = (
        work_of(scratch, tile, SHAPE),
        read_filters((temperature, top_k, top_p, min_p), tile),
    )
    if ((filters.top_k == 0) | (filters.top_k > small_k[0])) & (filters.scale < INF):
        top, sum_exp_m1 = summarise_row(work, filters.scale, SHAPE)
        if logit_of(top) > -INF:
            rate, unit = (
                _bin_rate(work, tile, filters, top, 1 + sum_exp_m1, SHAPE),
                unit_for(1 + sum_exp_m1),
            )
            if tile.part == 0:
                tl.store(work.integers + TOP, top)
                tl.store(work.floats + BIN_RATE, rate)
                tl.store(work.floats + UNIT, unit)
            if (filters.top_k > 0) | (filters.top_p < 1):
                _add_to_bins(x, where, tile, extent[1], work, filters, top, rate, unit, SHAPE)


@triton.jit
def _add_to_bins(
    x: Operand, where: Operand, tile: Tile, parts: Values, work: Work, filters: Filters,
    top: Values, rate: Values, unit: Values, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """The last bin often holds most of the row, so it gets one atomic a program, and no count."""
    masses = work.histogram + tile.part % SHAPE.copies * BINS
    counts = masses + SHAPE.copies * BINS
    beyond, start = tl.full((), 0, tl.int64), tile.part * SHAPE.blocks
    while start < work.blocks:
        logits = read_columns(x, where, tile, columns_of(start + tl.arange(0, SHAPE.blocks)))
        bins = _bins_of(logits, top, rate)
        if filters.top_p < 1:
            mass = integer_mass(logits, (logit_of(top), filters.scale, unit))
            tl.atomic_add(masses + bins, mass, bins < _LAST, sem="relaxed")
            beyond += tl.sum(tl.where(bins < _LAST, 0, mass))
        if filters.top_k > 0:
            tl.atomic_add(counts + bins, 1, bins < _LAST, sem="relaxed")
        start += parts * SHAPE.blocks
    tl.atomic_add(masses + _LAST, beyond, sem="relaxed")


@triton.jit
def _joined(copies: Values, SHAPE: tl.constexpr) -> Values:
    total = tl.load(copies + tl.arange(0, BINS))
    count: tl.constexpr = SHAPE.copies
    for copy in tl.static_range(1, count):
        total += tl.load(copies + copy * BINS + tl.arange(0, BINS))
    return total


@triton.jit
def _bin_reaching(amounts: Values, wanted: Values) -> Values:
    return tl.minimum(tl.sum((tl.cumsum(amounts, 0) < wanted).to(tl.int32), 0), _LAST)


@triton.jit
def _is_listed(bins: Values, first: Values, last: Values, of_k: Values) -> Values:
    return ((bins >= first) & (bins <= last)) | (bins == of_k)


@triton.jit
def _bins_to_list(
    work: Work, tile: Tile, filters: Filters, SHAPE: tl.constexpr
) -> tuple[Values, Values, Values]:
    """The first and the last bin that can hold the final cut, and the bin of top-k's cut.

    top-p takes its share of what top-k keeps, which is known only to within top-k's bin.
    """
    bins, masses = tl.arange(0, BINS), _joined(work.histogram, SHAPE)
    counts, of_k = tl.full((BINS,), 0, tl.int64), tl.full((), BINS, tl.int32)
    if filters.top_k > 0:
        counts = _joined(work.histogram + SHAPE.copies * BINS, SHAPE)
        of_k = _bin_reaching(counts, filters.top_k)
    first, last = of_k, of_k
    if filters.top_p < 1:
        least, most = tl.sum(masses * (bins < of_k), 0), tl.sum(masses * (bins <= of_k), 0)
        first = _bin_reaching(masses, nucleus_mass(least, filters.top_p))
        last = _bin_reaching(masses, nucleus_mass(most, filters.top_p))
    if tile.part == 0:
        unlisted = (bins < of_k) & ~_is_listed(bins, first, last, of_k)
        tl.store(work.integers + COUNT_IN_K, tl.sum(counts * unlisted, 0))
        tl.store(work.integers + MASS_IN_K, tl.sum(masses * unlisted, 0))
        tl.store(work.integers + MASS_IN_P, tl.sum(masses * (bins < first), 0))
    return first, last, of_k


@triton.jit
def collect(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    top_k: Operand, top_p: Operand, min_p: Operand, scratch: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate_row(extent)
    work, filters = (
        work_of(scratch, tile, SHAPE),
        read_filters((temperature, top_k, top_p, min_p), tile),
    )
    top, rate = tl.load(work.integers + TOP), tl.load(work.floats + BIN_RATE)
    if rate > 0:
        first, last, of_k = _bins_to_list(work, tile, filters, SHAPE)
        start, row_max = tile.part * SHAPE.blocks, logit_of(top)
        while start < work.blocks:
            blocks = start + tl.arange(0, SHAPE.blocks)
            columns = columns_of(blocks)
            logits = read_columns(x, where, tile, columns)
            bins, likely = (
                _bins_of(logits, top, rate),
                shift(logits, row_max, filters.scale) >= filters.least_z,
            )
            kept = (bins < first) & likely & (columns != column_of(top))
            masses = tl.where(kept, exp_shifted(logits, row_max, filters.scale), 0.0)
            tl.store(work.unlisted + blocks, tl.sum(masses, 1), blocks < work.blocks)

            listed = _is_listed(bins, first, last, of_k) & (logits > -INF)
            count = tl.sum(listed.to(tl.int32))
            if count > 0:
                before = tl.atomic_add(work.integers + LIST_LENGTH, count, sem="relaxed")
                keys = tl.ravel(tl.where(listed, key_of(logits, columns), NO_KEY))
                append(work.keys, before, keys, keys != NO_KEY)
            start += extent[1] * SHAPE.blocks
