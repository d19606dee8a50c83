"""Chunks of logits in PyTorch, as an operator that a compiler does not unroll."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._kernels.torch_glue import is_plain
from .._linear import PER_TOKEN, Projection
from .base import Backend
from .torch import TORCH

_ARRAYS = Projection._fields[:-2]
_LAYER = ("hidden", "weight", "bias")
_SCHEMA = (
    f"({', '.join(f'Tensor? {name}' for name in _ARRAYS)}, SymInt chunk_size, bool summed, "
    "bool[] wanted, Tensor? upstream) -> Tensor[]"
)


def map_projected(projection: Projection) -> Tensor:
    # A sum's gradients are taken now, which saves computing the logits again.
    early = projection.summed and torch.is_grad_enabled()
    wanted = [early and array is not None and array.requires_grad for array in projection[:-2]]
    return _project(*projection, wanted, None)[0]


def _new_results(*arguments: Any) -> list[Tensor]:
    """The losses, and each wanted gradient. Half precision is added up in float32."""
    projection, wanted = Projection(*arguments[:-2]), arguments[-2]
    hidden, dtype = projection.hidden, TORCH.compute_dtype(projection.hidden.dtype)
    shapes = [(1 if projection.summed else hidden.shape[0], 1)]
    shapes += [array.shape for array, flag in zip(arguments, wanted, strict=False) if flag]
    return [hidden.new_zeros(shape, dtype=dtype) for shape in shapes]


@torch.library.custom_op("logitkit::project", mutates_args=(), schema=_SCHEMA)
def _project(*arguments: Any) -> list[Tensor]:
    *fields, wanted, upstream = [a.detach() if isinstance(a, Tensor) else a for a in arguments]
    projection, (result, *gradients) = Projection._make(fields), _new_results(*arguments)
    names = [name for name, flag in zip(_ARRAYS, wanted, strict=True) if flag]
    sums, losses = dict(zip(names, gradients, strict=True)), result.new_empty(len(fields[0]), 1)
    upstream = (torch.ones_like(losses) if upstream is None else upstream).expand_as(losses)
    for tokens, chunk, logits in _chunks(projection):
        if sums:
            own = {name: sums[name][tokens if name in PER_TOKEN else ...] for name in sums}
            losses[tokens] = _add_gradients(chunk, logits, upstream[tokens], own)
        else:
            losses[tokens] = chunk.losses_of(TORCH, logits)
    return [result.copy_(TORCH.sum(losses, 0) if projection.summed else losses), *gradients]


def _chunks(projection: Projection) -> Iterator[tuple[slice, Projection, Tensor]]:
    """Each chunk with its logits. The logits share one buffer, to spare page faults."""
    weight, tokens, size = projection.weight, projection.hidden.shape[0], projection.chunk_size
    buffer = weight.new_empty(min(size, tokens), weight.shape[0])
    for start in range(0, tokens, size):
        chunk = projection.chunk(start, start + size)
        chunk = chunk._replace(hidden=chunk.inputs(TORCH))
        logits = torch.mm(chunk.hidden, weight.T, out=buffer[: len(chunk.hidden)])
        if chunk.bias is not None:
            logits += chunk.bias
        yield slice(start, start + size), chunk, logits


def _add_gradients(
    chunk: Projection, logits: Tensor, upstream: Tensor, sums: dict[str, Tensor]
) -> Tensor:
    """Return the chunk's losses. The layer's gradients are by hand, so as to add in place."""
    with _with_autograd():
        logits = logits.detach().requires_grad_()
        options = {n: getattr(chunk, n).detach().requires_grad_() for n in sums if n not in _LAYER}
        losses = chunk._replace(**options).losses_of(TORCH, logits)
        leaves = [logits, *options.values()]
        of_logits, *rest = torch.autograd.grad(losses, leaves, upstream, materialize_grads=True)
    for name, gradient in zip(options, rest, strict=True):
        sums[name] += gradient
    if "bias" in sums:
        sums["bias"] += of_logits.sum(0, dtype=losses.dtype)
    for name, a, b in (("hidden", of_logits, chunk.weight), ("weight", of_logits.T, chunk.hidden)):
        if name in sums and sums[name].dtype == a.dtype:
            sums[name].addmm_(a, b)
        elif name in sums:
            sums[name] += a @ b
    return losses.detach()


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator's body runs below autograd, where enable_grad alone records nothing."""
    keys, allow = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        allow(keys.AutogradFunctionality, False),
        allow(keys.ADInplaceOrView, False),
        torch.enable_grad(),
        # The caller's hooks, such as those of checkpointing, must not see this inner graph.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _keep(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[: len(_ARRAYS)])
    ctx.settings, ctx.early = inputs[len(_ARRAYS) : -2], output[1:]


def _backward(ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
    arrays, upstream = ctx.saved_tensors, upstreams[0]
    early, ctx.early = ctx.early, []  # Scaled in place, so a second pass computes its own.
    wanted = list(ctx.needs_input_grad[: len(_ARRAYS)])
    again = torch.is_grad_enabled()
    if again or (not early and torch._C._functorch.is_legacy_batchedtensor(upstream)):
        # A gradient that will be differentiated, or a batch of them, has to keep every chunk.
        with torch.enable_grad():
            arrays = [a.view_as(a) if flag else a for a, flag in zip(arrays, wanted, strict=True)]
            losses = Backend.map_projected(TORCH, Projection(*arrays, *ctx.settings))
        leaves = [array for array, flag in zip(arrays, wanted, strict=True) if flag]
        found: Any = torch.autograd.grad(
            losses, leaves, upstream.expand_as(losses), create_graph=again, materialize_grads=True
        )
    elif early:
        scale = Tensor.mul_ if is_plain(upstream) else Tensor.mul
        found = [scale(gradient, upstream.reshape(())) for gradient in early]
    else:
        with torch.inference_mode(False), torch.no_grad():
            found = _project(*arrays, *ctx.settings, wanted, upstream)[1:]
    found = iter(found)
    gradients = [
        next(found).to(a.dtype) if f else None for a, f in zip(arrays, wanted, strict=True)
    ]
    return (*gradients, None, None, None, None)


_project.register_fake(_new_results)
_project.register_autograd(_backward, setup_context=_keep)
