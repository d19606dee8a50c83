"""The random stream that `_definitions/stream.py` defines."""

import triton
import triton.language as tl

from ..._definitions import threefry as cipher
from .ranking import is_below, max_of, min_of
from .shift import log1p
from .tiles import Operand, Tile, Values, get

_PARITY = tl.constexpr(cipher.PARITY)
_ROTATIONS = tl.constexpr(cipher.ROTATIONS[0] + cipher.ROTATIONS[1])


@triton.jit
def threefry(key: tl.tuple, first: Values, second: Values) -> tuple[Values, Values]:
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
def _words(whole: Operand, high: Operand, tile: Tile) -> tuple[Values, Values, Values]:
    """A seed or a step as two words, and whether it is negative."""
    value = get(whole, tile, 0, tl.int64)
    if high is None:
        upper, negative = (value >> 32).to(tl.uint32), is_below(whole, value, 0)
    else:
        upper, negative = get(high, tile, 0, tl.int64).to(tl.uint32), is_below(None, value, 0)
    return value.to(tl.uint32), upper, negative


@triton.jit
def step_key(stream: tl.tuple, tile: Tile) -> tuple[tl.tuple, Values]:
    """Also whether the row is valid. `stream` is `seed`, `seed_high`, `step` and `step_high`."""
    seed, step = _words(stream[0], stream[1], tile), _words(stream[2], stream[3], tile)
    return threefry(seed, step[0], step[1]), ~(seed[2] | step[2])


@triton.jit
def gumbel_max(
    masses: Values, key: tl.tuple, positions: Values, LEVEL: tl.constexpr
) -> tuple[Values, Values]:
    """The largest mass / exponential variate, and its first position."""
    coarse, fine = threefry(key, positions, tl.full(positions.shape, LEVEL, tl.uint32))
    uniform = (coarse >> 1).to(tl.float32) * 2.0**-31
    uniform += ((fine >> 1).to(tl.float32) + 0.5) * 2.0**-62
    ratios = masses / -log1p(-tl.minimum(uniform, 1 - 2.0**-24))
    best = max_of(ratios)
    return best, min_of(tl.where(ratios == best, positions, 2**31 - 1))
