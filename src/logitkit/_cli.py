"""The `logitkit` command."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from .validate import Report, compare
from .validate._compare import LIMITS
from .validate._install import check_install
from .validate._report import one_line

AGREE, DIFFER, COULD_NOT_COMPARE = range(3)
INTERRUPTED = 130

# NumPy's words for a file that it cannot map, and ours.
_CAUSES = {
    "EOF": "is empty or truncated",
    "greater than file size": "is truncated: it holds less data than its header declares",
    "magic string is not correct": "is not a .npy file; write one array with numpy.save",
    "Python objects": "holds pickled Python objects, which are never loaded",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with _Progress() as progress:
            report: Report = arguments.run(arguments, progress)
    except Exception as error:  # left uncaught, it would exit with 1, which means "differ"
        cause = error if isinstance(error, TypeError | ValueError) else one_line(error)
        print(f"logitkit: {cause}", file=sys.stderr)
        return COULD_NOT_COMPARE
    except KeyboardInterrupt:
        return INTERRUPTED
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return AGREE if report.ok else DIFFER


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="logitkit",
        description="Compare saved logits, or test this install.",
        epilog="Exit status: 0 agree, 1 differ, 2 could not compare.",
    )
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, summary: str, run: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=parser.epilog)
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        sub.set_defaults(run=run)
        return sub

    add = command("check", "audit logitkit on every backend and device found", _check).add_argument
    add("--backend", action="append", help="only this one, such as numpy or torch:cuda; repeatable")

    add = command("compare", "compare the logits in two .npy files", _compare).add_argument
    add("a", help="the reference logits")
    add("b", help="the logits under test")
    add("--axis", type=int, default=-1, help="the class axis (default: the last)")
    add(
        "--precision",
        choices=LIMITS,
        help="the dtype that the logits were computed in (default: the coarser of the files')",
    )
    add("--mean-tv", type=float, metavar="LIMIT", help="limit on the mean total variation")
    add("--max-tv", type=float, metavar="LIMIT", help="limit on any row's total variation")
    add("--max-centred", type=float, metavar="LIMIT", help="limit on any centred difference")
    return parser


def _check(arguments: argparse.Namespace, progress: "_Progress") -> Report:
    # JAX would otherwise take most of a GPU before PyTorch and CuPy have had their turn.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return check_install(arguments.backend, progress)


def _compare(arguments: argparse.Namespace, progress: "_Progress") -> Report:
    return compare(
        _map_file(arguments.a),
        _map_file(arguments.b),
        arguments.axis,
        arguments.precision,
        mean_tv=arguments.mean_tv,
        max_tv=arguments.max_tv,
        max_centred=arguments.max_centred,
        progress=progress,
    )


def _map_file(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy's header parser also lets its tokenizer's errors out
        message = str(error).partition("\n")[0]
        causes = (cause for words, cause in _CAUSES.items() if words in message)
        raise ValueError(f"{path} {next(causes, f'cannot be read: {message}')}") from error


class _Progress:
    """A percentage on stderr, once the work has proved long. A log gets a line a tenth."""

    DELAY_SECONDS = 2.0

    def __enter__(self) -> "_Progress":
        self.start, self.shown = time.monotonic(), -1
        self.terminal = sys.stderr.isatty()
        return self

    def __call__(self, share: float) -> None:
        percent = int(100 * share) if self.terminal else 10 * int(10 * share)
        if percent > self.shown and time.monotonic() - self.start >= self.DELAY_SECONDS:
            self.shown = percent
            end = "\r" if self.terminal else "\n"
            print(f"{percent}% done", end=end, file=sys.stderr, flush=True)

    def __exit__(self, *exception: object) -> None:
        if self.terminal and self.shown >= 0:
            print(" " * len("100% done"), end="\r", file=sys.stderr, flush=True)
