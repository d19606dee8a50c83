"""The `logitkit` command."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, TextIO

from logitkit import __version__

from ..validate import Comparison, Report, compare
from ..validate._check import check_install
from ..validate._common.host import FORMATS
from ..validate._common.report import one_line
from .files import load
from .progress import Progress

AGREE, DIFFER, COULD_NOT_COMPARE = range(3)
INTERRUPTED = 130

_PROBABILITIES: dict[str, Any] = {"both": True, "a": "a", "b": "b", "neither": False}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    arguments = _parser("--json" in (sys.argv if argv is None else argv)).parse_args(argv)
    try:
        with Progress() as progress:
            report: Report = arguments.run(arguments, progress)
        text = json.dumps(report.to_dict(), indent=2) if arguments.json else str(report)
        _write(text, sys.stdout)
    except Exception as error:  # left uncaught, it would exit with 1, which means "differ"
        cause = str(error) if isinstance(error, TypeError | ValueError) else one_line(error)
        if arguments.json:
            _write_error_as_json(cause)
        return _give_up(cause)
    except KeyboardInterrupt:
        return INTERRUPTED
    if isinstance(report, Comparison) and report.unproven and not report.differs:
        return _give_up(report.unproven)
    return AGREE if report.ok else DIFFER


def _give_up(cause: str) -> int:
    with contextlib.suppress(OSError):
        _write(f"logitkit: {cause}", sys.stderr)
    return COULD_NOT_COMPARE


def _write_error_as_json(cause: str) -> None:
    with contextlib.suppress(OSError):
        _write(json.dumps({"ok": False, "error": cause}, indent=2), sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python would flush the stream again as it exits, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _parser(as_json: bool) -> argparse.ArgumentParser:
    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            if as_json:
                _write_error_as_json(message)
            super().error(message)

    parser = Parser(
        prog="logitkit",
        description="Compare saved logits, or test this install.",
        epilog="Exit status: 0 agree, 1 differ, 2 could not compare.",
    )
    parser.add_argument("--version", action="version", version=f"logitkit {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, summary: str, run: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=parser.epilog)
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        sub.set_defaults(run=run)
        return sub

    add = command("check", "audit logitkit on every backend and device found", _check).add_argument
    add("--backend", action="append", help="only this one, such as numpy or torch:cuda; repeatable")
    add("--full", action="store_true", help="every dtype and shape on a GPU and in JAX: minutes")

    add = command("compare", "compare the logits in two files", _compare).add_argument
    add("a", help="the reference logits: .npy, .npz or .safetensors; FILE:KEY picks one of several")
    add("b", help="the logits under test")
    add("--baseline", metavar="FILE", help="logits of a run that is right, to measure the rounding")
    add("--entrywise", action="store_true", help="for a sigmoid or regression head")
    add("--axis", type=int, default=-1, help="the class axis (default: the last)")
    add(
        "--precision",
        choices=FORMATS,
        help="the dtype that the logits were computed in (default: each file's own)",
    )
    add("--mask", metavar="FILE", help="one value a row: True or 1 at the positions to compare")
    add(
        "--classes",
        type=int,
        metavar="N",
        help="compare the first N classes of a padded vocabulary",
    )
    add(
        "--probabilities",
        nargs="?",
        const="both",
        choices=_PROBABILITIES,
        help="which files hold probabilities, not logits (alone: both)",
    )
    for option, measure in (
        ("--mean-tv", "the mean total variation"),
        ("--max-tv", "any row's total variation"),
        ("--rms-centred", "the root mean square of the centred differences"),
        ("--max-centred", "any centred difference"),
        ("--max-kl", "the mean KL, in nats; it lifts the default limits"),
    ):
        add(option, type=float, metavar="LIMIT", help=f"limit on {measure}")
    add(
        "--min-top1",
        type=float,
        metavar="SHARE",
        help="least share of rows whose top class agrees; it lifts the default limits",
    )
    return parser


def _check(arguments: argparse.Namespace, progress: Progress) -> Report:
    # JAX would otherwise take most of a GPU before PyTorch and CuPy have had their turn.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return check_install(arguments.backend, arguments.full, progress)


def _compare(arguments: argparse.Namespace, progress: Progress) -> Report:
    return compare(
        load(arguments.a),
        load(arguments.b),
        arguments.axis,
        arguments.precision,
        baseline=None if arguments.baseline is None else load(arguments.baseline),
        entrywise=arguments.entrywise,
        mask=None if arguments.mask is None else load(arguments.mask),
        classes=arguments.classes,
        probabilities=_PROBABILITIES.get(arguments.probabilities),
        mean_tv=arguments.mean_tv,
        max_tv=arguments.max_tv,
        rms_centred=arguments.rms_centred,
        max_centred=arguments.max_centred,
        max_kl=arguments.max_kl,
        min_top1=arguments.min_top1,
        progress=progress,
    )
