"""One call of an operation, and the parts of differentiating it that libraries share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .dtypes import cast
from .errors import known_finite
from .operation import Operand, Operation, grad_of, primal_of
from .protocols import Backend, Rows
from .ranges import in_range
from .types import Array, Arrays, DType, Names, Operands

Pullback: TypeAlias = Callable[[Callable[[Arrays], Arrays], Arrays, Arrays], Arrays]
"""`pullback(function, inputs, gradients of some results)` gives the gradients of the inputs."""


def with_rows(rows: Rows, operands: Operands) -> Operands:
    operands["x"], operands["temperature"], operands["where"] = rows.x, rows.temperature, rows.where
    return operands


class OpCall(NamedTuple):
    """An operation, the class axis and the results that are wanted: all but the operands."""

    op: Operation
    axis: int
    want: Names
    primal: OpCall | None
    """The call that this one is the gradient of."""

    def shifted(self) -> OpCall:
        """The same call after a batch axis is put first."""
        return OpCall(self.op, self.axis + 1, self.want, self.primal and self.primal.shifted())

    def gradient(self, op: Operation, requires_grad: Names) -> OpCall:
        return OpCall(op, self.axis, tuple([grad_of(name) for name in requires_grad]), self)

    def with_saved(self, gradient: Operation, requires_grad: Names, operands: Operands) -> OpCall:
        """The same call, which also computes the results that `gradient` reads."""
        causes, want = ("any", *self.want, *requires_grad), self.want
        for name, result in self.op.results.items():
            needed = result.saved_for in causes and name in gradient.operands and name not in want
            if needed and all(operands.get(other) is not None for other in result.only_with):
                want += (name,)
        return OpCall(self.op, self.axis, want, self.primal)

    def record(self, name: str) -> Operand:
        """That of any operand, the primal's included."""
        if name in self.op.records or self.primal is None:
            return self.op.records[name]
        return self.primal.record(name)

    def own(self, operands: Operands) -> Operands:
        """What the operation reads. A gradient is also given its primal's operands."""
        if self.primal is None:
            return operands
        own = {name: operands[name] for name in self.op.operands if name in operands}
        own["x"], own["temperature"] = operands[self.op.rows_from], operands.get("temperature")
        own["where"] = operands.get("where")
        return own

    def dtype(self, name: str, backend: Backend, own: Operands) -> DType:
        rule, x = self.op.results[name].dtype, own["x"]
        if rule == "float":
            return backend.dtypes.compute(x.dtype)
        if rule == "index":
            return backend.dtypes.index(x)
        return backend.xp.bool if rule == "bool" else own[rule].dtype

    def prepare(self, backend: Backend, own: Operands) -> Operands:
        """Cast the operands that arrive as the user gave them, and make bad settings NaN."""
        for name, record in self.op.as_given:
            value = own.get(name)
            if value is None or isinstance(value, (int, float)):
                continue
            if record.range is not None:
                value = in_range(
                    Rows(backend, own["x"], self.axis, None, None), name, value, record
                )
            own = {**own, name: cast(backend, value, self.operand_dtype(name, backend, own))}
        return own

    def operand_dtype(self, name: str, backend: Backend, own: Operands) -> DType:
        """What `prepare` casts to. Targets or weights in the logits' own dtype are not copied."""
        record, dtype = self.op.records[name], own["x"].dtype
        if record.dtype == "bool":
            return backend.xp.bool
        stays = record.range is None and own[name].dtype == dtype
        return dtype if stays else backend.dtypes.compute(dtype)

    def define(self, backend: Backend, operands: Operands, raises: bool = False) -> Arrays:
        """Run the definition, and round its results to their declared dtypes."""
        own = self.prepare(backend, self.own(operands))
        rows = Rows(backend, own["x"], self.axis, own.get("temperature"), own.get("where"), raises)
        rest = {name: own[name] for name in self.op.operands if name in own}
        results = self.op.definition(rows, self.want, **rest)
        return {n: cast(backend, results[n], self.dtype(n, backend, own)) for n in self.want}

    def reference(self, backend: Backend, operands: Operands, pullback: Pullback) -> Arrays:
        """The same results, by steps that can be differentiated to any order."""
        if self.primal is None or self.op.rows_from != "x":
            return self.define(backend, operands)
        names = self.primal.op.differentiable
        given = {n: operands[grad_of(n)] for n in names if operands.get(grad_of(n)) is not None}
        primal, inputs = self.primal._replace(want=tuple(given)), {}
        for name in self.want:
            # A declared gradient is not summed over the axes that its operand is broadcast along.
            value, shape = (
                operands[primal_of(name)],
                self.op.results[name].shape(operands, self.axis),
            )
            same = tuple(value.shape) == shape
            inputs[primal_of(name)] = value if same else backend.xp.broadcast_to(value, shape)
        found = pullback(lambda moved: primal.define(backend, {**operands, **moved}), inputs, given)
        return {grad_of(name): found[name] for name in inputs}


def apply_whole(op: Operation, rows: Rows, name: str, operands: Operands) -> Array:
    """One result of an operation whose definition is made of other operations, such as a loss.

    Where the backend allows it, one kernel does it all. If that gives NaN on a CPU, or cannot be
    used, the steps run one by one, and raise for any bad value that they can read.
    """
    backend = rows.backend
    if backend.fuses_steps():
        result = backend.apply(op, rows, (name,), **operands)[name]
        if not backend.is_concrete_on_cpu(result) or known_finite(backend, result):
            return result
    call = OpCall(op, rows.axis, (name,), None)
    return call.define(backend, with_rows(rows, operands), rows.raises)[name]


def sum_to_shape(backend: Backend, gradient: Array, shape: Any) -> Array:
    """The gradient of an operand that was broadcast."""
    for axis, size in enumerate(shape):
        if size == 1 and gradient.shape[axis] != 1:
            gradient = backend.reduce.sum(gradient, axis)
    return gradient
