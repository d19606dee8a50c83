"""The benchmark leaves out no function or option, and its plain code computes what ours does."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import logitkit as lk

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.cases import CASES  # noqa: E402
from benchmarks.cells import Cell  # noqa: E402
from benchmarks.harness import OURS, PLAIN, Measurements, answered  # noqa: E402
from benchmarks.shapes import Shape  # noqa: E402

NOT_TIMED = {"code_path", "portable"}
FUNCTIONS = [n for n in lk.__all__ if inspect.isfunction(getattr(lk, n)) and n not in NOT_TIMED]
CELLS = [
    Cell(case, interface, Shape.parse(shape), gradient=gradient)
    for interface in ("numpy", "torch")
    for shape in ("tiny", "6x12x5@1")
    for case in CASES.values()
    for gradient in [interface == "torch" and case.differentiable_results > 0]
]


def problems(cell, plain):
    found = Measurements()
    answered({OURS: cell.ours, PLAIN: plain}, cell.check(), cell.framework, found)
    return found.problems


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_and_option_has_a_case(name):
    cases = [case for case in CASES.values() if case.function == name]
    assert cases
    given = {option for case in cases for option in case.options}
    given |= {"axis"} if cases[0].takes_axis else set()  # The shapes vary it.
    parameters = inspect.signature(getattr(lk, name)).parameters.values()
    assert {p.name for p in parameters if p.default is not p.empty} <= given


@pytest.mark.parametrize(
    "cell", [cell for cell in CELLS if cell.exists], ids=lambda c: "-".join(c.labels.values())
)
def test_the_plain_code_agrees(cell):
    assert problems(cell, cell.plain) == []


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("softmax:temperature", lambda x, temperature: lk.softmax(x)),
        ("entropy", lambda x: lk.entropy(x) * np.nan),
        ("filter_logits:top_p", lambda x, temperature, top_p: x / temperature),
        ("sample:top_k", lambda x, top_k, seed: x.argmin(-1)),
    ],
)
def test_a_wrong_answer_is_reported(name, wrong):
    cell = Cell(CASES[name], "numpy", Shape.parse("tiny"))
    assert problems(cell, lambda: cell.bind(wrong))


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_a_numpy_run_writes_its_tables_and_imports_no_other_framework(tmp_path):
    options = "grid --case softmax --interface numpy --shape tiny --dtype float32 --budget 0.01"
    command = [sys.executable, "-m", "benchmarks", *options.split(), "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    summary = (tmp_path / "grid.md").read_text("utf-8")
    assert "| softmax | numpy | 64x10 | float32 |" in summary
    assert "torch" not in summary  # It names the version of each library that was imported.
    assert "jax" not in summary
