"""Finding where top-k and top-p cut a row, by bisection and with no sort.

An entry's *key* is an int64 that holds its logit and its column, so that a larger key ranks first.
Keys have no ties, and a *cut* is one key: the entries that reach it are kept. Masses are added as
integers, which is exact, so no result depends on the order of a list or of atomic additions.

These functions take a tile of short rows, with a column for each per-row value, or a vector from
one long row, with scalars.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._core.operation import FRACTION
from ..._definitions import filters as definition
from .shift import bounds_of, exp_shifted, in_range, nan_where, scale_of, shift
from .tiles import INF, Operand, Tile, Values, get

NO_KEY = tl.constexpr(-0x7F800000 << 32)
"""Below the key of every entry. It pads a list."""
LIVE = tl.constexpr(-0x7F7FFFFF << 32)
"""The cut that keeps every entry but -inf."""
NAN_KEY = tl.constexpr(0x7FC00000 << 32)

_LAST_COLUMN = tl.constexpr(2**31 - 1)
_MASS_RTOL, _LEAST_TOP_K = tl.constexpr(definition.MASS_RTOL), tl.constexpr(definition.LEAST_TOP_K)
_FRACTIONS = bounds_of(FRACTION)


@triton.jit
def key_of(logits: Values, columns: Values) -> Values:
    """The bits of a float's magnitude are in its order. -0.0 equals 0.0, and NaN ranks first."""
    size = logits.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    high = tl.where(logits < 0, -size, size).to(tl.int64)
    return (high << 32) | (columns.to(tl.int32) ^ _LAST_COLUMN).to(tl.int64)


@triton.jit
def logit_of(keys: Values) -> Values:
    high = (keys >> 32).to(tl.int32)
    size = tl.abs(high).to(tl.float32, bitcast=True)
    return tl.where(high < 0, -size, size)


@triton.jit
def column_of(keys: Values) -> Values:
    return keys.to(tl.int32) ^ _LAST_COLUMN


@triton.jit
def sum_of(values: Values) -> Values:
    return tl.sum(values, len(values.shape) - 1, keep_dims=len(values.shape) > 1)


@triton.jit
def max_of(values: Values) -> Values:
    return tl.max(values, len(values.shape) - 1, keep_dims=len(values.shape) > 1)


@triton.jit
def min_of(values: Values) -> Values:
    return tl.min(values, len(values.shape) - 1, keep_dims=len(values.shape) > 1)


class Filters(NamedTuple):
    scale: Values  # 1 / temperature, and NaN in a row with any bad setting.
    top_k: Values  # 0 where it cuts nothing.
    top_p: Values
    least_z: Values  # min-p, as a bound on the shifted logits.


@triton.jit
def read_filters(settings: tl.tuple, tile: Tile) -> Filters:
    """`settings` are the operands `temperature`, `top_k`, `top_p` and `min_p`."""
    temperature, top_k, top_p, min_p = settings
    k, ratio = get(top_k, tile, 0, tl.int64), in_range(get(min_p, tile), _FRACTIONS)
    if top_p is None:
        share = tl.full(k.shape, 1, tl.float64)
    elif len(top_p) == 1:
        share = get(top_p, tile, 0, tl.float64)
    else:
        share = in_range(get(top_p, tile), _FRACTIONS).to(tl.float64)
    bad = is_below(top_k, k, _LEAST_TOP_K) | (share != share) | (ratio != ratio)
    return Filters(
        nan_where(bad, scale_of(temperature, tile)),
        tl.where((k > 0) & (k < tile.length), k, 0),
        share,
        tl.log(ratio) - _MASS_RTOL,
    )


@triton.jit
def is_below(operand: Operand, values: Values, LEAST: tl.constexpr) -> Values:
    """For `values` read as int64. A number has been checked, and a uint64 may have wrapped."""
    below = tl.full(values.shape, 0, tl.int1)
    if operand is not None:  # noqa: SIM102, as Triton compiles both sides of an `and`
        if len(operand) > 1:  # noqa: SIM102
            if operand[0].dtype.element_ty != tl.uint64:
                below = values < LEAST
    return below


@triton.jit
def kept_logits(
    logits: Values, columns: Values, top: Values, cut: Values, filters: Filters
) -> Values:
    """-inf for what is cut. `top` is the row's largest key."""
    likely = shift(logits, logit_of(top), filters.scale) >= filters.least_z
    return tl.where((key_of(logits, columns) >= cut) & likely, logits, -INF)


@triton.jit
def unit_for(total: Values) -> Values:
    """The power of two that takes `total` to between 2**61 and 2**62."""
    exponent = total.to(tl.int32, bitcast=True) >> 23
    return ((127 + 61 + 127 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def integer_mass(logits: Values, weighing: tl.tuple) -> Values:
    row_max, scale, unit = weighing
    return (exp_shifted(logits, row_max, scale) * unit).to(tl.int64)


@triton.jit
def nucleus_mass(total: Values, top_p: Values) -> Values:
    """The least integer mass that top-p keeps."""
    return tl.maximum(tl.ceil(total.to(tl.float64) * (top_p * (1 - _MASS_RTOL))).to(tl.int64), 1)


@triton.jit
def load_keys(pointer: Values, count: Values, start: Values, WIDTH: tl.constexpr) -> Values:
    at = start + tl.arange(0, WIDTH)
    return tl.load(pointer + at, at < count, NO_KEY)


@triton.jit
def _split_some(keys: Values, weighing: tl.tuple, pivot: Values) -> tuple[Values, Values, Values]:
    above = keys > pivot
    if weighing is None:
        amount = above.to(tl.int32)
    else:
        amount = tl.where(above, integer_mass(logit_of(keys), weighing), 0)
    return amount, tl.where(above, NO_KEY, keys), tl.where(above, keys, NAN_KEY)


@triton.jit
def split(listed: tl.tuple, weighing: tl.tuple, pivot: Values) -> tuple[Values, Values, Values]:
    """The mass of the keys above `pivot`, or with no `weighing` their count; then the nearest key
    that is not above it, and the nearest that is.

    `listed` is the keys in registers, then the address and length of their whole list, or None.
    """
    keys, pointer, count = listed
    amount, under, over = _split_some(keys, weighing, pivot)
    if pointer is not None:
        start = tl.full((), keys.shape[0], tl.int32)
        while start < count:
            more = _split_some(load_keys(pointer, count, start, keys.shape[0]), weighing, pivot)
            amount += more[0]
            under, over = tl.maximum(under, more[1]), tl.minimum(over, more[2])
            start += keys.shape[0]
    return sum_of(amount), max_of(under), min_of(over)


@triton.jit
def _any(flags: Values) -> Values:
    if len(flags.shape) > 0:
        flags = tl.max(flags.to(tl.int32)) > 0
    return flags


@triton.jit
def bisect(
    listed: tl.tuple, weighing: tl.tuple, wanted: Values, low: Values, high: Values
) -> Values:
    """The highest cut from `low` to `high` that keeps `wanted`, or `low` if none does.

    Each step halves the range and then shrinks it to listed keys, so it takes at most 64 steps, and
    usually about log2 of the list's length.
    """
    while _any(low < high):
        amount, under, over = split(listed, weighing, (low & high) + ((low ^ high) >> 1))
        low = tl.where(amount >= wanted, tl.maximum(tl.minimum(over, high), low), low)
        high = tl.where(amount > wanted, high, tl.maximum(under, low))
    return low


@triton.jit
def find_cut(
    listed: tl.tuple, unlisted: tl.tuple, settings: tl.tuple, filters: Filters, top: Values,
    unit: Values,
) -> Values:  # fmt: skip
    """The cut of top-k, then of top-p. At temperature 0 it is the row's largest key, `top`.

    Only the entries near the cuts need be listed. `unlisted` sums up the others: the count and the
    mass that top-k keeps, and the mass that top-p keeps.
    """
    count_in_k, mass_in_k, mass_in_p = unlisted
    cut = tl.where(filters.scale == INF, top, LIVE)
    if settings[1] is not None:
        highest = tl.where(filters.top_k > 0, top, cut)
        cut = bisect(listed, None, filters.top_k - count_in_k, cut, highest)
    if settings[2] is not None:
        weighing = (logit_of(top), filters.scale, unit)
        wanted = nucleus_mass(mass_in_k + split(listed, weighing, cut - 1)[0], filters.top_p)
        highest = tl.where(filters.top_p < 1, top, cut)
        cut = bisect(listed, weighing, wanted - mass_in_p, cut, highest)
    return cut
