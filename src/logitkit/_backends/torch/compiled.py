"""Any operation in the table as a custom operator, for torch.compile.

Dynamo sees `logitkit::apply`. That expands to the autograd function of eager calls, whose forward
and backward passes are each one opaque `logitkit::evaluate`.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._core.call import OpCall
from ..._core.operation import TABLE
from ..._core.types import Arrays, Names, Operands
from ..._definitions.threefry import threefry
from . import kernels
from .autograd import BACKENDS

_SCHEMA = (
    "(str op, int axis, str want, str names, Tensor[] tensors, SymInt[] flags, bool portable,"
    " str source) -> Tensor[]"
)
_LIBRARY = torch.library.Library("logitkit", "FRAGMENT")
_LIBRARY.define("apply" + _SCHEMA)
_NUMBER = "#"  # Marks the name of a tensor that stands for a Python number.

triton_runs_on = torch.compiler.assume_constant_result(kernels.triton_runs_on)


def source_digest(package: Path) -> str:
    """PyTorch's disk cache is keyed by the graph, which does not show what `apply` expands to.

    So each call names the code that it stands for, and an upgrade compiles afresh.
    """
    digest = hashlib.sha256()
    for path in sorted(package.glob("_*/**/*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


_SOURCE = source_digest(Path(__file__).parents[2])


def apply(call: OpCall, operands: Operands, portable: bool) -> Arrays:
    return _through(torch.ops.logitkit.apply, portable, (), call, operands)


def _through(
    operator: Callable[..., Any], portable: bool, numbers: Names, call: OpCall, operands: Any
) -> Arrays:
    """`numbers` are the tensors that already stand for numbers."""
    operands = call.own(operands)
    x, names, tensors, flag_names, flags = operands["x"], [], [], [], []
    for name, value in operands.items():
        if value is None:
            continue
        if name in call.op.flags:
            flag_names.append(name)
            flags.append(int(value) if isinstance(value, bool) else value)
            continue
        names.append(name if isinstance(value, Tensor) and name not in numbers else name + _NUMBER)
        if not isinstance(value, Tensor):  # As a tensor, a new number compiles nothing.
            dtypes = BACKENDS[portable].dtypes
            dtype = dtypes.widest_float(x) if isinstance(value, float) else torch.int64
            value = x.new_ones((1,) * x.ndim, dtype=dtype) * value
        tensors.append(value)
    joined = ",".join(call.want), ",".join(names + flag_names)
    results = operator(call.op.name, call.axis, *joined, tensors, flags, portable, _SOURCE)
    return {name: results[at] for at, name in enumerate(call.want)}


def _unpack(function: Callable[[Any, OpCall, Operands, Names], Any]) -> Callable[..., list[Tensor]]:
    def operator(
        op: str,
        axis: int,
        want: str,
        names: str,
        tensors: Any,
        flags: Any,
        portable: bool,
        source: str,
    ) -> list[Tensor]:
        call = OpCall(TABLE[op], axis, tuple(want.split(",")), None)
        operands = dict(zip(names.replace(_NUMBER, "").split(","), [*tensors, *flags], strict=True))
        numbers = tuple(name[:-1] for name in names.split(",") if name.endswith(_NUMBER))
        results = function(BACKENDS[portable], call, operands, numbers)
        return [results[name] for name in call.want]

    return operator


@torch.no_grad()
def _real(backend: Any, call: OpCall, operands: Operands, numbers: Names) -> Any:
    detached = {n: v.detach() if isinstance(v, Tensor) else v for n, v in operands.items()}
    if operands["x"].is_cpu:  # As numbers again, they give the bits of an eager call.
        detached |= {name: operands[name].item() for name in numbers}
    return {name: result.contiguous() for name, result in backend.dispatch(call, detached).items()}


def _fake(backend: Any, call: OpCall, operands: Operands, numbers: Names) -> Any:
    return backend.allocate(call, operands)


_evaluate = torch.library.custom_op(
    "logitkit::evaluate", _unpack(_real), mutates_args=(), schema=_SCHEMA
)
_evaluate.register_fake(_unpack(_fake))


def _with_autograd(backend: Any, call: OpCall, operands: Operands, numbers: Names) -> Any:
    opaque = functools.partial(_through, _evaluate, backend.portable, numbers)

    def run_gradient(call: OpCall, operands: Operands) -> Arrays:
        return (backend.dispatch if torch.is_grad_enabled() else opaque)(call, operands)

    return backend.differentiate(call, operands, opaque, run_gradient)


_LIBRARY.impl("apply", _unpack(_with_autograd), "CompositeImplicitAutograd")


# An opaque operator, since Inductor takes minutes to compile the cipher's 20 rounds.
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
