"""The records that declare a row operation, and the table of all operations."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from .types import Arrays, Names, Operands, Shape

TABLE: dict[str, Operation] = {}
LARGEST = sys.float_info.max

Extent: TypeAlias = Literal["entry", "row", "class", "list", "one", "flag"]


class Range(NamedTuple):
    """The values that a setting may have, both ends included."""

    least: float = 0.0
    most: float = LARGEST


class Operand(NamedTuple):
    """How an operand lines up with the logits, and what it may hold."""

    extent: Extent
    """One value for each entry, row or class; a list of values for each row; one value for the
    whole call; or a flag, which stays a Python integer or boolean even under tracing."""
    dtype: Literal["float", "real", "index", "bool"] = "float"
    """A `"real"` or `"bool"` operand arrives in the user's dtype, which may be an integer one."""
    range: Range | None = None
    """For a `"real"` operand. A value outside it makes its rows NaN."""
    fill: float = 0.0
    """What pads a jagged row."""

    @property
    def by_row(self) -> bool:
        """Whether it is sliced, split and batched along with the rows."""
        return self.extent in ("entry", "row", "list")


FLAG = Operand("flag", "index")
LOGITS = Operand("entry", fill=float("-inf"))
SETTING = Operand("row", "real", Range())
"""One value a row that is finite and at least 0, such as a temperature."""
FRACTION = Operand("row", "real", Range(0.0, 1.0))

_OF_ROWS = {"x": LOGITS, "temperature": SETTING, "where": Operand("entry", "bool")}


class Result(NamedTuple):
    """The shape and dtype of one of an operation's results."""

    size: int | str | None
    """A size on the axis, a flag that gives it, an operand of the same shape, or None: no axes."""
    dtype: str = "float"
    """`"float"` for the compute dtype, `"index"`, `"bool"`, or an operand of the same dtype."""
    saved_for: str | None = None
    """It is computed only for the gradient of this result or operand, or for `"any"` gradient."""
    only_with: Names = ()
    """It is saved only if all of these operands are given."""
    differentiable: bool = True
    """False for floats that have no gradient."""

    def shape(self, operands: Operands, axis: int) -> Shape:
        size = operands[self.size] if isinstance(self.size, str) else self.size
        if size is None:
            return ()
        if hasattr(size, "shape"):
            return tuple(size.shape)
        shape = list(operands["x"].shape)
        shape[axis] = size
        return tuple(shape)

    def as_operand(self) -> Operand:
        extents: dict[int | str | None, Extent] = {None: "one", 1: "row", "x": "entry"}
        return Operand(extents.get(self.size, "list"))


PER_ROW = Result(1)
LIKE_X = Result("x", "x")


def saved_columns(*names: str) -> Result:
    """A few numbers a row, side by side on the axis, that only a gradient reads."""
    return Result(len(names), saved_for="any")


def grad_of(name: str) -> str:
    """What the gradient of an operand or result is called."""
    return "grad_" + name


def primal_of(name: str) -> str:
    return name[len("grad_") :]


class Operation:
    """A function of rows that a kernel may compute, declared once for every backend.

    Args:
        name: Its key in `TABLE`.
        definition: `definition(rows, want, **operands)` returns at least the results in `want`.
        results: The first is the one that is wanted by default.
        operands: Those beyond `x`, `temperature` and `where`. A gradient may leave this out: it
            then reads what its keyword-only parameters name, with the records of its operation.
        gradients: Operations that give its gradient; the first that suits is used. An operand of
            one is an operand or result of this operation, or the `grad_of` a result. Its results
            are the `grad_of` operands. Where none suits, the definition is differentiated.
        kernel: The name that a launcher knows it by, if not `name`.
        suits: For a gradient: `suits(operands, names of those that require a gradient)`.
        rows_from: For a gradient: what it takes as `x`. One that takes a result is differentiable
            as it stands. The others' derivatives come from the definition of their operation.
        whole_rows: It cannot be reduced piece by piece from a row that is split among devices.
        rowwise: Each row's results depend on that row alone, so a batch axis can be added or split.
        loops: Its definition is a loop, which a compiler must not unroll.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Arrays],
        results: dict[str, Result],
        *,
        operands: dict[str, Operand] | None = None,
        gradients: Sequence[Operation] = (),
        kernel: str | None = None,
        suits: Callable[[Operands, Names], bool] | None = None,
        rows_from: str = "x",
        whole_rows: bool = False,
        rowwise: bool = True,
        loops: bool = False,
    ) -> None:
        if name in TABLE:
            raise ValueError(f"there is already an operation named {name}")
        self.name, self.definition, self.results = name, definition, results
        self.gradients, self.kernel, self.suits = gradients, kernel or name, suits
        self.rows_from, self.whole_rows, self.rowwise = rows_from, whole_rows, rowwise
        self.loops, code = loops, definition.__code__
        keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        self.operands: Names = tuple(keywords if operands is None else operands)
        self.default: Names = (next(iter(results)),)
        self.differentiable: Names = tuple(
            name
            for name, result in results.items()
            if result.differentiable
            and result.saved_for is None
            and result.dtype not in ("index", "bool")
        )
        self.records = {name: result.as_operand() for name, result in results.items()}
        """The record of each operand and result."""
        self._declare(_OF_ROWS | (operands or {}))
        known = self.records | {grad_of(name): self.records[name] for name in results}
        for gradient in gradients:
            missing = [name for name in gradient.operands if name not in gradient.records]
            gradient._declare({name: known[name] for name in missing if name in known})
        TABLE[name] = self

    def _declare(self, records: dict[str, Operand]) -> None:
        self.records |= records
        own = [(n, self.records[n]) for n in (*_OF_ROWS, *self.operands) if n in self.records]
        self.flags: Names = tuple(name for name, record in own if record.extent == "flag")
        self.as_given = [(name, record) for name, record in own if record.dtype in ("real", "bool")]
        """The operands that `OpCall.prepare` casts and checks."""

    def __repr__(self) -> str:
        return self.name

    def gradient_for(self, operands: Operands, requires_grad: Names) -> Operation | None:
        """The declared gradient that covers these operands, if there is one."""
        for gradient in self.gradients:
            for name in requires_grad:
                if grad_of(name) not in gradient.results:
                    break
            else:
                if gradient.suits is None or gradient.suits(operands, requires_grad):
                    return gradient
        return None
