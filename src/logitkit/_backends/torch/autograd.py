"""Derivatives and batching for any operation in the table.

A first derivative in reverse mode is the operation's declared gradient. Every other one comes from
differentiating its definition.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..._core.alignment import missing_axes
from ..._core.call import OpCall, sum_to_shape
from ..._core.operation import Operation, grad_of, primal_of
from ..._core.types import Arrays, Names, Operands
from ..plans import Runner
from . import internals

BACKENDS: dict[bool, Any] = {}
"""The backends that a compiled program runs on, by whether they are portable."""


class AutogradState:
    """What autograd needs to know of a call, apart from its values. A plan keeps one.

    `run` and `run_gradient` are set by whoever makes it, from `forward` and `backward`.
    """

    run: Runner
    run_gradient: Runner

    def __init__(
        self,
        backend: Any,
        call: OpCall,
        operands: Operands,
        names: Names,
        requires_grad: Names,
        gradient: Operation | None,
        keeps_inputs: bool = False,
    ) -> None:
        """`names` are the operands that are tensors."""
        self.backend, self.want, self.names, self.requires_grad = (
            backend,
            call.want,
            names,
            requires_grad,
        )
        self.numbers = [n for n, value in operands.items() if value is not None and n not in names]
        self.forward, self.backward, self.saved = call, None, names
        self.grad_names = [grad_of(name) for name in call.want]
        self.constant_results: list[str] = []
        if gradient is not None:
            self.forward = call.with_saved(gradient, requires_grad, operands)
            self.backward = call.gradient(gradient, requires_grad)
            if gradient.rows_from != "x" and not keeps_inputs:
                self.saved = tuple([name for name in names if call.record(name).extent != "entry"])
            reads = (gradient.rows_from, *gradient.operands)
            self.saved += tuple([name for name in self.forward.want if name in reads])
            self.constant_results = [name for name in call.want if grad_of(name) not in reads]


def pullback(function: Callable[[Any], Any], inputs: Any, given: Any) -> Any:
    """The gradients of `inputs`, given those of some of `function`'s results."""

    def chosen(inputs: Arrays) -> Any:
        results = function(inputs)
        return {name: results[name] for name in given}

    if internals.is_transforming():
        return torch.func.vjp(chosen, inputs)[1](given)[0]
    create_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # Differentiate with respect to views, or one input's gradient would include the paths
        # through another that depends on it.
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
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(inputs, found, strict=True))


def summed(backend: Any, call: OpCall, found: Any, operands: Operands) -> Arrays:
    """A declared gradient's results, each summed over the axes that its operand broadcasts."""
    for name in call.want:
        operand, gradient = operands.get(primal_of(name)), found[name]
        if operand is None or operand.shape == gradient.shape:
            continue
        extent, shape = call.record(primal_of(name)).extent, list(operand.shape)
        for axis in missing_axes(extent, operand.ndim, gradient.ndim, call.axis):
            shape.insert(axis, 1)
        found[name] = sum_to_shape(backend, gradient, shape).reshape(operand.shape)  # type: ignore[attr-defined]
    return found


class Differentiable(torch.autograd.Function):
    """For plain autograd, where this older form of function takes half the time to call."""

    @staticmethod
    def forward(ctx: Any, call: tuple[AutogradState, Operands], *requiring_grad: Tensor) -> Any:
        state, operands = call
        known = state.run(operands)
        if known is not operands:
            known = {**operands, **known}
        # Tensors are kept only through autograd, which frees them and notices writes to them.
        ctx.save_for_backward(*map(known.__getitem__, state.saved))
        ctx.call = state, dict(zip(state.numbers, map(known.__getitem__, state.numbers)))  # noqa: B905
        ctx.set_materialize_grads(False)
        if state.constant_results:
            ctx.mark_non_differentiable(*map(known.__getitem__, state.constant_results))
        return tuple(map(known.__getitem__, state.want))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        state, numbers = ctx.call
        operands = dict(zip(state.saved, ctx.saved_tensors), **numbers)  # noqa: B905
        size = len(operands)
        for name, grad in zip(state.grad_names, grads):  # noqa: B905
            if grad is not None:
                operands[name] = grad
        if len(operands) == size:
            return (None,) * (1 + len(state.requires_grad))
        return None, *map(state.run_gradient(operands).__getitem__, state.backward.want)


_apply = internals.fast_apply(Differentiable)


def run_with_gradient(state: AutogradState, operands: Operands) -> Arrays:
    results = _apply((state, operands), *map(operands.__getitem__, state.requires_grad))
    return dict(zip(state.want, results))  # noqa: B905


class Transformable(torch.autograd.Function):
    """For torch.func, which runs it once for each level of transform, from the innermost out."""

    @staticmethod
    def forward(state: AutogradState, numbers: Any, *tensors: Tensor) -> Any:
        results = state.backend.dispatch(state.forward, numbers.beside(state.names, tensors))
        return tuple([results[name] for name in state.forward.want])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        state, numbers, *tensors = inputs
        results = dict(zip(state.forward.want, output, strict=True))
        known = dict(zip(state.names, tensors, strict=True), **results)
        ctx.call = state, numbers
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[known[name] for name in state.saved])
        differentiable = state.forward.op.differentiable
        ctx.mark_non_differentiable(*[t for n, t in results.items() if n not in differentiable])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        state, numbers = ctx.call
        backend, call = state.backend, state.forward._replace(want=state.want)
        operands = numbers.beside(state.saved, map(internals.unwrap_if_dead, ctx.saved_tensors))
        # An outer level of transform may differentiate other operands than the innermost did.
        needed = tuple(itertools.compress(state.names, ctx.needs_input_grad[2:]))
        given = {n: g for n, g in zip(state.want, grads, strict=False) if g is not None}
        if not given or not needed:
            return (None,) * (2 + len(state.names))
        if state.backward is None or not set(needed) <= set(state.requires_grad):
            found = pullback(
                lambda moved: call.reference(backend, operands | moved, pullback),
                {name: operands[name] for name in needed},
                given,
            )
            return None, None, *map(found.get, state.names)
        operands |= {grad_of(name): grad for name, grad in given.items()}
        gradient = call.gradient(state.backward.op, needed)
        found = summed(backend, gradient, backend.dispatch(gradient, operands), operands)
        return None, None, *[found.get(grad_of(name)) for name in state.names]

    @staticmethod
    def vmap(info: Any, in_dims: Any, state: AutogradState, numbers: Any, *tensors: Tensor) -> Any:
        call, backend = state.forward, state.backend
        if call.op.rowwise:
            batch = [
                t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
                for t, dim in zip(tensors, in_dims[2:], strict=True)
            ]
            results = backend.dispatch(call.shifted(), numbers.beside(state.names, batch))
        else:
            results = torch.vmap(
                lambda *each: call.reference(backend, numbers.beside(state.names, each), pullback),
                in_dims[2:],
            )(*tensors)
        return tuple([results[name] for name in call.want]), (0,) * len(call.want)


class Numbers:
    """The operands that are not tensors. torch.func would take a dict or a tuple apart."""

    def __init__(self, state: AutogradState, operands: Operands) -> None:
        self.values = {name: operands[name] for name in state.numbers}

    def beside(self, names: Names, tensors: Iterable[Tensor]) -> Operands:
        return dict(zip(names, tensors, strict=True), **self.values)
