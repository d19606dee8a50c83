"""PyTorch's dtypes, reductions and generators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._core.types import Array, DType
from ..._definitions.stream import Seed, Words
from ..._kernels import cpu
from ..generic import GenericDtypes, GenericReductions, GenericSeeds
from . import internals
from .kernels import INTEGERS, kind_of

_LARGE = 2**16
_FULL_PRECISION = (torch.float32, torch.float64)
_MAY_LACK_FLOAT64 = ("mps", "xpu")


class TorchDtypes(GenericDtypes):
    def kind(self, dtype: DType) -> str | None:
        if dtype.is_floating_point:
            return "float"
        return "integer" if dtype in INTEGERS else "bool" if dtype == torch.bool else None

    def is_signed(self, dtype: DType) -> bool:
        return dtype.is_signed

    def compute(self, dtype: DType) -> DType:
        return dtype if dtype == torch.float64 else torch.float32

    def default_float(self, like: Array) -> DType:
        return torch.get_default_dtype()

    def widest_float(self, like: Any) -> DType:
        lacks = not like.is_cpu and like.device.type in _MAY_LACK_FLOAT64
        return torch.float32 if lacks else torch.float64

    def index(self, like: Array) -> DType:
        return torch.int64

    def of_product(self, like: Any, *dtypes: DType) -> DType:
        dtype, device = functools.reduce(torch.promote_types, dtypes), like.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
            return torch.get_autocast_dtype(device)
        return dtype


class TorchReductions(GenericReductions):
    def max(self, values: Any, axis: int) -> Array:
        return values.amax(axis, keepdim=True)

    def sum(self, values: Any, axis: int) -> Array:
        wide = self.backend.dtypes.widest_float(values)
        if values.dtype == wide and not values.is_cpu:
            return super().sum(values, axis)  # PyTorch's own sum drifts on a GPU.
        if self.backend.is_concrete_on_cpu(values) and values.numel() > _LARGE:
            # A float64 sum copies its input, so first add groups of eight in float32.
            whole = values.shape[axis] // 8 * 8
            head, rest = values.split([whole, values.shape[axis] - whole], axis)
            head = head.unflatten(axis, (8, whole // 8)).sum(axis)
            parts = [part.sum(axis, keepdim=True, dtype=wide) for part in (head, rest)]
            return (parts[0] + parts[1]).to(values.dtype)
        return values.sum(axis, keepdim=True, dtype=wide).to(values.dtype)

    def total(self, values: Any) -> Array:
        if torch.compiler.is_dynamo_compiling():  # Inductor's float32 sum drifts.
            return values.sum(dtype=self.backend.dtypes.widest_float(values)).to(values.dtype)
        return values.sum()

    def all_within(self, values: Any, least: float, most: float) -> bool:
        if cpu.CPU is not None and values.dtype in _FULL_PRECISION and internals.is_plain(values):
            return cpu.CPU.within(values, least, most)
        return super().all_within(values, least, most)

    def pick(self, values: Any, indices: Any, axis: int) -> Array:
        single = values.is_cuda and values.is_floating_point() and indices.shape[axis] == 1
        if single and torch.compiler.is_compiling():
            # Triton 3.6 has failed to compile a loss into which Inductor fused the gather.
            return self.pick_by_sum(values, indices, axis)
        return values.gather(axis, indices)

    def lookup(self, table: Any, indices: Any) -> Array:
        return table[indices] if indices.ndim else super().lookup(table, indices)

    def squeeze(self, array: Any, axis: int) -> Array:
        return array.squeeze(axis)  # compat's wrapper takes twice as long.

    def move_axis(self, array: Any, source: int, destination: int) -> Array:
        return array.movedim(source, destination)  # vmap has no rule for the name moveaxis.

    def largest(self, values: Any, count: int | None) -> Array:
        return values.sort(descending=True).values if count is None else values.topk(count).values

    def running_sum(self, values: Any) -> Array:
        return values.cumsum(-1)  # compat's wrapper warns under torch.compile.

    def add_at(self, values: Any, indices: Any, terms: Any, axis: int) -> Array:
        in_place = internals.is_eager() and internals.is_plain(terms)
        return (values.scatter_add_ if in_place else values.scatter_add)(axis, indices, terms)


class TorchSeeds(GenericSeeds):
    def is_tracing(self) -> bool:
        return not torch.compiler.is_dynamo_compiling() and internals.repeats_host_values()

    def would_freeze(self, generator: Any, like: Any) -> bool:
        if generator is None or (isinstance(generator, torch.Generator) and _near(generator, like)):
            return False  # `randint` is traced, so each run draws afresh.
        capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
        return internals.repeats_host_values() or capturing

    def fresh(self, generator: Any, like: Any) -> Seed:
        if generator is None:
            words = torch.randint(-(2**31), 2**31, (2,), device=like.device)
        else:
            words = torch.randint(
                -(2**31), 2**31, (2,), generator=generator, device=generator.device
            )
        on_host = generator is not None and not _near(generator, like)
        if on_host or self.backend.is_concrete_on_cpu(words):
            low, high = words.tolist()
            return low % 2**32 + high % 2**32 * 2**32
        words = words.to(torch.int32)
        if self.backend.is_eager() and internals.is_plain(words) and kind_of({"x": like}):
            return words.view(torch.uint64)[0]  # A plan takes one tensor, and no pair.
        return Words(words[0], words[1])

    def rewinder(self, generator: Any) -> Callable[[], None]:
        if generator.device.type != "cpu" or torch.compiler.is_compiling():
            return lambda: None
        return functools.partial(generator.set_state, generator.get_state())


def _near(generator: torch.Generator, like: Array) -> bool:
    return isinstance(like, torch.Tensor) and generator.device.type == like.device.type
