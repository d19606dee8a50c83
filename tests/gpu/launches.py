"""The kernels that operations start, found with no GPU from arrays that are never touched."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np

from logitkit._core.operation import TABLE
from logitkit._definitions import filters, information, sampling, score, softmax  # noqa: F401
from logitkit._kernels.triton import compiler, launcher_for
from logitkit._kernels.triton.launcher import TritonLauncher

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class HostMemory:
    def layout(self, array):
        return array.dtype, array.shape, tuple(step // array.itemsize for step in array.strides)

    def pointer(self, array):
        return array.ctypes.data

    def device(self, array):
        return 0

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

    def each(size=1, dtype="float32"):
        return np.empty((*shape[:axis], size, *shape[axis + 1 :]), dtype)

    op = TABLE[name]
    batch_labels = name.startswith("label_loss")
    slots = {
        **{key: wide(key) for key in ("x", "q", "grad_output")},
        **{key: each() for key in ("grad_kl", "grad_log_prob")},
        **dict.fromkeys(("grad_loss", "factor"), np.empty((), "float32")),
        **dict.fromkeys(("seed_low", "seed_high", "step_low", "step_high", "row_number"), 1),
        "labels": each(dtype="int64").squeeze(axis) if batch_labels else each(dtype="int64"),
        "stats": each(7 if name == "kl_grad" else 2 if "softmax" in name else 3),
        **{"ignore_index": -100, "mean": True, "count": 1},
    }
    if name == "keep_mask":
        slots["top_p"] = 0.9
    if options:
        classes = [size if at == axis else 1 for at, size in enumerate(shape)]
        slots |= {key: each() for key in op.operands if key not in slots}
        slots |= {
            **{"temperature": each(), "where": wide("where", bool), "targets": wide("targets")},
            **{"mean_stats": each(3), "target_stats": each(3), "count": 3},
            **{key: each(dtype="int32") for key in ("top_k", "seed_low", "row_number")},
            "class_weight": np.empty(classes, "float32"),
        }
    slots = {key: slots.get(key) for key in ("x", "temperature", "where", *op.operands)}
    for key in op.results if options else op.default:
        result = op.results[key]
        kind = {"float": "float32", "index": "int64", "bool": bool}.get(result.dtype, DTYPES[dtype])
        size = result.shape(slots, axis)
        slots[key] = wide(key, kind) if size == shape else np.empty(size, kind)
    return slots


@contextlib.contextmanager
def stand_in():
    """Compile and run nothing, and yield a list of each launch's variant, programs and arguments.

    To send CPU tensors here, set LOGITKIT_TRITON=1 and TRITON_INTERPRET=1.
    """
    started = []

    def load(variant, programs, device):
        return lambda *arguments, stream: started.append((variant, programs, arguments))

    launcher_for.cache_clear()
    with mock.patch.object(compiler, "load", load):
        yield started
    launcher_for.cache_clear()


def variants(name, axis, slots):
    with stand_in() as started:
        TritonLauncher(HostMemory(), 0).launch(name, axis, slots)
    return [variant for variant, _, _ in started]
