"""Audit logitkit itself on every backend, device and code path: `logitkit check`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitkit import code_path, cross_entropy, log_softmax, logsumexp, portable, softmax

from .._kernels.cpu import explain_missing
from ._audit import OPS, audit
from ._audit.report import AuditReport
from ._common.adapters import Adapter, find_backends
from ._common.host import FORMATS
from ._common.report import Report, one_line, table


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
        """An audit forgives other conventions than logitkit's, but logitkit must follow them."""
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
    cpu_kernels: bool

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
        if not self.cpu_kernels:
            lines.append(f"{explain_missing()}.")
        return "\n".join(lines + details)


def check_install(
    names: Iterable[str] | None, full: bool, progress: Callable[[float], None]
) -> InstallReport:
    backends, not_run = find_backends(names)
    paths: list[PathResult] = []
    raised = {}
    for done, backend in enumerate(backends):
        try:
            if cause := _refusal(backend):
                not_run[backend.name] = cause
                continue
            for share, path in _check_backend(backend, full):
                paths.append(path)
                progress((done + share) / len(backends))
        except Exception as error:  # a device that is listed may still refuse an array
            raised[backend.name] = one_line(error)
        progress((done + 1) / len(backends))
    if not paths and not raised:
        reasons = ", ".join(f"{name} ({reason})" for name, reason in not_run.items())
        raise ValueError(f"no backend can run: {reasons}")
    cpu_kernels = code_path(np.zeros((2, 3), np.float32)) != "definitions"
    return InstallReport(paths, raised, not_run, cpu_kernels)


def _refusal(backend: Adapter) -> str:
    """Return logitkit's reason for refusing a library that is too old, or ""."""
    try:
        _path(backend, "float32")
    except ImportError as error:
        return " ".join(str(error).split())
    return ""


def _path(backend: Adapter, dtype: str) -> str:
    with backend.scope([dtype]):
        return code_path(backend.asarray(np.zeros((2, 3)), dtype))


def _check_backend(backend: Adapter, full: bool) -> Iterator[tuple[float, PathResult]]:
    """Audit the default path, then the definitions. Yield the share done and each result."""
    # Compiling takes nearly all of the time on a GPU and in JAX, so by default those do less.
    quick = not full and (backend.compiles_each_shape or _path(backend, "float32") == "triton")
    settings: list[Callable[[], Any]] = [contextlib.nullcontext, portable]
    audited = set()
    for done, setting in enumerate(settings, start=1):
        in_use = setting is settings[0]
        left_out = (["float64"] if in_use else set(FORMATS) - {"float32"}) if quick else []
        with setting():
            served: dict[str, list[str]] = {}
            for dtype in FORMATS:
                if backend.supports(dtype) and dtype not in left_out:
                    path = _path(backend, dtype)
                    if (path, dtype) not in audited:
                        audited.add((path, dtype))
                        served.setdefault(path, []).append(dtype)
            for path, dtypes in served.items():
                audits = _audit_path(backend, path, in_use, dtypes, quick)
                yield done / len(settings), PathResult(backend.name, path, in_use, dtypes, audits)


def _audit_path(
    backend: Adapter, path: str, in_use: bool, dtypes: list[str], quick: bool
) -> list[AuditReport]:
    losses = functools.partial(cross_entropy, reduction="none")
    functions: list[Any] = [softmax, log_softmax, logsumexp, losses]
    reports = []
    for dtype in dtypes:
        thorough = in_use and dtype == "float32"
        gradients = backend.differentiates and (thorough or not quick)
        # Only hand-written kernels have tiles and strides to get wrong.
        sweeps: list[Any] = [] if quick or path in ("definitions", "xla") else ["full"]
        sweeps += ["large"] if path == "triton" and (thorough or not quick) else []
        reports += [
            audit(fn, op, backend.name, dtypes=[dtype], gradients=gradients, sweep=sweep)
            for fn, op in zip(functions, OPS, strict=True)
            for sweep in sweeps or ["none"]
        ]
    return reports
