"""Plain tensors, and which way each call runs: kernel or definition, eager or compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor

from ..._core.call import OpCall
from ..._core.protocols import is_portable
from ..._core.types import Array, Arrays, DType, Names, Operands
from ..._kernels import Launcher
from ..generic import GenericBackend
from ..plans import Allocator, Layout, Runner
from . import internals, kernels, planned
from .autograd import (
    BACKENDS,
    AutogradState,
    Numbers,
    Transformable,
    pullback,
    run_with_gradient,
    summed,
)
from .parts import TorchDtypes, TorchReductions, TorchSeeds
from .products import TorchProducts

T = TypeVar("T")
Evaluator = Callable[[OpCall, Operands], Arrays]

_is_compiling = torch.compiler.is_dynamo_compiling
_CONSTANTS = (type(None), int, float, bool)  # Checking these first beats `isinstance`.
_CAPTURED: list[Tensor] = []
"""Host memory that a CUDA graph copies from each time it is replayed."""


class TorchBackend(GenericBackend):
    Dtypes, Reductions, Seeds = TorchDtypes, TorchReductions, TorchSeeds
    Products = TorchProducts

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        return definition(*arguments)

    def dispatch(self, call: OpCall, operands: Operands) -> Arrays:
        eager, tracked = internals.is_eager(), False
        is_plain = internals.is_plain if eager else internals.will_be_plain
        for value in operands.values():
            if type(value) not in _CONSTANTS and isinstance(value, Tensor):
                if not is_plain(value):
                    return call.reference(self, operands, pullback)
                tracked = tracked or value.requires_grad
        if eager and not (tracked and torch.is_grad_enabled()):
            if not call.op.loops:
                return self.evaluate(call, operands)
            with torch.no_grad():  # This tells a head's loop that it may reuse its buffers.
                return self.evaluate(call, operands)
        # The backward pass may run after `portable()` has ended.
        portable = self.portable or is_portable()
        backend = PORTABLE_TORCH if portable else TORCH
        if eager:
            return backend.differentiate(call, operands, backend.evaluate, backend.dispatch)
        return backend._dispatch_traced(call, operands)

    def _dispatch_traced(self, call: OpCall, operands: Operands) -> Arrays:
        op, compiling = call.op, _is_compiling()
        stepwise = internals.in_forward_mode() or internals.is_recording()
        if not stepwise and internals.is_transforming():
            stepwise = compiling or not internals.only_grad_and_vmap()
        if stepwise:
            return call.reference(self, operands, pullback)
        served = self._serves(call, operands)
        names, requires_grad = tensor_names(call, operands)
        gradient = op.gradient_for(operands, requires_grad) if requires_grad else None
        # A gradient always takes its kernel: torch.func marks it as differentiable, but seldom
        # differentiates it.
        opaque = (served or op.loops) and (gradient is not None or not requires_grad)
        if not opaque and call.primal is None:
            return call.reference(self, operands, pullback)
        if compiling:
            import logitkit._backends.torch.compiled as compiled

            return compiled.apply(call, operands, self.portable)
        state = AutogradState(self, call, operands, names, requires_grad, gradient, True)
        found = Transformable.apply(state, Numbers(state, operands), *map(operands.get, names))
        return dict(zip(call.want, found, strict=False))

    def differentiate(
        self, call: OpCall, operands: Operands, evaluate: Evaluator, of_gradient: Evaluator
    ) -> Arrays:
        """Run a call under plain autograd."""
        names, requires_grad = tensor_names(call, operands)
        if not requires_grad:
            with torch.no_grad():  # A draw's logits may require a gradient that it does not have.
                return evaluate(call, operands)
        gradient = call.op.gradient_for(operands, requires_grad)
        if gradient is None or not (
            call.op.rowwise or call.op.loops or self._serves(call, operands)
        ):
            return call.reference(self, operands, pullback)
        state = AutogradState(self, call, operands, names, requires_grad, gradient)
        backward: Any = state.backward

        def run_gradient(given: Operands) -> Arrays:
            for name in state.saved:
                self.check_array(f"the saved {name}", given[name])
            return summed(self, backward, of_gradient(backward, given), given)

        state.run, state.run_gradient = functools.partial(evaluate, state.forward), run_gradient
        return run_with_gradient(state, operands)

    def _serves(self, call: OpCall, operands: Operands) -> bool:
        return not self.portable and kernels.may_serve(call.op.kernel, call.own(operands))

    def launcher(self, operands: Operands, axis: int) -> Launcher | None:
        return kernels.launcher(operands, axis)

    def empty(self, example: Array, dtype: DType) -> Callable[[Any, Any], Array]:
        same = dtype == example.dtype  # Passing a dtype makes it a fifth slower.
        return Tensor.new_empty if same else functools.partial(Tensor.new_empty, dtype=dtype)

    def empty_like(self, example: Any, dtype: DType) -> Allocator:
        """Results are contiguous, as torch's own are, since callers view them."""
        if dtype == example.dtype and type(example) in self.array_types and example.is_contiguous():
            return torch.empty_like
        return functools.partial(
            torch.empty_like, dtype=dtype, memory_format=torch.contiguous_format
        )

    array_types, dtype_types = (Tensor, torch.nn.Parameter), (torch.dtype,)
    plan_context, describe = staticmethod(internals.eager_mode), staticmethod(internals.describe)

    def layout(self, array: Any) -> Layout:
        return array.data_ptr(), array.dtype, array.shape, array.stride()

    def plan_runner(self, call: OpCall, operands: Operands, squeezed: Names) -> Runner | None:
        names, requires_grad = tensor_names(call, operands)
        if not requires_grad:
            return super().plan_runner(call, operands, squeezed)
        return planned.with_gradient(self, call, operands, squeezed, names, requires_grad)

    def code_path(self, x: Any) -> str:
        if (
            internals.is_recording()
            or internals.in_forward_mode()
            or not internals.will_be_plain(x)
        ):
            return "definitions"
        if _is_compiling():
            return "compiled" if kernels.may_serve("softmax", {"x": x}) else "definitions"
        return super().code_path(x)

    def is_eager(self) -> bool:
        return internals.is_eager()

    def fuses_steps(self) -> bool:
        if _is_compiling():
            return not (internals.is_recording() or internals.is_transforming())
        return internals.is_eager()

    def scan(
        self, step: Callable[[T, Arrays], tuple[T, Arrays]], carry: T, arrays: Any, size: int
    ) -> tuple[T, Arrays]:
        first = next(iter(arrays.values()))
        length = first.shape[0]
        if internals.is_recording() and not internals.is_static(length):
            return step(carry, arrays)  # An exported graph cannot loop a symbolic number of times.
        if length <= size:
            return step(carry, arrays)
        if not self.is_eager() or torch.is_grad_enabled() or not internals.is_plain(first):
            return super().scan(step, carry, arrays, size)
        joined: dict[str, Any] = {}  # Filled in place, as joining would hold everything twice.
        for start in range(0, length, size):
            span = slice(start, start + size)
            carry, parts = step(carry, {name: array[span] for name, array in arrays.items()})
            for name, part in parts.items():
                if name not in joined:
                    joined[name] = first.new_empty((length, *part.shape[1:]), dtype=part.dtype)
                joined[name][span] = part
        return carry, joined

    def is_concrete_on_cpu(self, array: Any) -> bool:
        if not internals.is_eager() and (  # In forward mode, values can still be read.
            _is_compiling() or internals.is_transforming() or internals.is_recording()
        ):
            return False
        own = type(array).__torch_dispatch__ is Tensor.__torch_dispatch__
        on_cpu = array.is_cpu and not kernels.INTERPRETED  # The interpreter stands in for a GPU.
        return own and on_cpu and internals.has_storage(array)  # A batched gradient has none.

    def stop_gradient(self, array: Any) -> Array:
        return array.detach()

    def differentiating(self, *arrays: Any) -> bool:
        if internals.is_transforming() or internals.in_forward_mode() or internals.is_recording():
            return True
        return torch.is_grad_enabled() and any(
            isinstance(array, Tensor) and array.requires_grad for array in arrays
        )

    def traces_host_arrays(self) -> bool:
        return _is_compiling()

    def from_numpy(self, array: Any, like: Any) -> Array:
        if not self.traces_host_arrays():
            # A copy, as torch takes neither negative strides nor read-only memory.
            half = array.dtype.itemsize < 4 and array.dtype.kind in "fV"
            array = np.array(array, np.float32 if half else None, order="C")
        tensor = torch.as_tensor(array, device="cpu")
        if tensor.dtype == torch.float64:
            tensor = tensor.to(self.dtypes.widest_float(like))
        return _to_device(tensor, like)

    def check_array(self, name: str, array: Any) -> None:
        if internals.is_eager() and internals.is_freed(array):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)} but its storage has been freed, as FSDP "
                "does to a parameter outside its module's forward pass"
            )

    def check_device(self, name: str, array: Any, like: Any) -> Array:
        if hasattr(array, "device_mesh"):
            raise TypeError(
                f"{name} is a DTensor but the logits are a plain Tensor. Under FSDP, make this "
                f"call inside the forward of the module that owns {name}. Otherwise pass "
                f"{name}.full_tensor(grad_placements=[Partial('avg')] * {name}.device_mesh.ndim), "
                "which averages its gradient over the ranks"
            )
        if array.device == like.device:
            return array
        if array.ndim == 0 and array.is_cpu:
            return _to_device(array.clone(), like)
        return super().check_device(name, array, like)

    def scalar(self, value: float, dtype: DType, like: Any) -> Array:
        return torch.full((), value, dtype=dtype, device=like.device)

    def arange(self, length: int, dtype: DType, like: Any) -> Array:
        return torch.arange(length, dtype=dtype, device=like.device)

    def threefry(self, *words: Any) -> tuple[Array, Array]:
        if _is_compiling() and not internals.is_exporting():
            import logitkit._backends.torch.compiled as compiled

            return compiled.opaque_threefry(*words)
        return super().threefry(*words)


def tensor_names(call: OpCall, operands: Operands) -> tuple[Names, Names]:
    """The operands that are tensors, and those whose gradient is needed."""
    names: Names = ()
    requires_grad: Names = ()
    for name, value in operands.items():
        if type(value) not in _CONSTANTS and isinstance(value, Tensor):
            names += (name,)
            requires_grad += (name,) if value.requires_grad else ()
    return names, requires_grad if call.op.differentiable and torch.is_grad_enabled() else ()


def _to_device(temporary: Tensor, like: Tensor) -> Tensor:
    """The copy may be non-blocking only on CUDA. Others could read the source after it is freed."""
    if not like.is_cuda:
        return temporary.to(like.device)
    if (
        not _is_compiling()
        and torch.cuda.is_available()
        and torch.cuda.is_current_stream_capturing()
    ):
        _CAPTURED.append(temporary)
    return temporary.to(like.device, non_blocking=True)


TORCH = BACKENDS[False] = TorchBackend(array_api_compat.torch, "torch")
PORTABLE_TORCH = BACKENDS[True] = TorchBackend(array_api_compat.torch, "torch", portable=True)
