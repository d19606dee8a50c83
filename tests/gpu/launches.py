"""The kernels that operations start, found with no GPU from arrays that are never touched."""

import contextlib
import inspect
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from logitkit._core.operation import TABLE
from logitkit._kernels.triton.launcher import TritonLauncher

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks.stand_in import forget, stand_in  # noqa: F401

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class HostMemory:
    def describe(self, array):
        strides = tuple(step // array.itemsize for step in array.strides)
        return array.ctypes.data, array.dtype, array.shape, strides

    def on(self, device):
        return contextlib.nullcontext()

    def stream(self, device):
        return 7

    def empty(self, like, shape, dtype="float32"):
        return np.empty(shape, dtype)


def slots_for(name, shape, axis, dtype="float32", flipped=(), options=True):
    """Operands and results of an operation: with `options` all of them, and otherwise few.

    The arrays that are named in `flipped` have their axes in the opposite order in memory.
    """

    def wide(name, dtype=DTYPES[dtype]):
        return np.empty(shape, dtype, order="F" if name in flipped else "C")

    def operand(key):
        record = op.records[key]
        kind = {"index": "int64", "bool": bool}.get(record.dtype, "float32")
        if record.extent == "entry":
            return wide(key, bool if kind is bool else DTYPES[dtype])
        if record.extent in ("flag", "one"):
            return np.empty((), kind) if record.extent == "one" else 1 + 2 * options
        if record.extent == "class":
            return np.empty(shape[axis], kind)
        size = 1 if record.extent == "row" else 7
        return np.empty((*shape[:axis], size, *shape[axis + 1 :]), kind)

    op = TABLE[name]
    needed = inspect.signature(op.definition).parameters
    keys = [
        key
        for key in op.operands
        if options or (key in needed and needed[key].default is needed[key].empty)
    ]
    slots = {key: operand(key) for key in ("x", *["temperature", "where"] * options, *keys)}
    if "labels" in op.operands and name.startswith("loss"):  # It takes one kind of target.
        slots |= {"labels": operand("labels"), "targets": None, "target_stats": None}
    if name != "filter":  # With no bound on top_k, a long row takes the histogram's kernels.
        slots.pop("top_k_bound", None)
    for key in op.results if options else op.default:
        result = op.results[key]
        kind = {"float": "float32", "index": "int64", "bool": bool}.get(result.dtype, DTYPES[dtype])
        if key in slots:
            continue
        size = result.shape(slots, axis)
        slots[key] = wide(key, kind) if size == shape else np.empty(size, kind)
    return slots


def variants(name, axis, slots):
    with stand_in() as started:
        TritonLauncher(HostMemory(), 0).launch(name, axis, slots)
    return [variant for variant, _, _ in started]
