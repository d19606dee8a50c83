"""The heads' entries in the table of operations, with a gradient for each way in `method.py`."""

from __future__ import annotations

from typing import Any

from ..._core.operation import PER_ROW, Operand, Operation, Result, grad_of, primal_of
from ..._core.protocols import Rows
from ..._core.types import Arrays, Names, Operands
from ..loss_weights import Weights
from . import loops
from .loops import HeadOps
from .operands import KL_OPERANDS, LOSS_OPERANDS, P_HEAD, PICK_OPERANDS, Q_HEAD
from .scores import KL_OPS, LOSS_OPS, PICK_OPS, loss_terms


def _unit(name: str) -> str:
    """The name of an operand's precomputed gradient, which is for a grad_output of 1."""
    return "unit_" + name


def _declare(
    name: str,
    ops: HeadOps,
    operands: dict[str, Operand],
    outputs: dict[str, Result],
    precomputable: Names = (),
) -> Operation:
    """`precomputable` lists the operands whose gradient is a multiple of the one output's."""
    # A `total` is the sum of each token's `loss`.
    output = "loss" if "total" in outputs else next(iter(outputs))

    def forward(rows: Rows, want: Names, **given: Any) -> Arrays:
        precompute = tuple([n for n in precomputable if _unit(n) in want])
        units = [_unit(n) for n in precompute]
        per_token = tuple([output if n == "total" else n for n in want if n not in units])
        found = loops.forward(ops, rows.backend, _all(rows, given), per_token, output, precompute)
        if "total" in want:
            found["total"] = rows.backend.reduce.total(found[output])
        return {**found, **{_unit(n): found[grad_of(n)] for n in precompute}}

    def scaled(rows: Rows, want: Names, **given: Any) -> Arrays:
        """Scale the precomputed gradients by grad_output."""
        g, given = given[grad_of(next(iter(outputs)))], _all(rows, given)
        scale, names = rows.backend.products.scaled, [primal_of(n) for n in want]
        return {grad_of(n): scale(given[_unit(n)], g, given[n].dtype) for n in names}

    def backward(rows: Rows, want: Names, **given: Any) -> Arrays:
        if (g := given.pop("grad_total", None)) is not None:
            given["grad_loss"] = rows.backend.xp.broadcast_to(g, (rows.x.shape[0], 1))
        names = tuple([primal_of(n) for n in want if primal_of(n) not in Weights._fields])
        found = loops.backward(ops, rows.backend, _all(rows, given), names) if names else {}
        if len(names) < len(want):
            terms = loss_terms(rows, given["saved"])
            found.update({grad_of(n): given["grad_loss"] * term for n, term in terms.items()})
        return found

    results = {
        **outputs,
        "argmax": Result(1, "index"),
        "saved": Result(ops.saved_columns, saved_for="any"),
        "maxima": Result(2 * len(ops.heads), saved_for="any"),
        **{head.logits: Result("classes", head.hidden, saved_for="any") for head in ops.heads},
        # These stay in float32, so they are rounded once, after the scaling.
        **{_unit(n): Result(n, saved_for=n) for n in precomputable},
    }
    grads = {grad_of(n): Result(n, n) for h in ops.heads for n in (h.hidden, h.weight, h.bias)}
    grads |= {grad_of(n): PER_ROW for n in Weights._fields if n in operands}
    if not ops.whole_rows:  # `pick_grad` has none.
        grads["grad_temperature"] = PER_ROW

    def reading(*saved: str) -> dict[str, Operand]:
        upstream = {grad_of(n): result.as_operand() for n, result in outputs.items()}
        return operands | upstream | {n: results[n].as_operand() for n in saved}

    def looping(way: str, suits: Any, *saved: str) -> Operation:
        options: dict[str, Any] = {"suits": suits, "rowwise": False, "loops": True}
        return Operation(name + way, backward, grads, operands=reading("saved", *saved), **options)

    gradients = [
        looping("_grad_kept", _suits_kept, *[head.logits for head in ops.heads]),
        looping("_grad_by_classes", _suits_by_classes, "maxima"),
        looping("_grad_by_tokens", None),
    ]
    if precomputable:
        own = {grad_of(n): grads[grad_of(n)] for n in precomputable}
        reads = reading(*map(_unit, precomputable))
        options: dict[str, Any] = {"suits": _suits_precomputed, "rowwise": False}
        early = Operation(name + "_grad_scaled", scaled, own, operands=reads, **options)
        gradients.insert(0, early)
    return Operation(
        name, forward, results, operands=operands, gradients=gradients, rowwise=False, loops=True
    )


def _all(rows: Rows, operands: Operands) -> Operands:
    return {**operands, "x": rows.x, "temperature": rows.temperature, "where": rows.where}


def _suits_precomputed(operands: Operands, requires_grad: Names) -> bool:
    """A float16 gradient must wait for the loss scale, or it underflows."""
    dtypes = [str(operands[name].dtype) for name in ("x", Q_HEAD.hidden) if name in operands]
    if any(dtype.removeprefix("torch.") == "float16" for dtype in dtypes):
        return False
    return P_HEAD.weight not in requires_grad or bool(operands["precompute"])


def _suits_kept(operands: Operands, requires_grad: Names) -> bool:
    return bool(operands["keep"])


def _suits_by_classes(operands: Operands, requires_grad: Names) -> bool:
    trained = P_HEAD.weight in requires_grad or Q_HEAD.weight in requires_grad
    return trained and bool(operands["by_classes"])


_LAYER = P_HEAD.hidden, P_HEAD.weight, P_HEAD.bias
LINEAR_TOTAL = _declare("linear_total", LOSS_OPS, LOSS_OPERANDS, {"total": Result(None)}, _LAYER)
LINEAR_LOSSES = _declare("linear_losses", LOSS_OPS, LOSS_OPERANDS, {"loss": PER_ROW}, ("x",))
LINEAR_SCORES = _declare(
    "linear_scores", LOSS_OPS, LOSS_OPERANDS, {"loss": PER_ROW, "entropy": PER_ROW}
)
LINEAR_PICK = _declare(
    "linear_pick", PICK_OPS, PICK_OPERANDS, {"log_probs": Result("tokens"), "entropy": PER_ROW}
)
LINEAR_KL = _declare("linear_kl", KL_OPS, KL_OPERANDS, {"kl": PER_ROW}, ("x", Q_HEAD.hidden))
