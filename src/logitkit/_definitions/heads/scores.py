"""What a head computes from one tile of logits: the loss or KL, and their gradients."""

from __future__ import annotations

from ..._core.dtypes import cast
from ..._core.protocols import Rows
from ..._core.types import Array, Arrays, Names, Operands
from .. import losses
from ..information import KL, KL_GRAD
from ..labels import SKIP
from ..loss_weights import Weights
from ..score import SCORE_GRAD
from ..shift import pack
from .loops import HeadOps
from .operands import P_HEAD, Q_HEAD

# What is computed from a tile of logits. `saved` holds these, with zeros for what is not in use.
SAVED = {"stats": 3, "mean_stats": 3, "mean_shifted": 1, "untempered_stats": 3}
TERMS = ("log_prob", "mean_log_prob", "logsumexp")


def _score(rows: Rows, tile: Operands, want: Names) -> Arrays:
    backend, xp, weights = rows.backend, rows.backend.xp, Weights(*map(tile.get, Weights._fields))
    more: Names = ("entropy",) if "entropy" in want else ()
    if "saved" in want:
        more += ("stats", "mean_shifted") if more else ("stats",)
        more += () if weights.of_mean is None else ("mean_stats",)
    scores = losses.loss_scores(rows, weights, more, tile["labels"], SKIP, _class_weight(tile))
    results = {**scores, "loss": losses.weighted_losses(backend, scores, weights)[0]}
    if "saved" in want:
        zero = xp.zeros_like(scores["log_prob"])
        saved = [[scores[n]] if n in scores else [zero] * size for n, size in SAVED.items()]
        terms = [scores.get(name, zero) for name in TERMS]
        results["saved"] = pack(rows, *[column for part in saved for column in part], *terms)
    return results


def _score_gradient(rows: Rows, tile: Operands, want: Names) -> Arrays:
    backend, saved, start = rows.backend, {}, 0
    for name, size in SAVED.items():
        saved[name], start = tile["saved"][:, start : start + size], start + size
    untempered, of_square = saved.pop("untempered_stats"), None
    given, g = {"grad_entropy": tile.get("grad_entropy")}, tile.get("grad_loss")
    if g is not None:
        given["grad_log_prob"] = -g if tile.get("of_target") is None else -g * tile["of_target"]
        if tile.get("of_mean") is not None:
            given["grad_mean_log_prob"] = -g * tile["of_mean"]
        if tile.get("of_square") is not None:
            logsumexp = tile["saved"][:, -1:]
            logsumexp = backend.xp.where(backend.xp.isinf(logsumexp), 0.0, logsumexp)
            of_square = 2 * g * tile["of_square"] * logsumexp
    if rows.temperature is None:
        given["grad_logsumexp"] = of_square
    given.update({"labels": tile["labels"], "class_weight": _class_weight(tile)})
    gradients = backend.apply(SCORE_GRAD, rows, want, **saved, **given)
    if rows.temperature is not None and of_square is not None and "grad_x" in want:
        plain = rows.replace(temperature=None)
        more = backend.apply(SCORE_GRAD, plain, stats=untempered, grad_logsumexp=of_square)
        gradients["grad_x"] = gradients["grad_x"] + more["grad_x"]
    return gradients


def _class_weight(tile: Operands) -> Array | None:
    return None if tile.get("class_weight") is None else tile["class_weight"][None, :]


def _kl(rows: Rows, tile: Operands, want: Names) -> Arrays:
    found = rows.backend.apply(KL, rows, ("kl", "stats") if "saved" in want else (), q=tile["q"])
    results = {"kl": rows.backend.xp.where(tile["labels"] == SKIP, 0.0, found["kl"])}
    if "saved" in want:
        results["saved"] = pack(
            rows, found["stats"], cast(rows.backend, tile["labels"], results["kl"].dtype)
        )
    return results


def _kl_gradient(rows: Rows, tile: Operands, want: Names) -> Arrays:
    stats, g = tile["saved"][:, :-1], tile["grad_kl"]
    g = rows.backend.xp.where(tile["saved"][:, -1:] == SKIP, 0.0, g)
    return rows.backend.apply(KL_GRAD, rows, want, q=tile["q"], stats=stats, grad_kl=g)


SCORING = HeadOps((P_HEAD,), _score, _score_gradient)
COMPARING = HeadOps((P_HEAD, Q_HEAD), _kl, _kl_gradient)
