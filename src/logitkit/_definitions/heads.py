"""The loop over a linear head: row operations on logits that are never all held.

The forward pass takes a chunk of tokens at a time, and saves a few numbers for each. Given those,
a gradient is entry by entry, so the backward pass can compute the logits again in any order:

- by blocks of classes, where one product gives a block's weight gradient whole;
- by chunks of tokens, which needs a float32 sum of the weight's size, if the weight is trained.

Where one result's gradient is known up to a factor, it is instead taken *early*, beside each
chunk's value. That saves a product, and suits a frozen or narrow weight.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from .._core.alignment import as_array, cast
from .._core.errors import may_hold
from .._core.protocols import Backend, Rows
from .._core.types import Array, Arrays, Names, Operands
from .score import SKIP

_WIDEST_BLOCK = 4096
_BY_CLASS = ("weight", "bias", "q_weight", "q_bias", "class_weight")
SHARED = (*_BY_CLASS, "where", "scale", "q_scale", "softcap", "q_softcap", "chunk_size")


class Head(NamedTuple):
    """The names of one head's operands, and of its logits in the row operation."""

    hidden: str
    weight: str
    bias: str
    scale: str
    softcap: str
    logits: str


P_HEAD = Head("x", "weight", "bias", "scale", "softcap", "x")
Q_HEAD = Head("q_hidden", "q_weight", "q_bias", "q_scale", "q_softcap", "q")


class HeadOps(NamedTuple):
    """What is computed from a tile of logits. Both take its rows, then the tile's operands."""

    heads: tuple[Head, ...]
    score: Callable[[Rows, Operands, Names], Arrays]
    """Per-token results; `saved` is all that `gradient` needs of them."""
    gradient: Callable[[Rows, Operands, Names], Arrays]
    """From `saved` and the results' gradients among the operands: those of logits, temperature."""


def forward(ops: HeadOps, backend: Backend, operands: Operands, want: Names, output: str) -> Arrays:
    """Each token's results, and for each `unit_` in `want` the gradient of the sum of `output`."""
    requires_grad = tuple([name[len("unit_") :] for name in want if name.startswith("unit_")])
    results = tuple([name for name in want if not name.startswith("unit_")])
    if backend.is_split(operands["x"]) and backend.differentiating(*operands.values()):
        operands = {**operands, **_widened(ops, backend, operands)}
    found = _by_tokens(ops, backend, operands, results, requires_grad, output)
    return {name.replace("grad_", "unit_"): array for name, array in found.items()}


def backward(ops: HeadOps, backend: Backend, operands: Operands, requires_grad: Names) -> Arrays:
    tokens, classes = operands["x"].shape[0], operands["weight"].shape[0]
    trained = any(head.weight in requires_grad for head in ops.heads)
    fixed = isinstance(tokens, int) and not backend.is_split(operands["weight"])
    if trained and fixed and 0 < tokens < classes:
        return _by_classes(ops, backend, operands, requires_grad)
    return _by_tokens(ops, backend, operands, (), requires_grad, None)


def _by_tokens(
    ops: HeadOps,
    backend: Backend,
    operands: Operands,
    want: Names,
    requires_grad: Names,
    early: str | None,
) -> Arrays:
    projectors = [backend.reduce.projector() for _ in ops.heads]

    def step(sums: Arrays, chunk: Arrays) -> tuple[Arrays, Arrays]:
        tile = _without_skipped(ops, backend, {**operands, **chunk})
        rows, tile, tanhs = _project(ops, backend, tile, projectors)
        results = ops.score(rows, tile, (*want, "saved") if requires_grad else want) if want else {}
        own = {name: results[name] for name in want}
        if requires_grad and early is not None:
            tile.update(
                {"saved": results["saved"], "grad_" + early: backend.xp.ones_like(own[early])}
            )
        found = _back_project(ops, rows, tile, tanhs, requires_grad, sums) if requires_grad else {}
        return {name: found.pop(name) for name in sums}, {**own, **found}

    per_token = {n: a for n, a in operands.items() if n not in SHARED and a is not None}
    sums = _zeros(backend, operands, [name for name in requires_grad if name in SHARED])
    sums, joined = backend.scan(step, sums, per_token, operands["chunk_size"])
    return {**sums, **joined}


def _by_classes(ops: HeadOps, backend: Backend, operands: Operands, requires_grad: Names) -> Arrays:
    xp, projectors = backend.xp, [backend.reduce.projector() for _ in ops.heads]
    operands = _without_skipped(ops, backend, operands)
    labels, where = operands["labels"], operands["where"]
    tokens, classes = operands["x"].shape[0], operands["weight"].shape[0]
    per_class = {name: operands[name] for name in _BY_CLASS if operands.get(name) is not None}
    per_class["classes"] = backend.arange(classes, labels.dtype, labels)
    if where is not None and where.shape[1] != 1:
        per_class["where"] = xp.permute_dims(where, (1, 0))

    def step(sums: Arrays, block: Arrays) -> tuple[Arrays, Arrays]:
        tile = {**operands, **block, "labels": labels - block["classes"][:1, None]}
        if "where" in block:
            tile["where"] = xp.permute_dims(block["where"], (1, 0))
        rows, tile, tanhs = _project(ops, backend, tile, projectors)
        found = _back_project(ops, rows, tile, tanhs, requires_grad, sums)
        return {name: found.pop(name) for name in sums}, found

    size = max(1, min(_WIDEST_BLOCK, operands["chunk_size"] * classes // tokens))
    sums = _zeros(backend, operands, [name for name in requires_grad if name not in _BY_CLASS])
    sums, joined = backend.scan(step, sums, per_class, size)
    return {**sums, **joined}


def _project(
    ops: HeadOps,
    backend: Backend,
    tile: Operands,
    projectors: list[Callable[[Array, Array], Array]],
) -> tuple[Rows, Operands, list[Array | None]]:
    """z = softcap tanh((hidden @ weight.T + bias) scale / softcap). Also return each tanh."""
    xp, logits, tanhs = backend.xp, {}, []
    for head, project in zip(ops.heads, projectors, strict=True):
        hidden, bias = tile[head.hidden], tile.get(head.bias)
        z = project(hidden, cast(backend, tile[head.weight], hidden.dtype))
        scale, softcap = [_like(backend, tile.get(name), z) for name in (head.scale, head.softcap)]
        in_place, dead, tanh = not backend.differentiating(z, bias, softcap), None, None
        if bias is not None:
            bias = cast(backend, bias, z.dtype)[None, :]
            if softcap is not None and may_hold(backend, bias == -inf):
                dead, bias = bias == -inf, xp.where(bias == -inf, 0.0, bias)
            z = operator.iadd(z, bias) if in_place else z + bias
        if scale is not None:
            z = operator.imul(z, scale) if in_place else z * scale
        if softcap is not None:
            tanh = xp.tanh(operator.itruediv(z, softcap) if in_place else z / softcap)
            z = tanh * softcap if dead is None else xp.where(dead, -inf, tanh * softcap)
        logits[head.logits] = z
        tanhs.append(tanh)
    where = tile["where"]
    if tile.get("mask_of_token") is not None:
        where = xp.take(where, backend.reduce.squeeze(tile["mask_of_token"], 1), axis=0)
    rows = Rows(backend, logits.pop("x"), 1, tile["temperature"], where)
    return rows, {**tile, **logits}, tanhs


def _back_project(
    ops: HeadOps,
    rows: Rows,
    tile: Operands,
    tanhs: list[Array | None],
    requires_grad: Names,
    sums: Arrays,
) -> Arrays:
    """The gradients of the `requires_grad` operands from one tile, added to those in `sums`."""
    backend, xp = rows.backend, rows.backend.xp
    heads = [
        h
        for h in ops.heads
        if h.hidden in requires_grad or h.weight in requires_grad or h.bias in requires_grad
    ]
    want = tuple(["grad_" + head.logits for head in heads])
    want += ("grad_temperature",) if "temperature" in requires_grad else ()
    gradients, found = ops.gradient(rows, tile, want) if want else {}, {}

    def add(name: str, gradient: Array) -> None:
        found[name] = sums[name] + gradient if name in sums else gradient

    if "temperature" in requires_grad:
        add("grad_temperature", gradients["grad_temperature"])
    for head, tanh in zip(ops.heads, tanhs, strict=True):
        if head not in heads:
            continue
        g = gradients["grad_" + head.logits]
        if tanh is not None:
            g = g * (1 - tanh * tanh)
        if tile.get(head.scale) is not None:
            g = g * _like(backend, tile[head.scale], g)
        for name, other, axis in ((head.hidden, head.weight, 1), (head.weight, head.hidden, 0)):
            if name in requires_grad:
                total = sums.get("grad_" + name)
                found["grad_" + name] = backend.reduce.add_product(total, g, tile[other], axis)
        if head.bias in requires_grad:
            add("grad_" + head.bias, xp.sum(g, axis=0, dtype=backend.dtypes.compute(g.dtype)))
    return found


def _like(backend: Backend, number: Any, logits: Array) -> Any:
    return (
        number
        if number is None or isinstance(number, float)
        else cast(backend, number, logits.dtype)
    )


def _without_skipped(ops: HeadOps, backend: Backend, tile: Operands) -> Operands:
    """A skipped token's hidden states are 0, or a NaN in them would reach the weight's gradient."""
    skipped = tile["labels"] == SKIP
    if not may_hold(backend, skipped):
        return tile
    return {
        **tile,
        **{h.hidden: backend.xp.where(skipped, 0.0, tile[h.hidden]) for h in ops.heads},
    }


def _zeros(backend: Backend, operands: Operands, names: list[str]) -> Arrays:
    """Half precision adds up in float32."""
    return {
        "grad_" + name: backend.xp.zeros_like(
            operands[name], dtype=backend.dtypes.compute(operands[name].dtype)
        )
        for name in names
    }


def _widened(ops: HeadOps, backend: Backend, operands: Operands) -> dict[str, Any]:
    """The layers in float32, in which autograd then adds the chunks' gradients."""
    rows = Rows(backend, operands["x"], 1, None, None)
    names = [name for head in ops.heads for name in (head.weight, head.bias)]
    dtype = backend.dtypes.compute(rows.x.dtype)
    return {n: as_array(rows, operands[n], dtype) for n in names if operands.get(n) is not None}
