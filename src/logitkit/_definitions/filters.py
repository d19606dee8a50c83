"""top-k, top-p and min-p.

Entries rank by logit, and the lower index first among equals. Each filter keeps a prefix of that
ranking.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

from .._core.alignment import align, align_operand, per_row
from .._core.dtypes import as_array
from .._core.errors import either, may_hold, nan_where, reject
from .._core.operation import FLAG, FRACTION, Operand, Operation, Result
from .._core.protocols import Backend, Rows, as_dict
from .._core.types import Array, Arrays, Names, PerRow
from .shift import is_saturated, live_logits, logit_gradients, shift, split_temperature
from .softmax import GRADIENTS

LEAST_TOP_K = -1
"""It cuts nothing, as in vLLM, and nor does 0."""

MASS_RTOL = 2.0**-22
"""A mass reaches `top_p` or `min_p` if it is within this relative tolerance of it. So rounding a
setting to float32 does not change how many entries stay."""


class Filters(NamedTuple):
    """None means that the filter is off."""

    top_k: int | Array | None
    top_p: PerRow | None
    min_p: PerRow | None
    top_k_bound: int | None
    """A static upper bound of `top_k`, if that is a number. With it, no whole row is sorted."""


Boundary = Callable[[Rows, Filters], tuple[Array, Array]]
"""For rows on the last axis: the last kept logit, and how many entries equal to it are kept."""


def filter_logits(rows: Rows, filters: Filters) -> Array:
    rows = align(rows)
    return rows.backend.apply(FILTER, rows, **filter_operands(rows, filters))["output"]


def filter_operands(rows: Rows, filters: Filters) -> dict[str, Any]:
    """Check the filters, and return those that can cut anything."""
    top_k, top_p, min_p, bound = filters
    if isinstance(top_k, int):
        if not 0 < top_k < rows.x.shape[rows.axis]:
            top_k = bound = None
    elif top_k is not None:
        top_k = per_row("top_k", top_k, rows.x.shape, (rows.axis,))
        if bound is None:
            check_at_least(rows, "top_k", top_k, LEAST_TOP_K)
    top_p = align_operand(rows, "top_p", top_p, FRACTION)
    min_p = align_operand(rows, "min_p", min_p, FRACTION)
    return _present(Filters(top_k, top_p, min_p, bound))


def is_below(backend: Backend, integers: Any, least: int) -> Array | None:
    """None for an unsigned array, and for a number, which the public function has checked."""
    if integers is None or isinstance(integers, int):
        return None
    return integers < least if backend.dtypes.is_signed(integers.dtype) else None


def check_at_least(rows: Rows, name: str, integers: int | Array, least: int) -> None:
    """Raise for a value that can be read. Elsewhere the operation marks its row."""
    backend = rows.backend
    if isinstance(integers, int) or not backend.dtypes.is_signed(integers.dtype):
        return
    if backend.is_concrete_on_cpu(integers):
        reject(rows, integers < least, name, integers, f"at least {least}")
    else:
        backend.defer(lambda: integers < least)


def _bad_settings(backend: Backend, filters: Filters) -> Array | None:
    """The rows with a filter out of range. `OpCall.prepare` has made such a float NaN."""
    bad = is_below(backend, filters.top_k, LEAST_TOP_K)
    for share in (filters.top_p, filters.min_p):
        if share is not None and not isinstance(share, float):
            bad = either(bad, backend.xp.isnan(share))
    return bad


def filtered(
    rows: Rows,
    want: Names,
    *,
    top_k: int | Array | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    top_k_bound: int | None = None,
) -> Arrays:
    """z = (x - max(x)) / temperature, with -inf on what is cut.

    Temperature 0 keeps only the first maximum. A NaN or a bad setting makes the whole row NaN.
    """
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    x = live_logits(rows)
    if 0 in tuple(x.shape):
        return {"output": shift(rows)[0] * 1}
    filters = Filters(top_k, top_p, min_p, top_k_bound)
    keep = kept(rows, filters)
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
    if (bad := _bad_settings(backend, filters)) is not None:
        invalid = invalid | bad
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
    """z = x - x[first maximum], so kept entries get their g, and that maximum minus their sum."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    operands = _present(Filters(top_k, top_p, min_p, top_k_bound))
    output, x = backend.apply(FILTER, rows, **operands)["output"], live_logits(rows)
    if 0 in tuple(x.shape):
        return {"grad_x": output, "grad_temperature": xp.sum(output, axis=axis, keepdims=True)}
    first = xp.argmax(x, axis=axis, keepdims=True)
    row_max = backend.reduce.pick(x, first, axis)
    at_first = backend.reduce.positions(x, axis) == first
    invalid = xp.isnan(backend.reduce.pick(output, first, axis))
    saturated = is_saturated(rows, row_max)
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
    """The number of True entries along the last axis, with `keepdims`."""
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
    """The share of the mass that must be kept, and 1 minus that, computed with no cancellation."""
    return top_p * (1 - MASS_RTOL), (1 - top_p) + top_p * MASS_RTOL


def entry_limit(rows: Rows, top_k: int | Array | None) -> Array:
    """`top_k` as an array from 1 to the row's length."""
    backend, length = rows.backend, rows.x.shape[-1]
    limit = as_array(rows, length if top_k is None else top_k, backend.dtypes.index(rows.x))
    return backend.xp.where((limit <= 0) | (limit > length), length, limit)


def sorted_boundary(rows: Rows, filters: Filters) -> tuple[Array, Array]:
    """A `Boundary` that sorts the row, or only its `top_k` largest entries."""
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
    """For sorted masses: whether those before each entry add up to less than `top_p` of all."""
    running_sum, xp = rows.backend.reduce.running_sum, rows.backend.xp
    hold, leave = mass_split(top_p)
    onwards = xp.flip(running_sum(xp.flip(masses, axis=-1)), axis=-1)
    if masses.dtype != xp.float32:
        return onwards > leave * onwards[..., :1]
    # In float32 the smaller of head and tail would cancel, so each is summed from its own end.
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
_FILTER_GRAD = Operation("filter_grad", filtered_grad, GRADIENTS, whole_rows=True)
FILTER = Operation(
    "filter",
    filtered,
    {"output": Result("x")},
    operands=FILTERS,
    gradients=[_FILTER_GRAD],
    whole_rows=True,
)
