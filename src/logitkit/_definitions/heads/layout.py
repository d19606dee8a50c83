"""From arrays of any batch shape to the matrices that a head's operation takes, and back."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..._core.errors import may_hold
from ..._core.operation import Operation
from ..._core.protocols import Backend, Rows, as_dict
from ..._core.types import Array, Arrays, Names, Operands
from ..labels import SKIP
from .method import ALIGNMENT, choose_method
from .operands import P_HEAD, PER_CLASS, Q_HEAD, SHARED

_VECTOR = 8  # Entries of half precision in 16 bytes.
_FEW_TOKENS = 128  # With fewer, copying the weight takes longer than the products do.


def apply_head(
    op: Operation, want: Names, rows: Rows, given: Operands, chunk_size: int | None
) -> Arrays:
    """Run `op` on aligned operands. Its results have the batch shape and one more axis, or no axes.

    `rows` are placeholder logits, with the temperature and mask.
    """
    backend, xp, batch = rows.backend, rows.backend.xp, tuple(rows.x.shape[:-1])
    given = {**given, "temperature": rows.temperature, **_masks(rows)}
    given = {name: value for name, value in given.items() if value is not None}
    operands = {name: value for name, value in given.items() if name in SHARED}
    per_token = {n: _flattened(rows, value) for n, value in given.items() if n not in SHARED}
    per_token, restore = _drop_skipped(backend, per_token)
    operands = _padded(backend, {**operands, **per_token})

    hiddens = [operands[head.hidden] for head in (P_HEAD, Q_HEAD) if head.hidden in operands]
    padded = operands["weight"] is not given["weight"]
    method = choose_method(backend, operands, hiddens, chunk_size, padded)
    x, temperature, where = [operands.pop(name, None) for name in ("x", "temperature", "where")]
    flat = Rows(backend, x, 1, temperature, where)
    results = backend.apply(op, flat, want, **operands, **as_dict(method))
    return {
        name: xp.reshape(restore(result), (*batch, result.shape[1])) if result.ndim else result
        for name, result in results.items()
    }


def _flattened(rows: Rows, value: float | Array) -> Array:
    """One row for each token."""
    backend, batch = rows.backend, tuple(rows.x.shape[:-1])
    if isinstance(value, float):
        value = backend.scalar(value, backend.dtypes.compute(rows.x.dtype), rows.x)
    width = value.shape[-1] if value.ndim else 1
    if tuple(value.shape) != (*batch, width):
        value = backend.xp.broadcast_to(value, (*batch, width))
    return backend.xp.reshape(value, (math.prod(batch), width))


def _masks(rows: Rows) -> Operands:
    backend, xp, where = rows.backend, rows.backend.xp, rows.where
    if where is None or where.shape[-1] == 1:
        return {"where": where}
    batch = tuple(where.shape[:-1])
    count = math.prod(batch)
    masks = {"masks": xp.permute_dims(xp.reshape(where, (count, where.shape[-1])), (1, 0))}
    if count != 1:
        numbers = backend.arange(count, backend.dtypes.index(where), where)
        masks["mask_of_token"] = xp.reshape(numbers, (*batch, 1))
    return masks


def _drop_skipped(backend: Backend, arrays: Arrays) -> tuple[Arrays, Callable[[Array], Array]]:
    """Remove skipped tokens, if that needs no sync. Also return a function that puts them back."""
    xp, skipped = backend.xp, backend.reduce.squeeze(arrays["labels"], 1) == SKIP
    if not backend.is_concrete_on_cpu(skipped) or not may_hold(backend, skipped):
        return arrays, lambda results: results
    order = xp.argsort(xp.astype(skipped, xp.int8), stable=True)
    # One token stays in any case, so that the result still depends on the inputs for autograd.
    count = max(1, int(xp.sum(xp.astype(~skipped, order.dtype))))

    def restore(results: Array) -> Array:
        places = xp.where(skipped, 0, xp.argsort(order))
        return xp.where(skipped[:, None], 0, xp.take(results, places, axis=0))

    return {name: xp.take(a, order[:count], axis=0) for name, a in arrays.items()}, restore


def _padded(backend: Backend, operands: Operands) -> Operands:
    """On an accelerator, add masked classes and zero features until rows are 16-byte aligned.

    With GPT-2's 50,257 classes as they are, cuBLAS takes four times as long.
    """
    xp, products, x = backend.xp, backend.products, operands["x"]
    tokens, classes = x.shape[0], operands["weight"].shape[0]
    if not (products.on_accelerator(x) and products.may_branch_on(tokens)):
        return operands

    def pad(arrays: Operands, names: list[str], axis: int, multiple: int) -> Operands:
        size = arrays[names[0]].shape[axis]
        if size % _VECTOR == 0 or size < multiple or tokens < _FEW_TOKENS:
            return {}
        if not all(products.can_pad(arrays[name], axis) for name in names):
            return {}
        part = (*[slice(None)] * axis, slice(0, -size % multiple), ...)
        return {n: xp.concat([arrays[n], xp.zeros_like(arrays[n][part])], axis=axis) for n in names}

    more = pad(operands, [name for name in PER_CLASS if name in operands], 0, ALIGNMENT)
    if more and "masks" not in more:
        indices = backend.arange(more["weight"].shape[0], backend.dtypes.index(x), x)
        more["masks"] = indices[:, None] < classes
    operands = {**operands, **more}
    for head in (P_HEAD, Q_HEAD):
        if head.hidden in operands:
            operands.update(pad(operands, [head.weight, head.hidden], 1, _VECTOR))
    return operands
