"""The heads' entries in the table of operations, and which gradient each call gets."""

from __future__ import annotations

from typing import Any

from ..._core.dtypes import cast
from ..._core.operation import PER_ROW, Operand, Operation, Result
from ..._core.protocols import Rows
from ..._core.types import Arrays, Names, Operands
from ..loss_weights import Weights
from ..shift import unpack
from . import loops
from .loops import HeadOps
from .operands import KL_OPERANDS, LOSS_OPERANDS, P_HEAD
from .scores import COMPARING, SAVED, SCORING, TERMS


def _operands(rows: Rows, operands: Operands) -> Operands:
    return {**operands, "x": rows.x, "temperature": rows.temperature, "where": rows.where}


def linear_score(rows: Rows, want: Names, **operands: Any) -> Arrays:
    """`loss` is `losses.weighted_losses` of each token, and `total` its sum."""
    per_token = tuple(["loss" if name == "total" else name for name in want])
    results = loops.forward(SCORING, rows.backend, _operands(rows, operands), per_token, "loss")
    if "total" in want:
        results["total"] = rows.backend.reduce.total(results["loss"])
    return results


def linear_score_grad(rows: Rows, want: Names, **operands: Any) -> Arrays:
    backend, xp, saved = rows.backend, rows.backend.xp, operands["saved"]
    if (of_total := operands.pop("grad_total", None)) is not None:
        operands["grad_loss"] = xp.broadcast_to(of_total, (saved.shape[0], 1))
    requires_grad = tuple(
        [n[len("grad_") :] for n in want if n[len("grad_") :] not in Weights._fields]
    )
    gradients = (
        loops.backward(SCORING, backend, _operands(rows, operands), requires_grad)
        if requires_grad
        else {}
    )
    log_prob, mean, logsumexp = unpack(rows, saved[:, -len(TERMS) :])
    for name, term in zip(Weights._fields, (-log_prob, -mean, logsumexp * logsumexp), strict=True):
        if "grad_" + name in want:
            gradients["grad_" + name] = operands["grad_loss"] * xp.where(xp.isinf(term), 0.0, term)
    return gradients


def linear_kl(rows: Rows, want: Names, **operands: Any) -> Arrays:
    return loops.forward(COMPARING, rows.backend, _operands(rows, operands), want, "kl")


def linear_kl_grad(rows: Rows, want: Names, **operands: Any) -> Arrays:
    requires_grad = tuple([name[len("grad_") :] for name in want])
    return loops.backward(COMPARING, rows.backend, _operands(rows, operands), requires_grad)


def early_grad(rows: Rows, want: Names, **operands: Any) -> Arrays:
    """Scale the precomputed gradients by grad_output."""
    g = next(operands[name] for name in _RESULT_GRADS if operands.get(name) is not None)
    units = {name: operands[name.replace("grad_", "unit_")] for name in want}
    return {name: cast(rows.backend, unit, g.dtype) * g for name, unit in units.items()}


def _suits_early(operands: Operands, requires_grad: Names) -> bool:
    """A float16 gradient must wait for the loss scale, or it underflows.

    A weight's gradient is held until the backward pass, so it must be smaller than the logits. In
    half precision it is also a float32 sum, which must stay near the size of a chunk's logits.
    """
    dtypes = [str(operands[name].dtype) for name in ("x", "q_hidden") if name in operands]
    if any(dtype.removeprefix("torch.") == "float16" for dtype in dtypes):
        return False
    if "weight" not in requires_grad:
        return True
    tokens, features = operands["x"].shape
    narrow, full = features <= 2 * operands["chunk_size"], operands["x"].dtype.itemsize >= 4
    return (
        isinstance(tokens, int)
        and features <= tokens
        and (narrow or (full and 4 * features <= tokens))
    )


_RESULT_GRADS = ("grad_total", "grad_loss", "grad_kl")


def _declare(
    name: str, ops: HeadOps, results: dict[str, Result], early: Names, saved: int
) -> Operation:
    """Declare an operation. The forward pass can precompute the gradients of those in `early`."""
    scoring = ops is SCORING
    operands = LOSS_OPERANDS if scoring else KL_OPERANDS
    given = tuple("grad_" + result for result in results)
    layers = [name for head in ops.heads for name in head[:3]]
    late = {"grad_" + n: Result(n, n) for n in layers} | {"grad_temperature": PER_ROW}
    late |= {"grad_" + n: PER_ROW for n in Weights._fields if scoring}
    # Precomputed gradients stay in float32, so they are rounded once, after the scaling.
    units = {"unit_" + n: Result(n, saved_for=n) for n in early}

    def records(*names: str) -> dict[str, Operand]:
        return {name: operands.get(name, Operand("list")) for name in names}

    common: dict[str, Any] = {"rowwise": False, "loops": True}
    definition = linear_score_grad if scoring else linear_kl_grad
    reads = (*operands, "saved", *given)
    blocks: dict[str, Any] = {"operands": records(*reads, "maxima"), "suits": loops.suits_classes}
    gradients = [
        Operation(name + "_grad_by_classes", definition, late, **blocks, **common),
        Operation(name + "_grad", definition, late, operands=records(*reads), **common),
    ]
    if early:
        scaled = {"grad_" + n: late["grad_" + n] for n in early}
        options: dict[str, Any] = {"suits": _suits_early, "rowwise": False}
        reads = (*early[1:], *units, *given)
        gradients.insert(
            0, Operation(name + "_early", early_grad, scaled, operands=records(*reads), **options)
        )
    results = results | units | {"saved": Result(saved, saved_for="any")}
    results["maxima"] = Result(2 * len(ops.heads), saved_for="any")
    definition = linear_score if scoring else linear_kl
    return Operation(name, definition, results, operands=operands, gradients=gradients, **common)


_WIDTH = sum(SAVED.values()) + len(TERMS)
LINEAR_TOTAL = _declare("linear_total", SCORING, {"total": Result(None)}, tuple(P_HEAD[:3]), _WIDTH)
LINEAR_LOSSES = _declare("linear_losses", SCORING, {"loss": PER_ROW}, ("x",), _WIDTH)
LINEAR_SCORES = _declare(
    "linear_scores", SCORING, {"loss": PER_ROW, "entropy": PER_ROW}, (), _WIDTH
)
LINEAR_KL = _declare("linear_kl", COMPARING, {"kl": PER_ROW}, ("x", "q_hidden"), 8)
