"""The penalties and their gradient, in three launches: count the tokens, copy the logits or their
gradient, and then write the penalised entries again.

Every place that lists a token writes the same value to its entry, so duplicates need no care.
"""

from typing import Any

import triton
import triton.language as tl

from ..._definitions.penalties import PENALTIES
from . import tiling
from .recorder import Recorder, Slots
from .score import ignore_index_of
from .shift import bounds_of, in_range, nan_where
from .tiles import (
    INF,
    Operand,
    Tile,
    Values,
    address,
    get,
    locate,
    moved,
    put,
    read,
    stretch,
    write,
)

_REPETITIONS, _OFFSETS = bounds_of(PENALTIES["repetition"]), bounds_of(PENALTIES["presence"])


@triton.jit
def _stretch_of(
    history: tl.tuple, tile: Tile, part: Values, SHAPE: tl.constexpr
) -> tuple[Tile, Tile, Values]:
    """Some places in a history, the entries that they name, and which of them name no class."""
    tokens, count, ignore_index = history
    places, within = stretch(part, count[0], SHAPE)
    listed = moved(tile, places, within)
    token, active = (
        tl.load(address(tokens, listed, places), listed.has_entry, 0).to(tl.int64),
        listed.has_entry,
    )
    if ignore_index is not None:
        active &= token != ignore_index[0]
    known = (token >= 0) & (token < tile.length)
    return listed, moved(tile, token, active & known), active & ~known


@triton.jit
def _check(history: tl.tuple, table: Operand, tile: Tile, SHAPE: tl.constexpr) -> Values:
    """Whether each row has a token that is no class. It also zeroes the `table` at the tokens."""
    bad, part = tl.full((SHAPE[0], SHAPE[1]), 0, tl.int32), tl.full((), 0, tl.int32)
    if history[0] is not None:
        while part * SHAPE[1] < history[1][0]:
            _, entries, unknown = _stretch_of(history, tile, part, SHAPE)
            write(table, entries, tl.full(bad.shape, 0, tl.float32))
            bad |= unknown.to(tl.int32)
            part += 1
    return tl.max(bad, 1, keep_dims=True) > 0


@triton.jit
def count_tokens(
    extent: tl.tuple, result: Operand, tokens: Operand, length: Operand, ignore_index: Operand,
    prompt: Operand, prompt_length: Operand, prompt_ignore_index: Operand,
    repetition: Operand, presence: Operand, frequency: Operand, counts: Operand, factors: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """How often each place's token occurs, and for each row a factor of 1, or NaN if it is bad.

    The result has not been written yet, so it serves as the table to count in.
    """
    tile, history = locate(extent, SHAPE), (tokens, length, ignore_index)
    bad = _check((prompt, prompt_length, prompt_ignore_index), None, tile, SHAPE)
    if counts is None:
        bad |= _check(history, None, tile, SHAPE)
    else:
        bad |= _check(history, result, tile, SHAPE)
        for phase in tl.static_range(2):
            tl.debug_barrier()
            part = tl.full((), 0, tl.int32)
            while part * SHAPE[1] < length[0]:
                listed, entries, _ = _stretch_of(history, tile, part, SHAPE)
                table = address(result, entries, entries.columns)
                if phase == 0:
                    tl.atomic_add(table, 1.0, entries.has_entry, sem="relaxed")
                else:
                    write(counts, listed, tl.load(table, entries.has_entry, 0.0, volatile=True))
                part += 1
    scale = in_range(get(repetition, tile), _REPETITIONS)
    flat, each = in_range(get(presence, tile), _OFFSETS), in_range(get(frequency, tile), _OFFSETS)
    put(factors, tile, nan_where(bad | (scale != scale) | (flat != flat) | (each != each), 1.0))


@triton.jit
def copy_rows(
    extent: tl.tuple, source: Operand, factors: Operand, result: Operand, SHAPE: tl.constexpr
) -> None:
    tile = locate(extent, SHAPE)
    write(result, tile, read(source, tile, 0.0) * get(factors, tile))


@triton.jit
def _rewrite(
    history: tl.tuple, counts: Operand, arrays: tl.tuple, settings: tl.tuple, tile: Tile,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    x, grad_output, result = arrays
    scale, flat, each, factor = settings
    part = tl.full((), 0, tl.int32)
    if history[0] is not None:
        while part * SHAPE[1] < history[1][0]:
            listed, entries, _ = _stretch_of(history, tile, part, SHAPE)
            logits = read(x, entries, 0.0)
            given = logits if grad_output is None else read(grad_output, entries, 0.0)
            values = tl.where(logits > 0, tl.div_rn(given, scale), given * scale)
            if grad_output is not None:
                values = tl.where(tl.abs(logits) < INF, values, given)
            if counts is not None:
                values -= flat + read(counts, listed, 0.0) * each
            write(result, entries, values * factor)
            part += 1


@triton.jit
def rewrite_entries(
    extent: tl.tuple, result: Operand, tokens: Operand, length: Operand, ignore_index: Operand,
    prompt: Operand, prompt_length: Operand, prompt_ignore_index: Operand,
    repetition: Operand, presence: Operand, frequency: Operand, counts: Operand, factors: Operand,
    x: Operand, grad_output: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile, arrays = locate(extent, SHAPE), (x, grad_output, result)
    settings = (
        get(repetition, tile),
        get(presence, tile),
        get(frequency, tile),
        get(factors, tile),
    )
    _rewrite((prompt, prompt_length, prompt_ignore_index), None, arrays, settings, tile, SHAPE)
    tl.debug_barrier()  # A class in both histories must end with its value from `tokens`.
    _rewrite((tokens, length, ignore_index), counts, arrays, settings, tile, SHAPE)


def _history(slots: Slots, name: str, axis: int) -> tuple[Any, int, Any]:
    """Its tokens, how many a row has, and `ignore_index`. An empty one is absent."""
    length = slots[name].shape[axis] if name in slots else 0
    return (slots[name], length, ignore_index_of(slots, name)) if length else (None, 0, None)


def launch_penalise(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, grad_output = slots["x"], slots.get("grad_output")
    result = slots["output" if grad_output is None else "grad_x"]
    tokens, prompt = _history(slots, "tokens", axis), _history(slots, "prompt", axis)
    counts = recorder.per_row(x, axis, tokens[1]) if tokens[1] and grad_output is None else None
    factors = recorder.per_row(x, axis)
    operands = result, *tokens, *prompt, *map(slots.get, PENALTIES), counts, factors
    # A history grows at every step, so few widths serve all of its lengths.
    width = next((width for width in (16, 256) if max(tokens[1], prompt[1]) <= width), 2048)
    lists = tiling.plain(width)._replace(length=x.shape[axis], parts=1)
    recorder.start(count_tokens, lists, axis, *operands)
    recorder.start(copy_rows, tiling.plain(x.shape[axis]), axis, grad_output or x, factors, result)
    recorder.start(rewrite_entries, lists, axis, *operands, x, grad_output)


launch_penalise_grad = launch_penalise
