"""Each row's k largest entries in order, and their log-probabilities."""

import triton
import triton.language as tl

from .. import KernelFailure
from .blocks import (
    BLOCK,
    LARGEST_K,
    Work,
    allocate_work,
    append,
    as_listed,
    list_candidates,
    locate_row,
    one_program_a_row,
    start_summaries,
    summarise_row,
    work_of,
)
from .cuts import largest_of, whole_rows
from .ranking import NAN_KEY, NO_KEY, bisect, column_of, key_of, load_keys, logit_of, max_of, sum_of
from .recorder import Recorder, Slots
from .shift import (
    ROW_MAX,
    SUM_EXP_M1,
    exp_shifted,
    live_logits,
    log1p,
    row_operands,
    scale_of,
    shift,
)
from .tiles import Operand, Tile, Values, address, locate, moved, put, write

_COMPARED = tl.constexpr(8)


@triton.jit
def _put_ranked(
    tokens: Operand, log_probs: Operand, places: Tile, keys: Values, row: tl.tuple
) -> None:
    """A row that holds NaN gives its first k indices."""
    top, scale, sum_exp_m1 = row
    found = tl.where(top == NAN_KEY, places.columns, column_of(keys))
    tl.store(address(tokens, places, places.columns), found, places.has_entry)
    write(log_probs, places, shift(logit_of(keys), logit_of(top), scale) - log1p(sum_exp_m1))


@triton.jit
def top_k_short_rows(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, k: Operand,
    tokens: Operand, log_probs: Operand, stats: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Take the largest key that is left, k times."""
    tile = locate(extent, SHAPE)
    logits, scale = live_logits(x, where, tile), scale_of(temperature, tile)
    keys = key_of(logits, tile.columns)
    top = largest_of(keys, scale)
    sum_exp_m1 = sum_of(tl.where(keys == top, 0.0, exp_shifted(logits, logit_of(top), scale)))
    sum_exp_m1 = tl.where(top == NAN_KEY, logit_of(top), sum_exp_m1)
    put(stats, tile, logit_of(top), ROW_MAX)
    put(stats, tile, sum_exp_m1, SUM_EXP_M1)
    key, place = top, tl.full((), 0, tl.int32)
    while place < k[0]:
        _put_ranked(tokens, log_probs, moved(tile, place, True), key, (top, scale, sum_exp_m1))
        key = max_of(tl.where(keys < key, keys, NO_KEY))
        place += 1


@triton.jit
def _rank_largest(
    x: Operand, where: Operand, tile: Tile, work: Work, k: Values, top: Values,
    WIDTH: tl.constexpr, SHAPE: tl.constexpr,
) -> tuple[Values, Values]:  # fmt: skip
    """The k largest keys in any order, and for each the number that are larger."""
    any_entry = tl.full((), NO_KEY + 1, tl.int64)
    count = list_candidates(x, where, tile, work, k, any_entry, top, SHAPE)
    cut = bisect(as_listed(work.keys, count, SHAPE), None, k, any_entry, top)
    found, start = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    while start < count:
        keys = load_keys(work.keys, count, start, SHAPE.keys)
        found = append(work.chosen, found, keys, keys >= cut)
        start += SHAPE.keys
    tl.debug_barrier()
    largest, start = load_keys(work.chosen, k, 0, WIDTH), tl.full((), 0, tl.int32)
    places = tl.full((WIDTH,), 0, tl.int32)
    while start < k:
        for at in tl.static_range(_COMPARED):
            places += tl.load(work.chosen + start + at, start + at < k, NO_KEY) > largest
        start += _COMPARED
    return largest, places


@triton.jit
def top_k_long_rows(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, scratch: Operand,
    k: Operand, tokens: Operand, log_probs: Operand, stats: Operand,
    WIDTH: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate_row(extent)
    work, scale = work_of(scratch, tile, SHAPE), scale_of(temperature, tile)
    top, sum_exp_m1 = summarise_row(work, scale, SHAPE)
    put(stats, tile, logit_of(top), ROW_MAX)
    put(stats, tile, sum_exp_m1, SUM_EXP_M1)
    keys, places = tl.full((WIDTH,), top, tl.int64), tl.arange(0, WIDTH)
    if WIDTH > 1:  # noqa: SIM102, as this one is decided when it compiles
        if top != NAN_KEY:
            keys, places = _rank_largest(x, where, tile, work, k[0], top, WIDTH, SHAPE)
    _put_ranked(
        tokens, log_probs, moved(tile, places, places < k[0]), keys, (top, scale, sum_exp_m1)
    )


def launch_top_k(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, rows, k = slots["x"], row_operands(slots), slots["tokens"].shape[axis]
    results = slots["tokens"], slots.get("log_probs"), slots.get("stats")
    if x.shape[axis] <= BLOCK.value:
        return recorder.start(top_k_short_rows, whole_rows(x.shape[axis]), axis, *rows, k, *results)
    if k > LARGEST_K.value:
        raise KernelFailure("comparing each pair of so many entries is slower than a sort")
    work = allocate_work(recorder, x, axis, min(x.shape[axis], k * BLOCK.value) if k > 1 else 0)
    start_summaries(recorder, axis, rows, work, False, 0)
    tiles, width = one_program_a_row(x, axis), 1 if k == 1 else max(triton.next_power_of_2(k), 32)
    recorder.start(top_k_long_rows, tiles, axis, *rows, work, k, *results, flags=(width,))
