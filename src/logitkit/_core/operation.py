"""The record of a row operation, and the table of them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .types import Arrays, Names, Operands, Shape

TABLE: dict[str, Operation] = {}


class Result(NamedTuple):
    """The shape and dtype of one of an operation's results."""

    size: int | str | None
    """A size on the axis, a flag that gives it, an operand of the same shape, or None: no axes."""
    dtype: str = "float"
    """`"float"` for the compute dtype, `"index"`, `"bool"`, or an operand of the same dtype."""
    saved_for: str | None = None
    """It is only for the gradient of this result or operand, or for `"any"` gradient."""

    def shape(self, operands: Operands, axis: int) -> Shape:
        size = operands[self.size] if isinstance(self.size, str) else self.size
        if size is None:
            return ()
        if hasattr(size, "shape"):
            return tuple(size.shape)
        shape = list(operands["x"].shape)
        shape[axis] = size
        return tuple(shape)


PER_ROW = Result(1)
LIKE_X = Result("x", "x")


class Operation:
    """A function of rows that a kernel may compute, declared once for every backend.

    Args:
        name: Its key in `TABLE`.
        definition: `definition(rows, want, **operands)` returns at least the results in `want`.
        operands: Those beyond `x`, `temperature` and `where`, if not its keyword-only parameters.
        results: The first is the one that is wanted by default.
        flags: The operands that are Python integers or booleans even under tracing.
        gradients: Operations that give its gradient; the first that suits is used. An operand of
            one is an operand or result of this operation, or `grad_` and a result. Its results are
            `grad_` and an operand. Where none suits, the definition is differentiated.
        kernel: The name that a launcher knows it by, if not `name`.
        suits: For a gradient: `suits(operands, names of those differentiated)`.
        rows_from: For a gradient: what it takes as `x`. One that takes a result is differentiable
            as it stands. The others' derivatives come from the definition of their operation.
        whole_rows: It cannot be reduced piece by piece from a row that is split among devices.
        rowwise: Every array lines up with the rows, so a batch axis can be added or split.
        loops: Its definition is a loop, which a compiler must not unroll.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Arrays],
        results: dict[str, Result],
        *,
        operands: Names = (),
        flags: Names = (),
        gradients: Sequence[Operation] = (),
        kernel: str | None = None,
        suits: Callable[[Operands, Names], bool] | None = None,
        rows_from: str = "x",
        whole_rows: bool = False,
        rowwise: bool = True,
        loops: bool = False,
    ) -> None:
        self.name, self.definition, self.results, self.flags = name, definition, results, flags
        self.gradients, self.kernel, self.suits = gradients, kernel or name, suits
        self.rows_from, self.whole_rows, self.rowwise = rows_from, whole_rows, rowwise
        self.loops, code = loops, definition.__code__
        self.operands = operands or code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        self.default: Names = (next(iter(results)),)
        self.differentiable: Names = tuple(
            name
            for name, result in results.items()
            if result.saved_for is None and result.dtype not in ("index", "bool")
        )
        self._saved = [(name, r.saved_for) for name, r in results.items() if r.saved_for]
        TABLE[name] = self

    def __repr__(self) -> str:
        return self.name

    def gradient_for(self, operands: Operands, requires_grad: Names) -> Operation | None:
        """The declared gradient that covers these operands, if there is one."""
        for gradient in self.gradients:
            for name in requires_grad:
                if "grad_" + name not in gradient.results:
                    break
            else:
                if gradient.suits is None or gradient.suits(operands, requires_grad):
                    return gradient
        return None

    def saved(self, gradient: Operation, want: Names, requires_grad: Names) -> Names:
        """The results that must be computed beside `want` for the sake of `gradient`."""
        causes = ("any", *want, *requires_grad)
        return tuple([n for n, cause in self._saved if cause in causes and n in gradient.operands])
