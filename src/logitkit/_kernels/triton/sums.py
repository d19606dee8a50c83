"""Adding up what the parts of long rows found."""

from typing import Any

import triton
import triton.language as tl

from . import tiling
from .chunks import Chunk, Span, load, locate_span, sums
from .recorder import Buffer, Recorder
from .tiles import Operand, Values, put


@triton.jit
def terms_step(chunk: Chunk, terms: Operand) -> tuple[Values]:
    return (load(terms, chunk, 0.0),)


@triton.jit
def _add(terms: Operand, total: Operand, span: Span, SHAPE: tl.constexpr) -> None:
    if terms is not None:
        put(total, span.tile, sums(terms_step, (terms,), span, SHAPE)[0], span.tile.part)


@triton.jit
def add_parts(
    extent: tl.tuple, first: Operand, second: Operand, third: Operand,
    first_sums: Operand, second_sums: Operand, third_sums: Operand, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    span = locate_span(extent, first, SHAPE)
    _add(first, first_sums, span, SHAPE)
    _add(second, second_sums, span, SHAPE)
    _add(third, third_sums, span, SHAPE)


def added(
    recorder: Recorder, terms: list[Any], axis: int, longest: int, into: list[Any] | None = None
) -> list[Any]:
    """Add up to three arrays along `axis`, until they are no longer than `longest`."""
    while terms[0].shape[axis] > longest:
        tiles = tiling.for_rows(axis, tiling.REDUCE, *terms)
        if into is not None and tiles.parts == 1:
            totals = into
        else:
            totals = [a and recorder.per_row(a, axis, tiles.parts) for a in terms]
        recorder.start(add_parts, tiles, axis, *terms, *totals)
        terms = totals
    return terms


def start_summing(
    recorder: Recorder, kernel: Any, tiles: tiling.Tiling, axis: int, total: Buffer | None,
    *operands: Any, flags: tuple[Any, ...] = (),
) -> None:  # fmt: skip
    """Start a kernel whose last operand takes each part's share of a row's `total`."""
    parts = total
    if total is not None and tiles.parts > 1:
        parts = recorder.per_row(total, axis, tiles.parts)
    recorder.start(kernel, tiles, axis, *operands, parts, flags=flags)
    if parts is not total:
        added(recorder, [parts, None, None], axis, 1, [total, None, None])
