"""What a head computes from one tile of logits, and the gradient of that."""

from __future__ import annotations

from ..._core.protocols import Rows
from ..._core.types import Array, Arrays, Names, Operands
from ..information import KL, KL_GRAD
from ..labels import SKIP
from ..loss_weights import Weights
from ..losses import loss_scores, score_gradients, weighted_losses
from ..pick import PICK, PICK_GRAD
from ..score import SCORE, SCORE_GRAD
from ..shift import pack
from .loops import HeadOps
from .operands import P_HEAD, Q_HEAD

# The columns of `saved`. Those that a call does not use are 0.
_STATS = SCORE.results["stats"].size
_OF_ENTROPY = {"stats": _STATS, "mean_shifted": 1}
_OF_LOSS = {
    **_OF_ENTROPY,
    "mean_stats": SCORE.results["mean_stats"].size,
    "untempered_stats": _STATS,
    **dict.fromkeys(("log_prob", "mean_log_prob", "logsumexp"), 1),
}
_OF_PICK = {**_OF_ENTROPY, "pick_stats": PICK.results["stats"].size}


def _packed(rows: Rows, columns: Operands, found: Arrays) -> Array:
    zero = rows.backend.xp.zeros_like(next(iter(found.values()))[:, :1])
    parts = [[found[name]] if name in found else [zero] * size for name, size in columns.items()]
    return pack(rows, *[column for part in parts for column in part])


def _unpacked(columns: Operands, saved: Array) -> Arrays:
    found, start = {}, 0
    for name, size in columns.items():
        found[name], start = saved[:, start : start + size], start + size
    return found


def _loss(rows: Rows, tile: Operands, want: Names) -> Arrays:
    weights = _weights(tile)
    more: Names = ("entropy",) if "entropy" in want else ()
    if "saved" in want:
        more += ("stats", "mean_shifted") if more else ("stats",)
        more += () if weights.of_mean is None else ("mean_stats",)
    found = loss_scores(rows, weights, more, tile["labels"], SKIP, _class_weight(tile))
    found["loss"] = weighted_losses(rows.backend, found, weights)[0]
    if "saved" in want:
        found["saved"] = _packed(rows, _OF_LOSS, found)
    return found


def _loss_gradient(rows: Rows, tile: Operands, want: Names, out: Arrays) -> Arrays:
    saved, labels = _unpacked(_OF_LOSS, tile["saved"]), tile["labels"]
    given = {
        **{name: saved[name] for name in ("stats", "mean_shifted", "mean_stats")},
        "labels": labels - tile["first_class"] if "first_class" in tile else labels,
        "class_weight": _class_weight(tile),
        "grad_entropy": tile.get("grad_entropy"),
    }
    of_z_loss = saved["logsumexp"], saved["untempered_stats"]
    return score_gradients(
        rows, want, out, tile.get("grad_loss"), _weights(tile), *of_z_loss, **given
    )


def loss_terms(rows: Rows, saved: Array) -> Arrays:
    """What each of the `Weights` multiplies in a token's loss, and so its gradient."""
    xp, found = rows.backend.xp, _unpacked(_OF_LOSS, saved)
    terms = -found["log_prob"], -found["mean_log_prob"], found["logsumexp"] * found["logsumexp"]
    finite = [xp.where(xp.isinf(term), 0.0, term) for term in terms]
    return dict(zip(Weights._fields, finite, strict=True))


def _weights(tile: Operands) -> Weights:
    return Weights(*[tile.get(name) for name in Weights._fields])


def _class_weight(tile: Operands) -> Array | None:
    return None if tile.get("class_weight") is None else tile["class_weight"][None, :]


def _pick(rows: Rows, tile: Operands, want: Names) -> Arrays:
    backend, saving = rows.backend, "saved" in want
    wanted = ("log_probs", "stats") if saving else ("log_probs",)
    picked = backend.apply(PICK, rows, wanted, tokens=tile["tokens"], ignore_index=SKIP)
    found = {"pick_stats": picked["stats"]} if saving else {}
    if "entropy" in want:
        scores = ("entropy", *_OF_ENTROPY) if saving else ("entropy",)
        found.update(backend.apply(SCORE, rows, scores, labels=tile["labels"], ignore_index=SKIP))
    if saving:
        found["saved"] = _packed(rows, _OF_PICK, found)
    return {**found, "log_probs": picked["log_probs"]}


def _pick_gradient(rows: Rows, tile: Operands, want: Names, out: Arrays) -> Arrays:
    backend, saved, terms = rows.backend, _unpacked(_OF_PICK, tile["saved"]), []
    stats = saved.pop("pick_stats")
    if (g := tile.get("grad_log_probs")) is not None:
        listed = {"tokens": tile["tokens"], "ignore_index": SKIP}
        terms.append(backend.apply(PICK_GRAD, rows, stats=stats, grad_log_probs=g, **listed))
    if (g := tile.get("grad_entropy")) is not None:
        terms.append(backend.products.apply(SCORE_GRAD, rows, want, out, grad_entropy=g, **saved))
    return {**terms[-1], "extra_grad_x": terms[0]["grad_x"]} if len(terms) > 1 else terms[0]


def _kl(rows: Rows, tile: Operands, want: Names) -> Arrays:
    wanted = ("kl", "stats") if "saved" in want else ("kl",)
    found = rows.backend.apply(KL, rows, wanted, q=tile[Q_HEAD.logits])
    results = {"kl": rows.backend.xp.where(tile["labels"] == SKIP, 0.0, found["kl"])}
    return {**results, "saved": found["stats"]} if "saved" in want else results


def _kl_gradient(rows: Rows, tile: Operands, want: Names, out: Arrays) -> Arrays:
    g = rows.backend.xp.where(tile["labels"] == SKIP, 0.0, tile["grad_kl"])
    given = {"q": tile[Q_HEAD.logits], "stats": tile["saved"], "grad_kl": g}
    return rows.backend.products.apply(KL_GRAD, rows, want, out, **given)


def _width(columns: Operands) -> int:
    return sum(columns.values())


LOSS_OPS = HeadOps((P_HEAD,), _loss, _loss_gradient, _width(_OF_LOSS))
PICK_OPS = HeadOps((P_HEAD,), _pick, _pick_gradient, _width(_OF_PICK), whole_rows=True)
KL_OPS = HeadOps((P_HEAD, Q_HEAD), _kl, _kl_gradient, KL.results["stats"].size)
