"""Dask: a call adds to the graph, and computes nothing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import array_api_compat.dask.array
import numpy as np
from dask.blockwise import Blockwise
from dask.task_spec import Task

from .._primitives import DEFINITIONS, Primitives
from .._types import Array, DType, Rows, Scores
from .numpy import NUMPY, NumPyDtypes
from .split import SplitBackend

da: Any = array_api_compat.dask.array


class _WholeRows(Primitives):
    """With no row split, a primitive is one task a chunk, and skips the cases that it lacks."""

    def normalise(self, rows: Rows, log: bool, dtype: DType) -> Array:
        size = rows.x.shape[rows.axis]
        return DASK.map_rows(_normalise_block, rows, [log, dtype], size, dtype)

    def score(self, rows: Rows, labels: Array, logsumexp: bool, mean: bool) -> Scores:
        asked, dtype = (labels is not None, logsumexp, mean), DASK.compute_dtype(rows.x.dtype)
        joined = DASK.map_rows(_score_block, rows, [labels, logsumexp, mean], sum(asked), dtype)
        parts = (
            da.expand_dims(part, axis=rows.axis) for part in da.unstack(joined, axis=rows.axis)
        )
        return Scores(*(next(parts) if wanted else None for wanted in asked))


def _normalise_block(rows: Rows, log: bool, dtype: DType) -> Array:
    return DEFINITIONS.normalise(rows, log, dtype)


def _score_block(rows: Rows, *arguments: Any) -> Array:
    scores = DEFINITIONS.score(rows, *arguments)
    return np.concatenate([part for part in scores if part is not None], rows.axis)


class DaskBackend(SplitBackend, NumPyDtypes):
    def run(self, definition: Callable[..., Array], *arguments: Any) -> Array:
        _check("the logits", arguments[0].x)
        result = super().run(definition, *arguments)
        # NumPy warns at compute time, outside any errstate of ours, so each task takes one along.
        theirs = {name for array in _arrays(arguments) for name in array.dask.layers}
        for name, layer in result.dask.layers.items():
            if name not in theirs and isinstance(layer, Blockwise):
                task = layer.task
                layer.task = Task(task.key, _quiet(task.func), *task.args, **task.kwargs)
        return result

    def primitives(self, rows: Rows) -> Primitives:
        return _WHOLE_ROWS if rows.x.numblocks[rows.axis] == 1 else DEFINITIONS

    def map_rows(
        self, function: Callable[..., Array], rows: Rows, others: list[Any], size: int, dtype: DType
    ) -> Array:
        x, axis, axes = rows.x, rows.axis, tuple(range(rows.x.ndim))
        if x.numblocks[axis] > 1:
            # Longer rows, so fewer of them: a block stays the size of a chunk.
            limit = math.prod(x.chunksize) * x.itemsize
            x = x.rechunk({a: -1 if a == axis else "auto" for a in axes}, block_size_limit=limit)

        def blocks(value: Any) -> tuple[Any, Any]:
            if not isinstance(value, da.Array) or value.ndim == 0:
                return value, () if isinstance(value, da.Array) else None
            pairs = zip(value.shape, x.chunks, strict=True)
            return value.rechunk(tuple(-1 if n == 1 else sizes for n, sizes in pairs)), axes

        pairs = map(blocks, (rows.temperature, rows.where, *others))
        return da.blockwise(
            functools.partial(_on_block, function, axis),
            axes,
            *(x, axes, *(item for pair in pairs for item in pair)),
            name="rows-" + da.core.tokenize(function, size, x, *rows[2:], *others),
            adjust_chunks={axis: size},
            align_arrays=False,
            meta=np.empty((0,) * x.ndim, dtype),
        )

    def readable(self, array: Array) -> bool:
        return False

    def adopt(self, array: Array, like: Array) -> Array:
        _check("the logits", like)
        return da.from_array(array, chunks=like.chunks if array.shape == like.shape else -1)

    def beside(self, name: str, array: Array, like: Array) -> Array:
        _check("the logits", like)
        _check(name, array)
        return array.rechunk(like.chunks) if array.shape == like.shape else array

    def device(self, array: Array) -> Any:
        return None

    def positions(self, like: Array, axis: int) -> Array:
        indices = da.arange(like.shape[axis], dtype=np.int64, chunks=(like.chunks[axis],))
        indices = indices[tuple(slice(None) if a == axis else None for a in range(like.ndim))]
        # Chunked like `like`, so that what is compared with them is no larger than a chunk.
        return da.broadcast_to(indices, like.shape, chunks=like.chunks)

    def max(self, values: Array, axis: int) -> Array:
        return _reduce(functools.partial(np.max, initial=-np.inf), values, axis, values.dtype)

    def sum(self, values: Array, axis: int) -> Array:
        return _reduce(_sum_block, values, axis, values.dtype)

    def lookup(self, table: Array, indices: Array) -> Array:
        axes = tuple(range(indices.ndim))
        return da.blockwise(
            np.take, axes, table, (-1,), indices, axes, concatenate=True, dtype=table.dtype
        )


def _check(name: str, array: Array) -> None:
    if math.isnan(array.size):
        raise ValueError(
            f"the chunk sizes of {name} are unknown (shape {array.shape}), but must be known; "
            "call .compute_chunk_sizes() first"
        )
    if not isinstance(array._meta, (np.ndarray, np.generic)):
        raise TypeError(f"the chunks of {name} are {type(array._meta)}, but must be NumPy arrays")
    if isinstance(array._meta, np.ma.MaskedArray):
        raise TypeError(
            f"the chunks of {name} are masked arrays; fill them with dask.array.ma.filled, and "
            "pass ~dask.array.ma.getmaskarray of the logits as where"
        )


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, tuple):
        return [array for item in value for array in _arrays(item)]
    return [value] if isinstance(value, da.Array) else []


def _quiet(function: Callable[..., Array]) -> Callable[..., Array]:
    return functools.partial(_call_quietly, function)


def _call_quietly(function: Callable[..., Array], /, *arguments: Any, **options: Any) -> Array:
    with np.errstate(all="ignore"):
        return function(*arguments, **options)


def _on_block(
    function: Callable[..., Array], axis: int, x: Array, temperature: Any, where: Any, *others: Any
) -> Array:
    return function(Rows(NUMPY, x, axis, temperature, where), *others)


def _reduce(function: Callable[..., Array], values: Array, axis: int, dtype: DType) -> Array:
    meta = np.empty((0,) * values.ndim, dtype)
    return da.reduction(
        values, function, _quiet(function), axis, True, dtype, split_every=16, meta=meta
    )


def _sum_block(values: Array, axis: tuple[int], keepdims: bool, dtype: DType = None) -> Array:
    return NUMPY.sum(values, axis[0])


_WHOLE_ROWS = _WholeRows()
DASK = DaskBackend(da)
DASK.library = "dask"
