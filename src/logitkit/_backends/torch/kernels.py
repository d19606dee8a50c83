"""Which kernels serve a tensor. CPU tensors, which are on device -1, may go to the interpreter."""

from typing import Any

import torch
from torch import Tensor

from ..._core.types import Operands
from ..._kernels import Launcher, cpu, triton
from . import internals

INTERPRETED = triton.interpreted()
# In the order that the C++ extension expects.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)
_DTYPES = (*_FLOATS, *INTEGERS, torch.bool)


class _Memory:
    """What launching a Triton kernel needs of PyTorch."""

    on = torch.cuda.device

    def describe(self, array: Tensor) -> Any:
        address = array.data_ptr()
        # With no storage, the address is only the offset. That is far below any real one.
        if address < 2**44 and internals.is_freed(array):
            raise ValueError("a tensor's storage has been freed")
        return address, array.dtype, array.shape, array.stride()

    def stream(self, device: int) -> int | None:
        if device < 0:
            return 0
        return internals.cuda_stream(device) if device == torch.cuda.current_device() else None

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        return like.new_empty(shape, dtype=getattr(torch, dtype))


MEMORY: Any = _Memory()


def kind_of(operands: Operands) -> str | None:
    """`"cpu"`, `"triton"` or None, by dtype and device alone."""
    x = operands["x"]
    for value in operands.values():
        if value is not None and isinstance(value, Tensor) and value.dtype not in _DTYPES:
            return None
    if x.dtype not in _FLOATS:
        return None
    if x.is_cpu and not INTERPRETED:
        return "cpu"
    usable = x.is_cpu or (x.is_cuda and triton.allowed())
    return "triton" if usable and x.dtype != torch.float64 else None


def may_serve(kernel: str, operands: Operands) -> bool:
    kind = kind_of(operands)
    if kind == "cpu":
        return kernel in cpu.KERNELS
    if kind is None or kernel not in triton.KERNELS:
        return False
    device = operands["x"].device.index if operands["x"].is_cuda else -1
    if torch.compiler.is_dynamo_compiling():
        import logitkit._backends.torch.compiled as compiled

        return compiled.triton_runs_on(device)
    return triton_runs_on(device)


def triton_runs_on(device: int) -> bool:
    """False on ROCm, on an old card, and with an old Triton or none."""
    return triton.launcher_for(MEMORY, device) is not None


def launcher(operands: Operands, axis: int) -> Launcher | None:
    x, kind = operands["x"], kind_of(operands)
    if kind == "cpu":
        return cpu.launcher_for(x.shape, axis)
    return triton.launcher_for(MEMORY, x.get_device()) if kind and x.ndim and x.numel() else None


if cpu.native is not None:
    cpu.native.accept_tensors(Tensor, _DTYPES, torch.get_num_threads)
