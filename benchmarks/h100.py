"""A model of a row kernel's time on an H100, from its machine code. It needs no card.

A launch takes the longest of three times: to move its bytes, to issue its instructions, and to
start its programs. The constants were fitted to 1,287 launches of release 0.2.0's kernels on an
H100 80 GB, each on 2**26 entries and compiled by Triton 3.6. The model is within a third of the
measured time for 94% of those that show no warning sign, and 61 of the 69 that took twice their
estimate show one. It knows nothing of latency, of caches, or of the host's time.
"""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from logitkit._kernels.triton import compiler

TARGET = GPUTarget("cuda", 90, 32)
BYTES_PER_US = 2.95e6  # Measured on a copy.
US_PER_WARP_INSTRUCTION = 1.3e-6
US_PER_PROGRAM = 0.61e-3

# The warning signs, beside a spill. That much shared memory means that a tile passes through it.
MOST_REGISTERS = 128
MOST_SHARED_BYTES = 2047

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")


class Code(NamedTuple):
    """What the compiler says of a kernel, for each thread."""

    instructions: int
    loops: list[int]
    registers: int
    spilled_bytes: int
    shared_bytes: int

    def warning_signs(self):
        signs = {
            f"spills {self.spilled_bytes} B": self.spilled_bytes,
            f"{self.registers} registers": self.registers > MOST_REGISTERS,
            f"{self.shared_bytes} B shared": self.shared_bytes > MOST_SHARED_BYTES,
        }
        return [sign for sign, shown in signs.items() if shown]


def microseconds(size, instructions=0, warps=0, programs=0):
    """With only `size`, in bytes, this is the floor."""
    return max(
        size / BYTES_PER_US,
        instructions * warps * programs * US_PER_WARP_INSTRUCTION,
        programs * US_PER_PROGRAM,
    )


def count_instructions(listing):
    """All but the NOPs of a SASS listing, and how many each backward branch repeats."""
    code = {int(at, 16): text for at, text in _INSTRUCTION.findall(listing) if text != "NOP"}
    targets = {at: _BRANCH.search(text) for at, text in code.items()}
    loops = [(int(to[1], 16), at) for at, to in targets.items() if to and int(to[1], 16) < at]
    return len(code), [sum(start <= at <= end for at in code) for start, end in loops]


@functools.cache
def compile_variant(variant):
    compiled = compiler.build(variant, TARGET)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        listing = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    return Code(*count_instructions(listing), registers, stack, compiled.metadata.shared)
