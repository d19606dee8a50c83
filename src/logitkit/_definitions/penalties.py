"""Penalties for the classes that already occur in a row's history."""

from typing import NamedTuple

from .._core.alignment import align, align_operand
from .._core.dtypes import as_array
from .._core.errors import known_finite, may_hold, nan_where
from .._core.operation import FLAG, Operand, Operation, Result
from .._core.protocols import Rows, as_dict
from .._core.ranges import FINITE, POSITIVE
from .._core.types import Array, Arrays, Names, PerRow
from .labels import TOKENS, along_rows, as_indices, check_labels, differs
from .shift import live_logits


class Penalties(NamedTuple):
    repetition: PerRow
    presence: PerRow
    frequency: PerRow


def apply_penalties(rows: Rows, tokens: Array, penalties: Penalties, ignore_index: int) -> Array:
    rows = align(rows)
    backend, tokens = rows.backend, along_rows(rows, "tokens", tokens)
    operands = {n: align_operand(rows, n, v, _PENALTIES[n]) for n, v in as_dict(penalties).items()}
    result = backend.apply(PENALISE, rows, tokens=tokens, ignore_index=ignore_index, **operands)
    # A bad token makes all of its row NaN, so one entry a row tells.
    first = (slice(None),) * rows.axis + (slice(0, 1), ...)
    readable = backend.is_concrete_on_cpu(rows.x) and rows.x.shape[rows.axis] > 0
    if not (readable and known_finite(backend, result["output"][first])):
        check_labels(rows, "tokens", tokens, lambda: differs(backend, tokens, ignore_index))
    return result["output"]


def penalise(
    rows: Rows,
    want: Names,
    *,
    tokens: Array,
    ignore_index: int,
    repetition: PerRow,
    presence: PerRow,
    frequency: PerRow,
) -> Arrays:
    """A class that occurs n > 0 times is scaled towards -inf, then loses presence + n frequency."""
    backend, axis, xp = rows.backend, rows.axis, rows.backend.xp
    x, active = live_logits(rows), differs(backend, tokens, ignore_index)
    (tokens, outside), length = as_indices(rows, tokens), x.shape[axis]
    n, counted = xp.zeros_like(x), active & ~outside
    if length:
        n = backend.reduce.add_at(
            n, xp.where(counted, tokens, 0), xp.astype(counted, x.dtype), axis
        )
    scale, flat, each = [as_array(rows, v, x.dtype) for v in (repetition, presence, frequency)]
    seen, value = n > 0, x
    if backend.differentiating(scale):  # No setting moves an infinite logit.
        seen, value = seen & xp.isfinite(x), xp.where(xp.isfinite(x), x, 0.0)
    output = xp.where(seen, xp.where(x > 0, value / scale, value * scale) - (flat + n * each), x)
    invalid = backend.reduce.any(outside & active, axis) | xp.isnan(scale + flat + each)
    return {"output": nan_where(backend, invalid if may_hold(backend, invalid) else None, output)}


_LISTED = {"tokens": TOKENS, "ignore_index": FLAG}
_PENALTIES = {
    "repetition": Operand("row", "real", POSITIVE),
    **dict.fromkeys(("presence", "frequency"), Operand("row", "real", FINITE)),
}
PENALISE = Operation(
    "penalise", penalise, {"output": Result("x")}, operands=_LISTED | _PENALTIES, whole_rows=True
)
