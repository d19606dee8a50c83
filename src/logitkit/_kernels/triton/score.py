"""The per-row scores that losses are made of, their gradient, and sums of them."""

import triton
import triton.language as tl

from .shift import (
    DEPTH,
    EXCESS,
    LIVE,
    PEAK,
    is_frozen,
    log1p,
    logits,
    mass,
    reciprocal,
    scale_of,
    shift,
    spoiled,
    summarise,
)
from .tiles import INF, Operand, Tile, Values, get, locate, moved, put, read, row_sum, write

# Shifted logits are added in this unit, in which their sum cannot overflow.
_DEPTH_UNIT = tl.constexpr(2.0**64)


@triton.jit
def _summary(
    x: Operand, where: Operand, parts: Operand, tile: Tile, scale: Values,
    MEAN: tl.constexpr, SHAPE: tl.constexpr,
) -> tuple[Values, Values, Values, Values]:  # fmt: skip
    """Summarise logits, or the summaries of their `parts` if given.

    For the `MEAN`, also count the live entries and add up their shifted logits.
    """
    if parts is None:
        values = logits(x, where, tile)
        peak, excess = summarise(values, 0.0, scale, SHAPE)
    else:
        values, extra = read(parts, tile, -INF), read(parts, tile, 0.0, EXCESS * tile.length)
        peak, excess = summarise(values, extra, scale, SHAPE)
    live, depth = get(None, tile), get(None, tile)
    if MEAN:
        depths = tl.where(values == -INF, 0.0, shift(values, peak, scale) * (1 / _DEPTH_UNIT))
        if parts is None:
            counts = (values != -INF).to(tl.float32)
        else:
            counts = read(parts, tile, 0.0, LIVE * tile.length)
            depths = depths * counts + read(parts, tile, 0.0, DEPTH * tile.length)
        live, depth = row_sum(counts, SHAPE), row_sum(depths, SHAPE)
    return peak, excess, live, depth


@triton.jit
def summarise_parts(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, parts: Operand,
    out: Operand, MEAN: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile, count = locate(extent, SHAPE), extent[1]
    summary = _summary(x, where, parts, tile, scale_of(temperature, tile), MEAN, SHAPE)
    for section in tl.static_range(4 if MEAN else 2):
        put(out, tile, summary[section], section * count + tile.part)


@triton.jit
def _labelled(
    x: Operand, where: Operand, labels: Operand, skip: Operand, classes: Values, tile: Tile
) -> tuple[Values, Values, Values]:
    """Each row's label, whether it skips the row, and its logit: NaN if it is no class."""
    if labels is None:
        label = tl.full(tile.rows.shape, -1, tl.int64)
        skipped, logit = label == 0, get(None, tile)
    else:
        label = get(labels, tile, 0, tl.int64)
        skipped, known = label == skip[0], (label >= 0) & (label < classes)
        logit = spoiled(logits(x, where, moved(tile, label, known)), ~known)
    return label, skipped, logit


@triton.jit
def score(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, parts: Operand,
    labels: Operand, skip: Operand, classes: Operand, stats: Operand,
    log_prob: Operand, logsumexp: Operand, mean: Operand, counted: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    scale = scale_of(temperature, tile)
    peak, excess, live, depth = _summary(x, where, parts, tile, scale, mean is not None, SHAPE)
    _, skipped, logit = _labelled(x, where, labels, skip, classes[0], tile)
    excess = spoiled(excess, logit != logit)
    peak, log_total = spoiled(peak, excess != excess), log1p(excess)
    if mean is not None:
        average = depth * reciprocal(tl.maximum(live, 1.0)) * _DEPTH_UNIT - log_total
        live = tl.where(average == -INF, 0.0, live)
        put(mean, tile, tl.where(skipped, 0.0, average))
    put(log_prob, tile, tl.where(skipped, 0.0, shift(logit, peak, scale) - log_total))
    put(logsumexp, tile, tl.where(skipped, 0.0, peak + log_total))
    put(counted, tile, tl.where(skipped, 0.0, 1.0))
    put(stats, tile, peak, PEAK)
    put(stats, tile, excess, EXCESS)
    put(stats, tile, live, LIVE)


@triton.jit
def score_gradient(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand,
    labels: Operand, skip: Operand, stats: Operand,
    log_prob: Operand, logsumexp: Operand, mean: Operand, factor: Operand, out: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    values, scale = logits(x, where, tile), scale_of(temperature, tile)
    peak, excess, live = get(stats, tile, PEAK), get(stats, tile, EXCESS), get(stats, tile, LIVE)
    label, skipped, logit = _labelled(x, where, labels, skip, tile.length, tile)
    frozen, share = is_frozen(peak, scale), reciprocal(1 + excess)

    # The upstream gradient of each score. One that is -inf, or cannot move, passes none on.
    of_label = get(log_prob, tile) * get(factor, tile)
    of_label = tl.where(frozen | (shift(logit, peak, scale) == -INF), 0.0, of_label)
    of_mean = tl.where(frozen | (live == 0), 0.0, get(mean, tile))
    of_total = get(logsumexp, tile) - of_mean

    gradient = mass(values, peak, scale) * ((of_total - of_label) * share)
    if labels is not None:
        p = mass(logit, peak, scale) * share
        at_label = of_label * tl.where(logit == peak, excess * share, 1 - p) + of_total * p
        gradient = tl.where(tile.columns == label, at_label, gradient)
    if mean is not None:
        gradient += of_mean / tl.maximum(live, 1.0)
    gradient *= tl.where(scale == INF, 1.0, scale)
    write(out, tile, tl.where(skipped | (values == -INF), 0.0, gradient))


@triton.jit
def add_parts(
    extent: tl.tuple, first: Operand, second: Operand, first_out: Operand, second_out: Operand,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    put(first_out, tile, row_sum(read(first, tile, 0.0), SHAPE), tile.part)
    put(second_out, tile, row_sum(read(second, tile, 0.0), SHAPE), tile.part)


@triton.jit
def total_loss(
    extent: tl.tuple, log_probs: Operand, counted: Operand, out: Operand, factor: Operand,
    MEAN: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    divisor = tl.full(tile.rows.shape, 1, tl.float32)
    if MEAN:
        divisor = tl.maximum(row_sum(read(counted, tile, 0.0), SHAPE), divisor)
    put(out, tile, tl.div_rn(0 - row_sum(read(log_probs, tile, 0.0), SHAPE), divisor))
    put(factor, tile, -reciprocal(divisor))
