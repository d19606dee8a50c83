"""Logits that are not computed until something needs their values.

A model's forward pass runs as it is written, but its output layer returns `DeferredLogits`. A
factor, a soft cap, a cast, a reshape or a LoRA's sum only changes their `LinearHead`, and
`F.cross_entropy` on them is `linear_cross_entropy`. Any other operation builds the real logits by
running the model's own operations, so the loss is the model's own in either case.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._head import LinearHead
from ._internals import in_autograd_function, pytree

Function = Callable[..., Any]


class Deferral:
    """What happens to the logits in one forward pass.

    Args:
        classes: The output layer's width. Inside it, only products of this width are deferred.
        copy: Whether to copy the layer's tensors, because FSDP may free them before they are used.
    """

    def __init__(self, classes: int, copy: bool) -> None:
        self.classes, self.copy, self.grad_enabled = classes, copy, torch.is_grad_enabled()
        self.deferred = self.fused = False
        self.built_for: str | None = None  # the first operation that needed real logits

    def can_defer(self) -> bool:
        # Real logits may have been changed in place, and a deferred step forgets `no_grad`.
        return self.built_for is None and torch.is_grad_enabled() == self.grad_enabled

    def linear(self, input: Any, weight: Any, bias: Any = None) -> Any:
        """`F.linear`, deferred if it gives logits from ordinary tensors."""
        plain = type(input) is Tensor and type(weight) in (Tensor, nn.Parameter)
        if not (plain and weight.shape[0] == self.classes and self.can_defer()):
            return F.linear(input, weight, bias)
        like = F.linear(input.new_empty(0, 1), weight.new_empty(0, 1))  # This follows autocast.
        hidden, weight = input.to(like.dtype, copy=self.copy), weight.to(like.dtype, copy=self.copy)
        bias = None if bias is None else bias.to(like.dtype, copy=self.copy)
        self.deferred = True
        step = Step(_linear_without_autocast, (hidden, weight, bias), {}, self)
        return DeferredLogits(LinearHead(hidden, weight, bias), like, step, step.args)


class DeferringLayer:
    """Stands in for a model's output layer during one forward pass."""

    def __init__(self, layer: nn.Module, deferral: Deferral) -> None:
        self.layer, self.deferral = layer, deferral

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _DeferLinear(self.deferral):
            return self.layer(*args, **kwargs)


class _DeferLinear(TorchFunctionMode):
    """Catches `F.linear` inside the output layer, however PEFT or Accelerate has wrapped it."""

    def __init__(self, deferral: Deferral) -> None:
        super().__init__()
        self.deferral = deferral

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self.deferral.linear if func is F.linear else func)(*args, **(kwargs or {}))


def _linear_without_autocast(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return F.linear(hidden, weight, bias)


class Step:
    """A call that was put off. It runs at most once, so views share memory as they would have."""

    def __init__(self, function: Function, args: Any, kwargs: Any, deferral: Deferral) -> None:
        self.function, self.args, self.kwargs, self.deferral = function, args, kwargs, deferral
        self.result: Tensor | None = None


@pytree
@dataclass(eq=False)
class DeferredLogits:
    """Acts as a tensor of logits.

    It is not a `Tensor`, so code that would read its memory directly fails, and never reads junk.
    """

    head: LinearHead
    like: Tensor  # empty, with the logits' dtype and device
    step: Step
    inputs: Any  # The step's arguments again, where FSDP looks for tensors to hook.

    def build(self, cause: str) -> Tensor:
        step, deferral = self.step, self.step.deferral
        if deferral.grad_enabled and in_autograd_function():
            raise RuntimeError(
                "this model passes its logits to a torch.autograd.Function, which would lose their "
                "gradient; call logitkit.transformers.unpatch(model)"
            )
        deferral.built_for = deferral.built_for or cause
        if step.result is None:
            with torch.set_grad_enabled(deferral.grad_enabled):
                step.result = _run(cause, step.function, step.args, step.kwargs)
        return step.result

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.head.hidden.shape[:-1], self.head.weight.shape[0]])

    @property
    def ndim(self) -> int:
        return self.head.hidden.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.like, name)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in _RULES:
            return lambda *args, **kwargs: _apply(name, _method(name), (self, *args), kwargs)
        return getattr(self.build(name), name)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _apply(func.__name__, func, args, kwargs or {})


def _method(name: str) -> Function:
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _operator(name: str) -> Function:
    return lambda *args: _apply(name.strip("_"), _method(name), args, {})


# Python looks operators up on the class, and never through __getattr__.
for _name in ("add", "sub", "mul", "truediv", "matmul", "pow", "floordiv", "mod"):
    for _special in (f"__{_name}__", f"__r{_name}__"):
        setattr(DeferredLogits, _special, _operator(_special))
for _name in (
    "getitem",
    "setitem",
    "len",
    "iter",
    "neg",
    "abs",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
):
    setattr(DeferredLogits, f"__{_name}__", _operator(f"__{_name}__"))


def _apply(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on deferred logits: by its rule if that can take it, or else for real."""
    logits = args[0] if args else None
    if isinstance(logits, DeferredLogits) and logits.step.deferral.can_defer():
        if name == "cross_entropy":
            loss = _cross_entropy(*args, **kwargs)
            if loss is not None:
                logits.step.deferral.fused = True
                return loss
        elif name in _RULES and (name == "to" or not kwargs):
            head = _RULES[name](logits.head, *args[1:])
            like = function(logits.like, *args[1:], **kwargs) if name in _CASTS else logits.like
            if head is not None and like.is_floating_point():
                step = Step(function, args, kwargs, logits.step.deferral)
                return DeferredLogits(head, like, step, args)
    return _run(name, function, args, kwargs)


def _run(cause: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return type(value)([real(item) for item in value])
        return value.build(cause) if isinstance(value, DeferredLogits) else value

    return function(*real(args), **{name: real(value) for name, value in kwargs.items()})


def _cross_entropy(
    input: DeferredLogits,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`F.cross_entropy` as language models call it, or None for any other use."""
    usual = weight is None and size_average is None and reduce is None and label_smoothing == 0
    if not usual or reduction == "none" or input.ndim != 2 or target.shape != input.shape[:1]:
        return None
    head, target = input.head, target.to(input.head.hidden.device)
    labelled = target != ignore_index
    if not torch.compiler.is_compiling():  # Syncing a GPU costs less than projecting a prompt.
        tokens = labelled.nonzero()[:, 0]
        if len(tokens) < len(target):
            head, target = head[tokens], target[tokens]
    with torch.autocast(target.device.type, enabled=False):  # The head has its dtype already.
        loss = head.cross_entropy(target, ignore_index=ignore_index, reduction=reduction)
    if reduction == "mean":
        loss = torch.where(labelled.any(), loss, math.nan)  # PyTorch's mean of nothing
    return loss.to(input.device, torch.promote_types(input.dtype, torch.float32))


# Each rule gives the head of an operation's result, or None if that result is no linear head.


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


def _add(head: LinearHead, other: Any) -> LinearHead | None:
    """A LoRA head is a wider plain one: h W^T + s a B^T = [h, s a] [W, B]^T."""
    if not isinstance(other, DeferredLogits):
        return None
    lora, dtype = other.head, head.weight.dtype
    same_shape = other.shape == (*head.hidden.shape[:-1], head.weight.shape[0])
    if not same_shape or head.softcap is not None or lora.softcap is not None:
        return None
    ratio, bias = lora.logit_scale / head.logit_scale, head.bias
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


_CASTS = ("to", "float")
_RULES: dict[str, Callable[..., LinearHead | None]] = {
    **dict.fromkeys([*_CASTS, "contiguous"], _unchanged),
    **dict.fromkeys(["mul", "rmul"], _multiply),
    **dict.fromkeys(["div", "truediv"], _divide),
    **dict.fromkeys(["view", "reshape"], _reshape),
    "tanh": _tanh,
    "add": _add,
    "getitem": _slice,
}
