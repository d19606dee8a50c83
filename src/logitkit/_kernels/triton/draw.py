"""The launches of the filters and of the draw."""

from typing import Any

from . import filters, sampling, score, tiling
from .recorder import Buffer, Recorder, Slots
from .shift import row_operands

_FILTERS = ("top_k", "top_p", "min_p")
_STREAM = ("seed_low", "seed_high", "step_low", "step_high", "row_number")


def launch_keep_mask(recorder: Recorder, axis: int, slots: Slots) -> None:
    tiles = tiling.for_rows(slots["x"], axis, tiling.KEEP_MASK)._replace(parts=1)
    operands = *row_operands(slots), *map(slots.get, _FILTERS), slots["keep"]
    recorder.start(filters.keep_mask, tiles, axis, *operands)


def launch_draw(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, draws = slots["x"], slots["draws"]
    if slots.keys() & _FILTERS:
        keep = recorder.scratch(x.shape, "bool")
        launch_keep_mask(recorder, axis, slots | {"keep": keep})
        slots = slots | {"where": keep}
    rows, length, count = row_operands(slots), x.shape[axis], draws.shape[axis]
    tiles, blocks = tiling.for_blocks(length), None
    if tiles.parts > 1:
        blocks = recorder.per_row(x, axis, tiles.parts * 2)
        operands = *rows, None, None, None, None, blocks
        recorder.start(score.score_parts, tiles, axis, *operands, flags=(False, False))
    given: list[Any] = [*rows, blocks, *map(slots.get, _STREAM)]
    if count > 1:  # The draws become the innermost batch axis.
        last = len(x.shape)
        given = [a.with_axis(last) if isinstance(a, Buffer) and a.shape else a for a in given]
        draws = draws.with_axis(last).swapped(axis, last)
    recorder.start(sampling.draw, tiling.for_draws(length), axis, draws, *given, count)
