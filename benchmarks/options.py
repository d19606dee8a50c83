"""Command-line options that the suites share."""

from fnmatch import fnmatchcase


def add_filter(parser, name, choices, default=None):
    """An option that takes several of `choices`, and by default all."""
    parser.add_argument(name, nargs="+", choices=list(choices), default=default or list(choices))


def add_case_filter(parser):
    parser.add_argument(
        "--case",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="names or patterns: softmax is the bare call, and 'softmax*' adds its options",
    )


def add_budget(parser, default):
    parser.add_argument(
        "--budget",
        type=float,
        default=default,
        metavar="SECONDS",
        help=f"time spent timing a cell of quick calls (default: {default})",
    )


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)
