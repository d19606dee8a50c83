"""Estimate, with no card, each operation's time on an H100 over its memory floor, worst first.

It compiles every launch that a call and its gradient would make, for the model in `h100.py`.
The floor moves each of an operation's arrays once. A row's second read is free where one program
makes it, and costs its bytes in a second launch. The exit status is 1 if a limit is missed.
"""

import itertools
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import logitkit as lk
from benchmarks import h100, options
from benchmarks.cases import CASES
from benchmarks.frameworks.torch import Eager
from benchmarks.inputs import Input
from benchmarks.shapes import Shape
from benchmarks.stand_in import forget, stand_in
from logitkit._kernels.triton import launcher
from logitkit._kernels.triton.recorder import SCRATCH, Buffer

ENTRIES = 2**26
LENGTHS = [2, 10, 49, 197, 512, 3000, 50_257, 128_256]
CLASSES = [2, 21, 150]
DTYPES = ["float32", "bfloat16", "float16"]

# The limit on time over the floor: from which row length it holds, and what holds below that.
_ROWS, _KL = (1.5, 32, 2.5), (2.2, 256, 3.5)
LIMITS = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "entropy", "cross_entropy"), _ROWS),
    **dict.fromkeys(("binary_cross_entropy", "logsumexp:weights", "log_prob:several"), _ROWS),
    "kl_divergence": _KL,
}


class Estimate(NamedTuple):
    case: str
    operation: str
    shape: Shape
    dtype: str
    microseconds: float
    floor: float
    warning_signs: list
    launches: list

    @property
    def ratio(self):
        return self.microseconds / self.floor

    @property
    def limit(self):
        if self.case not in LIMITS or self.shape.size < ENTRIES / 2:
            return math.inf
        limit, length, below = LIMITS[self.case]
        return limit if self.shape.classes >= length else below

    @property
    def missed(self):
        return self.ratio > self.limit or bool(self.warning_signs)

    def __str__(self):
        notes = ["MISSED"] * self.missed + self.warning_signs
        return (
            f"{self.ratio:5.2f} {self.limit:5.1f} {self.microseconds:7.0f} {self.floor:6.0f}  "
            f"{self.case:22} {self.operation:22} {self.shape!s:18} {self.dtype:9}{', '.join(notes)}"
        )


class Unwritten(Eager):
    """Tensors whose pages are never touched, so that a large one costs nothing."""

    def value(self, argument, shape, dtype):
        if not isinstance(argument, Input):
            return argument
        # Make the argument for a small batch, whose sizes then stand for the real ones.
        spare = (size for size in (11, 13, 17, 19, 23, 29) if size != shape.classes)
        axis = shape.axis % len(shape.dims)
        small = tuple(n if at == axis else next(spare) for at, n in enumerate(shape.dims))
        value = super().value(argument, Shape(small, shape.axis), dtype)
        if not torch.is_tensor(value):
            return value
        real = dict(zip(small, shape.dims, strict=True))
        return value.new_empty([real.get(size, size) for size in value.shape])

    def grad_output(self, result, mask):
        return torch.empty_like(result)


def recordings(case, shape, dtype):
    """Each operation's name, and the launches that it makes."""
    found, record = [], launcher.record

    def noted(kernel, *rest):
        found.append((kernel, record(kernel, *rest)))
        return found[-1][1]

    forget()
    gradient = bool(case.differentiable_results)
    with mock.patch.object(launcher, "record", noted):
        Unwritten().bind(getattr(lk, case.function), case, shape, dtype, gradient)()
    return [(kernel, recorder.launches) for kernel, recorder in found]


def bytes_moved(launch):
    """By each array. A launch that adds up parts reads a few logits of a row at most."""
    length, _, sizes = launch.extent
    most = math.prod(sizes) * max(length, 16)
    return {
        (buffer.source, buffer.offset): buffer.itemsize
        * min(most, int(np.prod(buffer.shape, where=np.array(buffer.strides) != 0)))
        for buffer in launch.operands
        if isinstance(buffer, Buffer)
    }


def estimate(case, operation, shape, dtype, launches):
    total, sizes, signs, lines = 0, {}, [], []
    for launch in launches:
        variant, moved = launch.variant, bytes_moved(launch)
        code, tile = h100.compile_variant(variant), variant.constants[-1]
        loops = getattr(tile, "loops", False)
        turns = -(-launch.extent[0] // (tile.width * tile.chunks)) if loops else 1
        instructions = code.instructions + sum(code.loops) * (turns - 1)
        if loops and operation == "kl":  # Ordinary rows skip its longest loop, the careful form.
            instructions -= max(code.loops) * turns
        time = h100.microseconds(sum(moved.values()), instructions, variant.warps, launch.programs)
        total, signs = total + time, signs + code.warning_signs()
        sizes |= {key: max(size, sizes.get(key, 0)) for key, size in moved.items()}
        lines.append(
            f"{time:19.0f}  {variant.kernel.fn.__name__} {tuple(tile)}: "
            f"{launch.programs} programs, {variant.warps} warps, {instructions} instructions, "
            f"{code.registers} registers" + ", a loop counted once" * bool(code.loops and not loops)
        )
    floor = h100.microseconds(sum(n for (source, _), n in sizes.items() if source != SCRATCH))
    return Estimate(case.name, operation, shape, dtype, total, floor, signs, lines)


def estimates(names, shapes, dtypes):
    with stand_in():
        return [
            estimate(CASES[name], operation, shape, dtype, launches)
            for shape, dtype, name in itertools.product(shapes, dtypes, names)
            for operation, launches in recordings(CASES[name], shape, dtype)
        ]


def of_length(length):
    return Shape((ENTRIES // length, length))


def of_classes(classes):
    """A batch of segmentation maps."""
    return Shape((max(1, ENTRIES // (classes * 128 * 128)), classes, 128, 128), axis=1)


def add_arguments(parser):
    options.add_case_filter(parser)
    parser.set_defaults(case=list(LIMITS))
    parser.add_argument("--shape", nargs="+", default=[], help="as in the grid")
    parser.add_argument("--length", nargs="+", type=int, default=[], help="rows, of 2**26 entries")
    parser.add_argument("--classes", nargs="+", type=int, default=[], help="the same on axis 1")
    options.add_filter(parser, "--dtype", DTYPES, DTYPES[:2])
    parser.add_argument("--launches", action="store_true", help="a line for each launch too")


def run(arguments):
    """Print the table, and return whether a limit was missed."""
    if not (arguments.shape or arguments.length or arguments.classes):
        arguments.length, arguments.classes = LENGTHS, CLASSES
    shapes = [
        *map(Shape.parse, arguments.shape),
        *map(of_length, arguments.length),
        *map(of_classes, arguments.classes),
    ]
    chosen = [case for name, case in CASES.items() if options.matches(name, arguments.case)]
    found = estimates([case.name for case in chosen if not case.is_head], shapes, arguments.dtype)
    if not found:
        raise ValueError("no kernel passes these filters")
    print(f"ratio limit      µs  floor  {'case':22} {'operation':22} {'shape':18} dtype")
    for each in sorted(found, key=lambda each: (each.missed, each.ratio), reverse=True):
        print(each, *each.launches * arguments.launches, sep="\n")
    missed = sum(each.missed for each in found)
    print(f"\n{len(found)} estimates for an H100, none of them measured; {missed} missed.")
    return bool(missed)
