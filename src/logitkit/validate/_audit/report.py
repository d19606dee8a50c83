"""The report that `audit` returns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._common.host import Floats
from .._common.report import Report, table
from .layouts import CONTIGUOUS

KINDS = ("wrong", "imprecise", "shared", "convention")
_FINDINGS_SHOWN = 4  # of each kind


@dataclass(frozen=True)
class Finding:
    """One input on which the function and the reference differ.

    Attributes:
        kind: "wrong" for a wrong value or an exception; "imprecise" for a value outside
            logitkit's accuracy bound that rounding in the textbook formula explains; "shared"
            for either, where the baseline has it too;
            "convention" where mathematics leaves the answer open.
        case: The name of the case.
        dtype: The dtype of the input.
        detail: What came back, and what was expected.
    """

    kind: Literal["wrong", "imprecise", "shared", "convention"]
    case: str
    dtype: str
    detail: str


@dataclass(frozen=True, repr=False)
class AuditReport(Report):
    """What `audit` found.

    Attributes:
        op: The operation.
        backend: The library and device that it ran on.
        strict: Whether imprecise values fail the verdict.
        worst_ulp: For each dtype, the largest error of a value in units in the last place,
            leaving out the cases that convention decides.
        findings: Wrong values first, then imprecise and shared ones, then conventions.
        smallest_failure: The finding with the smallest input among those that fail the verdict.
        smallest_input: That input, as a list of rows.
        smallest_labels: Its labels, for cross-entropy.
        smallest_layout: How it lay in memory, such as "contiguous" or "column-major".
        gradients: Whether gradients were audited as well as values.
        has_baseline: Whether a baseline was given.
    """

    op: str
    backend: str
    strict: bool
    worst_ulp: dict[str, float]
    findings: tuple[Finding, ...]
    smallest_failure: Finding | None = None
    smallest_input: list[list[float]] | None = None
    smallest_labels: list[int] | None = None
    smallest_layout: str | None = None
    gradients: bool = False
    has_baseline: bool = False

    @property
    def ok(self) -> bool:
        """Whether no value is wrong, nor imprecise if the audit is strict."""
        return self.smallest_failure is None

    def __str__(self) -> str:
        errors = ", ".join(f"{ulp:.3g} in {dtype}" for dtype, ulp in self.worst_ulp.items())
        scope = "values and gradients" if self.gradients else "values only"
        lines = [
            f"{'PASS' if self.ok else 'FAIL'}: {self.op} on {self.backend}, {scope}",
            f"worst error in ULP: {errors}",
        ]
        if failure := self.smallest_failure:
            shown = _show(np.array(self.smallest_input))
            if self.smallest_labels:
                shown += f" with labels {_show_row(np.array(self.smallest_labels))}"
            if self.smallest_layout != CONTIGUOUS:
                shown += f", laid out as {self.smallest_layout}"
            lines.append(f"smallest failing input: {failure.dtype} {shown}")
            lines.append(f"  {failure.detail}")
        rows = []
        for kind in KINDS:
            found = [[kind, f.case, f.dtype, f.detail] for f in self.findings if f.kind == kind]
            rows += found[:_FINDINGS_SHOWN]
            if len(found) > _FINDINGS_SHOWN:
                rows.append([kind, f"and {len(found) - _FINDINGS_SHOWN} more", "", ""])
        if rows:
            lines.append(table(rows))
        if failure and failure.kind == "imprecise":
            lines.append("No value is wrong outright: strict=False accepts these.")
        if failure and not self.has_baseline:
            lines.append("To accept the faults that another function shares, pass it as baseline.")
        return "\n".join(lines)


def _show_row(values: Floats) -> str:
    cells = [f"{value:.8g}" for value in values[:4]]
    return f"[{', '.join(cells)}{f', ... {len(values):,} in all' if len(values) > 4 else ''}]"


def _show(logits: Floats) -> str:
    more = f", ... {len(logits):,} rows" if len(logits) > 2 else ""
    return f"[{', '.join(map(_show_row, logits[:2]))}{more}]"
