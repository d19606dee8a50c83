"""Derivatives and batching for any operation in the table.

A first derivative in reverse mode is the operation's declared gradient. Every other one comes from
differentiating its definition.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.call import OpCall, sum_to_shape
from ..._core.operation import Operation
from ..._core.types import Arrays, Names, Operands
from . import internals

Runner = Callable[[OpCall, Operands], Arrays]

BACKENDS: dict[bool, Any] = {}
"""The backends that a compiled program runs on, by whether they are portable."""


@dataclasses.dataclass(slots=True)
class AutogradState:
    """All that an autograd function is given but its tensors. torch.func would unpack a tuple."""

    backend: Any
    call: OpCall
    names: Names
    constants: Operands
    requires_grad: Names
    gradient: Operation | None
    evaluate: Runner
    run_gradient: Runner

    def with_saved(self) -> OpCall:
        return _with_saved(self.call, self.gradient, self.requires_grad)

    def operands(self, tensors: Sequence[Tensor]) -> Operands:
        return dict(zip(self.names, tensors, strict=True), **self.constants)


# Cached, since Python's steps are most of a small call's time.
_gradient_call = functools.cache(OpCall.gradient)


@functools.cache
def _with_saved(call: OpCall, gradient: Operation | None, requires_grad: Names) -> OpCall:
    saved = () if gradient is None else call.op.saved(gradient, call.want, requires_grad)
    return call._replace(want=(*call.want, *[name for name in saved if name not in call.want]))


def pullback(function: Callable[[Any], Any], inputs: Any, given: Any) -> Any:
    def chosen(inputs: Arrays) -> Any:
        results = function(inputs)
        return {name: results[name] for name in given}

    if internals.is_transforming():
        return torch.func.vjp(chosen, inputs)[1](given)[0]
    again = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # A view is a node of its own, so the gradient stops there and misses other paths.
        inputs = {
            name: tensor.view_as(tensor)
            if tensor.requires_grad
            else tensor.detach().requires_grad_()
            for name, tensor in inputs.items()
        }
        results = {name: result for name, result in chosen(inputs).items() if result.requires_grad}
    if not results:
        return {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    found = torch.autograd.grad(
        list(results.values()),
        list(inputs.values()),
        [given[name] for name in results],
        create_graph=again,
        materialize_grads=True,
    )
    return dict(zip(inputs, found, strict=True))


def _save(
    ctx: Any, state: AutogradState, tensors: Sequence[Tensor], results: Any, whole: bool
) -> None:
    """Keep tensors only through autograd, which frees them and notices writes to them."""
    saved, gradient = dict(zip(state.names, tensors, strict=True)), state.gradient
    if gradient is not None:
        if gradient.rows_from != "x":
            saved = saved if whole else {n: t for n, t in saved.items() if n == "temperature"}
            saved[gradient.rows_from] = results[gradient.rows_from]
        for name in gradient.operands:
            if name in results:
                saved[name] = results[name]
    ctx.state, ctx.saved_names = state, tuple(saved)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved.values())


def _backward(ctx: Any, grads: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> Any:
    state: AutogradState = ctx.state
    call, gradient = state.call, state.gradient
    operands = dict(zip(ctx.saved_names, tensors, strict=True), **state.constants)
    requires_grad = tuple(itertools.compress(state.names, ctx.needs_input_grad[1:]))
    given = {n: g for n, g in zip(call.want, grads, strict=False) if g is not None}
    if not given or not requires_grad:
        return (None,) * (1 + len(state.names))
    if gradient is None or (
        requires_grad != state.requires_grad and not set(requires_grad) <= set(state.requires_grad)
    ):
        found = pullback(
            lambda moved: call.reference(state.backend, operands | moved, pullback),
            {name: operands[name] for name in requires_grad},
            given,
        )
        return None, *map(found.get, state.names)
    for name, grad in given.items():
        operands["grad_" + name] = grad
    found = state.run_gradient(_gradient_call(call, gradient, requires_grad), operands)
    if "grad_temperature" in found:
        shape = operands["temperature"].shape
        found["grad_temperature"] = sum_to_shape(state.backend, found["grad_temperature"], shape)
    return None, *[found.get("grad_" + name) for name in state.names]


class Differentiable(torch.autograd.Function):
    """For plain autograd, where this older form of function takes half the time to call."""

    @staticmethod
    def forward(ctx: Any, state: AutogradState, *tensors: Tensor) -> Any:
        results: Any = state.evaluate(state.with_saved(), state.operands(tensors))
        _save(ctx, state, tensors, results, False)
        want = state.call.want
        if len(want) > 1 and state.gradient is not None:
            reads = state.gradient.operands
            ctx.mark_non_differentiable(*[results[n] for n in want if "grad_" + n not in reads])
        return tuple([results[name] for name in want])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return _backward(ctx, grads, ctx.saved_tensors)


class Transformable(torch.autograd.Function):
    """For torch.func, which runs it once for each level of transform, from the innermost out."""

    @staticmethod
    def forward(state: AutogradState, *tensors: Tensor) -> Any:
        call = state.with_saved()
        results = state.backend.dispatch(call, state.operands(tensors))
        return tuple([results[name] for name in call.want])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        state = inputs[0]
        results = dict(zip(state.with_saved().want, output, strict=True))
        _save(ctx, state, inputs[1:], results, True)
        differentiable = state.call.op.differentiable
        ctx.mark_non_differentiable(*[t for n, t in results.items() if n not in differentiable])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return _backward(ctx, grads, [internals.unwrap_if_dead(t) for t in ctx.saved_tensors])

    @staticmethod
    def vmap(info: Any, in_dims: Any, state: AutogradState, *tensors: Tensor) -> Any:
        call, backend = state.with_saved(), state.backend
        if call.op.rowwise:
            batch = [
                t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
                for t, dim in zip(tensors, in_dims[1:], strict=True)
            ]
            results = backend.dispatch(call.shifted(), state.operands(batch))
        else:
            results = torch.vmap(
                lambda *each: call.reference(backend, state.operands(each), pullback), in_dims[1:]
            )(*tensors)
        return tuple([results[name] for name in call.want]), (0,) * len(call.want)
