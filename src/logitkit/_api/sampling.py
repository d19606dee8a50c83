"""sample and filter_logits. Their maths is in `_definitions/sampling.py` and `filters.py`."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from .._backends.generic import GenericBackend
from .._core.types import Array
from .._definitions import filters, sampling
from .._definitions.filters import Filters
from . import seeds
from .arguments import accept, as_operand, integer, is_number, parameter
from .hints import ArrayLike, ArrayT, Floats, Indices, OnHost
from .planned import planned

_NO_FILTERS = Filters(None, None, None, None)


@overload
def sample(
    logits: OnHost,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    seed: Any = None,
    step: ArrayLike | None = None,
    num_samples: int | None = None,
    return_log_prob: Literal[False] = False,
) -> Indices: ...
@overload
def sample(
    logits: OnHost,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    seed: Any = None,
    step: ArrayLike | None = None,
    num_samples: int | None = None,
    return_log_prob: Literal[True],
) -> tuple[Indices, Floats]: ...
@overload
def sample(
    logits: ArrayT,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    seed: Any = None,
    step: ArrayLike | None = None,
    num_samples: int | None = None,
    return_log_prob: Literal[False] = False,
) -> ArrayT: ...
@overload
def sample(
    logits: ArrayT,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    seed: Any = None,
    step: ArrayLike | None = None,
    num_samples: int | None = None,
    return_log_prob: Literal[True],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def sample(
    logits: Any,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    seed: Any = None,
    step: ArrayLike | None = None,
    num_samples: int | None = None,
    return_log_prob: bool,
) -> Any: ...
@seeds.with_fresh_seed
@planned("seed", "step")
def sample(
    logits: Any,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
    seed: Any = None,
    step: ArrayLike | None = None,
    num_samples: int | None = None,
    return_log_prob: bool = False,
) -> Any:
    """Draw a class index from each row. The same logits, seed and step draw the same everywhere.

    The mask applies first, then temperature, top-k, top-p and min-p. Each setting is a number or
    one value a row.

    Args:
        logits: Raw scores, not probabilities.
        axis: The axis of the classes.
        temperature: Lower is sharper, and 0 takes the first maximum.
        top_k: Keep this many of the largest, the lower index first among equals. 0 or -1 keeps all.
        top_p: Keep the fewest of the largest whose probability reaches this. 1 keeps all.
        min_p: Keep those with at least this share of the top probability. 0 keeps all.
        where: Booleans that broadcast to `logits`. False removes a class.
        seed: An integer in `[0, 2**64)`, an integer array of the batch shape, a NumPy `Generator`,
            a `torch.Generator` or a JAX key. None draws afresh.
        step: Picks an independent draw from the same seed. Required with one seed a row.
        num_samples: Add a last axis of this many independent draws.
        return_log_prob: Also return each draw's log-probability after the temperature and the
            filters. It has no gradient.

    Returns:
        Indices of the batch shape, or `(indices, log_probs)`. A row that is NaN or has no live
        entry is an error; under tracing or on a GPU its draw is `-2**31`.

    Examples:
        >>> lk.sample([2.0, 2.5, 0.1, -1.0], top_k=1, num_samples=3)
        array([1, 1, 1])
    """
    backend, rows = accept("logits", logits, axis, temperature, where)
    limits = _accept_filters(backend, rows.x, top_k, top_p, min_p)
    if num_samples is not None:
        num_samples = integer("num_samples", num_samples, 0, 2**31)
    steps = None if step is None else seeds.integers(backend, rows.x, "step", step)
    given = seeds.given(backend, rows, seed, step is not None)
    return backend.run(
        sampling.sample, rows, limits, given, steps, num_samples, bool(return_log_prob)
    )


@planned()
def filter_logits(
    logits: ArrayT | Sequence[Any],
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> ArrayT:
    """Return `(logits - row maximum) / temperature`, with `-inf` on what the filters cut.

    Its softmax is what `sample` draws from with the same arguments, and `log_prob` of it scores a
    draw. Gradients flow through the entries that stay. Half precision gives float32.

    Examples:
        >>> lk.filter_logits([2.0, 2.5, 0.1, -1.0], top_p=0.9)
        array([-0.5,  0. , -inf, -inf])
    """
    backend, rows = accept("logits", logits, axis, temperature, where)
    limits = _accept_filters(backend, rows.x, top_k, top_p, min_p)
    return backend.run(filters.filter_logits, rows, limits)


def _accept_filters(
    backend: GenericBackend, x: Array, top_k: Any, top_p: Any, min_p: Any
) -> Filters:
    """A filter that keeps everything becomes None."""
    if top_k is None and top_p is None and min_p is None:
        return _NO_FILTERS
    bound = None
    if is_number(top_k):
        top_k = integer("top_k", top_k, filters.LEAST_TOP_K)
        top_k = backend.seeds.traceable(top_k) if 0 < top_k < 2**31 else top_k
        # A new bound compiles again. XLA's time grows with it, but a kernel's hardly does.
        if not isinstance(top_k, int):
            bound = 1 << (int(top_k) - 1).bit_length()
        elif top_k <= 256:
            bound = 64 if top_k <= 64 else 256
    elif top_k is not None:
        top_k = as_operand(backend, x, "top_k", top_k, ("integer",))
    if top_p is not None:
        top_p = parameter(backend, x, "top_p", top_p, most=1.0)
        top_p = None if isinstance(top_p, float) and top_p == 1 else top_p
    if min_p is not None:
        min_p = parameter(backend, x, "min_p", min_p, most=1.0)
        min_p = None if isinstance(min_p, float) and min_p == 0 else min_p
    return Filters(top_k, top_p, min_p, bound)
