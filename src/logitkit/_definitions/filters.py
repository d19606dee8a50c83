"""top-k, top-p and min-p: each keeps a prefix of a row's ranking, the lower index first."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

from .._core.alignment import align, align_operand, per_row
from .._core.dtypes import as_array, cast
from .._core.errors import may_hold, nan_where, reject
from .._core.operation import FLAG, FRACTION, Operand, Operation, Result
from .._core.protocols import Backend, Rows, as_dict
from .._core.ranges import in_range
from .._core.types import Array, Arrays, Names, PerRow
from .shift import is_saturated, live_logits, logit_gradients, shift, split_temperature
from .softmax import GRADIENTS

MASS_RTOL = 2.0**-22
"""How far short of its bound, relatively, a mass may fall and still reach it."""


class Filters(NamedTuple):
    """None sets no limit."""

    top_k: int | Array | None
    top_p: PerRow | None
    min_p: PerRow | None
    top_k_bound: int | None
    """A fixed number that a traced `top_k` does not exceed, which saves a sort."""


Boundary = Callable[[Rows, Filters], tuple[Array, Array]]
"""For rows on the last axis: the last kept logit, and how many entries equal to it are kept."""


def filter_logits(rows: Rows, filters: Filters) -> Array:
    rows, operands = align_filters(align(rows), filters)
    return rows.backend.apply(FILTER, rows, **operands)["output"]


def align_filters(rows: Rows, filters: Filters) -> tuple[Rows, dict[str, Any]]:
    """Return the filters that can cut anything, as operands."""
    backend, length, top_k = rows.backend, rows.x.shape[rows.axis], filters.top_k
    operands: dict[str, Any] = {}
    if isinstance(top_k, int):
        if 0 < top_k < length:
            operands["top_k"] = top_k
    elif top_k is not None:
        given = per_row("top_k", top_k, rows.x.shape, (rows.axis,))
        operands["top_k"] = cast(backend, given, backend.dtypes.index(given))
        if filters.top_k_bound is not None:
            operands["top_k_bound"] = filters.top_k_bound
        elif backend.dtypes.is_signed(given.dtype):
            rows = invalidate(rows, reject(rows, given < 0, "top_k", given, "at least 0"))
    for name, value in (("top_p", filters.top_p), ("min_p", filters.min_p)):
        if isinstance(value, float):
            operands[name] = value
        elif value is not None:
            operands[name] = share = align_operand(rows, name, value, FRACTION)
            if not backend.is_concrete_on_cpu(share):
                share = in_range(rows.replace(raises=False), name, share, FRACTION)
                rows = invalidate(rows, backend.xp.isnan(share))
    return rows, operands


def invalidate(rows: Rows, bad: Array | None) -> Rows:
    """Give the bad rows a NaN temperature, which every operation passes on."""
    if bad is None:
        return rows
    temperature = 1.0 if rows.temperature is None else rows.temperature
    temperature = as_array(rows, temperature, rows.backend.dtypes.compute(rows.x.dtype))
    return rows.replace(temperature=nan_where(rows.backend, bad, temperature))


def filtered(
    rows: Rows,
    want: Names,
    *,
    top_k: int | Array | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    top_k_bound: int | None = None,
) -> Arrays:
    """The shifted logits, with -inf on what is cut; at temperature 0, on all but the first."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    x = live_logits(rows)
    if 0 in tuple(x.shape):
        return {"output": shift(rows)[0] * 1}
    keep = kept(rows, Filters(top_k, top_p, min_p, top_k_bound))
    cold = None if rows.temperature is None else split_temperature(rows)[0]
    cold = cold if cold is not None and may_hold(backend, cold) else None
    first = None
    if cold is not None or backend.differentiating(rows.x, rows.temperature):
        first = backend.reduce.positions(x, axis) == xp.argmax(x, axis=axis, keepdims=True)
    if cold is not None and first is not None:
        keep = first | ~cold if keep is None else keep & (first | ~cold)
    shifted, row_max = shift(rows, anchor=first)
    output = shifted if keep is None else xp.where(keep, shifted, -inf)
    invalid = backend.reduce.any(xp.isnan(x), axis) | xp.isnan(row_max)
    if may_hold(backend, invalid):
        output = xp.where(invalid, shifted * xp.where(invalid, nan, xp.ones_like(row_max)), output)
    return {"output": output}


def filtered_grad(
    rows: Rows,
    want: Names,
    *,
    grad_output: Array,
    top_k: int | Array | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    top_k_bound: int | None = None,
) -> Arrays:
    """grad_z is g on what is kept, and minus the sum of that at the first maximum."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    operands = _present(Filters(top_k, top_p, min_p, top_k_bound))
    output, x = backend.apply(FILTER, rows, **operands)["output"], live_logits(rows)
    if 0 in tuple(x.shape):
        return {"grad_x": output, "grad_temperature": xp.sum(output, axis=axis, keepdims=True)}
    first = xp.argmax(x, axis=axis, keepdims=True)
    row_max, at_first = (
        backend.reduce.pick(x, first, axis),
        backend.reduce.positions(x, axis) == first,
    )
    invalid, saturated = (
        xp.isnan(backend.reduce.pick(output, first, axis)),
        is_saturated(rows, row_max),
    )
    cut = (output == -inf) | at_first
    g = xp.where(cut | saturated if may_hold(backend, saturated) else cut, 0.0, grad_output)
    g = xp.where(at_first, 0 - backend.reduce.sum(g, axis), g)
    g = nan_where(backend, invalid if may_hold(backend, invalid) else None, g)
    return logit_gradients(rows, want, xp.where(invalid, nan, row_max), output, g)


def _present(filters: Filters) -> dict[str, Any]:
    return {name: value for name, value in as_dict(filters).items() if value is not None}


def kept(rows: Rows, filters: Filters) -> Array | None:
    operands = _present(filters)
    return rows.backend.apply(KEEP_MASK, rows, **operands)["keep"] if operands else None


def keep_mask(
    rows: Rows,
    want: Names,
    *,
    top_k: int | Array | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    top_k_bound: int | None = None,
) -> Arrays:
    """True on what the filters keep. Dead entries and NaN rows may be either."""
    return {"keep": keep_within(rows, Filters(top_k, top_p, min_p, top_k_bound), sorted_boundary)}


def keep_within(rows: Rows, filters: Filters, boundary: Boundary) -> Array:
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp

    def last(value: Any) -> Any:
        if value is None or isinstance(value, (int, float)):
            return value
        return backend.reduce.move_axis(backend.stop_gradient(value), axis, -1)

    rows = rows.replace(x=live_logits(rows), where=None).map(last, rows.x.ndim - 1)
    filters = Filters(*[last(value) for value in filters])
    keep = None
    if filters.top_k is not None or filters.top_p is not None:
        keep = prefix(rows, *boundary(rows, filters))
    if filters.min_p is not None:
        ratio = as_array(rows, filters.min_p, rows.x.dtype)
        floor = xp.where(ratio > 0, xp.log(xp.where(ratio > 0, ratio, 1.0)) - MASS_RTOL, -inf)
        likely = shift(rows)[0] >= floor
        keep = likely if keep is None else keep & likely
    assert keep is not None
    return backend.reduce.move_axis(keep, -1, axis)


def count(backend: Backend, flags: Array) -> Array:
    """How many are set along the last axis, which stays."""
    xp, index = backend.xp, backend.dtypes.index(flags)
    narrow = xp.int32 if isinstance(flags.shape[-1], int) and flags.shape[-1] < 2**31 else index
    return xp.astype(xp.sum(xp.astype(flags, narrow), axis=-1, keepdims=True, dtype=narrow), index)


def prefix(rows: Rows, floor: Array, ties: Array) -> Array:
    """The entries above `floor`, and the first `ties` of those equal to it."""
    backend, tied = rows.backend, rows.x == floor
    if backend.is_concrete_on_cpu(ties) and not may_hold(backend, count(backend, tied) > ties):
        return rows.x >= floor
    return (rows.x > floor) | (tied & backend.reduce.among_first(tied, ties))


def mass_split(top_p: Array) -> tuple[Array, Array]:
    """The share that a prefix must hold, and the share that it may leave, both to full accuracy."""
    return top_p * (1 - MASS_RTOL), (1 - top_p) + top_p * MASS_RTOL


def entry_limit(rows: Rows, top_k: int | Array | None) -> Array:
    """`top_k` as an array from 1 to the row's length."""
    backend, length = rows.backend, rows.x.shape[-1]
    limit = as_array(rows, length if top_k is None else top_k, backend.dtypes.index(rows.x))
    return backend.xp.where((limit <= 0) | (limit > length), length, limit)


def sorted_boundary(rows: Rows, filters: Filters) -> tuple[Array, Array]:
    backend, xp, top_k = rows.backend, rows.backend.xp, filters.top_k
    most = top_k if isinstance(top_k, int) else filters.top_k_bound
    ranked = backend.reduce.largest(rows.x, None if most is None else min(most, rows.x.shape[-1]))
    within = backend.reduce.positions(ranked, rows.axis) < entry_limit(rows, top_k)
    if filters.top_p is not None:
        wide = backend.dtypes.widest_float(ranked)
        masses = xp.exp(shift(rows.replace(x=xp.astype(ranked, wide)))[0])
        if top_k is not None:
            masses = xp.where(within, masses, 0.0)
        top_p = as_array(rows, filters.top_p, wide)
        within = within & (_falls_short(rows, masses, top_p) | (top_p >= 1))
    size = count(backend, within)
    size = xp.broadcast_to(xp.where(size < 1, 1, size), (*ranked.shape[:-1], 1))
    floor = backend.reduce.pick(ranked, size - 1, rows.axis)
    return floor, size - count(backend, ranked > floor)


def _falls_short(rows: Rows, masses: Array, top_p: Array) -> Array:
    """Whether the ranked entries before each one hold less than the share `top_p`."""
    running_sum, xp = rows.backend.reduce.running_sum, rows.backend.xp
    hold, leave = mass_split(top_p)
    onwards = xp.flip(running_sum(xp.flip(masses, axis=-1)), axis=-1)
    if masses.dtype != xp.float32:
        return onwards > leave * onwards[..., :1]
    # In float32, only summing each side from its own end keeps the accuracy of the smaller.
    return (running_sum(masses) - masses) * leave < onwards * hold


FILTERS = {
    "top_k": Operand("row", "index"),
    "top_p": FRACTION,
    "min_p": FRACTION,
    "top_k_bound": FLAG,
}
KEEP_MASK = Operation(
    "keep_mask", keep_mask, {"keep": Result("x", "bool")}, operands=FILTERS, whole_rows=True
)
_FILTER_GRAD = Operation("filter_grad", filtered_grad, GRADIENTS)
FILTER = Operation(
    "filter",
    filtered,
    {"output": Result("x")},
    operands=FILTERS,
    gradients=[_FILTER_GRAD],
    whole_rows=True,
)
