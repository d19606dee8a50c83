"""The functions of a linear head. Their maths is in `_definitions/linear.py` and `heads/`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from .._backends.generic import GenericBackend
from .._core.protocols import Rows
from .._core.ranges import SMALLEST
from .._core.types import DType
from .._definitions import linear
from .._definitions.linear import Layer
from .arguments import (
    REAL,
    accept,
    as_labels,
    as_mask,
    as_operand,
    check_broadcast,
    ignored_index,
    integer,
    parameter,
    refuse_mask,
)
from .hints import ArrayLike, ArrayT, Reduction
from .losses import loss_options


class _HeadOptions(TypedDict, total=False):
    """What the overloads share."""

    bias: ArrayLike | None
    logit_scale: ArrayLike
    softcap: ArrayLike | None
    ignore_index: int
    temperature: ArrayLike
    where: ArrayLike | None
    chunk_size: int | None


class _LossOptions(_HeadOptions, total=False):
    reduction: Reduction
    class_weight: ArrayLike | None
    sample_weight: ArrayLike | None
    label_smoothing: ArrayLike
    z_loss: ArrayLike


@overload
def linear_cross_entropy(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    targets: ArrayLike,
    *,
    return_argmax: Literal[False] = False,
    **options: Unpack[_LossOptions],
) -> ArrayT: ...
@overload
def linear_cross_entropy(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    targets: ArrayLike,
    *,
    return_argmax: Literal[True],
    **options: Unpack[_LossOptions],
) -> tuple[ArrayT, ArrayT]: ...
def linear_cross_entropy(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    targets: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    logit_scale: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    class_weight: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    return_argmax: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """Compute `cross_entropy(hidden @ weight.T + bias, targets)` without holding all the logits.

    The value and the gradients are the same. The options that are not listed here are those of
    `cross_entropy`.

    Args:
        hidden: The batch shape, then the features.
        weight: Shaped (classes, features).
        targets: Class indices of the batch shape.
        bias: Shaped (classes,).
        logit_scale: One value above 0 that multiplies the logits, bias included.
        softcap: One value above 0. Scaled logits `z` become `softcap * tanh(z / softcap)`.
        return_argmax: Also return each token's top class, for its accuracy.
        chunk_size: The most tokens whose logits are held at a time. By default the head chooses
            what is fastest on its device, in a few times the memory of the weight.

    Returns:
        The loss, or `(loss, argmax)`. `argmax` has the batch shape. It is the lowest index among
        equal logits, and `ignore_index` at a token that does not count.

    Examples:
        >>> weight = [[2.5, -1.0], [1.2, 3.0], [0.3, 0.5]]
        >>> print(f"{lk.linear_cross_entropy([[1.0, 0.0], [0.0, 1.0]], weight, [0, 1]):.4f}")
        0.2101
    """
    backend, rows = accept("hidden", hidden, -1, temperature, None)
    layer = _layer(backend, rows, "", rows.x, weight, bias, logit_scale, softcap)
    given = as_labels(backend, rows.x, "targets", targets)
    if tuple(given.shape) != tuple(rows.x.shape[:-1]):
        raise ValueError(
            f"targets has shape {tuple(given.shape)}, but hidden of shape {tuple(rows.x.shape)} "
            f"needs class indices of shape {tuple(rows.x.shape[:-1])}"
        )
    rows, size = _accept_rest(backend, rows, layer, where, chunk_size)
    options = loss_options(
        backend,
        rows.x,
        reduction,
        ignore_index,
        class_weight,
        sample_weight,
        label_smoothing,
        z_loss,
    )
    flags = bool(return_argmax), size
    return backend.run(linear.linear_cross_entropy, rows, layer, given, options, *flags)


@overload
def linear_log_prob(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    indices: ArrayLike,
    *,
    return_entropy: Literal[False] = False,
    return_argmax: Literal[False] = False,
    **options: Unpack[_HeadOptions],
) -> ArrayT: ...
@overload
def linear_log_prob(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    indices: ArrayLike,
    *,
    return_entropy: Literal[True],
    return_argmax: Literal[False] = False,
    **options: Unpack[_HeadOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def linear_log_prob(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    indices: ArrayLike,
    *,
    return_entropy: Literal[False] = False,
    return_argmax: Literal[True],
    **options: Unpack[_HeadOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def linear_log_prob(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    indices: ArrayLike,
    *,
    return_entropy: Literal[True],
    return_argmax: Literal[True],
    **options: Unpack[_HeadOptions],
) -> tuple[ArrayT, ArrayT, ArrayT]: ...
def linear_log_prob(
    hidden: ArrayT | Sequence[Any],
    weight: ArrayLike,
    indices: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    logit_scale: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    return_argmax: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """Compute `log_prob(hidden @ weight.T + bias, indices)` without holding all the logits.

    The arguments are those of `linear_cross_entropy` and `log_prob`. Indices with the rank of
    `hidden` name any number of classes a token, and a token counts if any of its indices does.

    Returns:
        One log-probability an index, or a tuple of `log_prob`, `entropy` and `argmax`, of those
        asked for. The first two are differentiable, and 0 where they are ignored.

    Examples:
        >>> lk.linear_log_prob([[1.0], [0.0]], [[2.0], [1.0], [0.1]], [0, -100])
        array([-0.41703002,  0.        ])
    """
    backend, rows = accept("hidden", hidden, -1, temperature, None)
    layer = _layer(backend, rows, "", rows.x, weight, bias, logit_scale, softcap)
    given = as_operand(backend, rows.x, "indices", indices, ("integer",))
    rows, size = _accept_rest(backend, rows, layer, where, chunk_size)
    flags = ignored_index(ignore_index), bool(return_entropy), bool(return_argmax), size
    return backend.run(linear.linear_log_prob, rows, layer, given, *flags)


def linear_kl_divergence(
    p_hidden: ArrayT | Sequence[Any],
    p_weight: ArrayLike,
    q_hidden: ArrayLike,
    q_weight: ArrayLike,
    *,
    p_bias: ArrayLike | None = None,
    q_bias: ArrayLike | None = None,
    logit_scale: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    token_mask: ArrayLike | None = None,
    chunk_size: int | None = None,
) -> ArrayT:
    """Compute `kl_divergence` of two heads' logits without holding all of either's.

    The two heads share their tokens and classes, but need not share their features. The options
    that are not listed here are those of `linear_cross_entropy` and `kl_divergence`.

    Args:
        logit_scale: One value for both heads, or a `(p, q)` pair.
        softcap: One value for both heads, or a `(p, q)` pair, in which None is no cap.
        token_mask: One boolean or integer a token. Where it is False or 0, the result is 0.

    Returns:
        One value a token.

    Examples:
        >>> lk.linear_kl_divergence([[1.0]], [[2.0], [1.0], [0.1]], [[1.0]], [[1.0], [1.2], [0.9]])
        array([0.25446288])
    """
    backend, rows = accept("p_hidden", p_hidden, -1, temperature, None)
    scales, caps = _pair("logit_scale", logit_scale), _pair("softcap", softcap)
    other = as_operand(backend, rows.x, "q_hidden", q_hidden, REAL)
    p = _layer(backend, rows, "p_", rows.x, p_weight, p_bias, scales[0], caps[0])
    q = _layer(backend, rows, "q_", other, q_weight, q_bias, scales[1], caps[1])
    shapes = [(*layer.hidden.shape[:-1], layer.weight.shape[0]) for layer in (p, q)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"q_hidden and q_weight give logits of shape {shapes[1]}, but must give that of "
            f"p_hidden and p_weight, {shapes[0]}"
        )
    mask = None
    if token_mask is not None:
        mask = as_mask(backend, rows.x, "token_mask", token_mask)
    rows, size = _accept_rest(backend, rows, p, where, chunk_size)
    return backend.run(linear.linear_kl_divergence, rows, p, q, mask, size)


def _pair(name: str, value: Any) -> Any:
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} entries, but must be one value or a (p, q) pair")
    return value


def _layer(
    backend: GenericBackend,
    rows: Rows,
    side: str,
    hidden: Any,
    weight: Any,
    bias: Any,
    logit_scale: Any,
    softcap: Any,
) -> Layer:
    def one_value(name: str, value: Any) -> Any:
        value = parameter(backend, rows.x, name, value, SMALLEST)
        if not isinstance(value, float) and math.prod(value.shape) != 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be one value")
        return value

    refuse_mask(side + "hidden", rows)
    if getattr(hidden, "is_nested", False):
        raise TypeError(
            f"{side}hidden is a nested tensor, but must be a dense one; pass its tokens as "
            f"{side}hidden.contiguous().values(), and do the same for each nested argument"
        )
    listed = isinstance(weight, (list, tuple))  # Python's integers are not quantised.
    weight = as_operand(backend, rows.x, side + "weight", weight, REAL)
    if not listed and _is_quantised(backend, weight.dtype, hidden.dtype):
        raise TypeError(
            f"{side}weight has dtype {weight.dtype} but {side}hidden has {hidden.dtype}; "
            "dequantise the weight with its scales first, or cast it if it has none"
        )
    if hidden.ndim == 0 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{side}weight has shape {tuple(weight.shape)}, but must be (classes, features), where "
            f"the features are the last axis of {side}hidden, which has shape {tuple(hidden.shape)}"
        )
    if bias is not None:
        bias = as_operand(backend, rows.x, side + "bias", bias, REAL)
        if tuple(bias.shape) != (weight.shape[0],):
            raise ValueError(
                f"{side}bias has shape {tuple(bias.shape)}, but must be {(weight.shape[0],)}"
            )
    scale = one_value("logit_scale", logit_scale)
    scale = None if isinstance(scale, float) and scale == 1 else scale
    return Layer(
        hidden, weight, bias, scale, None if softcap is None else one_value("softcap", softcap)
    )


def _is_quantised(backend: GenericBackend, weight: DType, hidden: DType) -> bool:
    """Whether the weight is integers or 8-bit floats, which mean nothing without their scales."""
    if backend.dtypes.kind(hidden) != "float" or weight == hidden:
        return False
    return backend.dtypes.kind(weight) == "integer" or getattr(weight, "itemsize", 0) == 1


def _accept_rest(
    backend: GenericBackend, rows: Rows, layer: Layer, where: Any, chunk_size: Any
) -> tuple[Rows, int | None]:
    if where is not None:
        where = as_mask(backend, rows.x, "where", where)
        check_broadcast("where", where.shape, (*rows.x.shape[:-1], layer.weight.shape[0]))
    size = None if chunk_size is None else integer("chunk_size", chunk_size, 1)
    return rows.replace(where=where), size
