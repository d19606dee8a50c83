"""Jagged nested tensors. Their rows are those of the dense tensor of their values."""

from typing import Any

import torch

from ..._core.call import OpCall
from ..._core.types import Arrays, Operands
from .backend import TORCH, TorchBackend


class JaggedBackend(TorchBackend):
    def dispatch(self, call: OpCall, operands: Operands) -> Arrays:
        x, tensors = operands["x"], {n: v for n, v in operands.items() if torch.is_tensor(v)}
        if not (call.op.rowwise and x.is_nested and call.axis) or isinstance(x.shape[1], int):
            return super().dispatch(call, operands)
        offsets = x.offsets()
        lengths = offsets.diff()

        def nested(values: torch.Tensor) -> Any:
            return torch.nested.nested_tensor_from_jagged(values, offsets, x.lengths())

        if call.axis > 1:
            flat = {name: _values(tensor, lengths) for name, tensor in tensors.items()}
            results: Any = TORCH.dispatch(
                OpCall(call.op, call.axis - 1, call.want, call.primal), {**operands, **flat}
            )
            return {name: nested(result) for name, result in results.items()}

        # Along the jagged axis, the padding of the shorter rows is dead.
        shape = (x.shape[0], int(lengths.max()), *x.shape[2:])
        present = torch.arange(shape[1], device=x.device) < lengths[:, None]
        for name, tensor in tensors.items():
            if tensor.is_nested:
                padded = tensor.values().new_full(shape, call.record(name).fill)
                tensors[name] = padded.index_put((present,), tensor.values())
        results = TORCH.dispatch(call, {**operands, **tensors})
        return {
            name: nested(result[present]) if call.op.results[name].size == "x" else result
            for name, result in results.items()
        }

    def is_eager(self) -> bool:
        return False

    def fuses_steps(self) -> bool:
        return False

    def plan_context(self) -> Any:
        return None


def _values(tensor: Any, lengths: torch.Tensor) -> torch.Tensor:
    """An operand with the first two axes joined, as they are in the logits' values."""
    if tensor.is_nested:
        return tensor.values()
    return tensor[0] if tensor.shape[0] == 1 else tensor[:, 0].repeat_interleave(lengths, 0)


JAGGED = JaggedBackend(TORCH.xp, "torch")
