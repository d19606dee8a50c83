"""Each row's cut. How it is found depends on the row's length and its filters:

- A row of one block is searched in registers.
- With a small top-k, the blocks' maxima name the k blocks that can hold a survivor.
- Otherwise a histogram says which entries are near the cut: see `nucleus.py`.

The last two give a short list, which one program searches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import nucleus, tiling
from .blocks import (
    BIN_RATE,
    BLOCK,
    COUNT_IN_K,
    CUT,
    LIST_LENGTH,
    LISTED_MASS,
    LISTED_UNIT,
    MASS_IN_K,
    MASS_IN_P,
    TOP,
    UNIT,
    Shape,
    Work,
    allocate_work,
    as_listed,
    count_blocks,
    count_rows,
    list_candidates,
    locate_row,
    one_program_a_row,
    start_summaries,
    summarise_row,
    work_of,
)
from .ranking import (
    LIVE,
    NAN_KEY,
    Filters,
    column_of,
    find_cut,
    integer_mass,
    kept_logits,
    key_of,
    load_keys,
    logit_of,
    max_of,
    read_filters,
    split,
    unit_for,
)
from .recorder import Buffer, Recorder, Slots
from .shift import exp_shifted, live_logits, row_operands
from .tiles import INF, Operand, Tile, Values, locate, put

FILTERS = ("top_k", "top_p", "min_p")
LISTED_WHOLE = 4096
"""A row of up to this many entries is quicker to list whole than to make a histogram of."""
_PROGRAMS = 2048  # Enough to fill a card.


@triton.jit
def largest_of(keys: Values, scale: Values) -> Values:
    """The largest key of each short row, which is NaN if a logit or the scale is."""
    return tl.where(scale == scale, tl.minimum(max_of(keys), NAN_KEY), NAN_KEY)


@triton.jit
def cut_short_rows(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    top_k: Operand, top_p: Operand, min_p: Operand, cuts: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile, settings = locate(extent, SHAPE), (temperature, top_k, top_p, min_p)
    filters, keys = read_filters(settings, tile), key_of(live_logits(x, where, tile), tile.columns)
    top, unit = largest_of(keys, filters.scale), unit_for(tl.full((), BLOCK, tl.float32))
    put(cuts, tile, top, TOP)
    put(cuts, tile, find_cut((keys, None, None), (0, 0, 0), settings, filters, top, unit), CUT)


@triton.jit
def cut_long_row(
    x: Operand, where: Operand, settings: tl.tuple, filters: Filters, tile: Tile, work: Work,
    WEIGHS: tl.constexpr, SHAPE: tl.constexpr,
) -> tuple[Values, Values]:  # fmt: skip
    """The row's largest key and its cut. If it `WEIGHS`, `kept_masses` can be called after it."""
    top, sum_exp_m1 = summarise_row(work, filters.scale, SHAPE)
    cut = tl.where(filters.scale == INF, top, LIVE)
    searches: tl.constexpr = WEIGHS or settings[1] is not None or settings[2] is not None
    if searches:  # noqa: SIM102, as this one is decided when it compiles
        if (logit_of(top) > -INF) & (filters.scale < INF):
            count, unit = (
                tl.load(work.integers + LIST_LENGTH).to(tl.int32),
                tl.load(work.floats + UNIT),
            )
            if tl.load(work.floats + BIN_RATE) == 0:
                count = list_candidates(x, where, tile, work, filters.top_k, cut, top, SHAPE)
                unit = unit_for(1 + sum_exp_m1)
            unlisted = (
                tl.load(work.integers + COUNT_IN_K),
                tl.load(work.integers + MASS_IN_K),
                tl.load(work.integers + MASS_IN_P),
            )
            listed = as_listed(work.keys, count, SHAPE)
            cut = find_cut(listed, unlisted, settings, filters, top, unit)
            if WEIGHS:
                _weigh_list(listed, work, filters, top, cut, SHAPE)
    return top, cut


@triton.jit
def _weigh_list(
    listed: tl.tuple, work: Work, filters: Filters, top: Values, cut: Values, SHAPE: tl.constexpr
) -> None:
    """Add the masses of the listed survivors to their blocks, but for the row's first maximum.

    They are integers relative to the largest of them, so their sum is accurate however small it is.
    """
    second, count = logit_of(split(listed, None, top - 1)[1]), listed[2]
    unit, start = unit_for(count.to(tl.float32) + 1), tl.full((), 0, tl.int32)
    while start < count:
        keys = load_keys(work.keys, count, start, SHAPE.keys)
        columns = column_of(keys)
        logits = kept_logits(logit_of(keys), columns, top, cut, filters)
        masses = integer_mass(logits, (second, filters.scale, unit))
        kept = (logits > -INF) & (keys != top)
        tl.atomic_add(work.listed + columns // BLOCK, masses, kept, sem="relaxed")
        start += SHAPE.keys
    tl.store(work.floats + LISTED_UNIT, unit)
    tl.store(work.floats + LISTED_MASS, exp_shifted(second, logit_of(top), filters.scale))
    tl.debug_barrier()


@triton.jit
def kept_masses(work: Work, blocks: Values) -> Values:
    """Like `whole_masses`, after the filters."""
    exists, unit = blocks < work.blocks, tl.maximum(tl.load(work.floats + LISTED_UNIT), 1.0)
    listed = tl.load(work.listed + blocks, exists, 0, volatile=True).to(tl.float32) / unit
    return tl.load(work.unlisted + blocks, exists, 0.0) + listed * tl.load(
        work.floats + LISTED_MASS
    )


@triton.jit
def cut_long_rows(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    top_k: Operand, top_p: Operand, min_p: Operand, scratch: Operand,
    WEIGHS: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile, settings = locate_row(extent), (temperature, top_k, top_p, min_p)
    work, filters = work_of(scratch, tile, SHAPE), read_filters(settings, tile)
    top, cut = cut_long_row(x, where, settings, filters, tile, work, WEIGHS, SHAPE)
    tl.store(work.integers + TOP, top)
    tl.store(work.integers + CUT, cut)


def operands_of(slots: Slots) -> tuple[Any, ...]:
    """`x`, `temperature`, `where` and the filters."""
    return *row_operands(slots), *map(slots.get, FILTERS)


class Prepared(NamedTuple):
    work: Buffer
    copies: int


def prepare_long_rows(recorder: Recorder, axis: int, slots: Slots, lists: bool) -> Prepared:
    """Start all that comes before `cut_long_row`. Unless that `lists`, it needs only summaries."""
    x, bound = slots["x"], slots.get("top_k_bound")
    length, blocks = x.shape[axis], count_blocks(x, axis)
    # As k nears the number of blocks, the kth of their maxima lets through far more than k entries.
    small_k, keys, copies = min(blocks * 3 // 5, 512), length if lists else 0, 0
    parts = min(-(-blocks // 8), -(-_PROGRAMS // count_rows(x, axis)), 256)
    if lists and bound is not None and bound <= small_k:
        keys = bound * BLOCK.value
    elif lists and length > LISTED_WHOLE:
        copies = min(triton.next_power_of_2(-(-parts // 8)), 8)
        keys = length if "top_k" in slots or "top_p" in slots else 1  # min-p lists nothing.
    work = allocate_work(recorder, x, axis, keys, copies)
    start_summaries(recorder, axis, row_operands(slots), work, lists, copies)
    if copies:
        tiles = tiling.Tiling(Shape(1, 4, 512, copies), 4, length, parts)
        recorder.start(nucleus.histogram, tiles, axis, *operands_of(slots), work, small_k)
        recorder.start(nucleus.collect, tiles, axis, *operands_of(slots), work)
    return Prepared(work, copies)


def whole_rows(length: int) -> tiling.Tiling:
    """A tile of several short rows, with up to eight entries for each thread."""
    width = triton.next_power_of_2(length)
    return tiling.Tiling((1024 // max(width, 8), width), 4, length, 1)


def start_cuts(recorder: Recorder, axis: int, slots: Slots) -> Buffer:
    """Return an array with each row's `TOP` and `CUT`."""
    x, operands = slots["x"], operands_of(slots)
    if x.shape[axis] <= BLOCK.value:
        cuts = recorder.per_row(x, axis, 2, "int64")
        recorder.start(cut_short_rows, whole_rows(x.shape[axis]), axis, *operands, cuts)
        return cuts
    work, copies = prepare_long_rows(recorder, axis, slots, "top_k" in slots or "top_p" in slots)
    tiles = one_program_a_row(x, axis, copies)
    recorder.start(cut_long_rows, tiles, axis, *operands, work, flags=(False,))
    return work
