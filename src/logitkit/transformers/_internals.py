"""The private names of PyTorch that the patch needs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import register_pytree_node

T = TypeVar("T")


def pytree(cls: type[T]) -> type[T]:
    """Let FSDP2 find the tensors in a dataclass that a module returns. Old versions need this."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    register_pytree_node(
        cls, lambda value: ([getattr(value, n) for n in names], None), lambda parts, _: cls(*parts)
    )
    return cls


def set_child(parent: nn.Module, name: str, child: Any) -> None:
    """`setattr`, for a child that need not be a module."""
    parent._modules[name] = child


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages this module's parameters, in whichever unit."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether FSDP gathers parameters before this module's forward, and may free them after it."""
    if not is_sharded(module):
        return False
    from torch.distributed import fsdp  # Not every build of PyTorch has it.

    return isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


def has_output_hooks(module: nn.Module) -> bool:
    """Whether a hook, other than FSDP's own, expects this module's output or its gradient."""
    backward = len(module._backward_hooks) + len(module._backward_pre_hooks)
    return backward > 0 or len(module._forward_hooks) > int(is_fsdp_unit(module))


def in_autograd_function() -> bool:
    """Whether this is the forward of a `torch.autograd.Function`, or inference mode."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


class OnReplica:
    """Calls `adapt` on each shallow copy that `nn.DataParallel` makes of a module."""

    def __init__(self, module: nn.Module, adapt: Callable[[nn.Module], None]) -> None:
        self.module, self.adapt = module, adapt
        vars(module)["_replicate_for_data_parallel"] = self

    def __call__(self) -> nn.Module:
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        self.adapt(replica)
        return replica

    def remove(self) -> None:
        del vars(self.module)["_replicate_for_data_parallel"]
