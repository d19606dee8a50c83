"""What every report can do, and the text helpers that they share."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class Report(ABC):
    """The result of a validation. It prints as a table and is true when it is `ok`."""

    @property
    @abstractmethod
    def ok(self) -> bool:
        """The verdict."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return `ok` and every field as plain data that is valid JSON.

        JSON has no NaN or infinity, so these become the strings "nan", "inf" and "-inf".
        """
        return plain({"ok": self.ok, **dataclasses.asdict(self)})

    def assert_ok(self) -> None:
        """Raise `AssertionError` with the table unless the report is `ok`."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.ok:
            raise AssertionError(str(self))


def plain(value: Any) -> Any:
    """Make nested data valid JSON."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows of cells in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def one_line(error: BaseException) -> str:
    """Name an exception with the first line of its message, skipping lines of = or -."""
    lines = (line.strip() for line in str(error).splitlines() if line.strip(" =-"))
    return f"{type(error).__name__}: {next(lines, '')}"
