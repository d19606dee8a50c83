"""`log_softmax` at a list of tokens for each row, and its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import KernelFailure
from . import tiling
from .chunks import locate_span
from .recorder import Recorder, Slots, named
from .score import ignore_index_of, row_stats
from .score_grad import Row, saved_row, weighted_gradient, write_gradient
from .shift import (
    ROW_MAX,
    SUM_EXP_M1,
    exp_shifted,
    live_logits,
    log1p,
    nan_where,
    row_operands,
    scale_of,
    shift,
    summarise_rows,
)
from .tiles import INF, Operand, Tile, Values, address, get, moved, put, read, write

_FEW = tl.constexpr(8)  # So many tokens, at least, are taken in one turn of a loop.
_ONLY_LISTS = tiling.Tiling(tiling.TileShape(4, 1), 4, 1, 1)


class _Tokens(NamedTuple):
    """A stretch of each row's list."""

    listed: Tile  # Where they are in the list.
    named: Tile  # The entries that they name, or -1.
    active: Values


@triton.jit
def _tokens(given: tl.tuple, tile: Tile, places: Values) -> _Tokens:
    tokens, ignore_index, count, classes = given
    listed = moved(tile, places, places < count[0])
    token = tl.load(address(tokens, listed, places), listed.has_entry, 0).to(tl.int64)
    active = listed.has_entry
    if ignore_index is not None:
        active &= token != ignore_index[0]
    known = active & (token >= 0) & (token < classes[0])
    return _Tokens(
        listed, moved(tile, tl.where(known, token.to(classes[0].dtype), -1), known), active
    )


@triton.jit
def _places(start: Values, WIDTH: tl.constexpr) -> Values:
    return start + tl.arange(0, WIDTH)[None, :, None]


@triton.jit
def pick(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, known: Operand,
    tokens: Operand, ignore_index: Operand, count: Operand, classes: Operand,
    log_probs: Operand, stats: Operand,
    STEPS: tl.constexpr, WIDTH: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """`known` has the stats of rows that are too long for one program."""
    span, given = locate_span(extent, x, SHAPE), (tokens, ignore_index, count, classes)
    tile, scale = span.tile, scale_of(temperature, span.tile)
    # 0 for a row with no token, 2 for one with a token that is no class, and otherwise 1.
    state, start = tl.full((SHAPE.rows, WIDTH, 1), 0, tl.int32), tl.full((), 0, tl.int32)
    while start < count[0]:
        for _ in tl.static_range(STEPS):
            some = _tokens(given, tile, _places(start, WIDTH))
            state = tl.maximum(state, tl.where(some.named.has_entry, 1, some.active * 2))
            start += WIDTH
    state = tl.max(state, 1, keep_dims=True)

    if known is None:
        row_max, sum_exp_m1 = summarise_rows(x, where, span, scale, SHAPE)
    else:
        row_max, sum_exp_m1 = get(known, tile, ROW_MAX), get(known, tile, SUM_EXP_M1)
    sum_exp_m1 = tl.where(state == 0, 0.0, nan_where(state == 2, sum_exp_m1))
    row_max = tl.where(state == 0, -INF, nan_where(sum_exp_m1 != sum_exp_m1, row_max))
    log_total, start = log1p(sum_exp_m1), tl.full((), 0, tl.int32)
    while start < count[0]:
        for _ in tl.static_range(STEPS):
            some = _tokens(given, tile, _places(start, WIDTH))
            log_p = shift(live_logits(x, where, some.named), row_max, scale) - log_total
            write(log_probs, some.listed, tl.where(some.active, log_p, 0.0))
            start += WIDTH
    put(stats, tile, row_max, ROW_MAX)
    put(stats, tile, sum_exp_m1, SUM_EXP_M1)


# The gradient is log_softmax's, for a g that is 0 but at the tokens: g - p sum(g). First every
# entry gets -p sum(g), and then each token's entry is written again. A token that is listed twice
# adds up both of its g each time, so the two writes agree and no atomic is needed.


@triton.jit
def _sums_of_g(
    x: Operand, where: Operand, given: tl.tuple, grad_log_probs: Operand, row: Row, tile: Tile,
    STEPS: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[Values, Values]:  # fmt: skip
    """Off and on the maxima. A log-probability that is constant passes none."""
    rest = tl.full((tile.rows.shape[0], WIDTH, 1), 0, tl.float32)
    top, start = rest, tl.full((), 0, tl.int32)
    while start < given[2][0]:
        for _ in tl.static_range(STEPS):
            some = _tokens(given, tile, _places(start, WIDTH))
            shifted = shift(live_logits(x, where, some.named), row.row_max, row.scale)
            g = read(grad_log_probs, some.listed, 0.0)
            g = tl.where((shifted == -INF) | row.saturated, 0.0, g)
            rest, top = rest + tl.where(shifted == 0, 0.0, g), top + tl.where(shifted == 0, g, 0.0)
            start += WIDTH
    return tl.sum(rest, 1, keep_dims=True), tl.sum(top, 1, keep_dims=True)


@triton.jit
def _g_of(chosen: tl.tuple, given: tl.tuple, grad_log_probs: Operand, tile: Tile) -> tl.tuple:
    """For each array of `chosen` tokens, the sum of g over every place that lists them."""
    totals, start = (), tl.full((), 0, tl.int32)
    for at in tl.static_range(len(chosen)):
        totals += (tl.full(chosen[at].shape, 0, tl.float32),)
    while start < given[2][0]:
        for _ in tl.static_range(_FEW):
            other, added = _tokens(given, tile, _places(start, 1)), ()
            g = read(grad_log_probs, other.listed, 0.0)
            for at in tl.static_range(len(chosen)):
                added += (totals[at] + tl.where(other.named.columns == chosen[at], g, 0.0),)
            totals, start = added, start + 1
    return totals


@triton.jit
def pick_grad(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    tokens: Operand, ignore_index: Operand, count: Operand, classes: Operand,
    grad_log_probs: Operand, grad_x: Operand,
    EVERY: tl.constexpr, LISTED: tl.constexpr,
    STEPS: tl.constexpr, WIDTH: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span, given = locate_span(extent, x, SHAPE), (tokens, ignore_index, count, classes)
    tile = span.tile
    row = saved_row(stats, temperature, tile)
    rest, top = _sums_of_g(x, where, given, grad_log_probs, row, tile, STEPS, WIDTH)
    if EVERY:
        terms = (), (), (), (), ()
        write_gradient(
            (x, where, None, None), row, 0 - (rest + top), terms, grad_x, None, span, SHAPE
        )
    if LISTED:
        tl.debug_barrier()  # Another thread may have written the entry.
        start = tl.full((), 0, tl.int32)
        while start < count[0]:
            chosen = ()
            for _ in tl.static_range(STEPS):
                chosen += (_tokens(given, tile, _places(start, WIDTH)).named.columns,)
                start += WIDTH
            totals = _g_of(chosen, given, grad_log_probs, tile)
            for at in tl.static_range(STEPS):
                values = live_logits(x, where, moved(tile, chosen[at], chosen[at] >= 0))
                shifted = shift(values, row.row_max, row.scale)
                exps = exp_shifted(values, row.row_max, row.scale)
                gradient = weighted_gradient(totals[at], (1.0, rest, top), shifted, exps, row)
                moves = (values != -INF) & ~row.saturated
                write(grad_x, moved(tile, chosen[at], moves), gradient * row.scale)


def _listed(axis: int, slots: Slots) -> tuple[object, ...]:
    tokens, classes = slots["tokens"], slots["x"].shape[axis]
    return tokens, ignore_index_of(slots, "tokens"), tokens.shape[axis], classes


def _turn(count: int, tiles: tiling.Tiling) -> tuple[int, int]:
    """`STEPS` and `WIDTH`. The threads that share a row share its tokens."""
    shape, count = tiles.shape, tiling.next_power_of_2(count)
    width = min(count, max(tiles.warps * 32 // shape[0], 1))
    return max(min(count, _FEW.value) // width, 1), width


def launch_pick(recorder: Recorder, axis: int, slots: Slots) -> None:
    where, count, known = slots.get("where"), slots["tokens"].shape[axis], None
    tiles = tiling.for_rows(axis, tiling.REDUCE_MORE if where else tiling.PICK, slots["x"], where)
    if tiles.parts > 1:
        known, tiles = row_stats(recorder, axis, slots), _ONLY_LISTS
    results = named(pick, slots, "log_probs", "stats")
    operands = *row_operands(slots), known, *_listed(axis, slots), *results
    recorder.start(pick, tiles, axis, *operands, flags=_turn(count, tiles))


def launch_pick_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, grad_x, count = slots["x"], slots["grad_x"], slots["tokens"].shape[axis]
    if count**2 > 64 * max(x.shape[axis], 1024):
        raise KernelFailure("comparing each pair of so many tokens is slower than the definition")
    given = *row_operands(slots), slots["stats"], *_listed(axis, slots), slots["grad_log_probs"]
    tiles = tiling.for_rows(axis, tiling.PICK_GRAD, x, slots.get("where"), grad_x)
    flags = True, tiles.parts == 1, *_turn(count, tiles)
    recorder.start(pick_grad, tiles, axis, *given, grad_x, flags=flags)
    if tiles.parts > 1:
        flags = False, True, *_turn(count, _ONLY_LISTS)
        recorder.start(pick_grad, _ONLY_LISTS, axis, *given, grad_x, flags=flags)
