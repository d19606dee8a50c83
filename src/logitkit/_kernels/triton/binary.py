"""Binary cross-entropy and its gradient. `_definitions/binary.py` has the formula."""

import numpy as np
import triton
import triton.language as tl

from ..._core.operation import FRACTION
from ..._definitions.binary import BINARY_LOSS
from . import tiling
from .chunks import Chunk, last_pass, load, locate_span, maxima
from .polynomials import evaluate, fit
from .recorder import Buffer, Recorder, Slots, named
from .shift import LOG2_E, TINY, bounds_of, in_range, mul_no_nan, reciprocal
from .sums import start_summing
from .tiles import INF, Operand, Values, get, put
from .totals import add_to_totals, start_with_totals

_TARGETS, _WEIGHTS = bounds_of(FRACTION), bounds_of(BINARY_LOSS.records["sample_weight"])
_LOG1P_OVER = fit(lambda e: np.log1p(e) / e, 9, 0, 1)  # Its relative error is under 1e-8.
_SHRINK = tl.constexpr(2.0**-18)  # So that a program's sum of losses cannot overflow.


@triton.jit
def _weight(operand: Operand, chunk: Chunk) -> Values:
    if operand is None:
        weight = get(None, chunk.tile) + 1
    elif len(operand) == 1:
        weight = get(operand, chunk.tile)
    else:
        weight = in_range(load(operand, chunk, 0.0), _WEIGHTS)
    return weight


@triton.jit
def _terms(
    chunk: Chunk, x: Operand, targets: Operand, pos_weight: Operand, sample_weight: Operand
) -> tuple[Values, Values, Values, Values, Values]:
    """x, exp(-|x|), 1 - y, c y and w. With no weight, x = -inf and y = 0, whose loss is 0."""
    values, y = load(x, chunk, -INF).to(tl.float32), in_range(load(targets, chunk, 0.0), _TARGETS)
    weight = _weight(sample_weight, chunk)
    if sample_weight is not None:
        values, y = tl.where(weight == 0, -INF, values), tl.where(weight == 0, 0.0, y)
    return values, tl.exp2(tl.abs(values) * -LOG2_E), 1 - y, y * _weight(pos_weight, chunk), weight


@triton.jit
def _losses(
    chunk: Chunk, x: Operand, targets: Operand, pos_weight: Operand, sample_weight: Operand
) -> tuple[Values, Values]:
    """Before the sample weights, and those."""
    values, small, negative, positive, weight = _terms(chunk, x, targets, pos_weight, sample_weight)
    tail = small * evaluate(_LOG1P_OVER, small)
    if pos_weight is not None:
        tail *= negative + positive
    return mul_no_nan(tl.where(values > 0, negative, positive), tl.abs(values)) + tail, weight


@triton.jit
def _loss_step(chunk: Chunk, arrays: tl.tuple) -> tuple[Values, Values]:
    losses, weight = _losses(chunk, *arrays)
    return losses * weight, losses * weight


@triton.jit
def binary_loss(
    extent: tl.tuple, x: Operand, targets: Operand, pos_weight: Operand, sample_weight: Operand,
    output: Operand, row_loss: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span, arrays = locate_span(extent, x, SHAPE), (x, targets, pos_weight, sample_weight)
    found = last_pass(_loss_step, (arrays,), (output,), span, SHAPE)
    put(row_loss, span.tile, found[0], span.tile.part)


@triton.jit
def _weights_step(chunk: Chunk, sample_weight: Operand) -> tuple[Values]:
    return (_weight(sample_weight, chunk),)


@triton.jit
def _total_step(
    chunk: Chunk, arrays: tl.tuple, per_unit: Values, SHRINK: tl.constexpr
) -> tuple[Values, Values]:
    losses, weight = _losses(chunk, *arrays)
    if arrays[3] is None:
        terms = losses * SHRINK
    else:  # However small its weight, an infinite loss stays so.
        weight *= per_unit
        terms = tl.where(losses == INF, INF, weight * (losses * SHRINK))
    return terms, tl.where(weight > 0, weight, 0.0)


@triton.jit
def binary_total(
    extent: tl.tuple, x: Operand, targets: Operand, pos_weight: Operand, sample_weight: Operand,
    entries: Operand, partial: Operand, loss: Operand, factor: Operand, z_factor: Operand,
    MEAN: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """A mean's weights are added in `unit`s of the largest, so that float32 holds their sums."""
    span, arrays = locate_span(extent, x, SHAPE), (x, targets, pos_weight, sample_weight)
    tile = span.tile
    unit = get(None, tile) + 1
    if MEAN and sample_weight is not None:
        unit = maxima(_weights_step, (sample_weight,), span, SHAPE)[0]
        unit = tl.where(unit > TINY, tl.minimum(unit, 1 / TINY), TINY)
    SHRINK: tl.constexpr = _SHRINK if MEAN else 1.0
    total, weight = last_pass(_total_step, (arrays, reciprocal(unit), SHRINK), (), span, SHAPE)
    total = tl.where(tile.has_row, total.to(tl.float64) * unit.to(tl.float64) / SHRINK, 0.0)
    if entries is None:
        weight = tl.where(tile.has_row, weight.to(tl.float64) * unit.to(tl.float64), 0.0)
    else:  # All entries weigh the same, so the first row counts them.
        each = get(None, tile, 0, tl.float64) + entries[0]
        if sample_weight is not None:
            each *= get(sample_weight, tile, 0, tl.float64)
        weight = tl.where(tile.rows + tl.program_id(0) == 0, each, 0.0)
    add_to_totals((total, weight), partial, loss, (factor,), MEAN)


@triton.jit
def _gradient_step(
    chunk: Chunk, arrays: tl.tuple, grad_output: Operand, g: Values, factor: Values
) -> tuple[Values]:
    """w ((1 - y) sigmoid(x) - c y sigmoid(-x)). An infinite logit gets no gradient."""
    values, small, negative, positive, weight = _terms(chunk, *arrays)
    slope = tl.where(values > 0, negative - positive * small, negative * small - positive)
    if grad_output is not None:
        g += load(grad_output, chunk, 0.0).to(tl.float32)
    gradient = slope * reciprocal(1 + small) * (weight * factor * g)
    return (tl.where(tl.abs(values) == INF, 0.0, gradient),)


@triton.jit
def binary_grad(
    extent: tl.tuple, x: Operand, targets: Operand, pos_weight: Operand, sample_weight: Operand,
    grad_output: Operand, grad_row_loss: Operand, grad_loss: Operand, factor: Operand,
    grad_x: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span, arrays = locate_span(extent, x, SHAPE), (x, targets, pos_weight, sample_weight)
    g, scale = get(grad_row_loss if grad_loss is None else grad_loss, span.tile), 1.0
    if factor is not None:
        scale = get(factor, span.tile)
    last_pass(_gradient_step, (arrays, grad_output, g, scale), (grad_x,), span, SHAPE)


def _arranged(axis: int, slots: Slots) -> tuple[int, Slots, tiling.Tiling]:
    """Rows mean nothing to most of this work, so make all entries one row if the layouts allow."""
    x, arrays = slots["x"], {n: a for n, a in slots.items() if isinstance(a, Buffer) and a.shape}
    alike = all(
        a.size == 1 or (a.shape, a.strides) == (x.shape, x.strides) for a in arrays.values()
    )
    if alike and x.is_packed and not slots.keys() & ("row_loss", "grad_row_loss"):
        axis, slots = 0, slots | {name: array.flat() for name, array in arrays.items()}
    names = ("targets", "pos_weight", "sample_weight", "output", "grad_output", "grad_x")
    others = [slots[name] for name in names if name in arrays]
    return axis, slots, tiling.for_rows(axis, tiling.BINARY, slots["x"], *others)


def launch_binary_loss(recorder: Recorder, axis: int, slots: Slots) -> None:
    axis, slots, tiles = _arranged(axis, slots)
    operands = named(binary_loss, slots, "x", "output")
    start_summing(recorder, binary_loss, tiles, axis, slots.get("row_loss"), *operands)


def launch_binary_total(recorder: Recorder, axis: int, slots: Slots) -> None:
    axis, slots, tiles = _arranged(axis, slots)
    entries = None if isinstance(slots.get("sample_weight"), Buffer) else slots["x"].size
    operands = *named(binary_total, slots, "x", "sample_weight"), entries
    start_with_totals(recorder, binary_total, tiles, axis, slots, 2, *operands)


def launch_binary_loss_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    axis, slots, tiles = _arranged(axis, slots)
    recorder.start(binary_grad, tiles, axis, *named(binary_grad, slots, "x", "grad_x"))


launch_binary_total_grad = launch_binary_loss_grad
