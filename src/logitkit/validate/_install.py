"""Audit logitkit itself on every backend, device and code path: `logitkit check`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import logitkit as lk

from ._audit import OPS, AuditReport, audit
from ._backends import Backend, find_backends
from ._host import FORMATS
from ._report import Report, one_line, table

_GPU_KERNELS_SETTING = "LOGITKIT_TRITON"


@dataclass(frozen=True)
class PathResult:
    backend: str
    path: str
    in_use: bool
    dtypes: list[str]
    audits: list[AuditReport]

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.audits) and not self.broken_conventions

    @property
    def broken_conventions(self) -> list[str]:
        """The audit's conventions are logitkit's own, so here they bind."""
        return [
            f"{report.op} in {finding.dtype}, {finding.case}: {finding.detail}"
            for report in self.audits
            for finding in report.findings
            if finding.kind == "convention"
            # Reductions of half precision are meant to return float32.
            and not (finding.detail == "returns float32" and finding.dtype.endswith("16"))
        ]


@dataclass(frozen=True, repr=False)
class InstallReport(Report):
    paths: list[PathResult]
    raised: dict[str, str]
    not_run: dict[str, str]

    @property
    def ok(self) -> bool:
        return bool(self.paths) and not self.raised and all(path.ok for path in self.paths)

    def __str__(self) -> str:
        rows = [["backend", "code path", "in use", "dtypes", "worst ULP", "result"]]
        details = []
        for path in self.paths:
            ulp = max(max(report.worst_ulp.values()) for report in path.audits)
            dtypes = " ".join(name.replace("float", "f") for name in path.dtypes)
            in_use, result = "yes" if path.in_use else "no", "ok" if path.ok else "FAIL"
            rows.append([path.backend, path.path, in_use, dtypes, f"{ulp:.3g}", result])
            if not path.ok:
                details.append(f"\n{path.backend}, {path.path}:")
                details += [str(report) for report in path.audits if not report.ok]
                details += path.broken_conventions
        lines = [f"{'PASS' if self.ok else 'FAIL'}: {', '.join(OPS)}", table(rows)]
        lines += [f"FAIL: {name} raised {error}" for name, error in self.raised.items()]
        lines += [f"not run: {name} ({reason})" for name, reason in self.not_run.items()]
        return "\n".join(lines + details)


def check_install(names: Iterable[str] | None, progress: Callable[[float], None]) -> InstallReport:
    backends, not_run = find_backends(names)
    if not backends:
        reasons = ", ".join(f"{name} ({reason})" for name, reason in not_run.items())
        raise ValueError(f"no backend can run: {reasons}")
    paths: list[PathResult] = []
    raised = {}
    for done, backend in enumerate(backends):
        try:
            for share, path in _check_backend(backend):
                paths.append(path)
                progress((done + share) / len(backends))
        except Exception as error:  # a device that is listed may still refuse an array
            raised[backend.name] = one_line(error)
        progress((done + 1) / len(backends))
    return InstallReport(paths, raised, not_run)


def _check_backend(backend: Backend) -> Iterator[tuple[float, PathResult]]:
    """Audit the default path, then each that a setting selects. Yield the share done and each."""
    settings: list[Callable[[], Any]] = [contextlib.nullcontext, lk.portable]
    if ":cuda" in backend.name:
        settings.append(_gpu_kernels)
    functions = {op: getattr(lk, op) for op in OPS}
    functions["cross_entropy"] = functools.partial(lk.cross_entropy, reduction="none")
    audited = set()
    for done, setting in enumerate(settings, start=1):
        with setting():
            served: dict[str, list[str]] = {}
            for dtype in filter(backend.supports, FORMATS):
                with backend.scope([dtype]):
                    path = lk.code_path(backend.asarray(np.zeros((2, 3)), dtype))
                if (path, dtype) not in audited:
                    audited.add((path, dtype))
                    served.setdefault(path, []).append(dtype)
            for path, dtypes in served.items():
                audits = [audit(functions[op], op, backend.name, dtypes=dtypes) for op in OPS]
                result = PathResult(backend.name, path, setting is settings[0], dtypes, audits)
                yield done / len(settings), result


@contextlib.contextmanager
def _gpu_kernels() -> Iterator[None]:
    before = os.environ.get(_GPU_KERNELS_SETTING)
    os.environ[_GPU_KERNELS_SETTING] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_GPU_KERNELS_SETTING]
        else:
            os.environ[_GPU_KERNELS_SETTING] = before
