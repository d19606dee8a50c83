"""Jagged nested tensors, of shape (sequences, jagged, ...)."""

from collections.abc import Callable
from typing import Any

import torch

from ..._core.call import OpCall
from ..._core.types import Arrays, Operands
from ..._definitions.axes import logsumexp, softmax
from ..._definitions.binary import binary_cross_entropy
from ..._definitions.information import entropy, kl_divergence
from ..._definitions.losses import cross_entropy
from .backend import TORCH, TorchBackend


class JaggedBackend(TorchBackend):
    def check_array(self, name: str, array: Any) -> None:
        if array.layout != torch.jagged or isinstance(array.shape[1], int):
            raise TypeError(
                f"{name} is a nested tensor, which must have the jagged layout and be jagged on "
                "axis 1"
            )
        if array.lengths() is not None:
            raise TypeError(
                f"{name} is a jagged tensor with holes, as torch.nested.narrow makes; pack it with "
                f"torch.nested.as_nested_tensor({name}.unbind(), layout=torch.jagged)"
            )

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        """Rows that do not cross the jagged axis are those of one long, dense sequence."""
        rows, x = arguments[0], arguments[0].x
        if type(rows.axis) is not int or rows.axis in (0, -x.ndim):
            raise TypeError(
                f"axis is {rows.axis}, but for a jagged tensor it must be one axis after the "
                "first; pass its .values() to reduce over the sequences"
            )
        if rows.axis in (1, 1 - x.ndim) and definition is not binary_cross_entropy:
            soft_loss = definition is cross_entropy and arguments[1].is_nested
            if not (soft_loss or definition in (softmax, logsumexp, entropy, kl_divergence)):
                raise TypeError(
                    "the classes lie along a jagged axis, where no class index, draw or filter is "
                    "defined; pad the logits with torch.nested.to_padded_tensor(logits, -torch.inf)"
                )
            return definition(*arguments)

        def dense(tensor: Any) -> Any:
            if tensor.is_nested:
                return tensor.values()[None]
            by_sequence = tensor.ndim >= x.ndim - 1 and tensor.shape[:2] == (x.shape[0], 1)
            if by_sequence and x.shape[0] > 1:
                return tensor[:, 0].repeat_interleave(x.offsets().diff(), 0)[None]
            return tensor

        def nested(result: Any) -> Any:
            return _nested(result[0], x) if result.ndim else result

        found = definition(*_map(dense, (rows.replace(backend=TORCH), *arguments[1:])))
        return _map(nested, found)

    def dispatch(self, call: OpCall, operands: Operands) -> Arrays:
        """Along the jagged axis, pad the shorter rows with dead entries."""
        x = operands["x"]
        if not (call.op.rowwise and x.is_nested):
            return super().dispatch(call, operands)
        lengths, padded = x.offsets().diff(), {}
        shape = (x.shape[0], int(lengths.max()))
        present = torch.arange(shape[1], device=x.device) < lengths[:, None]
        for name, tensor in operands.items():
            if torch.is_tensor(tensor) and tensor.is_nested:
                fill = tensor.values().new_full((*shape, *tensor.shape[2:]), call.record(name).fill)
                padded[name] = fill.index_put((present,), tensor.values())
        results: Any = TORCH.dispatch(call, {**operands, **padded})
        return {
            name: _nested(result[present], x) if call.op.results[name].size == "x" else result
            for name, result in results.items()
        }

    def is_eager(self) -> bool:
        return False

    def fuses_steps(self) -> bool:
        return False

    def plan_context(self) -> Any:
        return None


def _nested(values: torch.Tensor, like: Any) -> Any:
    return torch.nested.nested_tensor_from_jagged(values, like.offsets())


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply it to each tensor in nested tuples and lists."""
    if isinstance(value, (tuple, list)):
        make = getattr(type(value), "_make", type(value))
        return make([_map(function, item) for item in value])
    return function(value) if torch.is_tensor(value) else value


JAGGED = JaggedBackend(TORCH.xp, "torch")
