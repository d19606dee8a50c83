"""PyTorch."""

import sys
from typing import Any

from ..versions import require

require("torch")

from .backend import TORCH, TorchBackend  # noqa: E402

__all__ = ["TORCH", "backend_for"]


def backend_for(tensor: Any) -> TorchBackend:
    """For a subclass of Tensor."""
    if tensor.is_nested:
        import logitkit._backends.torch.jagged as jagged_backend

        return jagged_backend.JAGGED
    loaded = sys.modules.get("torch.distributed.tensor")
    if loaded is None or not isinstance(tensor, loaded.DTensor):
        return TORCH
    import logitkit._backends.torch.dtensor as dtensor_backend

    return dtensor_backend.DTENSOR
