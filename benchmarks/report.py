"""Markdown: a row as each cell finishes, and then a summary. JSON keeps the figures."""

import json
import os
import platform
import re
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import logitkit as lk
from benchmarks.harness import OURS, PLAIN

LIBRARIES = "logitkit numpy scipy sklearn torch jax optax onnxruntime transformers dask cupy triton"
COLUMNS = ["Time", "Plain", "Speed-up", "Memory", "Plain's", "Speed-up over others"]
WORST = 15
NOISE = 2**21  # Resident memory moves by a huge page.


class Report:
    """With a path, it also keeps `path.json` and `path.md`, and adds to the cells already there."""

    def __init__(self, path):
        self.path, self.records, self.earlier = path, [], []
        if path and path.with_suffix(".json").exists():
            self.earlier = json.loads(path.with_suffix(".json").read_text("utf-8"))["cells"]

    def add(self, labels, found):
        record = {"labels": labels, **asdict(found)}
        if not self.records:
            print(_table([*labels, *COLUMNS], []))
        self.records.append(record)
        print(_line(_cells(record)), *record["problems"], flush=True)
        if self.path:  # After each cell, so that a run that is killed loses nothing.
            dump = {"machine": _machine(), "cells": self.merged()}
            self.path.with_suffix(".json").write_text(json.dumps(dump), "utf-8")

    def merged(self):
        return list({str(r["labels"]): r for r in self.earlier + self.records}.values())

    def finish(self, method):
        heading = f"{_machine()}\n\n{' '.join(method.split())}"
        print("", heading, *_summary(self.records), sep="\n\n")
        if self.path:
            records = self.merged()
            everything = "### Every cell, worst first", _rows(sorted(records, key=_rank))
            text = "\n\n".join([heading, *_summary(records), *everything])
            self.path.with_suffix(".md").write_text(text + "\n", "utf-8")


def speedup(record, peer=PLAIN):
    seconds = record["seconds"]
    return seconds[peer] / seconds[OURS] if OURS in seconds and peer in seconds else None


def _rank(record):
    return speedup(record) or 0


def _summary(records):
    timed = sorted((r for r in records if speedup(r) and not r["problems"]), key=_rank)
    if timed:
        yield (
            f"Over {len(timed)} cells, the geometric mean of the speed-ups is "
            f"{_figure(geometric_mean(map(speedup, timed)))}x, and "
            f"{sum(speedup(r) < 1 for r in timed)} are slower than the plain code."
        )
    for label in ("Case", "Shape"):
        if len(timed) > WORST and "Interface" in timed[0]["labels"]:
            yield f"### By {label.lower()}: geometric mean (and worst cell)"
            yield _pivot([r for r in records if speedup(r) and not r["problems"]], label)
    if timed:
        yield from ("### The slowest cells", _rows(timed[:WORST]))
    excess = [(r["memory"].get(OURS, 0) - r["memory"].get(PLAIN, np.inf), r) for r in records]
    if heavy := [r for more, r in sorted(excess, key=lambda pair: -pair[0]) if more > NOISE]:
        yield f"### More memory than the plain code: {len(heavy)} cells, the largest first"
        yield _rows(heavy[:WORST])
    if failed := [r for r in records if r["problems"]]:
        yield f"### Failed: {len(failed)} cells"
        yield "\n".join(f"- {', '.join(r['labels'].values())}: {r['problems'][0]}" for r in failed)


def _pivot(records, label):
    groups = defaultdict(lambda: defaultdict(list))
    for record in records:
        for row in (record["labels"][label], "**All**"):
            groups[row][record["labels"]["Interface"]].append(speedup(record))
    groups["**All**"] = groups.pop("**All**")
    interfaces = list(groups["**All**"])

    def cell(values):
        worst = f" ({min(values):.2g})" if len(values) > 1 and min(values) < 10 else ""
        return f"{_figure(geometric_mean(values), 2)}x{worst}" if values else "-"

    rows = [[name, *(cell(group[i]) for i in interfaces)] for name, group in groups.items()]
    return _table([label, *interfaces], rows)


def _cells(record):
    seconds, memory = record["seconds"], record["memory"]
    others = [name for name in seconds if name not in (OURS, PLAIN) and speedup(record, name)]
    return [
        *record["labels"].values(),
        *(_duration(seconds[name]) if name in seconds else "-" for name in (OURS, PLAIN)),
        _times(speedup(record)) + " **failed**" * bool(record["problems"]),
        *(_megabytes(memory[name]) if name in memory else "-" for name in (OURS, PLAIN)),
        ", ".join(f"{name} {_times(speedup(record, name))}" for name in others),
    ]


def _rows(records):
    return _table([*records[0]["labels"], *COLUMNS], map(_cells, records))


def _table(header, rows):
    return "\n".join(map(_line, [header, ["---"] * len(header), *rows]))


def _line(cells):
    return f"| {' | '.join(cells)} |"


def _figure(value, digits=3):
    """So many significant digits, without an exponent."""
    return f"{float(f'{value:.{digits}g}'):,g}"


def _times(ratio):
    return f"{_figure(ratio)}x" if ratio else "-"


def _duration(seconds):
    for unit, size in [("s", 1), ("ms", 1e-3)]:
        if seconds >= size:
            return f"{_figure(seconds / size)} {unit}"
    return f"{_figure(seconds * 1e6)} µs"


def _megabytes(count):
    return f"{_figure(round(count / 1e6, 1))} MB"


def _machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    loaded = [name for name in LIBRARIES.split() if hasattr(sys.modules.get(name), "__version__")]
    versions = ", ".join(f"{name} {sys.modules[name].__version__}" for name in loaded)
    torch = sys.modules.get("torch")
    card = f"{torch.cuda.get_device_name()}, " if torch and torch.cuda.is_initialized() else ""
    return (
        f"{card}{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB, {platform.system()}; NumPy arrays run on "
        f"`{lk.code_path(np.zeros((2, 2), np.float32))}`. "
        f"Python {platform.python_version()}, {versions}."
    )
