"""What a plan does for tensors that require a gradient: one kernel forward, and one backward."""

from typing import Any

import torch

from ..._core.alignment import with_full_rank
from ..._core.call import OpCall
from ..._core.types import Arrays, Names, Operands
from ..._kernels import KernelFailure
from ..plans import KernelCall, Runner
from . import internals
from .autograd import AutogradState, run_with_gradient, summed


def with_gradient(
    backend: Any,
    call: OpCall,
    operands: Operands,
    squeezed: Names,
    names: Names,
    requires_grad: Names,
) -> Runner | None:
    gradient = call.op.gradient_for(operands, requires_grad)
    if gradient is None:
        return None
    state = AutogradState(backend, call, operands, names, requires_grad, gradient)
    run = KernelCall.runner(backend, state.forward, operands, squeezed)
    if run is None:
        return None
    state.run, state.run_gradient = run, _Backward(state, operands).run
    rank = operands["x"].ndim

    def run_planned(given: Operands) -> Arrays:
        # Checkpointing runs a call twice, perhaps once with no plan. Both must save equal shapes.
        if internals.saved_tensor_hooks() is not None:
            given = _with_full_rank(call, given, rank)
        return run_with_gradient(state, given)

    return run_planned


def _with_full_rank(call: OpCall, operands: Operands, rank: int) -> Operands:
    full = dict(operands)
    for name, value in operands.items():
        if isinstance(value, torch.Tensor):
            full[name] = with_full_rank(value, call.record(name).extent, rank, call.axis)
    return full


class _Backward:
    """Its operands are as the user gave them, and so may lack some of the logits' axes."""

    def __init__(self, state: AutogradState, operands: Operands) -> None:
        assert state.backward is not None
        self.backend, self.call, self.grad_names = state.backend, state.backward, state.grad_names
        op, self.rank = self.call.op, operands["x"].ndim
        kept = (*state.saved, *state.numbers, *state.grad_names)
        # A result that stands in for x has the same shape, dtype and device.
        examples = {n: v for n, v in operands.items() if n in kept} | {op.rows_from: operands["x"]}
        self.kernel = KernelCall.runner(self.backend, self.call, examples, ())
        self.reads = [(n, n) for n in ("temperature", "where", *op.operands) if n in kept]
        self.reads.append(("x", op.rows_from))
        self.sums = state.requires_grad != ("x",)

    def run(self, operands: Operands) -> Arrays:
        # Grad mode is on for a second derivative. vmap and compiled autograd have other tensors.
        plain = self.kernel is not None and internals.eager_mode() is False
        for name in self.grad_names:
            plain = plain and (name not in operands or internals.is_plain(operands[name]))
        found = None
        if plain:
            slots = {}
            for slot, name in self.reads:
                slots[slot] = operands.get(name)
            try:  # noqa: SIM105, as `suppress` takes longer than the kernel may
                found = self.kernel(slots)  # type: ignore[misc]
            except KernelFailure:
                pass
        if found is None:
            found = self.backend.dispatch(
                self.call, _with_full_rank(self.call, operands, self.rank)
            )
        return summed(self.backend, self.call, found, operands) if self.sums else found
