"""The operations on logits whose result is still a linear head.

Each rule takes the logits' head and the other arguments. It returns the result's head, or None.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ._head import LinearHead


def _unchanged(head: LinearHead, *args: Any) -> LinearHead:
    return head


def _is_factor(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _multiply(head: LinearHead, factor: Any) -> LinearHead | None:
    """k * (c tanh(z / c)) = (k c) tanh(k z / (k c)), so the factor scales the cap too."""
    if not _is_factor(factor):
        return None
    softcap = None if head.softcap is None else head.softcap * factor
    return replace(head, logit_scale=head.logit_scale * factor, softcap=softcap)


def _divide(head: LinearHead, divisor: Any) -> LinearHead | None:
    return _multiply(head, 1 / divisor) if _is_factor(divisor) else None


def _tanh(head: LinearHead) -> LinearHead | None:
    # A bias may hold -inf, which logitkit's cap leaves alone and tanh does not.
    return replace(head, softcap=1.0) if head.softcap is None and head.bias is None else None


def _add(head: LinearHead, lora: Any) -> LinearHead | None:
    """A LoRA head is a wider plain one: h W^T + s a B^T = [h, s a] [W, B]^T."""
    if not isinstance(lora, LinearHead) or lora.shape != head.shape:
        return None
    if head.softcap is not None or lora.softcap is not None:
        return None
    ratio, bias, dtype = lora.logit_scale / head.logit_scale, head.bias, head.weight.dtype
    if lora.bias is not None:
        bias = (ratio * lora.bias if bias is None else bias + ratio * lora.bias).to(dtype)
    hidden = torch.cat([head.hidden, (ratio * lora.hidden).to(dtype)], -1)
    weight = torch.cat([head.weight, lora.weight.to(dtype)], -1)
    return replace(head, hidden=hidden, weight=weight, bias=bias)


def _reshape(head: LinearHead, *sizes: Any) -> LinearHead | None:
    shape = sizes[0] if len(sizes) == 1 else sizes
    if not isinstance(shape, (tuple, list)) or shape[-1] != head.weight.shape[0]:
        return None
    return replace(head, hidden=head.hidden.reshape(*shape[:-1], head.hidden.shape[-1]))


def _slice(head: LinearHead, index: Any) -> LinearHead | None:
    parts = index if isinstance(index, tuple) else (index,)
    only_slices = all(isinstance(part, slice) or part is ... for part in parts)
    return head[index] if only_slices else None


CASTS = ("to", "float")
RULES: dict[str, Callable[..., LinearHead | None]] = {
    **dict.fromkeys([*CASTS, "contiguous"], _unchanged),
    **dict.fromkeys(["mul", "rmul"], _multiply),
    **dict.fromkeys(["div", "truediv"], _divide),
    **dict.fromkeys(["view", "reshape"], _reshape),
    "tanh": _tanh,
    "add": _add,
    "getitem": _slice,
}
