"""Wrap one model's forward pass, so that its output layer defers the logits."""

from __future__ import annotations

import inspect
import warnings
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from . import _internals
from ._deferred import Deferral, DeferredLogits, DeferringLayer, Function
from ._head import LinearHead

ModelT = TypeVar("ModelT", bound=nn.Module)

_PATCH = "_logitkit_patch"  # the attribute of a patched model
_WANT_HEAD = "_logitkit_head"  # the keyword by which `head_of` reaches it through any wrapper


def patch(model: ModelT) -> ModelT:
    """Make a causal language model compute its training loss without building the logits.

    In training mode, a call with `labels` gives the same loss and gradients as before, and `logits`
    is None. Any other call is as it was. What cannot be fused keeps the model's own loss, with one
    warning that gives the cause.

    Args:
        model: A Transformers model, or a wrapper of one such as PEFT's or DDP's.

    Returns:
        The same object. No class and no other instance changes.
    """
    inner = _unwrap(model)
    if _PATCH not in vars(inner):
        vars(inner)[_PATCH] = inner.forward = PatchedForward(inner, inner.forward)
    return model


def unpatch(model: ModelT) -> ModelT:
    """Undo `patch`, and return the same object. A model that is not patched stays as it is."""
    patched = vars(_unwrap(model)).pop(_PATCH, None)
    if patched is not None:
        patched.remove()
    return model


def head_of(model: nn.Module, /, *args: Any, **inputs: Any) -> LinearHead:
    """Run a patched model on its inputs, and return what its logits are made of.

    The call goes through `model` itself, so its adapters, autocast and gradient synchronisation all
    apply. It works in training and in eval mode. A `labels` keyword is left out.

    Raises:
        ValueError: If the model is not patched, or its logits are no `LinearHead`.
    """
    if _PATCH not in vars(_unwrap(model)):
        raise ValueError("model is not patched; call logitkit.transformers.patch(model) first")
    inputs.pop("labels", None)
    return model(*args, **{**inputs, "return_dict": True, _WANT_HEAD: True})["logits"]


def _unwrap(model: Any) -> Any:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"model is a {type(model).__name__}, but must be a Transformers model or a wrapper of one"
    )


class PatchedForward:
    """A patched model's `forward`. It is no closure, so that `deepcopy` and `pickle` follow it."""

    def __init__(self, model: Any, forward: Function) -> None:
        self.model, self.active, self.warned = model, True, set[str]()
        self.__wrapped__ = forward  # Trainer and `generate` read its signature.
        self.replaces_attribute = "forward" in vars(model)
        names = list(inspect.signature(forward).parameters)
        self.labels_at = names.index("labels") if "labels" in names else None
        self.on_replica = _internals.OnReplica(model, self._patch_replica)

    def _patch_replica(self, replica: Any) -> None:
        replica.forward = PatchedForward(replica, MethodType(type(replica).forward, replica))
        replica.forward.warned = self.warned

    def remove(self) -> None:
        self.active = False  # If Accelerate has wrapped this object since, it has to stay.
        self.on_replica.remove()
        if self.model.forward is self:
            del self.model.forward
            if self.replaces_attribute:
                self.model.forward = self.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop(_WANT_HEAD, False):
            return self._with_head(args, kwargs)
        positional = self.labels_at is not None and self.labels_at < len(args)
        labels = args[self.labels_at or 0] if positional else kwargs.get("labels")
        if self.active and self.model.training and labels is not None:
            return self._with_loss(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _with_loss(self, args: Any, kwargs: Any) -> Any:
        cause = _obstacle_in(self.model.get_output_embeddings())
        if cause is None and self.model.loss_function is not ForCausalLMLoss:
            cause = "it has a loss_function of its own"
        if cause is not None:
            self._warn(cause)
            return self.__wrapped__(*args, **kwargs)

        output, deferral = self._run_deferred(args, kwargs, keep_head=False)
        cause = _obstacle_after(deferral)
        if cause is None and not deferral.fused:
            cause = "it does not take the cross-entropy of its logits"
        if cause is None:
            return _replace_logits(output, lambda logits: None)
        self._warn(cause)
        return _replace_logits(output, lambda logits: logits.build("output"))

    def _with_head(self, args: Any, kwargs: Any) -> Any:
        cause = _obstacle_in(self.model.get_output_embeddings())
        if cause is None:
            output, deferral = self._run_deferred(args, kwargs, keep_head=True)
            cause = _obstacle_after(deferral)
            if cause is None and isinstance(output.get("logits"), DeferredLogits):
                return _replace_logits(output, lambda logits: logits.head)
        cause = cause or "its output has other logits than its output layer's"
        raise ValueError(f"{type(self.model).__name__} has no linear head to take: {cause}")

    def _run_deferred(self, args: Any, kwargs: Any, keep_head: bool) -> tuple[Any, Deferral]:
        layer = self.model.get_output_embeddings()  # PEFT or a resize may have replaced it.
        parent, name = _place_of(layer, self.model)
        # FSDP may free a unit's weights when its forward returns. The model's own forward lasts
        # until the loss is taken, but that of a unit within it does not.
        inner_unit = parent is not self.model or any(map(_internals.is_fsdp_unit, layer.modules()))
        copy = _internals.is_sharded(layer) and (keep_head or inner_unit)
        deferral = Deferral(layer.weight.shape[0], copy)
        _internals.set_child(parent, name, DeferringLayer(layer, deferral))
        try:
            return self.__wrapped__(*args, **kwargs), deferral
        finally:
            _internals.set_child(parent, name, layer)

    @torch.compiler.assume_constant_result  # It warns while tracing, with no graph break.
    def _warn(self, cause: str) -> None:
        if cause not in self.warned:
            self.warned.add(cause)
            name = type(self.model).__name__
            warnings.warn(f"logitkit leaves {name} its own loss: {cause}", stacklevel=2)


def _place_of(layer: nn.Module, model: nn.Module) -> tuple[nn.Module, str]:
    for parent in model.modules():
        for name, child in parent.named_children():
            if child is layer:
                return parent, name
    raise ValueError("get_output_embeddings() gives a layer that is no part of the model")


def _obstacle_in(layer: Any) -> str | None:
    """Why this output layer's logits cannot be deferred, if that shows before it runs."""
    if not isinstance(layer, nn.Module):
        return "it has no output layer"
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.itemsize == 1:
        return "its output layer is quantised, or has no weight"
    if any(_internals.has_output_hooks(module) for module in layer.modules()):
        return "its output layer has hooks, which expect real logits"
    return None


def _obstacle_after(deferral: Deferral) -> str | None:
    """Why a forward pass had real logits after all."""
    if not deferral.deferred:
        return "its output layer ran no F.linear on plain tensors; it may be quantised or split"
    if deferral.built_for is not None:
        return f"it applies `{deferral.built_for}` to its logits in a way that needs them all"
    return None


def _replace_logits(output: Any, replacement: Function) -> Any:
    if isinstance(output, tuple):
        return tuple(replacement(v) if isinstance(v, DeferredLogits) else v for v in output)
    if isinstance(output, dict):
        for name, value in list(output.items()):
            if isinstance(value, DeferredLogits):
                output[name] = replacement(value)
    return output
