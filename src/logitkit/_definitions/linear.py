"""The public functions of a linear head: from their arguments to an operation of `heads/`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .._core.alignment import align, per_row
from .._core.dtypes import as_float, cast
from .._core.errors import may_hold
from .._core.operation import Operand, Operation
from .._core.protocols import Backend, Rows, as_dict
from .._core.ranges import POSITIVE, in_range
from .._core.types import Array, Arrays, Names, Operands, PerRow
from . import loss_weights
from .heads.operands import P_HEAD, Q_HEAD, Head
from .heads.operations import LINEAR_KL, LINEAR_LOSSES, LINEAR_SCORES, LINEAR_TOTAL
from .labels import SKIP, canonical_labels, check_labels, differs, require_classes
from .loss_weights import LossOptions

_HUGE = 2.0**60  # A larger cap changes nothing more, and dividing by it would underflow.
SMALL_CHUNK = 2**22
"""Up to this many logits, holding them all is cheaper than splitting or recomputing them."""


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
    options, targets = loss_weights.align_options(rows, options), targets[..., None]
    active = differs(rows.backend, targets, options.ignore_index)
    active = loss_weights.both(loss_weights.active_rows(rows, options), active)
    weights = loss_weights.label_weights(rows, targets, active, options)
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
    require_classes(rows, name)
    check_labels(rows, name, given, lambda: active)
    return canonical_labels(rows, given, active)


def _prepare(given: Rows, layers: dict[Head, Layer], chunk_size: int) -> tuple[Rows, Operands]:
    """Return placeholder logits, against which arguments are aligned, and the layers' operands."""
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
    """Let autograd find the gradient of a learned scale s, which the operation treats as constant.

    (h W + b) s = (h s) W + b s, so h and b are multiplied by s / detach(s), which is 1.
    """
    if not backend.differentiating(scale):
        return array
    wide = cast(backend, array, scale.dtype)
    finite = backend.xp.where(backend.xp.isfinite(wide), wide, 0.0)
    return wide + finite * (scale / backend.stop_gradient(scale) - 1)


def _positive(rows: Rows, name: str, value: PerRow) -> PerRow:
    """Check that a scale or cap is above 0. Return a float, or an array with no axes."""
    backend = rows.backend
    if isinstance(value, float):
        return min(value, _HUGE)
    value = in_range(rows, name, backend.xp.reshape(value, ()), Operand("one", "real", POSITIVE))
    return backend.xp.where(value > _HUGE, _HUGE, value)


def _apply(op: Operation, want: Names, rows: Rows, operands: Operands, given: Operands) -> Arrays:
    """Lay the tokens along one axis, run `op` on them, and give its results the batch shape."""
    backend, xp, batch = rows.backend, rows.backend.xp, tuple(rows.x.shape[:-1])
    tokens, dtype = math.prod(batch), backend.dtypes.compute(rows.x.dtype)
    masks, given = rows.where, {**given, "temperature": rows.temperature}
    if masks is not None:
        # Each token gets the index of its mask. A broadcast mask would be as large as the logits.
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
    """Remove skipped tokens, if that needs no sync. Also return a function that puts them back."""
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
