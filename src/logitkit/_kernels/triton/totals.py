"""A loss that is summed or averaged over the whole call.

Each program adds up its losses and their weights in float64, which holds any product of two floats.
A second launch adds the programs' sums, in a fixed order, unless there is only one program.
"""

from typing import Any

import triton
import triton.language as tl

from ..._definitions.loss_weights import LEAST_TOTAL
from . import tiling
from .recorder import Recorder, Slots, count_programs, joined_axes
from .shift import TINY
from .tiles import Operand, Values

_LEAST, _MOST = tl.constexpr(LEAST_TOTAL * TINY.value), tl.constexpr(1 / TINY.value)
_MOST_AT_ONCE = 8192


@triton.jit
def _put_totals(found: tl.tuple, loss: Operand, factors: tl.tuple, MEAN: tl.constexpr) -> None:
    total = tl.full((), 0, tl.float64)
    for at in tl.static_range(len(found) // 2):
        weight, factor = found[2 * at + 1], tl.full((), 1, tl.float64)
        if MEAN:  # With no weight it is 0, and with a total that float32 cannot divide by, NaN.
            factor = tl.where((weight >= _LEAST) & (weight <= _MOST), 1 / weight, float("nan"))
            factor = tl.where(weight == 0, 0.0, factor)
        total += found[2 * at] * factor
        if factors[at] is not None:
            tl.store(factors[at][0], factor)
    tl.store(loss[0], total)


@triton.jit
def add_to_totals(
    terms: tl.tuple, partial: Operand, loss: Operand, factors: tl.tuple, MEAN: tl.constexpr
) -> None:
    """`terms` are pairs: weighted losses, then their weights. Each pair has one of `factors`."""
    found = ()
    for at in tl.static_range(len(terms)):
        found += (tl.sum(terms[at]),)
    if partial is None:
        _put_totals(found, loss, factors, MEAN)
    else:
        for at in tl.static_range(len(terms)):
            tl.store(
                partial[0] + at * tl.num_programs(0).to(tl.int64) + tl.program_id(0), found[at]
            )


@triton.jit
def _add_partial(first: Values, count: Values, WIDTH: tl.constexpr) -> Values:
    total, start = tl.full((WIDTH,), 0, tl.float64), tl.full((), 0, tl.int64)
    while start < count:
        at = start + tl.arange(0, WIDTH)
        total += tl.load(first + at, at < count, 0.0)
        start += WIDTH
    return total


@triton.jit
def finish_totals(
    extent: tl.tuple, partial: Operand, loss: Operand, factor: Operand, z_factor: Operand,
    TERMS: tl.constexpr, MEAN: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    count, terms = extent[0].to(tl.int64), ()
    for at in tl.static_range(TERMS):
        terms += (_add_partial(partial[0] + at * count, count, SHAPE[1]),)
    add_to_totals(terms, None, loss, (factor, z_factor), MEAN)


def start_with_totals(
    recorder: Recorder, kernel: Any, tiles: tiling.Tiling, axis: int, slots: Slots, terms: int,
    *operands: Any,
) -> None:  # fmt: skip
    """Start a kernel that ends in `partial, loss, factor, z_factor, MEAN`, for `add_to_totals`."""
    results, mean = [slots.get(name) for name in ("loss", "factor", "z_factor")], "mean" in slots
    programs = count_programs(tiles, joined_axes(axis, operands)[0])
    if programs == 1 or "loss" not in slots:
        recorder.start(kernel, tiles, axis, *operands, None, *results, flags=(mean,))
        return
    partial = recorder.scratch((terms * programs,), "float64")
    first = partial._replace(shape=(), strides=())
    recorder.start(kernel, tiles, axis, *operands, first, None, None, None, flags=(mean,))
    width = _MOST_AT_ONCE if programs > 1024 else 1024
    whole = tiling.Tiling(tiling.TileShape(1, width), width // 256, programs, 1)
    recorder.start(finish_totals, whole, 0, partial, *results, flags=(terms, mean))
