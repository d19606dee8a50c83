"""Drawing a class from each row. `filters.py` gives the masses, and `stream.py` the randomness."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from .._core.alignment import align, along, batch_shape, per_row, row_shape
from .._core.dtypes import as_array
from .._core.errors import first_bad, name_row, within
from .._core.operation import FLAG, Operand, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names
from .filters import FILTERS, Filters, check_at_least, filter_operands, filtered, is_below
from .shift import sum_exp_minus_1
from .stream import Seed, Words, as_words, categorical

NO_DRAW = -(2**31)

Integers: TypeAlias = int | Array


def sample(
    rows: Rows,
    filters: Filters,
    seed: Seed,
    step: Seed | None,
    num_samples: int | None,
    return_log_prob: bool,
) -> Array | tuple[Array, ...]:
    rows = align(rows)
    backend, axis = rows.backend, rows.axis
    operands = filter_operands(rows, filters)
    operands.update(_stream_operands(rows, "seed", seed))
    operands.update(_stream_operands(rows, "step", step))
    count = operands["count"] = 1 if num_samples is None else num_samples
    want = ("draws", "log_probs") if return_log_prob else ("draws",)
    if count == 0 or 0 in rows.x.shape:
        found = _no_draws(rows, count)
    else:
        low = seed.low if isinstance(seed, Words) else seed
        if not isinstance(low, int) and low.ndim:  # One seed a row.
            found = backend.apply(DRAW, rows, want, **operands)
        elif backend.fuses_steps():
            found = backend.apply(DRAW_BATCH, rows, want, number_rows=True, **operands)
        else:
            found = draw_batch(rows, want, number_rows=True, **operands)
        _check_draws(rows, found["draws"])
    if num_samples is None:
        results = [backend.reduce.squeeze(found[name], axis) for name in want]
    else:
        results = [backend.reduce.move_axis(found[name], axis, -1) for name in want]
    return tuple(results) if return_log_prob else results[0]


def draw(
    rows: Rows,
    want: Names,
    *,
    count: int,
    seed: Integers,
    seed_high: Integers | None = None,
    step: Integers = 0,
    step_high: Integers | None = None,
    row_number: Integers = 0,
    **filters: Any,
) -> Arrays:
    """`count` draws a row from p = softmax(z), where z is the filtered logits, and their log p.

    A row that is NaN, has no live entry or has a bad setting gives `NO_DRAW` and NaN.
    """
    backend, xp, rows = rows.backend, rows.backend.xp, rows.map(rows.backend.stop_gradient)
    shifted = filtered(rows, ("output",), **filters)["output"]
    masses = xp.exp(shifted)
    words = (*_words(rows, seed, seed_high), *_words(rows, step, step_high), row_number)
    tokens = _draw_along_axis(rows, masses, words, count)

    picked = backend.reduce.pick(shifted, tokens, rows.axis)
    valid = picked > -math.inf
    for value, high in ((seed, seed_high), (step, step_high)):
        if high is None and (negative := is_below(backend, value, 0)) is not None:
            valid = valid & ~negative
    results = {"draws": xp.where(valid, tokens, NO_DRAW)}
    if "log_probs" in want:
        log_p = picked - xp.log1p(sum_exp_minus_1(rows, masses))
        results["log_probs"] = xp.where(valid, log_p, math.nan)
    return results


def draw_batch(rows: Rows, want: Names, *, number_rows: bool, **operands: Any) -> Arrays:
    """`draw` for rows that share a seed, and differ by their index in the batch, in C order.

    A kernel counts the rows itself when it gets `number_rows`. vmap, Dask and DTensor run an
    operation on parts of a batch, so they call this function and run only `draw` that way.
    """
    backend, x = rows.backend, rows.x
    numbers: Any = 0
    for axis, size in enumerate(x.shape):
        if axis != rows.axis and size != 1:
            index = along(backend.arange(size, backend.xp.int32, x), axis, x.ndim)
            numbers = index if isinstance(numbers, int) else numbers * size + index
    return backend.apply(DRAW, rows, want, row_number=numbers, **operands)


def _words(rows: Rows, value: Integers, high: Integers | None) -> Words:
    return as_words(rows.backend, value) if high is None else Words(value, high)


def _draw_along_axis(rows: Rows, masses: Array, words: tuple[Integers, ...], count: int) -> Array:
    """`categorical` for any axis. `words` are the seed's two, the step's two and the row number."""
    backend, xp, axis, shape = rows.backend, rows.backend.xp, rows.axis, masses.shape
    batch = batch_shape(shape, (axis,))

    def column(word: Integers) -> Array:
        spread = xp.broadcast_to(as_array(rows, word, xp.int32), row_shape(shape, (axis,)))
        return xp.reshape(spread, (math.prod(batch), 1))

    *seed_and_step, row_numbers = [column(word) for word in words]
    matrix = xp.reshape(backend.reduce.move_axis(masses, axis, -1), (math.prod(batch), shape[axis]))
    tokens = categorical(backend, matrix, backend.threefry(*seed_and_step), row_numbers, count)
    tokens = as_array(rows, xp.reshape(tokens, (*batch, count)), backend.dtypes.index(masses))
    return backend.reduce.move_axis(tokens, -1, axis)


def _stream_operands(rows: Rows, name: str, value: Seed | None) -> dict[str, Any]:
    def aligned(part: Integers) -> Integers:
        return part if isinstance(part, int) else per_row(name, part, rows.x.shape, (rows.axis,))

    if value is None:
        return {}
    if isinstance(value, Words):
        return {name: aligned(value.low), name + "_high": aligned(value.high)}
    value = aligned(value)
    check_at_least(rows, name, value, 0)
    return {name: value}


def _no_draws(rows: Rows, count: int) -> Arrays:
    backend, shape, axis = rows.backend, tuple(rows.x.shape), rows.axis
    if count and 0 not in batch_shape(shape, (axis,)):
        raise ValueError(f"logits has shape {shape}, with no class to draw on axis {axis}")
    empty = backend.arange(0, backend.dtypes.index(rows.x), rows.x)
    draws = backend.xp.reshape(empty, (*shape[:axis], count, *shape[axis + 1 :]))
    return {
        "draws": draws,
        "log_probs": as_array(rows, draws, backend.dtypes.compute(rows.x.dtype)),
    }


def _check_draws(rows: Rows, draws: Array) -> None:
    backend = rows.backend
    if within(backend, draws, 0, math.inf):
        return None
    if not backend.is_concrete_on_cpu(draws):
        return backend.defer(lambda: draws == NO_DRAW)
    failed = backend.reduce.any(draws == NO_DRAW, rows.axis)
    if (index := first_bad(backend, failed)) is not None:
        raise ValueError(
            f"{name_row(index, rows.axis)} of logits holds NaN or has no live entry, but a draw "
            "needs an entry that is neither -inf nor masked, and no NaN"
        )


# `seed` and `step` are integers of any dtype. Beside a `_high` word, each is only the low word.
_INTEGERS = Operand("row", "index")
_STREAM = dict.fromkeys(("seed", "seed_high", "step", "step_high"), _INTEGERS)
_RESULTS = {"draws": Result("count", "index"), "log_probs": Result("count", differentiable=False)}
DRAW = Operation(
    "draw",
    draw,
    _RESULTS,
    operands={"count": FLAG, "row_number": _INTEGERS, **_STREAM, **FILTERS},
    whole_rows=True,
)
DRAW_BATCH = Operation(
    "draw_batch",
    draw_batch,
    _RESULTS,
    operands={"count": FLAG, "number_rows": FLAG, **_STREAM, **FILTERS},
    kernel="draw",
    rowwise=False,
)
