"""Every use of PyTorch's private names. `tests/test_torch_internals.py` checks each."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)
_FUNCTORCH = torch._C._functorch

_is_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_MODE = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_MODE.FAKE, _MODE.PROXY, _MODE.FUNCTIONAL)
_is_grad_enabled = torch.is_grad_enabled

has_storage = torch._C._has_storage
is_transforming = torch._C._are_functorch_transforms_active
unwrap_if_dead = _FUNCTORCH.unwrap_if_dead

# The active pack and unpack hooks, or None. PyTorch 2.7 cannot tell, so there may always be some.
saved_tensor_hooks = functools.partial(
    getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", bool), False
)


def is_exporting() -> bool:
    # Not is_exporting(), which PyTorch 2.11 takes for True under any torch.compile.
    return torch.compiler._is_exporting_flag


def is_recording() -> bool:
    """Whether a graph is being exported or traced. It must load without logitkit."""
    if _is_compiling():
        return is_exporting()
    return _is_jit_tracing() or (_dispatch_modes() > 0 and _in_tracing_mode())


def _in_tracing_mode() -> bool:
    """Other dispatch modes, such as a FLOP counter, only watch, and must not change the method."""
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def eager_mode() -> bool | None:
    """Whether grad mode is on, in an eager call. None under any transform, tracing or compiling."""
    if (
        _is_compiling()
        or is_transforming()
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
        or (_dispatch_modes() and _in_tracing_mode())
    ):
        return None
    return _is_grad_enabled()


def is_eager() -> bool:
    return eager_mode() is not None


def fast_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only torch.func needs."""
    return super(torch.autograd.Function, function).apply


def only_grad_and_vmap() -> bool:
    """Whether every active transform of torch.func can pass through an autograd function."""
    kinds = (_FUNCTORCH.TransformType.Grad, _FUNCTORCH.TransformType.Vmap)
    return all(level.key() in kinds for level in _FUNCTORCH.get_interpreter_stack() or ())


def repeats_host_values() -> bool:
    """Whether a Python value made now is baked into a graph, or shared by a vmap's batch."""
    if _is_compiling():
        return True
    kinds = [level.key() for level in _FUNCTORCH.get_interpreter_stack() or ()]
    tracer = torch._C._get_dispatch_mode(_MODE.PROXY)
    mapped = _FUNCTORCH.TransformType.Vmap in kinds
    return mapped or tracer is not None or is_exporting() or _is_jit_tracing()


def describe(tensor: Tensor) -> tuple[Any, ...] | None:
    """All that a plan depends on but the sizes. None unless a pointer and strides tell it all."""
    if tensor.is_nested or not has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor():
        return None
    return tensor.dtype, tensor.ndim, tensor.device, tensor.requires_grad, tensor.is_contiguous()


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may read it through its pointer: no subclass, wrapper or lazy view."""
    return type(tensor) in _PLAIN and describe(tensor) is not None


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was resized to nothing. PyTorch's own operations then crash."""
    if type(tensor) not in _PLAIN or not has_storage(tensor) or tensor.untyped_storage().nbytes():
        return False
    return is_plain(tensor) and tensor.numel() > 0


def will_be_plain(tensor: Tensor) -> bool:
    """`is_plain` under torch.func or torch.compile, whose wrappers a kernel never sees."""
    return type(tensor) in _PLAIN and not tensor.is_nested


def is_counting_flops() -> bool:
    modes = map(torch._C._get_dispatch_stack_at, range(_dispatch_modes()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for matrix products in a half-precision dtype."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not emulated


def cuda_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_static(size: int) -> bool:
    """Whether a size has one value. Dynamo passes a symbolic one off as an int."""
    from torch.fx.experimental import symbolic_shapes

    if isinstance(size, Tensor):  # As torch.jit.trace gives it.
        return False
    if hasattr(symbolic_shapes, "has_static_value"):
        return symbolic_shapes.has_static_value(size)
    return isinstance(size, int) and not _is_compiling()  # PyTorch 2.7 cannot tell.
