"""The public functions of a linear head: from their arguments to an operation of `heads/`."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core.alignment import align, per_row
from .._core.dtypes import as_float, cast
from .._core.operation import Operand
from .._core.protocols import Backend, Rows, as_dict
from .._core.ranges import POSITIVE, in_range, narrowed
from .._core.types import Array, Arrays, Names, Operands, PerRow
from .heads.layout import apply_head
from .heads.operands import P_HEAD, Q_HEAD, Head
from .heads.operations import LINEAR_KL, LINEAR_LOSSES, LINEAR_PICK, LINEAR_SCORES, LINEAR_TOTAL
from .labels import (
    INVALID_LABEL,
    SKIP,
    along_rows,
    as_indices,
    canonical_labels,
    check_labels,
    differs,
    require_classes,
)
from .loss_weights import LossOptions, active_rows, align_options, both, label_weights

_HUGE_CAP = 2.0**60  # A larger one changes nothing more, and dividing by it would underflow.
_FACTOR = Operand("one", "real", POSITIVE)


class Layer(NamedTuple):
    hidden: Array
    weight: Array
    bias: Array | None
    logit_scale: PerRow | None
    softcap: PerRow | None


def linear_cross_entropy(
    given: Rows,
    layer: Layer,
    targets: Array,
    options: LossOptions,
    argmax: bool,
    chunk_size: int | None,
) -> Array | tuple[Array, Array]:
    rows, operands = _prepare(given, {P_HEAD: layer})
    backend, options, targets = rows.backend, align_options(rows, options), targets[..., None]
    labelled = differs(backend, targets, options.ignore_index)

    def unweighted() -> Array:
        fixed = LossOptions(*[_detached(backend, value) for value in options])
        fixed = LossOptions("none", *fixed[1:3], None, *fixed[4:])
        layers = {name: _detached(backend, value) for name, value in operands.items()}
        quiet = rows.map(backend.stop_gradient).replace(raises=False)
        return _losses(quiet, layers, targets, labelled, fixed, (), chunk_size)["loss"]

    active = both(active_rows(rows, options, unweighted), labelled)
    more = ("argmax",) if argmax else ()
    found = _losses(rows, operands, targets, active, options, more, chunk_size)
    loss = found["total"] if "total" in found else backend.reduce.squeeze(found["loss"], rows.axis)
    return (loss, _argmax(rows, found, active, options.ignore_index)) if argmax else loss


def _losses(
    rows: Rows,
    layer: Operands,
    targets: Array,
    active: Array,
    options: LossOptions,
    more: Names,
    chunk_size: int | None,
) -> Arrays:
    weights = label_weights(rows, targets, active, options)
    _check(rows, "targets", targets, active)
    operands = {**layer, **as_dict(weights), "labels": canonical_labels(rows, targets, active)}
    if weights.of_mean is not None and options.class_weight is not None:
        operands["class_weight"] = rows.backend.xp.reshape(options.class_weight, (-1,))
    op = LINEAR_LOSSES if options.reduction == "none" else LINEAR_TOTAL
    return apply_head(op, (*op.default, *more), rows, operands, chunk_size)


def linear_log_prob(
    given: Rows,
    layer: Layer,
    indices: Array,
    ignore_index: int,
    entropy: bool,
    argmax: bool,
    chunk_size: int | None,
) -> Array | tuple[Array, ...]:
    rows, operands = _prepare(given, {P_HEAD: layer})
    backend, xp, listed = rows.backend, rows.backend.xp, indices.ndim == rows.x.ndim
    if listed:
        indices = along_rows(rows, "indices", indices)
    else:
        indices = per_row("indices", indices, rows.x.shape, (rows.axis,))
    active = differs(backend, indices, ignore_index)
    _check(rows, "indices", indices, active)
    more = (*(("entropy",) if entropy else ()), *(("argmax",) if argmax else ()))
    if indices.shape[-1] == 1:
        operands["labels"] = canonical_labels(rows, indices, active)
        op = LINEAR_SCORES if entropy else LINEAR_LOSSES
        found = apply_head(op, ("loss", *more), rows, operands, chunk_size)
        log_prob = 0 - found["loss"]
    else:
        tokens, outside = as_indices(rows, indices)
        operands["tokens"] = xp.where(active, xp.where(outside, INVALID_LABEL, tokens), SKIP)
        # A token counts if any of its indices does, and one bad index makes all its results NaN.
        bad, active = [backend.reduce.any(flags, rows.axis) for flags in (outside & active, active)]
        operands["labels"] = canonical_labels(rows, -xp.astype(bad, tokens.dtype), active)
        found = apply_head(LINEAR_PICK, ("log_probs", *more), rows, operands, chunk_size)
        log_prob = found["log_probs"]
    results = [log_prob if listed else backend.reduce.squeeze(log_prob, rows.axis)]
    results += [backend.reduce.squeeze(found["entropy"], rows.axis)] if entropy else []
    results += [_argmax(rows, found, active, ignore_index)] if argmax else []
    return tuple(results) if more else results[0]


def linear_kl_divergence(
    given: Rows, p: Layer, q: Layer, token_mask: Array | None, chunk_size: int | None
) -> Array:
    rows, operands = _prepare(given, {P_HEAD: p, Q_HEAD: q})
    backend = rows.backend
    operands["labels"] = backend.scalar(0, backend.dtypes.index(rows.x), rows.x)
    if token_mask is not None:
        active = per_row("token_mask", token_mask, rows.x.shape, (rows.axis,))
        operands["labels"] = backend.xp.where(active, operands["labels"], SKIP)
    found = apply_head(LINEAR_KL, ("kl",), rows, operands, chunk_size)
    return backend.reduce.squeeze(found["kl"], rows.axis)


def _check(rows: Rows, name: str, labels: Array, active: Array) -> None:
    require_classes(rows, name)
    check_labels(rows, name, labels, lambda: active)


def _argmax(rows: Rows, found: Arrays, active: Array, ignore_index: int) -> Array:
    argmax = rows.backend.xp.where(active, found["argmax"], ignore_index)
    return rows.backend.reduce.squeeze(argmax, rows.axis)


def _detached(backend: Backend, value: Any) -> Any:
    return backend.stop_gradient(value) if hasattr(value, "shape") else value


def _prepare(given: Rows, layers: dict[Head, Layer]) -> tuple[Rows, Operands]:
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

    operands: Operands = {}
    for (head, layer), dtype in zip(layers.items(), dtypes, strict=True):
        hidden, weight, bias = arrays[head]
        assert hidden is not None
        assert weight is not None
        if layer.logit_scale is not None:
            scale = _factor(rows, "logit_scale", layer.logit_scale)
            if not isinstance(scale, float):
                hidden = _with_gradient_of_scale(backend, hidden, scale)
                bias = None if bias is None else _with_gradient_of_scale(backend, bias, scale)
                scale = backend.stop_gradient(scale)
            operands[head.scale] = scale
        if layer.softcap is not None:
            cap = _factor(rows, "softcap", layer.softcap)
            number = isinstance(cap, float)
            operands[head.softcap] = (
                min(cap, _HUGE_CAP) if number else xp.where(cap > _HUGE_CAP, _HUGE_CAP, cap)
            )
        operands[head.hidden] = cast(backend, hidden, dtype)
        operands[head.weight] = cast(backend, weight, dtype)
        operands[head.bias] = None if bias is None else cast(backend, bias, dtype)
    return rows, operands


def _factor(rows: Rows, name: str, value: PerRow) -> Any:
    """A scale or cap within the compute dtype's range: a float, or an array with no axes."""
    if isinstance(value, float):
        least, most = narrowed(rows.backend, POSITIVE, rows.x.dtype)
        return max(least, min(value, most))
    return in_range(rows, name, rows.backend.xp.reshape(value, ()), _FACTOR)


def _with_gradient_of_scale(backend: Backend, array: Array, scale: Array) -> Array:
    """Let autograd find the gradient of a learned scale s, which the operation treats as constant.

    (h W + b) s = (h s) W + b s, so h and b are multiplied by s / detach(s), which is 1.
    """
    if not backend.differentiating(scale):
        return array
    wide = cast(backend, array, scale.dtype)
    finite = backend.xp.where(backend.xp.isfinite(wide), wide, 0.0)
    return wide + finite * (scale / backend.stop_gradient(scale) - 1)
