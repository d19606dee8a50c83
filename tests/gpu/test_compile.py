"""Every kernel compiles for Ampere and Hopper. This needs Triton, but no GPU."""

import pytest
import torch
from triton.backends.compiler import GPUTarget

from logitkit._kernels.triton import cut, draw, normalise, plan, score
from logitkit._kernels.triton.launcher import TritonLauncher
from logitkit._kernels.triton.torch_memory import MEMORY
from logitkit._types import Limits, Stream, Words

cards = pytest.mark.parametrize("card", [80, 90], ids="sm_{}".format)


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


class Compiler(TritonLauncher):
    """Builds the kernels that a launcher would start."""

    def __init__(self, card):
        self.memory, self.target, self.built = MEMORY, GPUTarget("cuda", card, 32), {}

    def launch(self, kernel, tiling, axis, *operands, flags=()):
        found = plan.make_plan(tiling, axis, plan.describe(MEMORY, operands)[1], flags)
        compiled = plan.build(kernel, found.slots, found.constants, tiling.warps, self.target)
        assert compiled.asm["cubin"]
        self.built[kernel] = compiled.asm["ptx"]


def kernels_of(*modules):
    return {
        kernel
        for module in modules
        for kernel in vars(module).values()
        if getattr(kernel, "arg_names", [None])[0] == "extent"
        and kernel.fn.__module__ == module.__name__
    }


@cards
def test_long_rows_with_every_option(card):
    compiler, x = Compiler(card), blank(3, 5, 50_257, dtype=torch.float16)
    each, stats, integers = blank(3, 5, 1), blank(3, 5, 3), blank(3, 5, 1, dtype=torch.int32)
    rows = x, 2, each, blank(3, 1, 50_257, dtype=torch.bool)
    compiler.normalise(*rows, True, stats, x)
    compiler.normalise_gradient(*rows, True, stats, x, x)
    compiler.score(*rows, integers, -1, stats, each, each, each)
    compiler.score_gradient(*rows, integers, -1, stats, each, each, each, 1.0, x)
    stream = Stream(Words(integers, integers), Words(0, 0), True)
    compiler.draw(*rows, Limits(integers, 0.9, each), stream, blank(3, 5, 2, dtype=torch.int64))
    assert set(compiler.built) == kernels_of(cut, draw, normalise, score) - {score.total_loss}


@cards
def test_short_rows_on_a_leading_axis(card):
    compiler, x = Compiler(card), blank(7, 10, 1000)
    rows, stats = (x, 1, 0.5, None), blank(7, 3, 1000)
    compiler.normalise(*rows, False, stats, x)
    compiler.normalise_gradient(*rows, False, stats, x, x)
    compiler.label_loss(x, 1, blank(7, 1000, dtype=torch.int64), -100, True, stats, blank())
    stream = Stream(Words(1, 0), Words(0, 0), False)
    compiler.draw(*rows, None, stream, blank(7, 1000, 1, dtype=torch.int64))
    assert {score.total_loss, draw.draw} <= set(compiler.built)


@cards
def test_aligned_rows_move_sixteen_bytes_at_a_time(card):
    compiler, x = Compiler(card), blank(2**20, 4096, dtype=torch.bfloat16)
    compiler.normalise(x, 1, None, None, False, None, x)
    ptx = compiler.built[normalise.normalise]
    assert ptx.count("ld.global") == ptx.count("ld.global.v4") > 0
    assert ptx.count("st.global") == ptx.count("st.global.v4") > 0
