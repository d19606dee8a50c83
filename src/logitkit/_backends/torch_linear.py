"""Recomputing chunks of logits in PyTorch, as operators that a compiler does not unroll."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._linear import Projection
from .base import Backend
from .torch import TORCH

_DIFFERENTIABLE = 5  # The fields of a Projection that come first.
_TENSORS = 8
_FIELDS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor? temperature, Tensor? class_weight, "
    "Tensor labels, Tensor? masks, Tensor? mask_of_token, bool smoothed, bool z_loss, "
    "SymInt chunk_size"
)


def map_projected(projection: Projection) -> tuple[Tensor | None, ...]:
    terms = _terms(*projection)
    return (
        terms[0],
        terms[1] if projection.smoothed else None,
        terms[2] if projection.z_loss else None,
    )


def _chunks(projection: Projection) -> Iterator[tuple[slice, Projection, Tensor, Tensor]]:
    """Each chunk with its inputs and logits. The logits share one buffer, to spare page faults."""
    weight, tokens, size = projection.weight, projection.hidden.shape[0], projection.chunk_size
    buffer = weight.new_empty(min(size, tokens), weight.shape[0])
    for start in range(0, tokens, size):
        chunk = projection.chunk(start, start + size)
        inputs = chunk.inputs(TORCH)
        logits = torch.mm(inputs, weight.T, out=buffer[: len(inputs)])
        if chunk.bias is not None:
            logits += chunk.bias
        yield slice(start, start + size), chunk, inputs, logits


def _new_terms(hidden: Tensor, *_: Any) -> Tensor:
    return hidden.new_zeros((3, hidden.shape[0], 1), dtype=TORCH.compute_dtype(hidden.dtype))


@torch.library.custom_op("logitkit::linear_terms", mutates_args=(), schema=f"({_FIELDS}) -> Tensor")
def _terms(*fields: Any) -> Tensor:
    result = _new_terms(*fields)
    with torch.no_grad():
        for tokens, chunk, _, logits in _chunks(Projection(*fields)):
            for joined, term in zip(result, chunk.terms_of(TORCH, logits), strict=True):
                if term is not None:
                    joined[tokens] = term
    return result


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator's body runs below autograd, where enable_grad alone records nothing."""
    keys, allow = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        allow(keys.AutogradFunctionality, False),
        allow(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def _vjp(terms: Any, upstream: Tensor, inputs: list[Tensor], again: bool) -> tuple[Tensor, ...]:
    pairs = [pair for pair in zip(terms, upstream, strict=True) if pair[0] is not None]
    results, given = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    return torch.autograd.grad(results, inputs, given, create_graph=again, materialize_grads=True)


def _new_gradients(upstream: Tensor, wanted: list[bool], *fields: Any) -> list[Tensor]:
    return [
        field.new_empty(field.shape) for field, flag in zip(fields, wanted, strict=False) if flag
    ]


@torch.library.custom_op(
    "logitkit::linear_gradients",
    mutates_args=(),
    schema=f"(Tensor upstream, bool[] wanted, {_FIELDS}) -> Tensor[]",
)
def _gradients(upstream: Tensor, wanted: list[bool], *fields: Any) -> list[Tensor]:
    projection = Projection(*[f.detach() if isinstance(f, Tensor) else f for f in fields])
    # Half precision is summed over the chunks in float32. A token's own gradient is not a sum.
    sums = {
        name: field.new_zeros(
            field.shape, dtype=field.dtype if name == "hidden" else upstream.dtype
        )
        for name, field, flag in zip(Projection._fields, projection, wanted, strict=False)
        if flag
    }
    options = [name for name in ("temperature", "class_weight") if name in sums]
    for tokens, chunk, inputs, logits in _chunks(projection):
        with _with_autograd():
            leaves = [
                t.detach().requires_grad_() for t in (logits, *(getattr(chunk, n) for n in options))
            ]
            chunk = chunk._replace(**dict(zip(options, leaves[1:], strict=True)))
            terms = chunk.terms_of(TORCH, leaves[0])
            of_logits, *of_options = _vjp(terms, upstream[:, tokens], leaves, False)
        for name, gradient in zip(options, of_options, strict=True):
            sums[name][tokens if name == "temperature" else ...] += gradient
        if "hidden" in sums:
            torch.mm(of_logits, projection.weight, out=sums["hidden"][tokens])
        if "bias" in sums:
            sums["bias"] += of_logits.sum(0, dtype=upstream.dtype)
        if "weight" in sums and inputs.dtype == upstream.dtype:
            sums["weight"].addmm_(of_logits.T, inputs)
        elif "weight" in sums:
            sums["weight"] += of_logits.T @ inputs
        del terms, of_logits
    return [total.to(getattr(projection, name).dtype) for name, total in sums.items()]


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    fields, wanted = (
        [*ctx.saved_tensors, *ctx.settings],
        list(ctx.needs_input_grad[:_DIFFERENTIABLE]),
    )
    if torch.is_grad_enabled():
        # A gradient that will be differentiated has to keep every chunk.
        fields[:_DIFFERENTIABLE] = [
            f if f is None else f.view_as(f) for f in fields[:_DIFFERENTIABLE]
        ]
        leaves = [field for field, flag in zip(fields, wanted, strict=False) if flag]
        found = iter(
            _vjp(Backend.map_projected(TORCH, Projection(*fields)), upstream, leaves, True)
        )
    else:
        found = iter(_gradients(upstream, wanted, *fields))
    return tuple(next(found) if flag else None for flag in ctx.needs_input_grad)


_terms.register_fake(_new_terms)
_gradients.register_fake(_new_gradients)
_terms.register_autograd(_backward, setup_context=_keep)
