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

from ..._core.dtypes import as_array, cast
from ..._core.errors import may_hold
from ..._core.protocols import Backend, Rows
from ..._core.types import Array, Arrays, Names, Operands
from ..argmax import top_class
from ..labels import SKIP
from ..shift import pack
from .operands import P_HEAD, PER_CLASS, Q_HEAD, SHARED, Head

_WIDEST_BLOCK = 4096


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
    if operands.get("maxima") is not None and not backend.is_split(operands["weight"]):
        return _by_classes(ops, backend, operands, requires_grad)
    return _by_tokens(ops, backend, operands, (), requires_grad, None)


def suits_classes(operands: Operands, requires_grad: Names) -> bool:
    """Whether to take the gradient by blocks of classes. A float32 must hold a class's index."""
    tokens, classes = operands["x"].shape[0], operands["weight"].shape[0]
    trained = P_HEAD.weight in requires_grad or Q_HEAD.weight in requires_grad
    return trained and isinstance(tokens, int) and 0 < tokens < classes <= 2**24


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
        # The backward pass scores its own logits, which may differ from the forward pass's.
        also: Names = ("entropy",) if tile.get("grad_entropy") is not None else ()
        results = ops.score(rows, tile, (*want, *also, "saved") if requires_grad else want)
        if "maxima" in want:
            results["maxima"] = _maxima(ops, rows, tile)
        own, tile["saved"] = {name: results[name] for name in want}, results.get("saved")
        if requires_grad and early is not None:
            tile["grad_" + early] = backend.xp.ones_like(own[early])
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
    per_class = {name: operands[name] for name in PER_CLASS if operands.get(name) is not None}
    per_class["classes"] = backend.arange(classes, labels.dtype, labels)
    if where is not None and where.shape[1] != 1:
        per_class["where"] = xp.permute_dims(where, (1, 0))

    def step(sums: Arrays, block: Arrays) -> tuple[Arrays, Arrays]:
        tile = {**operands, **block, "labels": labels - block["classes"][:1, None]}
        if "where" in block:
            tile["where"] = xp.permute_dims(block["where"], (1, 0))
        rows, tile, tanhs = _project(ops, backend, tile, projectors)
        for at, head in enumerate(ops.heads):
            maximum = tile["maxima"][:, 2 * at : 2 * at + 2]
            tile[head.logits] = _with_maximum(backend, tile[head.logits], maximum, block["classes"])
        rows = rows.replace(x=tile["x_logits"])
        found = _back_project(ops, rows, tile, tanhs, requires_grad, sums)
        return {name: found.pop(name) for name in sums}, found

    size = max(1, min(_WIDEST_BLOCK, operands["chunk_size"] * classes // tokens))
    sums = _zeros(backend, operands, [name for name in requires_grad if name not in PER_CLASS])
    sums, joined = backend.scan(step, sums, per_class, size)
    return {**sums, **joined}


def _maxima(ops: HeadOps, rows: Rows, tile: Operands) -> Array:
    """For each head, two columns: the index and the value of a token's largest logit."""
    backend, columns = rows.backend, []
    for head in ops.heads:
        index = top_class(rows.replace(x=tile[head.logits]))
        columns += [index, backend.reduce.pick(tile[head.logits], index, 1)]
    return pack(rows, *[cast(backend, c, backend.dtypes.compute(rows.x.dtype)) for c in columns])


def _with_maximum(backend: Backend, logits: Array, maximum: Array, classes: Array) -> Array:
    """Give a block of recomputed logits exactly the maximum that the forward pass saw.

    A product of another shape rounds differently, and (logit - maximum) / temperature would
    magnify that last bit without bound.
    """
    xp, value = backend.xp, cast(backend, maximum[:, 1:], logits.dtype)
    is_top = classes[None, :] == cast(backend, maximum[:, :1], classes.dtype)
    return xp.where(is_top, value, xp.minimum(logits, value))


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
        scale, softcap, dtype = tile.get(head.scale), tile.get(head.softcap), z.dtype
        if scale is not None or softcap is not None:  # float16 may hold neither, nor z / softcap.
            z = cast(backend, z, backend.dtypes.compute(dtype))
        scale, softcap = _like(backend, scale, z), _like(backend, softcap, z)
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
        logits[head.logits] = cast(backend, z, dtype)
        tanhs.append(tanh)
    where = tile["where"]
    if tile.get("mask_of_token") is not None:
        where = xp.take(where, backend.reduce.squeeze(tile["mask_of_token"], 1), axis=0)
    rows = Rows(backend, logits["x_logits"], 1, tile["temperature"], where)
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
    want = tuple(["grad_x" if head is P_HEAD else "grad_q" for head in heads])
    want += ("grad_temperature",) if "temperature" in requires_grad else ()
    gradients, found = ops.gradient(rows, tile, want) if want else {}, {}

    def add(name: str, gradient: Array) -> None:
        found[name] = sums[name] + gradient if name in sums else gradient

    if "temperature" in requires_grad:
        add("grad_temperature", gradients["grad_temperature"])
    for head, tanh in zip(ops.heads, tanhs, strict=True):
        if head not in heads:
            continue
        g = gradients["grad_x" if head is P_HEAD else "grad_q"]
        if tanh is not None:
            g = cast(backend, g, tanh.dtype) * (1 - tanh * tanh)
        if tile.get(head.scale) is not None:
            g = cast(backend, g, backend.dtypes.compute(g.dtype))
            g = g * _like(backend, tile[head.scale], g)
        g = cast(backend, g, rows.x.dtype if head is P_HEAD else tile["q"].dtype)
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
