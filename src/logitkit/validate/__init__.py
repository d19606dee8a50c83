"""Find out whether a port, an array API function or a kernel is right."""

from ._across import BackendsReport, Run, across_backends
from ._audit import AuditReport, Finding, audit
from ._compare import compare
from ._comparison import Comparison, RowDifference
from ._report import Report

__all__ = [
    "AuditReport",
    "BackendsReport",
    "Comparison",
    "Finding",
    "Report",
    "RowDifference",
    "Run",
    "across_backends",
    "audit",
    "compare",
]
