"""Find out whether a port, an array API function or a kernel is right, and a model calibrated."""

from ._across import BackendsReport, Run, across_backends
from ._audit import audit
from ._audit.report import AuditReport, Finding
from ._calibration import Bin, Calibration, calibration
from ._common.report import Report
from ._compare import compare
from ._compare.report import Comparison, RowDifference

__all__ = [
    "AuditReport",
    "BackendsReport",
    "Bin",
    "Calibration",
    "Comparison",
    "Finding",
    "Report",
    "RowDifference",
    "Run",
    "across_backends",
    "audit",
    "calibration",
    "compare",
]
