"""One application of an operation, and the parts of differentiating it that libraries share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .alignment import cast
from .operation import Operation
from .protocols import Backend, Rows
from .types import Array, Arrays, DType, Names, Operands

Pullback: TypeAlias = Callable[[Callable[[Arrays], Arrays], Arrays, Arrays], Arrays]
"""`pullback(function, inputs, gradients of some results)` gives the gradients of the inputs."""


def with_rows(rows: Rows, operands: Operands) -> Operands:
    operands["x"], operands["temperature"], operands["where"] = rows.x, rows.temperature, rows.where
    return operands


class OpCall(NamedTuple):
    """All of an application but its operands."""

    op: Operation
    axis: int
    want: Names
    primal: OpCall | None
    """The call that this one is the gradient of."""

    def shifted(self) -> OpCall:
        """The same call after a batch axis is put first."""
        return OpCall(self.op, self.axis + 1, self.want, self.primal and self.primal.shifted())

    def gradient(self, op: Operation, requires_grad: Names) -> OpCall:
        return OpCall(op, self.axis, tuple(["grad_" + name for name in requires_grad]), self)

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

    def define(self, backend: Backend, operands: Operands) -> Arrays:
        """Run the definition, and round its results to their declared dtypes."""
        own = self.own(operands)
        rows = Rows(backend, own["x"], self.axis, own.get("temperature"), own.get("where"))
        rest = {name: own[name] for name in self.op.operands if name in own}
        results = self.op.definition(rows, self.want, **rest)
        return {n: cast(backend, results[n], self.dtype(n, backend, own)) for n in self.want}

    def reference(self, backend: Backend, operands: Operands, pullback: Pullback) -> Arrays:
        """The same results, by steps that can be differentiated to any order."""
        if self.primal is None or self.op.rows_from != "x":
            return self.define(backend, operands)
        names = self.primal.op.differentiable
        given = {n: operands["grad_" + n] for n in names if operands.get("grad_" + n) is not None}
        primal = self.primal._replace(want=tuple(given))
        inputs = {n[len("grad_") :]: operands[n[len("grad_") :]] for n in self.want}
        if "temperature" in inputs:  # A gradient operation gives one value a row.
            shape = self.op.results["grad_temperature"].shape(operands, self.axis)
            inputs["temperature"] = backend.xp.broadcast_to(inputs["temperature"], shape)
        found = pullback(lambda moved: primal.define(backend, {**operands, **moved}), inputs, given)
        return {"grad_" + name: found[name] for name in inputs}


def sum_to_shape(backend: Backend, gradient: Array, shape: Any) -> Array:
    """The gradient of an operand that was broadcast."""
    for axis, size in enumerate(shape):
        if size == 1 and gradient.shape[axis] != 1:
            gradient = backend.reduce.sum(gradient, axis)
    return gradient
