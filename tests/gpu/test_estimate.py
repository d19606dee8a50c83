"""The cliffs that an H100 showed stay closed, as far as the machine code can tell."""

import launches  # noqa: F401 (it puts the benchmarks on the path)
import pytest

from benchmarks import h100
from benchmarks.suites import estimate
from benchmarks.suites.estimate import of_classes, of_length
from logitkit._kernels.triton import tiling

CLIFFS = [
    ("softmax", of_length(512)),
    ("softmax", of_length(50_257)),
    ("softmax", of_classes(2)),
    ("cross_entropy", of_length(49)),
    ("entropy", of_length(1001)),
    ("kl_divergence", of_length(10)),
    ("binary_cross_entropy", of_length(8192)),
]


@pytest.mark.parametrize(("name", "shape"), CLIFFS, ids=str)
def test_no_cliff(name, shape):
    found = estimate.estimates([name], [shape], ["bfloat16"])
    assert len(found) == 2
    assert [str(each) for each in found if each.missed] == []


def test_a_cliff_is_seen(monkeypatch):
    """Every thread of a warp repeats the per-row steps of a short row."""
    monkeypatch.setattr(tiling, "SOFTMAX", tiling.SOFTMAX._replace(slack=100))
    forward, _ = estimate.estimates(["softmax"], [of_length(8)], ["bfloat16"])
    assert forward.missed


def test_a_loop_is_told_from_the_end_of_the_code():
    listing = """
        /*0000*/  MOV R1, R2 ;
        /*0010*/  @P0 BRA 0x50 ;
        /*0020*/  FADD R1, R1, R2 ;
        /*0030*/  NOP;
        /*0040*/  @!P0 BRA 0x20 ;
        /*0050*/  EXIT ;
        /*0060*/  BRA 0x60;
    """
    assert h100.count_instructions(listing) == (6, [2])
