"""What launching needs of PyTorch. CPU tensors, which are on device -1, go to the interpreter."""

from typing import Any

import torch
from torch import Tensor

from . import allowed, interpreted, runs_on


class TorchMemory:
    pointer = staticmethod(Tensor.data_ptr)
    device = staticmethod(Tensor.get_device)
    on = torch.cuda.device

    def layout(self, array: Tensor) -> Any:
        return array.dtype, array.shape, array.stride()

    def stream(self, device: int) -> int:
        return 0 if device < 0 else torch._C._cuda_getCurrentRawStream(device)

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        return like.new_empty(shape, dtype=getattr(torch, dtype))


MEMORY: Any = TorchMemory()


@torch.compiler.assume_constant_result
def _runs_on(device: int) -> bool:
    return runs_on(MEMORY, device)


def serves(x: Tensor) -> bool:
    if x.dtype == torch.float64:
        return False
    if x.is_cuda:
        return allowed(by_default=False) and _runs_on(x.device.index)
    return x.is_cpu and interpreted()
