"""Autograd for the launched kernels, on any device.

A backward pass keeps the logits and three numbers a row. When it must itself be differentiable, or
meets a tensor that is not plain memory, it differentiates the definitions instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._primitives import DEFINITIONS, Primitives
from .._primitives.score import SKIP
from .._types import Array, DType, Limits, Rows, Scores
from . import cpu
from .launched import Launched, resized
from .triton import OnTriton, interpreted, torch_memory

_INTERPRETED = interpreted()
_PLAIN = (Tensor, torch.nn.Parameter)
# In the order that the C++ extension expects.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is no more than the memory behind its pointer."""
    if type(tensor) not in _PLAIN or tensor.is_nested:
        return False
    return torch.compiler.is_compiling() or (
        torch._C._has_storage(tensor) and not tensor.is_neg() and not tensor._is_zerotensor()
    )


def all_plain(*values: Any) -> bool:
    return all(is_plain(value) for value in values if isinstance(value, Tensor))


def choose(rows: Rows) -> Primitives:
    _, x, axis, temperature, where = rows
    if (temperature is not None or where is not None) and not all_plain(temperature, where):
        return DEFINITIONS
    kernels = eager_kernels(x, axis) if is_plain(x) else None
    if kernels is None:
        return DEFINITIONS
    if torch.compiler.is_compiling():
        import logitkit._kernels.torch_ops as torch_ops

        return torch_ops.COMPILED
    return kernels


def eager_kernels(x: Tensor, axis: int) -> "TorchKernels | None":
    if x.dtype not in _FLOATS or not x.numel():
        return None
    if x.is_cpu and not _INTERPRETED:
        return CPU if x.shape[axis] <= cpu.LONGEST_ROW else None
    return TRITON if torch_memory.serves(x) else None


def new_stats(x: Tensor, axis: int) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return x.new_empty(resized(x.shape, axis, 3), dtype=dtype)


def _tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class TorchKernels(Launched):
    def empty(self, like: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        return like.new_empty(shape, dtype=dtype)

    def empty_like(self, like: Array, dtype: DType) -> Array:
        # Contiguous, as torch's own results are: callers view them.
        if dtype == like.dtype and like.is_contiguous():
            return torch.empty_like(like)
        return like.new_empty(like.shape, dtype=dtype)

    def normalise_directly(self, rows: Rows, log: bool, dtype: DType, stats: Array = None) -> Array:
        if stats is None and _tracked(rows.x):
            return _Normalise.apply(rows.x, (self, rows, log, dtype))
        return Launched.normalise_directly(self, rows, log, dtype, stats)

    def score(
        self, rows: Rows, labels: Array, logsumexp: bool, mean: bool, stats: Array = None
    ) -> Scores:
        if not all_plain(labels):
            return DEFINITIONS.score(rows, labels, logsumexp, mean)
        if stats is None and _tracked(rows.x):
            return Scores(*_Score.apply(rows.x, (self, rows, labels, logsumexp, mean)))
        return super().score(rows, labels, logsumexp, mean, stats)

    def label_loss(self, rows: Rows, labels: Array, skip: int, mean: bool) -> Array | None:
        if not is_plain(labels):
            return None
        if _tracked(rows.x):
            return _LabelLoss.apply(rows.x, (self, rows, labels, skip, mean))
        return super().label_loss(rows, labels, skip, mean)

    def cut(self, rows: Rows, limits: Limits) -> Array:
        return super().cut(rows, limits) if all_plain(*limits) else DEFINITIONS.cut(rows, limits)

    def draw(self, rows: Rows, limits: Limits | None, stream: Any, count: int) -> Array:
        if all_plain(*(limits or ()), *stream.seed, *stream.step):
            return super().draw(rows, limits, stream, count)
        return DEFINITIONS.draw(rows, limits, stream, count)


def _save(ctx: Any, kernels: TorchKernels, rows: Rows, *tensors: Tensor | None) -> None:
    """Keep tensors only through autograd, which frees them and notices writes to them."""
    backend, x, axis, temperature, where = rows
    is_tensor = isinstance(temperature, Tensor)
    ctx.call = kernels, backend, axis, None if is_tensor else temperature
    ctx.save_for_backward(x, temperature if is_tensor else None, where, *tensors)


def _restore(ctx: Any) -> tuple[TorchKernels, Rows, list[Tensor]]:
    kernels, backend, axis, number = ctx.call
    x, temperature, where, *tensors = ctx.saved_tensors
    return (
        kernels,
        Rows(backend, x, axis, number if temperature is None else temperature, where),
        tensors,
    )


def _needs_definitions(x: Tensor, upstreams: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0 or not is_plain(x):
        return True
    return any(upstream is not None and not is_plain(upstream) for upstream in upstreams)


def _differentiate(
    rows: Rows, results_of: Callable[[Rows], Sequence[Tensor]], upstreams: Sequence[Tensor | None]
) -> Tensor:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        x = rows.x.view_as(rows.x)
        pairs = zip(results_of(rows._replace(x=x)), upstreams, strict=True)
        results, given = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
    return torch.autograd.grad(results, x, given, create_graph=again)[0]


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any) -> Tensor:
        kernels, rows, ctx.log, dtype = call
        stats = new_stats(x, rows.axis)
        _save(ctx, kernels, rows, stats)
        return kernels.normalise_directly(rows, ctx.log, dtype, stats)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        kernels, rows, (stats,) = _restore(ctx)
        if _needs_definitions(rows.x, [upstream]):
            return _differentiate(
                rows,
                lambda rows: [DEFINITIONS.normalise(rows, ctx.log, upstream.dtype)],
                [upstream],
            ), None
        out = kernels.empty_like(rows.x, rows.x.dtype)
        kernels.launcher.normalise_gradient(*rows[1:], ctx.log, stats, upstream, out)
        return out, None


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any) -> tuple[Tensor, ...]:
        kernels, rows, labels, *ctx.wanted = call
        stats = new_stats(x, rows.axis)
        _save(ctx, kernels, rows, labels, stats)
        return tuple(kernels.score(rows, labels, *ctx.wanted, stats))

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor, None]:
        kernels, rows, (labels, stats) = _restore(ctx)
        if _needs_definitions(rows.x, upstreams):
            return _differentiate(
                rows, lambda rows: DEFINITIONS.score(rows, labels, *ctx.wanted), upstreams
            ), None
        out = kernels.empty_like(rows.x, rows.x.dtype)
        log_prob, logsumexp, mean = upstreams
        kernels.launcher.score_gradient(
            *rows[1:], labels, SKIP, stats, log_prob, logsumexp, mean, 1.0, out
        )
        return out, None


class _LabelLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any) -> Tensor | None:
        kernels, rows, labels, ctx.skip, mean = call
        stats = new_stats(x, rows.axis)
        out = stats.new_empty(())
        ctx.factor = kernels.launcher.label_loss(x, rows.axis, labels, ctx.skip, mean, stats, out)
        _save(ctx, kernels, rows, labels, stats)
        return None if ctx.factor is None else out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        kernels, rows, (labels, stats) = _restore(ctx)
        _, x, axis, _, _ = rows
        if _needs_definitions(x, [upstream]):
            from .._loss import checked_labels

            labels = labels.unsqueeze(axis)
            labels = checked_labels(rows, "targets", labels, rows.backend.differs(labels, ctx.skip))
            return _differentiate(
                rows,
                lambda rows: [DEFINITIONS.score(rows, labels, False, False).log_prob],
                [(upstream * ctx.factor).expand(labels.shape)],
            ), None
        out = kernels.empty_like(x, x.dtype)
        kernels.launcher.score_gradient(
            x, axis, None, None, labels, ctx.skip, stats, upstream, None, None, ctx.factor, out
        )
        return out, None


class _CpuKernels(TorchKernels, cpu.OnCpu):
    def filtered(self, rows: Rows, limits: Limits | None) -> Array:
        direct = not _tracked(rows.x) and all_plain(*(limits or ()))
        return super().filtered(rows, limits) if direct else DEFINITIONS.filtered(rows, limits)


class _TritonKernels(OnTriton, TorchKernels):
    pass


TRITON = _TritonKernels(torch_memory.MEMORY, torch)
CPU = None if cpu.native is None else _CpuKernels(torch)
if cpu.native is not None:
    cpu.native.accept_tensors(Tensor, (*_FLOATS, *INTEGERS, torch.bool), torch.get_num_threads)
