"""logsumexp with weights, by the method of `_definitions/weighted.py`.

A part of a long row is summarised as its origin, the weight there, and the two sums. The summaries
then merge as if each part were one entry.
"""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..._definitions.weighted import RESCALE
from . import tiling
from .chunks import Chunk, Span, last_pass, load, locate_span, maxima, sums
from .recorder import Recorder, Slots, named
from .shift import LOG2_E, TINY, load_logits, log1p, nan_where, origin
from .tiles import INF, INTERPRETED, Operand, Values, get, put

_RESCALE, _LOG_RESCALE = tl.constexpr(RESCALE), tl.constexpr(math.log(RESCALE))
_SECTIONS = tl.constexpr(4)


@triton.jit
def _entries(
    chunk: Chunk, x: Operand, where: Operand, weights: Operand, parts: Operand
) -> tl.tuple:
    """The logits and the weights. Where one hides an entry, the other does too."""
    if parts is None:
        values, weight = load_logits(chunk, x, where), load(weights, chunk, 0.0).to(tl.float32)
        weight = tl.where(values == -INF, 0.0, weight)
        values = tl.where(weight == 0, -INF, values)
    else:
        values, weight = load(parts, chunk, -INF), load(parts, chunk, 0.0, chunk.tile.length)
    return values, weight


@triton.jit
def _sizes_step(chunk: Chunk, arrays: tl.tuple) -> tuple[Values]:
    """x + log|w|. It only chooses the origin, so a rough logarithm will do."""
    values, weight = _entries(chunk, *arrays)
    size = tl.maximum(tl.abs(weight), TINY)
    return (values + (tl.log(size) if INTERPRETED else libdevice.fast_logf(size)),)


@triton.jit
def _origin_step(chunk: Chunk, arrays: tl.tuple, largest: Values) -> tuple[Values]:
    return (tl.where(_sizes_step(chunk, arrays)[0] == largest, _entries(chunk, *arrays)[0], -INF),)


@triton.jit
def _weight_step(chunk: Chunk, arrays: tl.tuple, top: Values) -> tuple[Values]:
    values, weight = _entries(chunk, *arrays)
    return (tl.where(values == top, tl.abs(weight), 0.0),)


@triton.jit
def _scale_for(weight: Values, POWER: tl.constexpr) -> Values:
    """s, or with a `POWER` of -1 its reciprocal."""
    scale = tl.where(weight < 1 / _RESCALE, _RESCALE**POWER, 1.0)
    return tl.where(weight > _RESCALE, _RESCALE**-POWER, scale)


@triton.jit
def _root(values: Values, top: Values, scale: Values) -> Values:
    """r = s exp(z / 2)."""
    return (
        tl.where(values == origin(top), 1.0, tl.exp2((values - origin(top)) * (LOG2_E / 2))) * scale
    )


@triton.jit
def _sums_step(chunk: Chunk, arrays: tl.tuple, top: Values, scale: Values) -> tuple[Values, Values]:
    """The terms at the origin, and the others."""
    values, weight = _entries(chunk, *arrays)
    root, leads, parts = _root(values, top, scale), values == origin(top), arrays[3]
    if parts is None:
        terms = weight * root * root
        lead, rest = tl.where(leads, terms, 0.0), tl.where(leads, 0.0, terms)
    else:
        root *= _scale_for(weight, -1)
        terms = load(parts, chunk, 0.0, chunk.tile.length * 2) * root * root
        rest = load(parts, chunk, 0.0, chunk.tile.length * 3) * root * root
        lead, rest = tl.where(leads, terms, 0.0), tl.where(leads, rest, rest + terms)
    return lead, rest


@triton.jit
def _summary(arrays: tl.tuple, span: Span, SHAPE: tl.constexpr) -> tl.tuple:
    largest = maxima(_sizes_step, (arrays,), span, SHAPE)[0]
    top = maxima(_origin_step, (arrays, largest), span, SHAPE)[0]
    weight = maxima(_weight_step, (arrays, top), span, SHAPE)[0]
    lead, rest = sums(_sums_step, (arrays, top, _scale_for(weight, 1)), span, SHAPE)
    return top, weight, lead, rest


@triton.jit
def weighted_parts(
    extent: tl.tuple, x: Operand, where: Operand, weights: Operand, parts: Operand, out: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span = locate_span(extent, x, SHAPE)
    found = _summary((x, where, weights, parts), span, SHAPE)
    for at in tl.static_range(_SECTIONS):
        put(out, span.tile, found[at], extent[1] * at + span.tile.part)


@triton.jit
def weighted_logsumexp(
    extent: tl.tuple, x: Operand, where: Operand, weights: Operand, parts: Operand,
    logsumexp: Operand, sign: Operand, stats: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span = locate_span(extent, x, SHAPE)
    top, weight, lead, rest = _summary((x, where, weights, parts), span, SHAPE)
    # The entries at the origin lead. While they outweigh the rest, log1p keeps the rest.
    total, leads, scale = lead + rest, tl.abs(lead) > 2 * tl.abs(rest), _scale_for(weight, 1)
    size = tl.where(leads, lead, total)
    log_scale = tl.where(scale == 1, 0.0, tl.where(scale > 1, _LOG_RESCALE, -_LOG_RESCALE))
    result = tl.log(tl.abs(size)) - 2 * log_scale + log1p(tl.where(leads, rest / size, 0.0)) + top
    result = tl.where(total == 0, tl.where(top == INF, float("nan"), -INF), result)
    if sign is None:
        result, total = nan_where(total < 0, result), tl.where(total < 0, 0.0, total)
    put(logsumexp, span.tile, result)
    put(sign, span.tile, tl.where(total > 0, 1.0, tl.where(total < 0, -1.0, total)))
    put(stats, span.tile, top, 0)
    put(stats, span.tile, total, 1)
    put(stats, span.tile, scale, 2)


@triton.jit
def _gradient_step(
    chunk: Chunk, x: Operand, where: Operand, weights: Operand, top: Values, scale: Values,
    factor: Values,
) -> tuple[Values, Values]:  # fmt: skip
    """grad_w = g exp(z) / sum(w exp(z)), and grad_x = w grad_w."""
    values, weight = load_logits(chunk, x, where), load(weights, chunk, 0.0).to(tl.float32)
    root, dead = _root(values, top, scale), values == -INF
    of_x = tl.where(dead | (weight == 0), 0.0, weight * root * root * factor)
    return of_x, tl.where(dead, 0.0, tl.where(root * root < INF, root * root, 0.0) * factor)


@triton.jit
def weighted_logsumexp_grad(
    extent: tl.tuple, x: Operand, where: Operand, weights: Operand, stats: Operand,
    grad_logsumexp: Operand, grad_x: Operand, grad_weights: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span = locate_span(extent, x, SHAPE)
    tile = span.tile
    top, total, scale = get(stats, tile, 0), get(stats, tile, 1), get(stats, tile, 2)
    factor = tl.where(total == 0, 0.0, get(grad_logsumexp, tile) / total)
    given = x, where, weights, top, scale, factor
    last_pass(_gradient_step, given, (grad_x, grad_weights), span, SHAPE)


def launch_weighted_logsumexp(recorder: Recorder, axis: int, slots: Slots) -> None:
    x, where, weights, parts = slots["x"], slots.get("where"), slots["weights"], None
    tiles = tiling.for_rows(axis, tiling.WEIGHTED, x, where, weights)
    while tiles.parts > 1:
        out = recorder.per_row(x, axis, tiles.parts * _SECTIONS.value)
        recorder.start(weighted_parts, tiles, axis, x, where, weights, parts, out)
        parts, tiles = out, tiling.plain(tiles.parts)
    results = named(weighted_logsumexp, slots, "logsumexp", "stats")
    recorder.start(weighted_logsumexp, tiles, axis, x, where, weights, parts, *results)


def launch_weighted_logsumexp_grad(recorder: Recorder, axis: int, slots: Slots) -> None:
    others = map(slots.get, ("where", "weights", "grad_x", "grad_weights"))
    tiles = tiling.for_rows(axis, tiling.ENTRYWISE, slots["x"], *others)
    operands = named(weighted_logsumexp_grad, slots, "x", "grad_weights")
    recorder.start(weighted_logsumexp_grad, tiles, axis, *operands)
