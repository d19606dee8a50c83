"""The draw, by Gumbel-max, on the random stream that `_definitions/sampling.py` defines.

Each draw is a row of its own here: the draws are the innermost batch axis.
"""

import triton
import triton.language as tl

from ..._definitions import sampling as definition
from ..._definitions import threefry as cipher
from .shift import SUM_EXP_M1, exp_shifted, live_logits, log1p, scale_of
from .tiles import INF, Operand, Tile, Values, get, locate, moved, put, read, reduce_max

_BLOCK, _NO_DRAW = tl.constexpr(definition.BLOCK), tl.constexpr(definition.NO_DRAW)
_PARITY = tl.constexpr(cipher.PARITY)
_ROTATIONS = tl.constexpr(cipher.ROTATIONS[0] + cipher.ROTATIONS[1])


@triton.jit
def _threefry(key: tl.tuple, first: Values, second: Values) -> tuple[Values, Values]:
    keys = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a = tl.add(first.to(tl.uint32), keys[0], sanitize_overflow=False)
    b = tl.add(second.to(tl.uint32), keys[1], sanitize_overflow=False)
    for group in tl.static_range(5):
        for turn in tl.static_range(group % 2 * 4, group % 2 * 4 + 4):
            a = tl.add(a, b, sanitize_overflow=False)
            b = ((b << _ROTATIONS[turn]) | (b >> (32 - _ROTATIONS[turn]))) ^ a
        a = tl.add(a, keys[(group + 1) % 3], sanitize_overflow=False)
        b = tl.add(b, keys[(group + 2) % 3], sanitize_overflow=False)
        b = tl.add(b, group + 1, sanitize_overflow=False)
    return a, b


@triton.jit
def _gumbel_max(
    masses: Values, greedy: Values, key: tl.tuple, positions: Values, LEVEL: tl.constexpr
) -> tuple[Values, Values]:
    """The largest mass / exponential variate (infinite for a NaN), and its first position."""
    coarse, fine = _threefry(key, positions, tl.full(positions.shape, LEVEL, tl.uint32))
    uniform = (coarse >> 1).to(tl.float32) * 2.0**-31
    uniform += ((fine >> 1).to(tl.float32) + 0.5) * 2.0**-62
    ratios = masses / -log1p(-tl.minimum(uniform, 1 - 2.0**-24))
    ratios = tl.where(greedy, tl.where(masses > 0, 1.0, 0.0), ratios)
    ratios = tl.where(masses != masses, INF, ratios)
    best = reduce_max(ratios)
    return best, tl.min(tl.where(ratios == best, positions, 2**31 - 1), 1, keep_dims=True)


@triton.jit
def _draw_block(
    blocks: Operand, tile: Tile, scale: Values, key: tl.tuple, SHAPE: tl.constexpr
) -> tuple[Values, Values]:
    """Like `_gumbel_max`, among the summaries of a row's blocks."""
    lanes = tl.arange(0, SHAPE[1])[None, :]
    count = ((tile.length - 1) // _BLOCK + 1).to(tl.int32)
    row_max, start = tl.full(tile.rows.shape, -INF, tl.float32), tl.full((), 0, tl.int32)
    while start < count:
        maxima = read(blocks, moved(tile, start + lanes, start + lanes < count), -INF)
        row_max = tl.maximum(row_max, reduce_max(maxima))
        start += SHAPE[1]
    best, start = tl.full(key[0].shape, 0, tl.float32), tl.full((), 0, tl.int32)
    winner = tl.full(key[0].shape, 0, tl.int32)
    while start < count:
        here = moved(tile, start + lanes, start + lanes < count)
        totals = 1 + read(blocks, here, 0.0, SUM_EXP_M1 * count)
        masses = exp_shifted(read(blocks, here, -INF), row_max, scale) * totals
        ratio, position = _gumbel_max(masses, scale == INF, key, start + lanes, 0)
        winner, best = tl.where(ratio > best, position, winner), tl.maximum(ratio, best)
        start += SHAPE[1]
    return best, winner


@triton.jit
def draw(
    extent: tl.tuple, out: Operand,
    x: Operand, temperature: Operand, where: Operand, blocks: Operand,
    seed_low: Operand, seed_high: Operand, step_low: Operand, step_high: Operand,
    row_number: Operand, count: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    tile = locate(extent, SHAPE)
    scale = scale_of(temperature, tile)
    index = tile.outer.to(tl.int64) * tile.sizes[0] + tile.rows
    seed = (get(seed_low, tile, 0, tl.uint32), get(seed_high, tile, 0, tl.uint32))
    key = _threefry(seed, get(step_low, tile, 0, tl.uint32), get(step_high, tile, 0, tl.uint32))
    key = _threefry(key, get(row_number, tile, 0, tl.uint32), index % count[0])

    start, valid = tl.full(tile.rows.shape, 0, tl.int64), scale == scale
    if blocks is not None:
        ratio, block = _draw_block(blocks, tile, scale, key, SHAPE)
        start, valid = block.to(tl.int64) * _BLOCK, valid & (ratio < INF)
    lanes = tl.arange(0, SHAPE[1] if blocks is None else _BLOCK)[None, :]
    values = live_logits(x, where, moved(tile, start + lanes, start + lanes < tile.length))
    masses = exp_shifted(values, reduce_max(values), scale)
    ratio, position = _gumbel_max(masses, scale == INF, key, lanes, 1)
    drawn = tl.where(valid & (ratio > 0) & (ratio < INF), start + position, _NO_DRAW)
    put(out, tile, drawn)
