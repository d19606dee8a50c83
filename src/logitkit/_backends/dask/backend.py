"""Dask: a call adds to the graph, and computes nothing."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import array_api_compat.dask.array
import numpy as np

from ..._core.alignment import along
from ..._core.call import OpCall
from ..._core.operation import TABLE
from ..._core.protocols import is_portable
from ..._core.types import Array, Arrays, DType, Names, Operands
from ..generic import GenericBackend, GenericReductions
from ..numpy import NUMPY, PORTABLE_NUMPY, NumPyDtypes
from . import internals

da: Any = array_api_compat.dask.array


class _Reductions(GenericReductions):
    def max(self, values: Array, axis: int) -> Array:
        return _reduce(functools.partial(np.max, initial=-np.inf), values, axis, values.dtype)

    def sum(self, values: Array, axis: int) -> Array:
        return _reduce(_sum_block, values, axis, values.dtype)

    def positions(self, like: Any, axis: int) -> Array:
        indices = da.arange(like.shape[axis], dtype=np.int64, chunks=(like.chunks[axis],))
        # Chunked like `like`, so that what is compared with them is no larger than a chunk.
        return da.broadcast_to(along(indices, axis, like.ndim), like.shape, chunks=like.chunks)

    def pick(self, values: Array, indices: Array, axis: int) -> Array:
        return self.pick_by_sum(values, indices, axis)

    def lookup(self, table: Array, indices: Array) -> Array:
        axes = tuple(range(indices.ndim))
        return da.blockwise(
            np.take, axes, table, (-1,), indices, axes, concatenate=True, dtype=table.dtype
        )


class DaskBackend(GenericBackend):
    Dtypes, Reductions = NumPyDtypes, _Reductions

    def run(self, definition: Callable[..., Any], *arguments: Any) -> Any:
        _check("the logits", arguments[0].x)
        result = super().run(definition, *arguments)
        # NumPy warns at compute time, outside any errstate of ours, so each new task gets its own.
        seen = {name for array in _arrays(arguments) for name in array.dask.layers}
        for array in _arrays(result):
            for name, layer in array.dask.layers.items():
                if name not in seen:
                    internals.wrap_tasks(layer, _quiet)
                seen.add(name)
        return result

    def evaluate(self, call: OpCall, operands: Operands) -> Arrays:
        """With whole rows, an operation is one NumPy task a chunk."""
        x, axis, op = operands["x"], call.axis, call.op
        if not (op.rowwise and x.ndim and (op.whole_rows or x.numblocks[axis] == 1)):
            return call.define(self, operands)
        axes = tuple(range(x.ndim))
        if x.numblocks[axis] > 1:
            # Join each row, and take fewer rows, so that a block stays the size of a chunk.
            limit = math.prod(x.chunksize) * x.itemsize
            x = x.rechunk({a: -1 if a == axis else "auto" for a in axes}, block_size_limit=limit)

        def blocks(value: Any) -> tuple[Any, Any]:
            if not isinstance(value, da.Array) or value.ndim == 0:
                return value, () if isinstance(value, da.Array) else None
            chunks = [-1 if value.shape[a] == 1 or a == axis else x.chunks[a] for a in axes]
            return value.rechunk(tuple(chunks)), axes

        others = {name: value for name, value in operands.items() if name != "x"}
        job = op.name, axis, call.want, ("x", *others), is_portable()
        joined = da.blockwise(
            functools.partial(_evaluate_block, *job),
            axes,
            *(x, axes, *(item for value in others.values() for item in blocks(value))),
            name=f"{op.name}-{da.core.tokenize(job, x, *others.values())}",
            adjust_chunks={axis: 1},
            align_arrays=False,
            meta=np.empty((0,) * x.ndim, object),
        )

        def result(name: str) -> Array:
            chunks = list(x.chunks)
            chunks[axis] = (op.results[name].shape(operands, axis)[axis],)
            meta = np.empty((0,) * x.ndim, call.dtype(name, self, operands))
            return joined.map_blocks(operator.itemgetter(name), chunks=tuple(chunks), meta=meta)

        return {name: result(name) for name in call.want}

    def code_path(self, x: Any) -> str:
        whole = x.numblocks[-1] == 1
        return NUMPY.code_path(np.empty(1, x.dtype)) if whole else "definitions"

    def is_eager(self) -> bool:
        return False

    def is_concrete_on_cpu(self, array: Array) -> bool:
        return False

    def is_split(self, array: Array) -> bool:
        return True

    def from_numpy(self, array: Any, like: Any) -> Array:
        _check("the logits", like)
        return da.from_array(array, chunks=like.chunks if array.shape == like.shape else -1)

    def check_device(self, name: str, array: Any, like: Any) -> Array:
        _check("the logits", like)
        _check(name, array)
        return array.rechunk(like.chunks) if array.shape == like.shape else array

    def device(self, array: Array) -> Any:
        return None


def _evaluate_block(
    op: str, axis: int, want: Names, names: Names, portable: bool, *values: Any
) -> Arrays:
    operands = dict(zip(names, values, strict=True))
    backend = PORTABLE_NUMPY if portable else NUMPY
    return backend.evaluate(OpCall(TABLE[op], axis, want, None), operands)


def _check(name: str, array: Any) -> None:
    if math.isnan(array.size):
        raise ValueError(
            f"the chunk sizes of {name} are unknown (shape {array.shape}), but must be known; "
            "call .compute_chunk_sizes() first"
        )
    chunk = internals.empty_chunk(array)
    if not isinstance(chunk, (np.ndarray, np.generic)):
        raise TypeError(f"the chunks of {name} are {type(chunk)}, but must be NumPy arrays")
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError(
            f"the chunks of {name} are masked arrays; fill them with dask.array.ma.filled, and "
            "pass ~dask.array.ma.getmaskarray of the logits as where"
        )


def _arrays(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [array for item in value for array in _arrays(item)]
    return [value] if isinstance(value, da.Array) else []


def _quiet(function: Callable[..., Array]) -> Callable[..., Array]:
    return functools.partial(_call_quietly, function)


def _call_quietly(function: Callable[..., Array], /, *arguments: Any, **options: Any) -> Array:
    with np.errstate(all="ignore"):
        return function(*arguments, **options)


def _reduce(function: Callable[..., Any], values: Array, axis: int, dtype: DType) -> Array:
    meta = np.empty((0,) * values.ndim, dtype)
    return da.reduction(
        values, function, _quiet(function), axis, True, dtype, split_every=16, meta=meta
    )


def _sum_block(values: Array, axis: tuple[int], keepdims: bool, dtype: DType = None) -> Array:
    return NUMPY.reduce.sum(values, axis[0])


DASK = DaskBackend(da, "dask")
