"""sample and filter_logits."""

from collections.abc import Sequence
from typing import Any

from . import _seeds
from ._alignment import align, batch_shape, bounded, per_row, row_shape
from ._arguments import accept, follower, integer, is_number, parameter
from ._faults import first_fault, name_row, poison, reject
from ._primitives.cut import as_array
from ._primitives.draw import NO_DRAW
from ._types import Array, ArrayT, Limits, PerRow, Rows


def sample(
    logits: ArrayT | Sequence[Any],
    axis: int = -1,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow = None,
    top_p: PerRow = None,
    min_p: PerRow = None,
    where: Array = None,
    seed: Any = None,
    step: PerRow = None,
    num_samples: int | None = None,
) -> ArrayT:
    """Draw a class index from each row. The same logits, seed and step draw the same everywhere.

    The mask applies first, then temperature, top-k, top-p and min-p. Each setting is a number or
    one value a row.

    Args:
        logits: Raw scores, not probabilities.
        axis: The axis of the classes.
        temperature: Lower is sharper, and 0 takes the first maximum.
        top_k: Keep this many of the largest, the lower index first among equals. 0 keeps all.
        top_p: Keep the fewest of the largest whose probability reaches this. 1 keeps all.
        min_p: Keep those with at least this share of the top probability. 0 keeps all.
        where: Booleans that broadcast to `logits`. False removes a class.
        seed: An integer in `[0, 2**64)`, an integer array of the batch shape, a NumPy `Generator`,
            a `torch.Generator` or a JAX key. None draws afresh.
        step: Picks an independent draw from the same seed. Required with one seed a row.
        num_samples: Add a last axis of this many independent draws.

    Returns:
        Indices of the batch shape. A row that is NaN or has no live entry is an error; under
        tracing or on a GPU its draw is `-2**31`.

    Examples:
        >>> lk.sample([2.0, 2.5, 0.1, -1.0], top_k=1, num_samples=3)
        array([1, 1, 1])
    """
    rows = accept("logits", logits, axis, temperature, where)
    limits = _accept_limits(rows, top_k, top_p, min_p)
    if num_samples is not None:
        num_samples = integer("num_samples", num_samples, 0, 2**31)
    rewind = _seeds.rewinder(rows.backend, seed)
    try:
        return rows.backend.run(_sample, rows, limits, _seeds.accept(rows, seed, step), num_samples)
    except (TypeError, ValueError):
        rewind()
        raise


def filter_logits(
    logits: ArrayT | Sequence[Any],
    axis: int = -1,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow = None,
    top_p: PerRow = None,
    min_p: PerRow = None,
    where: Array = None,
) -> ArrayT:
    """Return `(logits - row maximum) / temperature`, with `-inf` on what the filters cut.

    Its softmax is what `sample` draws from with the same arguments, and `log_prob` of it scores a
    draw. Gradients flow through the entries that stay. Half precision gives float32.

    Examples:
        >>> lk.filter_logits([2.0, 2.5, 0.1, -1.0], top_p=0.9)
        array([-0.5,  0. , -inf, -inf])
    """
    rows = accept("logits", logits, axis, temperature, where)
    return rows.backend.run(_filter_logits, rows, _accept_limits(rows, top_k, top_p, min_p))


def _accept_limits(rows: Rows, top_k: PerRow, top_p: PerRow, min_p: PerRow) -> Limits:
    backend, x = rows.backend, rows.x

    def share(name: str, value: PerRow, keeps_all: float) -> PerRow:
        value = None if value is None else parameter(backend, x, name, value, 1.0)
        return None if isinstance(value, float) and value == keeps_all else value

    if is_number(top_k):
        top_k = integer("top_k", top_k, 0)
    elif top_k is not None:
        top_k = follower(backend, x, "top_k", top_k, ("integer",))
    return Limits(top_k, share("top_p", top_p, 1.0), share("min_p", min_p, 0.0))


def _align_limits(rows: Rows, limits: Limits) -> tuple[Rows, Limits | None]:
    backend, xp, length = rows.backend, rows.backend.xp, rows.x.shape[rows.axis]
    entries, shares = limits.entries, []
    if isinstance(entries, int):
        entries = entries if 0 < entries < length else None
    elif entries is not None:
        given = per_row("top_k", entries, rows.x.shape, (rows.axis,))
        entries = xp.astype(given, backend.index_dtype(given), copy=False)
        if backend.is_signed(given.dtype):
            rows = _spoil(rows, reject(rows, given < 0, "top_k", given, "at least 0"))
    for name, value in (("top_p", limits.mass), ("min_p", limits.ratio)):
        if value is not None and not isinstance(value, float):
            value = bounded(rows, name, value, 1.0)
            rows = _spoil(rows, None if backend.readable(value) else xp.isnan(value))
        shares.append(value)
    if entries is None and shares[0] is None and shares[1] is None:
        return rows, None
    return rows, Limits(entries, shares[0], shares[1])


def _spoil(rows: Rows, bad: Array) -> Rows:
    """Give the bad rows a NaN temperature, which every primitive passes on."""
    if bad is None:
        return rows
    temperature = 1.0 if rows.temperature is None else rows.temperature
    temperature = as_array(rows, temperature, rows.backend.compute_dtype(rows.x.dtype))
    return rows._replace(temperature=poison(rows.backend, temperature, bad))


def _sample(rows: Rows, limits: Limits, source: _seeds.Source, num_samples: int | None) -> Array:
    rows, aligned_limits = _align_limits(align(rows), limits)
    backend, xp, shape = rows.backend, rows.backend.xp, tuple(rows.x.shape)
    stream, bad = _seeds.stream(rows, source)
    rows = _spoil(rows, bad)
    count = 1 if num_samples is None else num_samples
    result_shape = (*batch_shape(shape, (rows.axis,)), count)
    if 0 in result_shape:
        empty = backend.arange(0, backend.index_dtype(rows.x), rows.x)
        drawn = xp.reshape(empty, result_shape)
    elif shape[rows.axis] == 0:
        raise ValueError(f"logits has shape {shape}, with no class to draw on axis {rows.axis}")
    else:
        drawn = backend.draw(rows, aligned_limits, stream, count)
        _check_draws(rows, drawn)
    return drawn[..., 0] if num_samples is None else drawn


def _check_draws(rows: Rows, drawn: Array) -> None:
    backend, xp = rows.backend, rows.backend.xp
    failed = drawn == NO_DRAW
    if not backend.readable(failed):
        backend.defer(failed)
    elif xp.any(failed):
        shape = row_shape(rows.x.shape, (rows.axis,))
        index = first_fault(backend, xp.reshape(failed[..., 0], shape)) or ()
        raise ValueError(
            f"{name_row(index, rows.axis)} of logits holds NaN or has no live entry, but a draw "
            "needs an entry that is neither -inf nor masked, and no NaN"
        )


def _filter_logits(rows: Rows, limits: Limits) -> Array:
    rows, aligned_limits = _align_limits(align(rows), limits)
    return rows.backend.primitives(rows).filtered(rows, aligned_limits)
