"""Time logitkit beside the code that it replaces. Memory is read from Linux's /proc.

The exit status is 1 if a call fails or answers disagree.
"""

import argparse
import contextlib
import importlib
import os
import sys
import time
from pathlib import Path

from benchmarks.report import Report

SUITES = ["grid", "heads", "fine_tuning", "generation", "dask", "estimate"]
# glibc otherwise maps fresh pages for each array above 32 MB. It reads these only at startup.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def parse_arguments():
    chooser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    chooser.add_argument("suite", choices=SUITES, help="each has its own --help")
    name = chooser.parse_args(sys.argv[1:2]).suite
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    parser = argparse.ArgumentParser(prog=f"{chooser.prog} {name}", description=suite.__doc__)
    suite.add_arguments(parser)
    if name == "estimate":  # It times nothing, so the other options and the report do not apply.
        try:
            sys.exit(suite.run(parser.parse_args(sys.argv[2:])))
        except ValueError as error:
            parser.error(str(error))
    parser.add_argument("--reuse-memory", action="store_true", help="keep freed memory mapped")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no cell later")
    parser.add_argument("--list", action="store_true", help="name the cells and run none")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="write Markdown and JSON, adding to earlier runs"
    )
    arguments = parser.parse_args(sys.argv[2:])
    try:
        jobs = list(suite.jobs(arguments))
    except ValueError as error:
        parser.error(str(error))
    if not jobs:
        parser.error("no cell passes these filters")
    modes = [mode for mode in ("portable", "reuse_memory") if getattr(arguments, mode, False)]
    return "-".join([name, *modes]), suite.METHOD, jobs, arguments


def main():
    name, method, jobs, arguments = parse_arguments()
    if arguments.list:
        print(*(", ".join(labels.values()) for labels, _ in jobs), f"{len(jobs)} cells", sep="\n")
        return
    if arguments.reuse_memory and not REUSE_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | REUSE_MEMORY)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    report, start = Report(arguments.out and arguments.out / name), time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):  # What has finished still gets its summary.
        for labels, measure in jobs:
            if time.monotonic() - start < 60 * arguments.minutes:
                report.add(labels, measure())
    if report.records:
        report.finish(f"**{name}.** {method}")
    failed = sum(bool(record["problems"]) for record in report.records)
    seconds = time.monotonic() - start
    print(f"\n{len(report.records)} of {len(jobs)} cells ran in {seconds:.0f} s; {failed} failed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
