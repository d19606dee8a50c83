"""The loss, log-probability and KL divergence of linear heads, on the loop of `heads.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.alignment import align, as_array, as_float, cast, limits, per_row, within
from .._core.errors import may_hold, nan_where, reject
from .._core.operation import PER_ROW, Operation, Result
from .._core.protocols import Backend, Rows, as_dict
from .._core.types import Array, Arrays, Names, Operands, PerRow
from . import heads, losses
from .heads import P_HEAD, Q_HEAD, Head, HeadOps
from .information import KL, KL_GRAD
from .losses import LossOptions, Weights
from .score import SCORE_GRAD, SKIP, canonical_labels, differs
from .shift import pack, unpack

_HUGE = 2.0**60  # A larger cap changes nothing more, and dividing by it would underflow.
SMALL_CHUNK = 2**22
"""So few logits that holding them costs less than another product or another chunk does."""


class Layer(NamedTuple):
    hidden: Array
    weight: Array
    bias: Array | None
    logit_scale: PerRow | None
    softcap: PerRow | None


def linear_cross_entropy(
    given: Rows, layer: Layer, targets: Array, options: LossOptions, chunk_size: int
) -> Array:
    rows, operands = _prepare(given, {P_HEAD: layer}, chunk_size)
    options, targets = losses.align_options(rows, options), targets[..., None]
    active = differs(rows.backend, targets, options.ignore_index)
    active = losses.both(losses.active_rows(rows, options), active)
    weights = losses.label_weights(rows, targets, active, options)
    if weights.of_mean is not None and options.class_weight is not None:
        operands["class_weight"] = rows.backend.xp.reshape(options.class_weight, (-1,))
    per_token = {"labels": _labels(rows, "targets", targets, active), **as_dict(weights)}
    if options.reduction == "none":
        return _apply(LINEAR_LOSSES, ("loss",), rows, operands, per_token)["loss"]
    return _apply(LINEAR_TOTAL, ("total",), rows, operands, per_token)["total"]


def linear_log_prob(
    given: Rows, layer: Layer, indices: Array, ignore_index: int, entropy: bool, chunk_size: int
) -> Array | tuple[Array, Array]:
    rows, operands = _prepare(given, {P_HEAD: layer}, chunk_size)
    keeps_axis, indices = (
        indices.ndim == rows.x.ndim,
        per_row("indices", indices, rows.x.shape, (rows.axis,)),
    )
    active = differs(rows.backend, indices, ignore_index)
    per_token = {"labels": _labels(rows, "indices", indices, active)}
    op, want = (LINEAR_SCORES, ("loss", "entropy")) if entropy else (LINEAR_LOSSES, ("loss",))
    results = _apply(op, want, rows, operands, per_token)
    log_prob = 0 - (results["loss"][..., None] if keeps_axis else results["loss"])
    return (log_prob, results["entropy"]) if entropy else log_prob


def linear_kl_divergence(
    given: Rows, p: Layer, q: Layer, token_mask: Array | None, chunk_size: int
) -> Array:
    rows, operands = _prepare(given, {P_HEAD: p, Q_HEAD: q}, chunk_size)
    backend = rows.backend
    labels = backend.scalar(0, backend.dtypes.index(rows.x), rows.x)
    if token_mask is not None:
        active = per_row("token_mask", token_mask, rows.x.shape, (rows.axis,))
        labels = backend.xp.where(active, labels, SKIP)
    return _apply(LINEAR_KL, ("kl",), rows, operands, {"labels": labels})["kl"]


def _labels(rows: Rows, name: str, given: Array, active: Array) -> Array:
    losses.require_classes(rows, name)
    losses.check_labels(rows, name, given, lambda: active)
    return canonical_labels(rows, given, active)


def _prepare(given: Rows, layers: dict[Head, Layer], chunk_size: int) -> tuple[Rows, Operands]:
    """Rows that stand in for the logits, with their shape, dtype and device; and the layers."""
    backend, xp = given.backend, given.backend.xp
    arrays = {
        head: [None if a is None else as_float(backend, a) for a in (of.hidden, of.weight, of.bias)]
        for head, of in layers.items()
    }
    dtypes = [
        backend.dtypes.of_product(given.x, *[a.dtype for a in layer if a is not None])
        for layer in arrays.values()
    ]
    if backend.dtypes.compute(dtypes[0]) != backend.dtypes.compute(dtypes[-1]):
        dtypes = [xp.float64] * len(dtypes)
    shape = (*given.x.shape[:-1], layers[P_HEAD].weight.shape[0])
    rows = align(given.replace(x=xp.broadcast_to(backend.scalar(0.0, dtypes[0], given.x), shape)))

    operands: Operands = {"chunk_size": chunk_size}
    for (head, layer), dtype in zip(layers.items(), dtypes, strict=True):
        hidden, weight, bias = arrays[head]
        assert hidden is not None
        assert weight is not None
        if layer.logit_scale is not None:
            scale = _positive(rows, "logit_scale", layer.logit_scale)
            if not isinstance(scale, float):
                hidden = _with_gradient_of_scale(backend, hidden, scale)
                bias = None if bias is None else _with_gradient_of_scale(backend, bias, scale)
                scale = backend.stop_gradient(scale)
            operands[head.scale] = scale
        operands[head.hidden] = cast(backend, hidden, dtype)
        operands[head.weight] = cast(backend, weight, dtype)
        operands[head.bias] = None if bias is None else cast(backend, bias, dtype)
        if layer.softcap is not None:
            operands[head.softcap] = _positive(rows, "softcap", layer.softcap)
    return rows, operands


def _with_gradient_of_scale(backend: Backend, array: Array, scale: Array) -> Array:
    """(h W + b) s = (h s) W + b s, so a factor of 1 on h and b carries the gradient of s."""
    if not backend.differentiating(scale):
        return array
    wide = cast(backend, array, scale.dtype)
    finite = backend.xp.where(backend.xp.isfinite(wide), wide, 0.0)
    return wide + finite * (scale / backend.stop_gradient(scale) - 1)


def _positive(rows: Rows, name: str, value: PerRow) -> PerRow:
    """One value, as a number or with no axes."""
    backend = rows.backend
    if isinstance(value, float):
        return min(value, _HUGE)
    value = backend.xp.reshape(as_array(rows, value, backend.dtypes.compute(rows.x.dtype)), ())
    tiny, largest = limits(backend, value.dtype)
    if within(backend, value, tiny, _HUGE):
        return value
    bad = ~((value >= tiny) & (value <= largest))
    value = nan_where(backend, reject(rows, bad, name, value, "finite and above 0"), value)
    return backend.xp.where(value > _HUGE, _HUGE, value)


def _apply(op: Operation, want: Names, rows: Rows, operands: Operands, given: Operands) -> Arrays:
    """Lay the tokens along one axis, run `op` on them, and give its results the batch shape."""
    backend, xp, batch = rows.backend, rows.backend.xp, tuple(rows.x.shape[:-1])
    tokens, dtype = math.prod(batch), backend.dtypes.compute(rows.x.dtype)
    masks, given = rows.where, {**given, "temperature": rows.temperature}
    if masks is not None:
        # Tokens that share a mask point to it: broadcast, it could be as large as the logits.
        mask_batch = tuple(masks.shape[:-1])
        masks = xp.reshape(masks, (math.prod(mask_batch), masks.shape[-1]))
        if masks.shape[0] != 1:
            numbers = backend.arange(masks.shape[0], backend.dtypes.index(masks), masks)
            given["mask_of_token"] = xp.reshape(numbers, (*mask_batch, 1))
    columns: Arrays = {}
    for name, value in given.items():
        if value is not None:
            value = backend.scalar(value, dtype, rows.x) if isinstance(value, float) else value
            columns[name] = xp.reshape(xp.broadcast_to(value, (*batch, 1)), (tokens, 1))
    for name in ("x", "q_hidden"):
        if name in operands:
            columns[name] = xp.reshape(operands[name], (tokens, operands[name].shape[-1]))
    columns, restore = _drop_skipped(backend, columns)
    operands = {**operands, **columns}
    flat = Rows(backend, operands.pop("x"), 1, operands.pop("temperature", None), masks)
    if op is not LINEAR_TOTAL and _keeps_logits(flat, operands):
        found = op.definition(flat, want, **operands)
        results = {name: found[name] for name in want}
    else:
        results = backend.apply(op, flat, want, **operands)
    return {n: r if n == "total" else xp.reshape(restore(r), batch) for n, r in results.items()}


def _keeps_logits(rows: Rows, operands: Operands) -> bool:
    """Whether to leave one small chunk's logits to autograd, which saves computing them again."""
    backend, x, weight = rows.backend, rows.x, operands["weight"]
    if not backend.differentiating(x, *operands.values()) or backend.is_split(weight):
        return False
    tokens = x.shape[0]
    one_chunk = backend.is_static(tokens) and tokens <= operands["chunk_size"]
    unrounded = x.dtype == backend.dtypes.compute(x.dtype)
    return one_chunk and unrounded and tokens * weight.shape[0] <= SMALL_CHUNK


def _drop_skipped(backend: Backend, columns: Arrays) -> tuple[Arrays, Callable[[Array], Array]]:
    """Where it takes no sync, project only the tokens that count. Also return what undoes that."""
    xp, skipped = backend.xp, backend.reduce.squeeze(columns["labels"], 1) == SKIP
    if not backend.is_concrete_on_cpu(skipped) or not may_hold(backend, skipped):
        return columns, lambda results: results
    order = xp.argsort(xp.astype(skipped, xp.int8), stable=True)
    # One token stays in any case, which keeps the result in the graph of the gradients.
    count = max(1, int(xp.sum(xp.astype(~skipped, order.dtype))))

    def restore(results: Array) -> Array:
        places = xp.where(skipped, 0, xp.argsort(order))
        return xp.where(skipped[:, None], 0.0, xp.take(results, places, axis=0))

    return {name: xp.take(a, order[:count], axis=0) for name, a in columns.items()}, restore


# What is computed from a tile of logits. `saved` holds these, with zeros for what is not in use.
_SAVED = {"stats": 3, "mean_stats": 3, "mean_shifted": 1, "untempered_stats": 3}
_TERMS = ("log_prob", "mean_log_prob", "logsumexp")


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
        saved = [[scores[n]] if n in scores else [zero] * size for n, size in _SAVED.items()]
        terms = [scores.get(name, zero) for name in _TERMS]
        results["saved"] = pack(rows, *[column for part in saved for column in part], *terms)
    return results


def _score_gradient(rows: Rows, tile: Operands, want: Names) -> Arrays:
    backend, saved, start = rows.backend, {}, 0
    for name, size in _SAVED.items():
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


_SCORING = HeadOps((P_HEAD,), _score, _score_gradient)
_COMPARING = HeadOps((P_HEAD, Q_HEAD), _kl, _kl_gradient)


def _operands(rows: Rows, operands: Operands) -> Operands:
    return {**operands, "x": rows.x, "temperature": rows.temperature, "where": rows.where}


def linear_score(rows: Rows, want: Names, **operands: Any) -> Arrays:
    """`loss` is `losses.weighted_losses` of each token, and `total` its sum."""
    per_token = tuple(["loss" if name == "total" else name for name in want])
    results = heads.forward(_SCORING, rows.backend, _operands(rows, operands), per_token, "loss")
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
        heads.backward(_SCORING, backend, _operands(rows, operands), requires_grad)
        if requires_grad
        else {}
    )
    log_prob, mean, logsumexp = unpack(rows, saved[:, -len(_TERMS) :])
    for name, term in zip(Weights._fields, (-log_prob, -mean, logsumexp * logsumexp), strict=True):
        if "grad_" + name in want:
            gradients["grad_" + name] = operands["grad_loss"] * xp.where(xp.isinf(term), 0.0, term)
    return gradients


def linear_kl(rows: Rows, want: Names, **operands: Any) -> Arrays:
    return heads.forward(_COMPARING, rows.backend, _operands(rows, operands), want, "kl")


def linear_kl_grad(rows: Rows, want: Names, **operands: Any) -> Arrays:
    requires_grad = tuple([name[len("grad_") :] for name in want])
    return heads.backward(_COMPARING, rows.backend, _operands(rows, operands), requires_grad)


def early_grad(rows: Rows, want: Names, **operands: Any) -> Arrays:
    """The gradients that the forward pass took the one result's."""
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
_SCORE_OPERANDS = (*P_HEAD[1:-1], "labels", "mask_of_token", "class_weight", *Weights._fields)
_KL_OPERANDS = (*P_HEAD[1:-1], *Q_HEAD[:-1], "labels", "mask_of_token")


def _declare(
    name: str, ops: HeadOps, results: dict[str, Result], early: Names, saved: int
) -> Operation:
    """An operation whose gradient is taken early if only the `early` operands move."""
    scoring = ops is _SCORING
    operands = ("chunk_size", *(_SCORE_OPERANDS if scoring else _KL_OPERANDS))
    given = tuple("grad_" + result for result in results)
    layers = [name for head in ops.heads for name in head[:3]]
    late = {"grad_" + n: Result(n, n) for n in layers} | {"grad_temperature": PER_ROW}
    late |= {"grad_" + n: PER_ROW for n in Weights._fields if scoring}
    # Early gradients are kept in float32, so that they are rounded once, after their factor.
    units = {"unit_" + n: Result(n, saved_for=n) for n in early}
    common: dict[str, Any] = {"flags": ("chunk_size",), "rowwise": False, "loops": True}
    definition = linear_score_grad if scoring else linear_kl_grad
    reads = (*operands, "saved", *given)
    blocks: dict[str, Any] = {"operands": (*reads, "maxima"), "suits": heads.suits_classes}
    gradients = [
        Operation(name + "_grad_by_classes", definition, late, **blocks, **common),
        Operation(name + "_grad", definition, late, operands=reads, **common),
    ]
    if early:
        scaled = {"grad_" + n: late["grad_" + n] for n in early}
        options: dict[str, Any] = {"suits": _suits_early, "rowwise": False}
        reads = (*early[1:], *units, *given)
        gradients.insert(
            0, Operation(name + "_early", early_grad, scaled, operands=reads, **options)
        )
    results = results | units | {"saved": Result(saved, saved_for="any")}
    results["maxima"] = Result(2 * len(ops.heads), saved_for="any")
    definition = linear_score if scoring else linear_kl
    return Operation(name, definition, results, operands=operands, gradients=gradients, **common)


_WIDTH = sum(_SAVED.values()) + len(_TERMS)
LINEAR_TOTAL = _declare(
    "linear_total", _SCORING, {"total": Result(None)}, tuple(P_HEAD[:3]), _WIDTH
)
LINEAR_LOSSES = _declare("linear_losses", _SCORING, {"loss": PER_ROW}, ("x",), _WIDTH)
LINEAR_SCORES = _declare(
    "linear_scores", _SCORING, {"loss": PER_ROW, "entropy": PER_ROW}, (), _WIDTH
)
LINEAR_KL = _declare("linear_kl", _COMPARING, {"kl": PER_ROW}, ("x", "q_hidden"), 8)
