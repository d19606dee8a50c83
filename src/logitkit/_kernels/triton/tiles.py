"""How a program finds its piece of each array.

An operand is None, a `(number,)`, or `(pointer, step along a row, *batch strides)`, the innermost
batch axis first. A tile is a stretch of some neighbouring rows, and `SHAPE` is a `TileShape`.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Operand: TypeAlias = tl.tuple
Values: TypeAlias = tl.tensor

INF = tl.constexpr(float("inf"))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    sizes: tl.tuple
    length: Values
    outer: Values  # The flat index over all batch axes but the innermost.
    part: Values  # Which stretch of the rows this is.
    rows: Values
    columns: Values
    has_row: Values
    has_entry: Values


@triton.jit
def locate(extent: tl.tuple, SHAPE: tl.constexpr) -> Tile:
    length, parts, sizes = extent
    part, group = tl.program_id(0) % parts, tl.program_id(0) // parts
    outer = group * 0
    if len(sizes) > 1:
        groups = ((sizes[0] - 1) // SHAPE[0] + 1).to(tl.int32)
        outer, group = group // groups, group % groups
    rows = group.to(tl.int64) * SHAPE[0] + tl.arange(0, SHAPE[0])[:, None]
    columns, within = stretch(part, length, SHAPE)
    has_row = rows < sizes[0]
    return Tile(sizes, length, outer, part, rows, columns, has_row, has_row & within)


@triton.jit
def stretch(part: Values, length: Values, SHAPE: tl.constexpr) -> tuple[Values, Values]:
    """The columns of a part of a row, and which of them exist."""
    start = part.to(tl.int64) * SHAPE[1]
    lanes = tl.arange(0, SHAPE[1])[None, :]
    left = tl.minimum(length - start, SHAPE[1]).to(tl.int32)
    return start + lanes, lanes < left


@triton.jit
def moved(tile: Tile, columns: Values, within: Values) -> Tile:
    sizes, length, outer, part, rows, _, has_row, _ = tile
    return Tile(sizes, length, outer, part, rows, columns, has_row, has_row & within)


@triton.jit
def row_offset(operand: Operand, tile: Tile) -> Values:
    """Where each row starts, in entries."""
    offset, outer = tile.rows * operand[2], tile.outer
    for axis in tl.static_range(1, len(tile.sizes)):
        index = outer if axis == len(tile.sizes) - 1 else outer % tile.sizes[axis]
        offset += index.to(tl.int64) * operand[2 + axis]
        outer //= tile.sizes[axis]
    return offset


@triton.jit
def address(operand: Operand, tile: Tile, columns: Values) -> Values:
    return operand[0] + row_offset(operand, tile) + tl.cast(columns, tl.int64) * operand[1]


@triton.jit
def read(operand: Operand, tile: Tile, absent: Values, offset: Values = 0) -> Values:
    pointers = address(operand, tile, tile.columns + offset)
    return tl.load(pointers, tile.has_entry, absent).to(tl.float32)


@triton.jit
def read_flags(operand: Operand, tile: Tile) -> Values:
    return tl.load(address(operand, tile, tile.columns), tile.has_entry, 0) != 0


@triton.jit
def rounded_for(operand: Operand, values: Values) -> Values:
    if INTERPRETED and operand[0].dtype.element_ty == tl.bfloat16:
        # The interpreter's cast truncates and garbles subnormals, where a card rounds to even.
        bits = values.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        values = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def write(operand: Operand, tile: Tile, values: Values) -> None:
    if operand is not None:
        tl.store(address(operand, tile, tile.columns), rounded_for(operand, values), tile.has_entry)


@triton.jit
def get(
    operand: Operand, tile: Tile, column: Values = 0, DTYPE: tl.constexpr = tl.float32
) -> Values:
    """One value a row, or 0 if there is no such operand."""
    if operand is None:
        values = tl.full(tile.rows.shape, 0, DTYPE)
    elif len(operand) == 1:
        values = tl.full(tile.rows.shape, operand[0], DTYPE)
    else:
        values = tl.load(address(operand, tile, column), tile.has_row, 0).to(DTYPE)
    return values


@triton.jit
def put(operand: Operand, tile: Tile, values: Values, column: Values = 0) -> None:
    if operand is not None:
        tl.store(address(operand, tile, column), values, tile.has_row)


@triton.jit
def reduce_max(values: Values) -> Values:
    """Passes over NaN, which the sums then find."""
    return tl.max(values, 1, keep_dims=True)
