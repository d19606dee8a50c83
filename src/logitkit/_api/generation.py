"""top_log_probs and apply_penalties. Their maths is in `top_k.py` and `penalties.py`."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

from .._core.operation import LARGEST
from .._core.ranges import SMALLEST
from .._definitions import penalties, top_k
from .._definitions.penalties import Penalties
from .arguments import accept, as_operand, ignored_index, integer, parameter
from .hints import ArrayLike, ArrayT, Floats, Indices, OnHost
from .planned import planned

F = TypeVar("F")
N = TypeVar("N")


class TopLogProbs(NamedTuple, Generic[F, N]):
    log_probs: F
    indices: N


@overload
def top_log_probs(
    logits: OnHost,
    k: int,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> TopLogProbs[Floats, Indices]: ...
@overload
def top_log_probs(
    logits: ArrayT,
    k: int,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> TopLogProbs[ArrayT, ArrayT]: ...
@planned()
def top_log_probs(
    logits: Any,
    k: int,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Any:
    """Return the `k` likeliest classes of each row, in order, with their log-probabilities.

    The lower index comes first among equals. Dead entries come last, with `-inf`.

    Args:
        logits: Raw scores, or the result of `filter_logits`.
        k: At most the number of classes.
        axis: The axis of the classes. Both results have size `k` on it.
        temperature: A number, or one value a row.
        where: Booleans that broadcast to `logits`. False removes a class.

    Returns:
        The named tuple `(log_probs, indices)`. The log-probabilities are differentiable.

    Examples:
        >>> lk.top_log_probs([2.0, 2.5, 0.1, -1.0], 2)
        TopLogProbs(log_probs=array([-0.54664402, -1.04664402]), indices=array([1, 0]))
    """
    backend, rows = accept("logits", logits, axis, temperature, where)
    log_probs, indices = backend.run(top_k.top_log_probs, rows, integer("k", k, 0))
    return TopLogProbs(log_probs, indices)


@planned()
def apply_penalties(
    logits: ArrayT | Sequence[Any],
    tokens: ArrayLike,
    axis: int = -1,
    *,
    prompt: ArrayLike | None = None,
    repetition: ArrayLike = 1.0,
    presence: ArrayLike = 0.0,
    frequency: ArrayLike = 0.0,
    ignore_index: int = -100,
) -> ArrayT:
    """Return the logits with the classes that already occur in `tokens` made less likely.

    For a class that occurs `n > 0` times, a positive logit is divided by `repetition` and a
    negative one multiplied by it. Then `presence + n * frequency` is subtracted. Each setting is a
    number or one value a row. Half precision gives float32.

    Args:
        logits: Raw scores.
        tokens: Each row's history on `axis`, with the logits' rank.
        axis: The axis of the classes.
        prompt: A second history, padded as `tokens` is, that counts for `repetition` only.
        repetition: Above 0, as in Transformers' `repetition_penalty`.
        presence: Subtracted once. It may be negative.
        frequency: Subtracted for each occurrence. It may be negative.
        ignore_index: Pads the shorter histories.

    Examples:
        >>> lk.apply_penalties([2.0, -1.0, 0.5], [0, 1, 0], repetition=2.0, frequency=0.25)
        array([ 0.5 , -2.25,  0.5 ])
    """
    backend, rows = accept("logits", logits, axis, 1.0, None)
    settings = Penalties(
        parameter(backend, rows.x, "repetition", repetition, SMALLEST),
        parameter(backend, rows.x, "presence", presence, -LARGEST),
        parameter(backend, rows.x, "frequency", frequency, -LARGEST),
    )
    given = as_operand(backend, rows.x, "tokens", tokens, ("integer",))
    earlier = (
        None if prompt is None else as_operand(backend, rows.x, "prompt", prompt, ("integer",))
    )
    ignored = ignored_index(ignore_index)
    return backend.run(penalties.apply_penalties, rows, given, earlier, settings, ignored)
