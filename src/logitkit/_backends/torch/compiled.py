"""Any operation in the table as a custom operator, for torch.compile.

Dynamo sees `logitkit::apply`. That expands to the autograd function of eager calls, whose forward
and backward passes are each one opaque `logitkit::evaluate`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.call import OpCall
from ..._core.operation import TABLE
from ..._core.types import Arrays, Operands
from ..._definitions.threefry import threefry
from .autograd import BACKENDS

_SCHEMA = (
    "(str op, int axis, str want, str names, Tensor[] tensors, SymInt[] flags, bool portable)"
    " -> Tensor[]"
)
_LIBRARY = torch.library.Library("logitkit", "FRAGMENT")
_LIBRARY.define("apply" + _SCHEMA)


def apply(call: OpCall, operands: Operands, portable: bool) -> Arrays:
    return _through(torch.ops.logitkit.apply, portable, call, operands)


def _through(operator: Callable[..., Any], portable: bool, call: OpCall, operands: Any) -> Arrays:
    operands = call.own(operands)
    x, names, tensors, flag_names, flags = operands["x"], [], [], [], []
    for name, value in operands.items():
        if value is None:
            continue
        if name in call.op.flags:
            flag_names.append(name)
            flags.append(int(value) if isinstance(value, bool) else value)
            continue
        if not isinstance(value, Tensor):  # As a tensor, a new number compiles nothing.
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            dtype = torch.int32 if name.startswith(("seed", "step", "row")) else dtype
            value = x.new_ones((1,) * x.ndim, dtype=dtype) * value
        names.append(name)
        tensors.append(value)
    joined = ",".join(call.want), ",".join(names + flag_names)
    results = operator(call.op.name, call.axis, *joined, tensors, flags, portable)
    return {name: results[at] for at, name in enumerate(call.want)}


def _unpack(function: Callable[[Any, OpCall, Operands], Any]) -> Callable[..., list[Tensor]]:
    def operator(
        op: str, axis: int, want: str, names: str, tensors: Any, flags: Any, portable: bool
    ) -> list[Tensor]:
        call = OpCall(TABLE[op], axis, tuple(want.split(",")), None)
        operands = dict(zip(names.split(","), [*tensors, *flags], strict=True))
        results = function(BACKENDS[portable], call, operands)
        return [results[name] for name in call.want]

    return operator


@torch.no_grad()
def _real(backend: Any, call: OpCall, operands: Operands) -> Any:
    detached = {n: v.detach() if isinstance(v, Tensor) else v for n, v in operands.items()}
    return {name: result.contiguous() for name, result in backend.dispatch(call, detached).items()}


def _fake(backend: Any, call: OpCall, operands: Operands) -> Any:
    return {name: backend.empty(call, name, operands) for name in call.want}


_evaluate = torch.library.custom_op(
    "logitkit::evaluate", _unpack(_real), mutates_args=(), schema=_SCHEMA
)
_evaluate.register_fake(_unpack(_fake))


def _with_autograd(backend: Any, call: OpCall, operands: Operands) -> Any:
    opaque = functools.partial(_through, _evaluate, backend.portable)

    def run_gradient(call: OpCall, operands: Operands) -> Arrays:
        return (backend.dispatch if torch.is_grad_enabled() else opaque)(call, operands)

    return backend.differentiate(call, operands, opaque, run_gradient)


_LIBRARY.impl("apply", _unpack(_with_autograd), "CompositeImplicitAutograd")


# Inductor takes minutes over the unrolled rounds.
@torch.library.custom_op("logitkit::threefry", mutates_args=())
def opaque_threefry(
    key0: Tensor, key1: Tensor, counter0: Tensor, counter1: Tensor
) -> tuple[Tensor, Tensor]:
    words: Any = threefry(key0, key1, counter0, counter1)
    return words[0].contiguous(), words[1].contiguous()


@opaque_threefry.register_fake
def _(*words: Tensor) -> tuple[Tensor, Tensor]:
    shape = torch.broadcast_shapes(*(word.shape for word in words))
    return words[0].new_empty(shape), words[0].new_empty(shape)


@opaque_threefry.register_vmap
def _(info: Any, axes: Sequence[int | None], *words: Tensor) -> Any:
    pairs = zip(words, axes, strict=True)
    return opaque_threefry(*(w[None] if a is None else w.movedim(a, 0) for w, a in pairs)), (0, 0)
