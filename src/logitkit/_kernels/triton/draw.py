"""The launches of the filters and of the draw."""

from typing import Any

from triton import next_power_of_2

from ..._definitions.sampling import BLOCK
from . import filters, sampling, score, tiling
from .recorder import Buffer, Recorder, Slots
from .shift import row_operands

_FILTERS = ("top_k", "top_p", "min_p")
_STREAM = ("seed_low", "seed_high", "step_low", "step_high", "row_number")


def launch_keep_mask(recorder: Recorder, axis: int, slots: Slots) -> None:
    tiles = tiling.plain(slots["x"].shape[axis], 8192)._replace(parts=1)
    operands = *row_operands(slots), *map(slots.get, _FILTERS), slots["keep"]
    recorder.start(filters.keep_mask, tiles, axis, *operands)


def for_draws(length: int) -> tiling.Tiling:
    """As wide as the entries of a short row, or the blocks of a vocabulary."""
    width = max(4, next_power_of_2(length)) if length <= BLOCK else 512
    return tiling.Tiling((512 // width, width, 1), 4, length, 1)


def launch_draw(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, draws = slots["x"], slots["draws"]
    if slots.keys() & _FILTERS:
        keep = recorder.scratch(x.shape, "bool")
        launch_keep_mask(recorder, axis, slots | {"keep": keep})
        slots = slots | {"where": keep}
    rows, length, count = row_operands(slots), x.shape[axis], draws.shape[axis]
    tiles, blocks = tiling.Tiling(tiling.TileShape(4, BLOCK), 4, length, -(-length // BLOCK)), None
    if tiles.parts > 1:
        blocks = recorder.per_row(x, axis, tiles.parts * 2)
        operands = *rows, None, None, None, None, blocks
        recorder.start(score.score_parts, tiles, axis, *operands, flags=(False, False))
    given: list[Any] = [*rows, blocks, *map(slots.get, _STREAM)]
    if count > 1:  # The draws become the innermost batch axis.
        last = len(x.shape)
        given = [a.with_axis(last) if isinstance(a, Buffer) and a.shape else a for a in given]
        draws = draws.with_axis(last).swapped(axis, last)
    recorder.start(sampling.draw, for_draws(length), axis, draws, *given, count)
