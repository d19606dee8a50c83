"""Time logitkit beside its peers and print Markdown tables. Memory is read from Linux's /proc.

The exit status is 1 if a call fails or answers disagree. A missed target is only reported.
"""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.harness import Device
from benchmarks.report import Report

DEFAULT_SUITES = ["numpy", "torch", "jax", "sampling", "linear", "dask"]
SUITES = [*DEFAULT_SUITES, "gpu"]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"{', '.join(SUITES)} (default: all but gpu)")
    parser.add_argument("--match", default="", metavar="TEXT", help="only cases with this text")
    parser.add_argument("--quick", action="store_true", help="tiny shapes: checks the code only")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write DIR/<suite>.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {SUITES}")
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.quick:
        Device.rounds = 1

    def shrink(length):
        return min(length, max(16, length // 32)) if arguments.quick else length

    cases = problems = 0
    for name in arguments.suites or DEFAULT_SUITES:
        suite = importlib.import_module(f"benchmarks.suites.{name}")
        report = Report(arguments.out and arguments.out / f"{name}.md")
        report.heading(name, arguments.quick)
        for table in suite.tables(shrink):
            report.table(table, arguments.match)
        cases += report.cases
        problems += report.problems
    if not cases:
        sys.exit(f"no case contains {arguments.match!r}")
    if problems:
        sys.exit(f"{problems} failed calls or disagreements, listed under their tables")


if __name__ == "__main__":
    main()
