"""The loops over a head's logits, a tile at a time. `method.py` says which one a call gets.

A tile is a chunk of tokens by all of the classes, or all of the tokens by a block of classes. In
the code, `tile` holds the operands with those of the looped axis sliced, and the tile's logits.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from ..._core.dtypes import cast
from ..._core.errors import may_hold
from ..._core.operation import grad_of
from ..._core.protocols import Backend, Rows
from ..._core.types import Array, Arrays, Names, Operands
from ..argmax import top_class
from ..labels import SKIP
from ..shift import pack
from .epilogue import BIAS_GRAD, EPILOGUE, EPILOGUE_GRAD
from .method import Method, classes_per_block, tokens_per_chunk
from .operands import P_HEAD, PER_CLASS, SHARED, Head

Projector = Callable[[Array, Array], Array]


class HeadOps(NamedTuple):
    """What is computed from a tile of logits."""

    heads: tuple[Head, ...]
    score: Callable[[Rows, Operands, Names], Arrays]
    """`score(rows, tile, want)` gives per-token results. `saved` is what `gradient` needs."""
    gradient: Callable[[Rows, Operands, Names, Arrays], Arrays]
    """`gradient(rows, tile, want, out)` gives the gradients of the logits and temperature.

    It may write a result over the array of that name in `out`, and may leave a second term of
    `grad_x` in `extra_grad_x`.
    """
    saved_columns: Any
    """The width of `saved`."""
    whole_rows: bool = False
    """`gradient` cannot take a block of classes."""


def forward(
    ops: HeadOps, backend: Backend, operands: Operands, want: Names, output: str, precompute: Names
) -> Arrays:
    """Each token's results, and the gradients of `sum(output)` for the operands in `precompute`."""
    if backend.is_split(operands["x"]) and backend.differentiating(*operands.values()):
        operands = {**operands, **_widened(ops, backend, operands)}
    kept = {}
    if P_HEAD.logits in want:
        operands = _without_skipped(ops, backend, operands)
        kept = _project(ops, backend, operands, [backend.products.projector() for _ in ops.heads])
    results = tuple([name for name in want if name not in kept])
    return {**_by_tokens(ops, backend, {**operands, **kept}, results, output, precompute), **kept}


def backward(ops: HeadOps, backend: Backend, operands: Operands, requires_grad: Names) -> Arrays:
    """The gradients, from kept logits or recomputed ones, as the forward pass has provided for."""
    # A block of a split weight's classes would lie on one device, and leave the others idle.
    method, split = _method(operands), backend.is_split(operands["weight"])
    if P_HEAD.logits not in operands and (split or "maxima" not in operands):
        return _by_tokens(ops, backend, operands, (), None, requires_grad)
    whole = split or ops.whole_rows
    size = max(method.classes, 1) if whole else classes_per_block(method, operands["x"].shape[0])
    return _by_classes(ops, backend, operands, requires_grad, size)


def _by_tokens(
    ops: HeadOps,
    backend: Backend,
    operands: Operands,
    want: Names,
    output: str | None,
    requires_grad: Names,
) -> Arrays:
    """The forward pass, a backward pass, or both at once.

    A backward pass scores its recomputed logits afresh, as their last bits may have changed.
    """
    products, method = backend.products, _method(operands)
    projectors = [products.projector() for _ in ops.heads]
    weights = {h.weight: products.with_whole_features(operands[h.weight]) for h in ops.heads}
    operands = {**operands, **weights}
    scores = (*want, "saved") if requires_grad else want
    scores += ("entropy",) if operands.get("grad_entropy") is not None else ()

    def step(sums: Arrays, chunk: Arrays) -> tuple[Arrays, Arrays]:
        tile = {**operands, **chunk}
        if P_HEAD.logits not in tile:
            tile = _without_skipped(ops, backend, tile)
            tile.update(_project(ops, backend, tile, projectors))
        rows = _rows(backend, tile)
        found = ops.score(rows, tile, scores)
        if "argmax" in want:
            found["argmax"] = top_class(rows)
        if "maxima" in want:
            found["maxima"] = _maxima(ops, rows, tile)
        results = {name: found[name] for name in want}
        if requires_grad:
            tile["saved"] = found["saved"]
            if output is not None:
                tile[grad_of(output)] = backend.xp.ones_like(found[output])
            results.update(_back_project(ops, rows, tile, requires_grad, sums, overwrite=True))
        return {name: results.pop(name) for name in sums}, results

    per_token = {n: a for n, a in operands.items() if n not in SHARED and a is not None}
    sums, joined = products.scan_tokens(
        products.checkpointed(step, list(weights.values())),
        _zeros(backend, operands, [name for name in requires_grad if name in SHARED]),
        per_token,
        lambda tokens: tokens_per_chunk(method, tokens),
        method.shards,
    )
    return {**sums, **joined}


def _by_classes(
    ops: HeadOps, backend: Backend, operands: Operands, requires_grad: Names, size: int
) -> Arrays:
    """The backward pass. Given a token's `saved` sums, its gradient is found entry by entry.

    Kept logits are never overwritten, since autograd may run this again.
    """
    products, kept = backend.products, P_HEAD.logits in operands
    projectors = [products.projector() for _ in ops.heads]
    operands = _without_skipped(ops, backend, operands)
    # Where it can, a product writes its block of the weight's gradient in place, with no copy.
    trained = [head.weight for head in ops.heads if head.weight in requires_grad]
    in_place = products.may_overwrite(*operands.values())
    written = {grad_of(name): backend.xp.empty_like(operands[name]) for name in trained if in_place}

    def step(carry: tuple[Arrays, int], block: Arrays) -> tuple[tuple[Arrays, int], Arrays]:
        (sums, start), count = carry, block[P_HEAD.weight].shape[0]
        tile = {**operands, **block, "first_class": start}
        if kept:
            for head in ops.heads:
                tile[head.logits] = products.columns(operands[head.logits], start, count)
        else:
            for at, (name, z) in enumerate(_project(ops, backend, tile, projectors).items()):
                maximum = tile["maxima"][:, 2 * at : 2 * at + 2]
                tile[name] = _with_maximum(backend, z, maximum, start)
        rows = _rows(backend, tile)
        results = _back_project(ops, rows, tile, requires_grad, sums, overwrite=not kept)
        sums = {name: results.pop(name) for name in sums}
        return (sums, start + count), {n: r for n, r in results.items() if n not in written}

    per_class = {name: operands[name] for name in PER_CLASS if operands.get(name) is not None}
    sums = _zeros(backend, operands, [name for name in requires_grad if name not in PER_CLASS])
    (sums, _), joined = backend.scan(step, (sums, 0), {**per_class, **written}, size)
    return {**sums, **joined, **written}


def _project(ops: HeadOps, backend: Backend, tile: Operands, projectors: list[Projector]) -> Arrays:
    """Each head's logits."""
    logits = {}
    for head, project in zip(ops.heads, projectors, strict=True):
        hidden, bias, factors = tile[head.hidden], tile.get(head.bias), _factors(head, tile)
        z = project(hidden, cast(backend, tile[head.weight], hidden.dtype))
        if bias is not None or factors:
            rows, bias = Rows(backend, z, 1, None, None), None if bias is None else bias[None, :]
            found = backend.products.apply(EPILOGUE, rows, (), {"output": z}, bias=bias, **factors)
            z = found["output"]
        logits[head.logits] = z
    return logits


def _back_project(
    ops: HeadOps, rows: Rows, tile: Operands, requires_grad: Names, sums: Arrays, overwrite: bool
) -> Arrays:
    """One tile's share of the gradients, added to those in `sums`."""
    backend, products = rows.backend, rows.backend.products
    heads = [h for h in ops.heads if any(n in requires_grad for n in (h.hidden, h.weight, h.bias))]
    want = tuple([head.grad for head in heads])
    want += ("grad_temperature",) if "temperature" in requires_grad else ()
    # The derivative of a cap still needs the logits.
    out = {h.grad: tile[h.logits] for h in heads if overwrite and tile.get(h.softcap) is None}
    gradients, found = ops.gradient(rows, tile, want, out), {}

    def add(name: str, gradient: Array) -> None:
        found[name] = sums[name] + gradient if name in sums else gradient

    if "temperature" in requires_grad:
        add("grad_temperature", gradients["grad_temperature"])
    for head in heads:
        z, g, factors = tile[head.logits], gradients[head.grad], _factors(head, tile)
        terms = {"grad": g, "extra_grad": gradients.get("extra_" + head.grad)}
        if factors or terms["extra_grad"] is not None:
            plain, over = Rows(backend, z, 1, None, None), {"grad_x": z if overwrite else g}
            g = products.apply(EPILOGUE_GRAD, plain, (), over, **terms, **factors)["grad_x"]
        for name, other, axis in ((head.hidden, head.weight, 1), (head.weight, head.hidden, 0)):
            if name in requires_grad:
                total, into = sums.get(grad_of(name)), tile.get(grad_of(name))
                found[grad_of(name)] = products.add_product(total, g, tile[other], axis, into)
        if head.bias in requires_grad:
            total = backend.apply(BIAS_GRAD, Rows(backend, g, 0, None, None))["total"]
            add(grad_of(head.bias), total[0, :])
    return found


def _maxima(ops: HeadOps, rows: Rows, tile: Operands) -> Array:
    """For each head, two columns: the index and the value of each token's largest logit."""
    backend, columns = rows.backend, []
    for head in ops.heads:
        index = top_class(rows.replace(x=tile[head.logits]))
        columns += [index, backend.reduce.pick(tile[head.logits], index, 1)]
    return pack(rows, *[cast(backend, c, backend.dtypes.compute(rows.x.dtype)) for c in columns])


def _with_maximum(backend: Backend, logits: Array, maximum: Array, first_class: int) -> Array:
    """Give a block of recomputed logits exactly the maximum that the forward pass saw.

    A product of another shape rounds differently, and (logit - maximum) / temperature magnifies
    that last bit without bound. So the top entry is raised to +inf, and all are cut to the maximum.
    """
    xp, value = backend.xp, cast(backend, maximum[:, 1:], logits.dtype)
    index = cast(backend, maximum[:, :1], backend.dtypes.index(logits)) - first_class
    inside = (index >= 0) & (index < logits.shape[1]) & xp.isfinite(value)
    lift = xp.where(inside, inf, xp.zeros_like(value))
    return xp.minimum(backend.reduce.add_at(logits, xp.where(inside, index, 0), lift, 1), value)


def _rows(backend: Backend, tile: Operands) -> Rows:
    xp, where, masks = backend.xp, tile.get("where"), tile.get("masks")
    if masks is not None:
        masks = xp.permute_dims(masks, (1, 0))
        if tile.get("mask_of_token") is not None:
            masks = xp.take(masks, backend.reduce.squeeze(tile["mask_of_token"], 1), axis=0)
        where = masks if where is None else where & masks
    return Rows(backend, tile[P_HEAD.logits], 1, tile.get("temperature"), where)


def _method(operands: Operands) -> Method:
    return Method(*[operands[name] for name in Method._fields])


def _factors(head: Head, tile: Operands) -> Operands:
    """The scale and cap that are given. An array gets the logits' rank, as `vmap` needs."""
    given: Operands = {"scale": tile.get(head.scale), "softcap": tile.get(head.softcap)}
    given = {name: value for name, value in given.items() if value is not None}
    return {n: v[None, None] if getattr(v, "ndim", 2) == 0 else v for n, v in given.items()}


def _without_skipped(ops: HeadOps, backend: Backend, tile: Operands) -> Operands:
    """Zero a skipped token's hidden states, or a NaN in them would reach the weight's gradient."""
    skipped = tile["labels"] == SKIP
    if not may_hold(backend, skipped):
        return tile
    zeroed = {head.hidden: backend.xp.where(skipped, 0.0, tile[head.hidden]) for head in ops.heads}
    return {**tile, **zeroed}


def _zeros(backend: Backend, operands: Operands, names: list[str]) -> Arrays:
    """The start of these operands' gradients. Half precision is summed in float32."""
    xp, compute = backend.xp, backend.dtypes.compute
    return {grad_of(n): xp.zeros_like(operands[n], dtype=compute(operands[n].dtype)) for n in names}


def _widened(ops: HeadOps, backend: Backend, operands: Operands) -> Arrays:
    """The weights and biases in float32, so that autograd sums the chunks' gradients in that."""
    names = [name for head in ops.heads for name in (head.weight, head.bias)]
    dtype = backend.dtypes.compute(operands["x"].dtype)
    return {n: cast(backend, operands[n], dtype) for n in names if operands.get(n) is not None}
