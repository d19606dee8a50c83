"""PyTorch's DTensor. Every rank makes the same call, and so takes part in the same collectives."""

from __future__ import annotations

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

from ..._core.call import OpCall
from ..._core.protocols import Step
from ..._core.types import Array, Arrays, DType, Operands
from ..._definitions.stream import Seed, Words, as_words
from ..generic import GenericReductions
from .backend import TORCH, TorchBackend
from .parts import TorchReductions, TorchSeeds
from .products import TorchProducts


class _Reductions(TorchReductions):
    def max(self, values: Any, axis: int) -> Array:
        local, reduce = values.to_local(), TORCH.reduce
        top: Any = (
            reduce.max(local, axis) if local.shape[axis] else reduce.sum(local, axis) - math.inf
        )
        return _all_reduce(top, values, axis, "max")

    def any(self, flags: Any, axis: int) -> Array:
        local = flags.to_local().any(axis, keepdim=True).to(torch.uint8)
        return _all_reduce(local, flags, axis, "max") > 0

    def sum(self, values: Any, axis: int) -> Array:
        values = _place(values, _layout(values))
        local: Any = TORCH.reduce.sum(values.to_local(), axis)
        local = local.to(self.backend.dtypes.widest_float(values))
        return _all_reduce(local, values, axis, "sum").to(values.dtype)

    def total(self, values: Array) -> Array:
        return GenericReductions.total(self, values)

    def positions(self, like: Any, axis: int) -> Array:
        # Split like `like`, so that what is compared with them is no larger than a shard.
        split = [p if p.is_shard(axis) else Replicate() for p in like.placements]
        local = _place(super().positions(like, axis), split).to_local()
        return _joined(local.expand(like.to_local().shape), like, like.placements, like.shape)

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        return self.pick_by_sum(values, indices, axis)

    def lookup(self, table: Any, indices: Any) -> Array:
        shares = [Partial() if p.is_shard() else p for p in indices.placements]
        local = table.full_tensor(grad_placements=shares)[indices.to_local()]
        return _joined(local, indices, indices.placements, indices.shape)


class _Products(TorchProducts):
    """With a split weight, autograd follows a head's steps on DTensors."""

    def can_pad(self, array: Any, axis: int) -> bool:
        return not any(p.is_shard(axis) for p in _layout(array))

    def count_shards(self, array: Any) -> int:
        pairs = zip(_layout(array), array.device_mesh.shape, strict=True)
        return math.prod(size for p, size in pairs if p.is_shard(0))

    def scan_tokens(
        self, step: Step, sums: Arrays, arrays: Any, size_for: Callable[[int], int], shards: int
    ) -> tuple[Arrays, Arrays]:
        """A chunk takes a slice of each rank's tokens. A slice of the DTensor would gather them."""
        x = arrays["x"]
        mesh, split = x.device_mesh, x.placements

        def on_shards(sums: Arrays, local: Any) -> tuple[Arrays, Arrays]:
            chunk = {name: DTensor.from_local(a, mesh, split) for name, a in local.items()}
            sums, found = step(sums, chunk)  # type: ignore[arg-type]
            return sums, {name: _place(a, split).to_local() for name, a in found.items()}

        local = {name: _place(a, split).to_local() for name, a in arrays.items()}
        sums, joined = TORCH.scan(on_shards, sums, local, size_for(len(local["x"])))
        return sums, {name: DTensor.from_local(a, mesh, split) for name, a in joined.items()}  # type: ignore[arg-type]

    def projector(self) -> Callable[[Any, Any], Any]:
        def project(hidden: Any, weight: Any) -> Any:
            logits = _place_with_gradient(hidden, hidden.placements) @ weight.T
            return _place(logits, _layout(logits))

        return project


class _Seeds(TorchSeeds):
    def agreed(self, seed: Seed, like: Any) -> Seed:
        """Use rank 0's seed, since the ranks' own generators need not agree."""
        words = as_words(TORCH, seed)
        pair = torch.stack([torch.as_tensor(w, device=like.device).to(torch.int32) for w in words])
        return Words(*distribute_tensor(pair, like.device_mesh).to_local())


class DTensorBackend(TorchBackend):
    Reductions, Seeds, Products = _Reductions, _Seeds, _Products

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        rows = arguments[0]
        return definition(rows.replace(x=_place(rows.x, _layout(rows.x))), *arguments[1:])

    def dispatch(self, call: OpCall, operands: Operands) -> Arrays:
        """Run it on each rank's shard if rows are whole, or gather them if it needs that."""
        x, axis, op = operands["x"], call.axis, call.op
        layout = _layout(x)
        arrays = [name for name, value in operands.items() if isinstance(value, DTensor)]
        shared = [name for name in arrays if op.loops and not call.record(name).by_row]
        layers = [operands[name].placements for name in shared]
        if any(p.is_shard() for placements in layers for p in placements):
            return call.define(self, {**operands, "x": _beside_layers(x, layers)})
        if not op.whole_rows and any(p.is_shard(axis) for p in layout):
            return call.define(self, operands)
        whole = [Replicate() if p.is_shard(axis) else p for p in layout]

        def local(name: str, value: Any) -> Any:
            if not isinstance(value, DTensor):
                return value
            by_row = name not in shared and value.ndim
            spans = [by_row and isinstance(p, Shard) and value.shape[p.dim] > 1 for p in whole]
            pairs = list(zip(whole, spans, strict=True))
            value = _place(value, [p if split else Replicate() for p, split in pairs])
            # The gradient of a value that all rows share is a partial sum on each rank.
            shares = [p if split or p.is_replicate() else Partial() for p, split in pairs]
            return value.to_local(grad_placements=shares)

        results = TORCH.dispatch(
            call, {name: local(name, value) for name, value in operands.items()}
        )

        def joined(name: str) -> Array:
            if op.results[name].size is not None:
                return _joined(results[name], x, whole, op.results[name].shape(operands, axis))
            total = _joined(results[name], x, [Partial() if p.is_shard() else p for p in whole], ())
            return _place(total, _layout(total))

        return {name: joined(name) for name in results}

    def code_path(self, x: Any) -> str:
        split = any(p.is_shard(x.ndim - 1) for p in _layout(x))
        return "definitions" if split else TORCH.code_path(x.to_local())

    def is_eager(self) -> bool:
        return False

    def fuses_steps(self) -> bool:
        return False

    def plan_context(self) -> Any:
        return None

    def is_concrete_on_cpu(self, array: Array) -> bool:
        # A rank that raised alone would leave the others waiting.
        return False

    def is_split(self, array: Array) -> bool:
        return True

    def from_numpy(self, array: Any, like: Array) -> Array:
        return self.check_device("", super().from_numpy(array, like), like)

    def check_device(self, name: str, array: Any, like: Any) -> Array:
        """Lay an argument out so that DTensor never moves the logits to meet it."""
        if not isinstance(array, DTensor):
            array = _replicated(TORCH.check_device(name, array, like), like)
        elif array.device_mesh != like.device_mesh:
            raise ValueError(
                f"{name} is on {array.device_mesh}, but must be with the logits on "
                f"{like.device_mesh}"
            )
        if name in ("weight", "p_weight", "q_weight"):  # A head's weight is never gathered.
            return _place_with_gradient(array, _layout(array))
        if array.shape == like.shape:
            return _place_with_gradient(array, _layout(like))

        def agrees(ours: Any, theirs: Any) -> bool:
            if not (isinstance(ours, Shard) and isinstance(theirs, Shard)):
                return False
            size = array.shape[ours.dim]
            certain = ours == theirs if array.ndim == like.ndim else like.shape.count(size) == 1
            return certain and size == like.shape[theirs.dim]

        pairs = zip(array.placements, _layout(like), strict=True)
        return _place_with_gradient(array, [p if agrees(p, x) else Replicate() for p, x in pairs])

    def scalar(self, value: float, dtype: DType, like: Array) -> Array:
        return _replicated(super().scalar(value, dtype, like), like)

    def arange(self, length: int, dtype: DType, like: Array) -> Array:
        return _replicated(super().arange(length, dtype, like), like)


def _beside_layers(hidden: Any, layers: list[Sequence[Placement]]) -> Any:
    """A split weight stays where it is. Evenly split tokens stay so along other mesh axes."""
    even = hidden.shape[0] % DTENSOR.products.count_shards(hidden) == 0
    stays = [
        even and own.is_shard(0) and all(p.is_replicate() for p in others)
        for own, *others in zip(_layout(hidden), *layers, strict=True)
    ]
    return _place(hidden, [Shard(0) if each else Replicate() for each in stays])


def _layout(tensor: Any) -> list[Placement]:
    """The placements, with no pending sum, strided shard or split of an axis that broadcasts."""
    axes = [getattr(placement, "dim", None) for placement in tensor.placements]
    return [Replicate() if a is None or tensor.shape[a] <= 1 else Shard(a) for a in axes]


def _place(tensor: Any, placements: Sequence[Placement]) -> Any:
    if tuple(placements) == tensor.placements:
        return tensor
    return tensor.redistribute(placements=placements)


def _place_with_gradient(tensor: Any, placements: Sequence[Placement]) -> Any:
    """Redistribute it, and its gradient too, which sums the ranks' partial gradients.

    `redistribute` alone leaves them unsummed in PyTorch 2.10, and fails in 2.7 if nothing moves.
    """
    placed = _place(tensor, placements)
    if not placed.requires_grad:
        return placed
    local, mesh = placed.to_local(), placed.device_mesh
    return DTensor.from_local(local, mesh, placements, shape=placed.shape, stride=placed.stride())


def _replicated(tensor: Any, like: Any) -> Any:
    return DTensor.from_local(tensor, like.device_mesh)


def _joined(local: Any, like: Any, placements: Sequence[Placement], shape: tuple[int, ...]) -> Any:
    """A DTensor from its shards. Uneven ones do not imply the shape, so it is given."""
    stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    mesh = like.device_mesh
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _all_reduce(local: Any, like: Any, axis: int, operation: str) -> Any:
    """Combine the ranks' reductions of `like` along `axis`."""
    pending = [Partial(operation) if p.is_shard(axis) else p for p in like.placements]
    reduced = _joined(local, like, pending, (*like.shape[:axis], 1, *like.shape[axis + 1 :]))
    return _place_with_gradient(reduced, _layout(reduced))


DTENSOR = DTensorBackend(TORCH.xp, "torch")
