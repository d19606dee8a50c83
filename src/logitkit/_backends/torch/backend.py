"""Plain tensors, and which way each call runs: kernel or definition, eager or compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor

from ..._core.call import OpCall, with_rows
from ..._core.operation import Operation
from ..._core.protocols import Rows, settings
from ..._core.types import Array, Arrays, DType, Names, Operands
from ..._kernels import Launcher, cpu
from ..generic import GenericBackend
from . import internals, kernels
from .autograd import BACKENDS, AutogradState, Differentiable, Runner, Transformable, pullback
from .parts import TorchDtypes, TorchReductions, TorchSeeds

T = TypeVar("T")

_is_compiling = torch.compiler.is_dynamo_compiling
_CONSTANTS = (type(None), int, float, bool)  # isinstance is slow to refuse these.
_CAPTURED: list[Tensor] = []
"""Host memory that a CUDA graph copies from each time it is replayed."""


class TorchBackend(GenericBackend):
    Dtypes, Reductions, Seeds = TorchDtypes, TorchReductions, TorchSeeds

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        return definition(*arguments)

    def apply(self, op: Operation, rows: Rows, want: Names = (), **operands: Any) -> Arrays:
        call = OpCall(op, rows.axis, want or op.default, None)
        return self.dispatch(call, with_rows(rows, operands))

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
            with torch.no_grad():  # Which tells a loop that it may reuse its memory.
                return self.evaluate(call, operands)
        # The backward pass may run after `portable()` has ended.
        portable = self.portable or getattr(settings, "portable", False)
        backend = PORTABLE_TORCH if portable else TORCH
        if eager:
            return backend.differentiate(call, operands, backend.evaluate, backend.dispatch)
        return backend._dispatch_traced(call, operands)

    def _dispatch_traced(self, call: OpCall, operands: Operands) -> Arrays:
        op, compiling = call.op, _is_compiling()
        stepwise = internals.in_forward_mode() or internals.is_recording()
        if not stepwise and internals.is_transforming():
            stepwise = compiling or not internals.only_grad_and_vmap()
        served = not self.portable and kernels.may_serve(op.kernel, call.own(operands))
        tensors, constants, requires_grad = partition_operands(call, operands)
        gradient = op.gradient_for(operands, requires_grad) if requires_grad else None
        # Under torch.func a gradient is always differentiable, and seldom differentiated.
        whole = call.primal is not None or (
            (served or op.loops) and (gradient is not None or not requires_grad)
        )
        if stepwise or not whole:
            return call.reference(self, operands, pullback)
        if compiling:
            import logitkit._backends.torch.compiled as compiled

            return compiled.apply(call, operands, self.portable)
        run = self.dispatch
        state = AutogradState(
            self, call, tuple(tensors), constants, requires_grad, gradient, run, run
        )
        return dict(zip(call.want, Transformable.apply(state, *tensors.values()), strict=False))

    def differentiate(
        self, call: OpCall, operands: Operands, evaluate: Runner, run_gradient: Runner
    ) -> Arrays:
        """Run a call under plain autograd."""
        tensors, constants, requires_grad = partition_operands(call, operands)
        if not requires_grad:
            return evaluate(call, operands)
        gradient = call.op.gradient_for(operands, requires_grad)
        if gradient is None:
            return call.reference(self, operands, pullback)
        state = AutogradState(
            self, call, tuple(tensors), constants, requires_grad, gradient, evaluate, run_gradient
        )
        return dict(zip(call.want, Differentiable.apply(state, *tensors.values()), strict=True))

    def launcher(self, operands: Operands, axis: int) -> Launcher | None:
        return kernels.launcher(operands, axis)

    def empty(self, call: OpCall, name: str, operands: Operands) -> Array:
        """Contiguous, as torch's own results are: callers view them."""
        result, x, dtype = call.op.results[name], operands["x"], call.dtype(name, self, operands)
        if result.size == "x" and dtype == x.dtype and type(x) is Tensor and x.is_contiguous():
            return torch.empty_like(x)
        sizes = result.shape(operands, call.axis) or ((),)  # They are parsed faster one by one.
        return x.new_empty(*sizes) if dtype == x.dtype else x.new_empty(*sizes, dtype=dtype)

    def bare_softmax(self, x: Any, axis: int, kernel: str) -> Array | None:
        if x.requires_grad or not internals.is_eager() or not internals.is_plain(x):
            return None
        slots = {"x": x}
        launcher = kernels.launcher(slots, axis) if x.is_cpu else None
        if not isinstance(launcher, cpu.CpuLauncher):
            return None  # The other launchers may fail, and fall back.
        output = slots["output"] = (
            torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)
        )
        launcher.launch(kernel, axis, slots)
        return output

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

    def scan(
        self, step: Callable[[T, Arrays], tuple[T, Arrays]], carry: T, arrays: Any, size: int
    ) -> tuple[T, Arrays]:
        first = next(iter(arrays.values()))
        length = first.shape[0]
        if internals.is_recording() and not internals.is_static(length):
            return step(carry, arrays)  # A saved program has no loop of unknown length.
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
        if not internals.is_eager() and (  # Forward mode alone hides no value.
            _is_compiling() or internals.is_transforming() or internals.is_recording()
        ):
            return False
        own = type(array).__torch_dispatch__ is Tensor.__torch_dispatch__
        return own and array.is_cpu and internals.has_storage(array)  # A batched gradient has none.

    def is_static(self, size: int) -> bool:
        return internals.is_static(size) if _is_compiling() else isinstance(size, int)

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

    def check_device(self, name: str, array: Any, like: Any) -> Array:
        if hasattr(array, "device_mesh"):
            raise TypeError(
                f"{name} is a DTensor but the logits are a plain Tensor; distribute the logits, "
                f"or pass {name}.full_tensor()"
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


def partition_operands(
    call: OpCall, operands: Operands
) -> tuple[dict[str, Tensor], Operands, Names]:
    """The tensors, the other operands, and the names of those whose gradient is needed."""
    tensors, constants = {}, {}
    requires_grad: Names = ()
    for name, value in operands.items():
        if type(value) in _CONSTANTS or not isinstance(value, Tensor):
            constants[name] = value
        else:
            tensors[name] = value
            requires_grad += (name,) if value.requires_grad else ()
    return (
        tensors,
        constants,
        requires_grad if call.op.differentiable and torch.is_grad_enabled() else (),
    )


def _to_device(temporary: Tensor, like: Tensor) -> Tensor:
    """Only CUDA has read pageable memory by the time that a copy which does not block returns."""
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
