"""Every use of PyTorch's private names. `tests/test_torch_internals.py` checks each."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)
_FUNCTORCH = torch._C._functorch

_is_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing

has_storage = torch._C._has_storage
is_transforming = torch._C._are_functorch_transforms_active
unwrap_if_dead = _FUNCTORCH.unwrap_if_dead


def is_exporting() -> bool:
    # Not is_exporting(), which PyTorch 2.11 takes for True under any torch.compile.
    return torch.compiler._is_exporting_flag


def is_recording() -> bool:
    """Whether the steps are being watched or saved as a program, which must not need logitkit."""
    if _is_compiling():
        return is_exporting()
    return _dispatch_modes() > 0 or _is_jit_tracing()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_eager() -> bool:
    """None of the above, nor torch.compile. It is asked so often that it calls none of them."""
    return not (
        _is_compiling()
        or is_transforming()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _is_jit_tracing()
    )


def only_grad_and_vmap() -> bool:
    """Whether every active transform of torch.func can pass through an autograd function."""
    kinds = (_FUNCTORCH.TransformType.Grad, _FUNCTORCH.TransformType.Vmap)
    return all(level.key() in kinds for level in _FUNCTORCH.get_interpreter_stack() or ())


def repeats_host_values() -> bool:
    """Whether a Python value that is made now will be used for many runs, or a whole batch."""
    if _is_compiling():
        return True
    kinds = [level.key() for level in _FUNCTORCH.get_interpreter_stack() or ()]
    tracer = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    mapped = _FUNCTORCH.TransformType.Vmap in kinds
    return mapped or tracer is not None or is_exporting() or _is_jit_tracing()


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is no more than the memory behind its pointer."""
    return (
        type(tensor) in _PLAIN
        and not tensor.is_nested
        and has_storage(tensor)
        and not tensor.is_neg()
        and not tensor._is_zerotensor()
    )


def will_be_plain(tensor: Tensor) -> bool:
    """The same, as far as torch.func's wrappers and torch.compile show."""
    return type(tensor) in _PLAIN and not tensor.is_nested


def cuda_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_static(size: int) -> bool:
    """Whether a size has one value. Dynamo passes a symbolic one off as an int."""
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "has_static_value"):
        return symbolic_shapes.has_static_value(size)
    return isinstance(size, int) and not _is_compiling()  # PyTorch 2.7 cannot tell.
