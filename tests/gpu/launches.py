"""The kernels that operations start, found with no GPU from arrays that are never touched."""

import contextlib
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from logitkit._core.operation import TABLE
from logitkit._definitions import filters, information, sampling, score, softmax  # noqa: F401
from logitkit._kernels.triton import KERNELS, plan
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


class Variant(NamedTuple):
    """All that the compiler is told."""

    kernel: Any
    slots: tuple
    constants: tuple
    warps: int

    @property
    def tile(self):
        return self.constants[-1][:2]

    def __str__(self):
        return f"{self.kernel.fn.__name__}{self.constants}"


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


def variants(name, axis, slots):
    found, launcher = [], TritonLauncher(HostMemory(), KERNELS)

    def note(kernel, tiling, axis, *operands, flags=()):
        made = plan.make_plan(tiling, axis, plan.describe(launcher.memory, operands)[1], flags)
        found.append(Variant(kernel, made.slots, made.constants, tiling.warps))

    launcher.start = note
    launcher.launch(name, axis, slots)
    return found
