"""Penalties for the classes that already occur in a row's history.

A class that occurs in `tokens` or in `prompt` becomes x / repetition if x > 0, and otherwise
x * repetition. If it occurs n > 0 times in `tokens`, it then loses presence + n * frequency.
"""

from typing import NamedTuple

from .._core.alignment import align, align_operand
from .._core.dtypes import as_array, cast
from .._core.errors import known_finite, may_hold, nan_where
from .._core.operation import FLAG, LIKE_X, Operand, Operation, Result
from .._core.protocols import Rows, as_dict
from .._core.ranges import FINITE, POSITIVE
from .._core.types import Array, Arrays, Names, PerRow
from .labels import TOKENS, along_rows, as_indices, check_labels, differs
from .shift import live_logits


class Penalties(NamedTuple):
    repetition: PerRow
    presence: PerRow
    frequency: PerRow


def apply_penalties(
    rows: Rows, tokens: Array, prompt: Array | None, penalties: Penalties, ignore_index: int
) -> Array:
    rows = align(rows)
    backend = rows.backend
    histories = {"tokens": tokens} if prompt is None else {"tokens": tokens, "prompt": prompt}
    broadcast = {name: along_rows(rows, name, given) for name, given in histories.items()}
    settings = {n: align_operand(rows, n, v, PENALTIES[n]) for n, v in as_dict(penalties).items()}
    result = backend.apply(
        PENALISE, rows, tokens=tokens, prompt=prompt, ignore_index=ignore_index, **settings
    )
    # A bad token makes its whole row NaN, so the tokens are checked only if a first entry is.
    first = (slice(None),) * rows.axis + (slice(0, 1), ...)
    readable = backend.is_concrete_on_cpu(rows.x) and rows.x.shape[rows.axis] > 0
    if not (readable and known_finite(backend, result["output"][first])):
        for name, given in broadcast.items():
            _check_history(rows, name, given, ignore_index)
    return result["output"]


def _check_history(rows: Rows, name: str, tokens: Array, ignore_index: int) -> None:
    check_labels(rows, name, tokens, lambda: differs(rows.backend, tokens, ignore_index))


def penalise(
    rows: Rows,
    want: Names,
    *,
    tokens: Array,
    ignore_index: int,
    repetition: PerRow,
    presence: PerRow,
    frequency: PerRow,
    prompt: Array | None = None,
) -> Arrays:
    backend, xp, x = rows.backend, rows.backend.xp, live_logits(rows)
    scale, flat, each = [as_array(rows, v, x.dtype) for v in (repetition, presence, frequency)]
    n, seen, invalid = _occurrences(rows, x, tokens, prompt, ignore_index, scale + flat + each)
    divided = multiplied = x
    if backend.differentiating(x, scale):
        # A branch that is not taken gets a gradient of 0, and 0 times an overflow is NaN.
        seen = seen & xp.isfinite(x)
        divided, multiplied = xp.where(seen & (x > 0), x, 0.0), xp.where(seen, x, 0.0)
    scaled = xp.where(x > 0, divided / scale, multiplied * scale)
    output = xp.where(seen, scaled - xp.where(n > 0, flat + n * each, 0.0), x)
    return {"output": nan_where(backend, invalid, output)}


def penalise_grad(
    rows: Rows,
    want: Names,
    *,
    grad_output: Array,
    tokens: Array,
    ignore_index: int,
    repetition: PerRow,
    presence: PerRow,
    frequency: PerRow,
    prompt: Array | None = None,
) -> Arrays:
    """g is scaled as its logit was. No penalty moves an infinite logit."""
    backend, xp, x = rows.backend, rows.backend.xp, live_logits(rows)
    scale, flat, each = [as_array(rows, v, x.dtype) for v in (repetition, presence, frequency)]
    _, seen, invalid = _occurrences(rows, x, tokens, prompt, ignore_index, scale + flat + each)
    g = cast(backend, grad_output, x.dtype)
    grad_x = xp.where(seen & xp.isfinite(x), xp.where(x > 0, g / scale, g * scale), g)
    return {"grad_x": nan_where(backend, invalid, grad_x)}


def _occurrences(
    rows: Rows, x: Array, tokens: Array, prompt: Array | None, ignore_index: int, settings: Array
) -> tuple[Array, Array, Array | None]:
    """Each class's count in `tokens`, whether it is in either history, and the bad rows, if any.

    `settings` is NaN in a row with a penalty out of range.
    """
    backend, xp = rows.backend, rows.backend.xp
    counts, invalid = [], xp.isnan(settings)
    for history in [tokens] if prompt is None else [tokens, prompt]:
        history = along_rows(rows, "tokens", history)
        active, (indices, outside) = (
            differs(backend, history, ignore_index),
            as_indices(rows, history),
        )
        n, counted = xp.zeros_like(x), active & ~outside
        if x.shape[rows.axis]:
            ones = xp.astype(counted, x.dtype)
            n = backend.reduce.add_at(n, xp.where(counted, indices, 0), ones, rows.axis)
        counts.append(n)
        invalid = invalid | backend.reduce.any(outside & active, rows.axis)
    seen = counts[0] > 0 if prompt is None else counts[0] + counts[1] > 0
    return counts[0], seen, invalid if may_hold(backend, invalid) else None


PENALTIES = {
    "repetition": Operand("row", "real", POSITIVE),
    **dict.fromkeys(("presence", "frequency"), Operand("row", "real", FINITE)),
}
PENALISE = Operation(
    "penalise",
    penalise,
    {"output": Result("x")},
    operands={"tokens": TOKENS, "prompt": TOKENS, "ignore_index": FLAG, **PENALTIES},
    gradients=[Operation("penalise_grad", penalise_grad, {"grad_x": LIKE_X}, whole_rows=True)],
    whole_rows=True,
)
