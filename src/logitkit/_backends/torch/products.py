"""The matrix products of a linear head, in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._core.protocols import Step
from ..._core.types import Array, DType
from ..generic import GenericProducts
from . import internals

_CACHE_LINE, _HUGE_PAGE = 64, 2**21
_WIDENED_BLOCK = 1024
# At first addmm's `out_dtype` refused a float32 sum, and ROCm has refused it altogether.
_ADDS_IN_FLOAT32 = torch.__version__ >= "2.11" and torch.version.hip is None


class TorchProducts(GenericProducts):
    def on_accelerator(self, like: Any) -> bool:
        return not like.is_cpu

    def may_branch_on(self, size: int) -> bool:
        return not internals.is_recording() or internals.is_static(size)

    def can_pad(self, array: Any, axis: int) -> bool:
        return internals.will_be_plain(array)

    def may_overwrite(self, *operands: Any) -> bool:
        if not internals.is_eager() or torch.is_grad_enabled():
            return False
        return all(internals.is_plain(value) for value in operands if isinstance(value, Tensor))

    def checkpointed(self, step: Step, weights: list[Any]) -> Step:
        """Autograd follows each step on a tensor subclass, and would keep every chunk's logits."""
        if not (torch.is_grad_enabled() and internals.is_eager()):
            return step
        if all(map(internals.will_be_plain, weights)):
            return step
        return functools.partial(checkpoint, step, use_reentrant=False, preserve_rng_state=False)

    def projector(self) -> Callable[[Any, Any], Any]:
        buffers: list[Tensor] = []

        def project(hidden: Any, weight: Any) -> Any:
            if not self.may_overwrite(hidden, weight):
                # A quantised subclass may implement nothing but `linear`.
                return torch.nn.functional.linear(hidden, weight).to(hidden.dtype)
            # One buffer serves every tile, which spares page faults. The first tile is the largest.
            shape = hidden.shape[0], weight.shape[0]
            if not buffers:
                buffers.append(_large_buffer(hidden, shape[0] * shape[1]))
            return _multiply(hidden, weight.T, buffers[0][: shape[0] * shape[1]].view(shape))

        return project

    def add_product(self, total: Any, a: Any, b: Any, axis: int, out: Any) -> Array:
        a = a if axis else a.T
        if not self.may_overwrite(a, b):
            product = (a @ b).to(a.dtype)
            return product if total is None else total + product
        if total is None:
            return _multiply(a, b, a.new_empty(a.shape[0], b.shape[1]) if out is None else out)
        return _multiply(a, b, total, add=True)

    def scaled(self, array: Any, factor: Any, dtype: DType) -> Array:
        if not self.may_overwrite(array, factor):
            return super().scaled(array, factor, dtype)
        return torch.mul(array, factor, out=array.new_empty(array.shape, dtype=dtype))


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write `a @ b` into `out`, or add it. Autocast leaves a call with `out=` alone."""
    if a.is_cpu and a.itemsize == 2 and not internals.cpu_multiplies(a.dtype):
        return _multiply_in_float32(a, b, out, add)
    if not add:
        return torch.mm(a, b, out=out)
    if out.dtype == a.dtype:
        return torch.addmm(out, a, b, out=out)
    if _adds_in_float32(a):
        return torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    return out.add_(torch.mm(a, b, out=a.new_empty(out.shape)))


def _adds_in_float32(a: Tensor) -> bool:
    """Whether cuBLAS can add a half-precision product to a float32 sum, without rounding it."""
    if not _ADDS_IN_FLOAT32 or internals.is_counting_flops():  # The counter raises on `out_dtype`.
        return False
    return a.is_meta or (a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0))


def _multiply_in_float32(a: Tensor, b: Tensor, out: Tensor, add: bool) -> Tensor:
    """A block at a time. Without instructions for it, half precision is tens of times slower."""
    size = _WIDENED_BLOCK
    for rows, out_rows in zip(a.split(size), out.split(size), strict=True):
        for columns, block in zip(b.split(size, 1), out_rows.split(size, 1), strict=True):
            total = block.float() if add else block.new_zeros(block.shape, dtype=torch.float32)
            for one, other in zip(rows.split(size, 1), columns.split(size), strict=True):
                torch.addmm(total, one.float(), other.float(), out=total)
            block.copy_(total)
    return out


def _large_buffer(like: Tensor, size: int) -> Tensor:
    """NumPy asks for huge pages, and PyTorch does not."""
    if not like.is_cpu or size * like.itemsize < _HUGE_PAGE:
        return like.new_empty(size)
    memory = np.empty(size * like.itemsize + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE  # A product is up to a quarter slower off a line.
    return torch.from_numpy(memory[start : start - _CACHE_LINE]).view(like.dtype)
