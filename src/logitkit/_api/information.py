"""entropy and kl_divergence. Their maths is in `_definitions/information.py`."""

from collections.abc import Sequence
from typing import Any

from .._core.alignment import one_axis
from .._core.types import Shape
from .._definitions import information
from .arguments import (
    MASKS,
    WEIGHTS,
    accept,
    as_operand,
    check_broadcast,
    is_masked,
    narrowed_to,
    to_plain,
    without,
)
from .hints import ArrayLike, ArrayT
from .planned import planned


@planned()
def entropy(
    logits: ArrayT | Sequence[Any],
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> ArrayT:
    """Return the entropy of each row's softmax, in nats: `-sum(p * log(p))`.

    Args:
        logits: Raw scores, not probabilities.
        axis: The axis of the classes.
        temperature: A number, or one value a row.
        where: Booleans that broadcast to `logits`. False removes a class.

    Examples:
        >>> lk.entropy([[0.0, 0.0], [0.0, float("-inf")]])
        array([0.69314718, 0.        ])
    """
    backend, rows = accept("logits", logits, axis, temperature, where)
    return backend.run(information.entropy, rows)


@planned(q="q_logits")
def kl_divergence(
    p_logits: ArrayT | Sequence[Any],
    q_logits: ArrayLike,
    axis: int = -1,
    *,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> ArrayT:
    """Return KL(p || q) for each row, in nats: `sum(p * log(p / q))`.

    It is never negative, stays accurate for nearly equal rows, and is `+inf` where p is live and q
    is dead. Gradients reach both arguments.

    Args:
        p_logits: Logits of the reference, such as a teacher.
        q_logits: Logits of the same classes, such as a student. The two broadcast over the batch.
        axis: The axis of the classes.
        temperature: A number, or one value a row, for both. The result is not scaled by its square.
        where: Booleans that broadcast to the logits. False removes a class from both.

    Examples:
        >>> lk.kl_divergence([[2.0, 1.0, 0.1]], [[1.0, 1.2, 0.9]])
        array([0.25446288])
    """
    (backend, rows), mask = accept("p_logits", p_logits, axis, temperature, None), None
    if is_masked(q_logits):
        q_logits, mask = to_plain("q_logits", q_logits)
    q = as_operand(backend, rows.x, "q_logits", q_logits, WEIGHTS)
    shape = _common_shape(tuple(rows.x.shape), tuple(q.shape), rows.axis)
    if where is not None:
        keep = as_operand(backend, rows.x, "where", where, MASKS)
        check_broadcast("where", keep.shape, shape)
        rows = narrowed_to(rows, keep)
    rows = rows if mask is None else without(backend, rows, mask)
    return backend.run(information.kl_divergence, rows, q)


def _common_shape(p: Shape, q: Shape, axis: int) -> Shape:
    if p == q:
        return p
    rank = max(len(p), len(q))
    pairs = list(zip(*[(1,) * (rank - len(shape)) + shape for shape in (p, q)], strict=True))
    classes = pairs[one_axis(axis, (1,) * rank)]
    if classes[0] != classes[1] or any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"q_logits has shape {q}, but must have the classes of p_logits, of shape {p}, on "
            f"axis {axis}, and broadcast with it on the others"
        )
    return tuple([b if a == 1 else a for a, b in pairs])
