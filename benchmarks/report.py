"""Tables of cases, printed as Markdown one row at a time."""

import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import logitkit as lk
from benchmarks.harness import OURS, Measurements, describe

LIBRARIES = "logitkit numpy scipy torch jax optax onnxruntime transformers dask cupy triton"
LEGEND = (
    'Times are medians of interleaved rounds. "vs" is the peer\'s time over ours, so above 1x is '
    "faster. Peak memory is beyond the inputs; scratch is also beyond the outputs, and its share "
    "is of the logits' size. The floor is one read of the logits, with one write to a new array "
    "where the result is as large."
)


@dataclass
class Row:
    """The targets of one of our contenders."""

    targets: Sequence = ()
    stretch_targets: Sequence = ()
    ours: str = OURS


@dataclass
class Case:
    name: str
    measure: Callable[[], Measurements]
    rows: Sequence[Row]


@dataclass
class Table:
    title: str
    method: str
    columns: dict
    cases: Sequence[Case]


class Report:
    def __init__(self, path):
        self.path = path
        self.cases = self.problems = 0
        if path:
            path.write_text("")

    def write(self, text):
        print(text, flush=True)
        if self.path:
            with self.path.open("a", encoding="utf-8") as file:
                print(text, file=file)

    def heading(self, suite, quick):
        self.write(f"## Suite: {suite}\n\n{_machine()}\n\n{LEGEND}\n")
        if quick:
            self.write("**Quick run: the shapes are shrunk, so the figures mean nothing.**\n")

    def table(self, table, match):
        cases = [case for case in table.cases if match in f"{table.title}: {case.name}"]
        if not cases:
            return
        rows = [row for case in cases for row in case.rows]
        verdicts = {"Target": "targets", "Stretch target": "stretch_targets"}
        verdicts = {k: v for k, v in verdicts.items() if any(getattr(row, v) for row in rows)}
        self.write(f"### {table.title}\n\n{table.method}\n")
        self._cells(["Work", *table.columns, *verdicts])
        self._cells(["---", *["--:"] * len(table.columns), *["---"] * len(verdicts)])
        problems = []
        for case in cases:
            try:
                found = case.measure()
            except Exception as error:
                found = Measurements(problems=[describe(error)])
            problems += [f"- {case.name}: {problem}" for problem in found.problems]
            for row in case.rows:
                name = case.name if row.ours == OURS else f"{case.name}, {row.ours}"
                self._cells(
                    [name + " **(see below)**" * bool(found.problems)]
                    + [_cell(column, found, row.ours) for column in table.columns.values()]
                    + [_verdicts(getattr(row, v), found, row.ours) for v in verdicts.values()]
                )
        self.write("\n".join(["", *problems, ""]) if problems else "")
        self.cases += len(cases)
        self.problems += len(problems)

    def _cells(self, cells):
        self.write(f"| {' | '.join(cells)} |")


def _cell(column, found, ours):
    try:
        return column(found, ours)
    except KeyError:  # That contender is not in this case, or it failed.
        return "-"


def _verdicts(targets, found, ours):
    words = {True: "met", False: "**missed**", "-": "not measured"}
    return "; ".join(f"{t.text}: {words[_cell(t.is_met, found, ours)]}" for t in targets)


def _machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    loaded = [name for name in LIBRARIES.split() if hasattr(sys.modules.get(name), "__version__")]
    versions = ", ".join(f"{name} {sys.modules[name].__version__}" for name in loaded)
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB, {platform.system()}; NumPy arrays run on "
        f"`{lk.code_path(np.zeros((2, 2), np.float32))}`. "
        f"Python {platform.python_version()}, {versions}."
    )
