"""softmax, log_softmax and their gradients."""

import triton
import triton.language as tl

from .shift import (
    EXCESS,
    PEAK,
    is_frozen,
    log1p,
    logits,
    mass,
    origin,
    reciprocal,
    scale_of,
    shift,
    spoiled,
    summarise,
)
from .tiles import INF, Operand, Tile, Values, get, locate, put, read, write


@triton.jit
def normalise(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    out: Operand, LOG: tl.constexpr, WHOLE: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of `WHOLE` rows writes `stats`, and a part of longer ones reads them."""
    tile = locate(extent, SHAPE)
    values, scale = logits(x, where, tile), scale_of(temperature, tile)
    if WHOLE:
        peak, excess = summarise(values, 0.0, scale, SHAPE)
        put(stats, tile, spoiled(peak, excess != excess), PEAK)
        put(stats, tile, excess, EXCESS)
    else:
        peak, excess = get(stats, tile, PEAK), get(stats, tile, EXCESS)
    if LOG:
        write(out, tile, shift(values, peak, scale) - log1p(excess))
    else:
        write(out, tile, mass(values, peak, scale) * reciprocal(1 + excess))


@triton.jit
def _weighted(
    upstream: Operand, tile: Tile, values: Values, peak: Values, scale: Values, LOG: tl.constexpr
) -> Values:
    """The upstream gradient, times the mass for softmax. None passes through a constant."""
    given = read(upstream, tile, 0.0)
    if LOG:
        weighted = tl.where(shift(values, peak, scale) == -INF, 0.0, given)
    else:
        masses = mass(values, peak, scale)
        weighted = tl.where(masses == 0, 0.0, masses * given)
    return weighted


@triton.jit
def _off_and_on_top(weighted: Values, values: Values, peak: Values) -> tuple[Values, Values]:
    top = values == origin(peak)
    others = tl.sum(tl.where(top, 0.0, weighted), 1, keep_dims=True)
    return others, tl.sum(tl.where(top, weighted, 0.0), 1, keep_dims=True)


@triton.jit
def weigh_upstream(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    upstream: Operand, off_top: Operand, on_top: Operand, LOG: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """The sums that the gradient needs, for each part of long rows."""
    tile = locate(extent, SHAPE)
    values, peak = logits(x, where, tile), get(stats, tile, PEAK)
    weighted = _weighted(upstream, tile, values, peak, scale_of(temperature, tile), LOG)
    others, top = _off_and_on_top(weighted, values, peak)
    put(off_top, tile, others, tile.part)
    put(on_top, tile, top, tile.part)


@triton.jit
def normalise_gradient(
    extent: tl.tuple, x: Operand, temperature: Operand, where: Operand, stats: Operand,
    upstream: Operand, off_top: Operand, on_top: Operand, out: Operand,
    LOG: tl.constexpr, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    values, scale = logits(x, where, tile), scale_of(temperature, tile)
    peak, excess = get(stats, tile, PEAK), get(stats, tile, EXCESS)
    weighted = _weighted(upstream, tile, values, peak, scale, LOG)
    if off_top is None:
        others, top = _off_and_on_top(weighted, values, peak)
    else:
        others, top = get(off_top, tile), get(on_top, tile)
    share = reciprocal(1 + excess)
    gradient = weighted - mass(values, peak, scale) * ((others + top) * share)
    # A single maximum's gradient, in a form that does not cancel when it is confident.
    single = values == spoiled(peak, excess >= 0.9)
    gradient = tl.where(single, (top * excess - others) * share, gradient)
    gradient *= scale if LOG else scale * share
    still_up_to = tl.where(is_frozen(peak, scale) & (peak == peak), INF, -INF)
    write(out, tile, tl.where(values <= still_up_to, 0.0, gradient))
