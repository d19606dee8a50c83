"""PyTorch's DTensor. Every rank makes the same call, and so takes part in the same collectives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)

from .._types import Array, DType, Rows, Words
from .split import SplitBackend
from .torch import TORCH, TorchBackend


class DTensorBackend(SplitBackend, TorchBackend):
    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        rows = arguments[0]
        return definition(rows._replace(x=_place(rows.x, _layout(rows.x))), *arguments[1:])

    def readable(self, array: Array) -> bool:
        # A rank that raised alone would leave the others waiting.
        return False

    def adopt(self, array: Array, like: Array) -> Array:
        return self.beside("", super().adopt(array, like), like)

    def beside(self, name: str, array: Array, like: Array) -> Array:
        """Lay an argument out so that DTensor never moves the logits to meet it."""
        if not isinstance(array, DTensor):
            array = _replicated(TORCH.beside(name, array, like), like)
        elif array.device_mesh != like.device_mesh:
            raise ValueError(
                f"{name} is on {array.device_mesh}, but must be with the logits on "
                f"{like.device_mesh}"
            )
        if array.shape == like.shape:
            return array.redistribute(placements=_layout(like))

        def agrees(ours: Any, theirs: Any) -> bool:
            if not (isinstance(ours, Shard) and isinstance(theirs, Shard)):
                return False
            size = array.shape[ours.dim]
            certain = ours == theirs if array.ndim == like.ndim else like.shape.count(size) == 1
            return certain and size == like.shape[theirs.dim]

        pairs = zip(array.placements, _layout(like), strict=True)
        # Even when it moves nothing, this gives the gradient the argument's own placements.
        return array.redistribute(placements=[p if agrees(p, x) else Replicate() for p, x in pairs])

    def scalar(self, value: float, dtype: DType, like: Array) -> Array:
        return _replicated(super().scalar(value, dtype, like), like)

    def arange(self, length: int, dtype: DType, like: Array) -> Array:
        return _replicated(super().arange(length, dtype, like), like)

    def positions(self, like: Array, axis: int) -> Array:
        # Split like `like`, so that what is compared with them is no larger than a shard.
        split = [p if p.is_shard(axis) else Replicate() for p in like.placements]
        local = _place(super().positions(like, axis), split).to_local()
        return _joined(local.expand(like.to_local().shape), like, like.placements, like.shape)

    def max(self, values: Array, axis: int) -> Array:
        local = values.to_local()
        peak = TORCH.max(local, axis) if local.shape[axis] else TORCH.sum(local, axis) - math.inf
        # Gloo's and NCCL's maximum may drop a NaN, so a flag for it travels alongside.
        pair = torch.cat([peak, peak.isnan().to(peak.dtype)], axis)
        peak, spoiled = _all_reduce(pair, values, axis, "max").split(1, axis)
        return torch.where(spoiled > 0, math.nan, peak)

    def any(self, flags: Array, axis: int) -> Array:
        local = flags.to_local().any(axis, keepdim=True).to(torch.uint8)
        return _all_reduce(local, flags, axis, "max") > 0

    def sum(self, values: Array, axis: int) -> Array:
        values = _place(values, _layout(values))
        local = TORCH.sum(values.to_local(), axis).to(self.widest_float(values))
        return _all_reduce(local, values, axis, "sum").to(values.dtype)

    def lookup(self, table: Array, indices: Array) -> Array:
        shares = [Partial() if p.is_shard() else p for p in indices.placements]
        local = table.full_tensor(grad_placements=shares)[indices.to_local()]
        return _joined(local, indices, indices.placements, indices.shape)

    def map_rows(
        self, function: Callable[..., Array], rows: Rows, others: list[Any], size: int, dtype: DType
    ) -> Array:
        x, axis = rows.x, rows.axis
        whole = [Replicate() if p.is_shard(axis) else p for p in x.placements]

        def block(value: Any) -> Any:
            if not isinstance(value, DTensor):
                return value
            split = [
                p if isinstance(p, Shard) and value.ndim and value.shape[p.dim] > 1 else Replicate()
                for p in whole
            ]
            return _place(value.detach(), split).to_local()

        local = Rows(TORCH, block(x), axis, block(rows.temperature), block(rows.where))
        return _joined(function(local, *map(block, others)), x, whole, _resized(x, axis, size))

    def fresh_words(self, generator: Any, like: Array) -> Words:
        # The first rank's, since the ranks' own generators need not agree.
        words = torch.stack(super().fresh_words(None, like))
        return Words(*distribute_tensor(words, like.device_mesh).to_local())


def _layout(tensor: Array) -> list[Placement]:
    """The placements, with no pending sum, strided shard or split of an axis that broadcasts."""
    axes = [getattr(placement, "dim", None) for placement in tensor.placements]
    return [Replicate() if a is None or tensor.shape[a] <= 1 else Shard(a) for a in axes]


def _place(tensor: Array, placements: Sequence[Placement]) -> Array:
    if tuple(placements) == tensor.placements:
        return tensor
    return tensor.redistribute(placements=placements)


def _replicated(tensor: Array, like: Array) -> Array:
    return DTensor.from_local(tensor, like.device_mesh)


def _resized(tensor: Array, axis: int, size: int) -> tuple[int, ...]:
    return (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])


def _joined(
    local: Array, like: Array, placements: Sequence[Placement], shape: tuple[int, ...]
) -> Array:
    """The shape is given because uneven shards do not imply it."""
    stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    mesh = like.device_mesh
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _all_reduce(local: Array, like: Array, axis: int, operation: str) -> Array:
    """Combine the ranks' reductions of `like` along `axis`."""
    pending = [Partial(operation) if p.is_shard(axis) else p for p in like.placements]
    reduced = _joined(local, like, pending, _resized(like, axis, local.shape[axis]))
    return _place(reduced, _layout(reduced))


DTENSOR = DTensorBackend(TORCH.xp)
DTENSOR.library = TORCH.library
