"""Logits that are not computed until something needs their values.

A model's forward pass runs as it is written, but its output layer returns `DeferredLogits`. A
factor, a soft cap, a cast, a reshape or a LoRA's sum only changes their `LinearHead`, and
`F.cross_entropy` on them is `linear_cross_entropy`. Any other operation builds the real logits by
running the model's own operations, so the loss is the model's own in either case.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._head import LinearHead
from ._internals import in_autograd_function, pytree
from ._rules import CASTS, RULES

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
        # Once built, the logits may change in place. And a step does not record `no_grad`.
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
    """A deferred call. It runs at most once, so its views share memory as they would have."""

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
        """Compute the real logits. `cause` names the operation that needs them."""
        step, deferral = self.step, self.step.deferral
        if deferral.grad_enabled and in_autograd_function():
            raise RuntimeError(
                "this model passes its logits to a torch.autograd.Function, which would lose their "
                "gradient; call logitkit.transformers.unpatch(model)"
            )
        deferral.built_for = deferral.built_for or cause
        if step.result is None:
            with torch.set_grad_enabled(deferral.grad_enabled):
                step.result = _run_for_real(cause, step.function, step.args, step.kwargs)
        return step.result

    @property
    def shape(self) -> torch.Size:
        return self.head.shape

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
        if name in RULES:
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
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_OTHERS = ["getitem", "setitem", "len", "iter", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"]
for _name in [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS]:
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
        elif name in RULES and (name == "to" or not kwargs):
            head = RULES[name](*[a.head if isinstance(a, DeferredLogits) else a for a in args])
            like = function(logits.like, *args[1:], **kwargs) if name in CASTS else logits.like
            if head is not None and like.is_floating_point():
                step = Step(function, args, kwargs, logits.step.deferral)
                return DeferredLogits(head, like, step, args)
    return _run_for_real(name, function, args, kwargs)


def _run_for_real(cause: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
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
