"""Put somebody's softmax, log_softmax, logsumexp or cross-entropy through the hard cases."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ._backends import Backend, Function, find_backends
from ._cases import Case, hard_cases
from ._grading import IMPRECISE, RIGHT, grade
from ._host import FORMATS, Floats, as_array, dtype_name, to_logits
from ._reference import Exact, exact
from ._report import Report, one_line, table

OPS = ("softmax", "log_softmax", "logsumexp", "cross_entropy")
_KINDS = ("wrong", "imprecise", "convention")
_FINDINGS_SHOWN = 4  # of each kind


@dataclass(frozen=True)
class Finding:
    """One input on which the function and the reference part.

    Attributes:
        kind: "wrong" for a wrong value or an exception; "imprecise" for a value outside
            logitkit's accuracy bound that rounding in the textbook formula explains;
            "convention" where mathematics leaves the answer open.
        case: The name of the case.
        dtype: The dtype of the input.
        detail: What came back, and what was expected.
    """

    kind: Literal["wrong", "imprecise", "convention"]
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
        worst_ulp: For each dtype, the largest error in units in the last place of that dtype,
            leaving out the cases that convention decides.
        findings: Wrong values first, then imprecise ones, then conventions.
        smallest_failure: The finding with the smallest input among those that fail the verdict.
        smallest_input: That input, as a list of rows.
        smallest_labels: Its labels, for cross-entropy.
    """

    op: str
    backend: str
    strict: bool
    worst_ulp: dict[str, float]
    findings: tuple[Finding, ...]
    smallest_failure: Finding | None = None
    smallest_input: list[list[float]] | None = None
    smallest_labels: list[int] | None = None

    @property
    def ok(self) -> bool:
        """Whether no value is wrong, nor imprecise if the audit is strict."""
        return self.smallest_failure is None

    def __str__(self) -> str:
        errors = ", ".join(f"{ulp:.3g} in {dtype}" for dtype, ulp in self.worst_ulp.items())
        lines = [
            f"{'PASS' if self.ok else 'FAIL'}: {self.op} on {self.backend}",
            f"worst error in ULP: {errors}",
        ]
        if failure := self.smallest_failure:
            labels = f" with labels {self.smallest_labels}" if self.smallest_labels else ""
            shown = _show(np.array(self.smallest_input))
            lines.append(f"smallest failing input: {failure.dtype} {shown}{labels}")
            lines.append(f"  {failure.detail}")
        rows = []
        for kind in _KINDS:
            found = [[kind, f.case, f.dtype, f.detail] for f in self.findings if f.kind == kind]
            rows += found[:_FINDINGS_SHOWN]
            if len(found) > _FINDINGS_SHOWN:
                rows.append([kind, f"and {len(found) - _FINDINGS_SHOWN} more", "", ""])
        if rows:
            lines.append(table(rows))
        if failure and failure.kind == "imprecise":
            lines.append("No value is wrong outright: strict=False accepts these.")
        return "\n".join(lines)


def audit(
    fn: Function,
    op: str,
    backend: str = "numpy",
    *,
    dtypes: Iterable[Any] = ("float32", "float64"),
    strict: bool = True,
) -> AuditReport:
    """Test an implementation on hard cases against a 50-digit reference.

    Values are held to logitkit's own bound of `(8 + 2d) eps`, in the dtype of the input. The
    reference is decimal arithmetic and shares no code with logitkit's functions.

    Args:
        fn: Takes logits of shape `(rows, classes)` and works along the last axis. For
            cross-entropy it also takes one integer label a row, and returns each row's loss or
            their mean.
        op: "softmax", "log_softmax", "logsumexp" or "cross_entropy".
        backend: The arrays that `fn` takes: "numpy", "torch", "jax", "cupy", "dask" or
            "array_api_strict", optionally with a device, as in "torch:cuda" or "jax:gpu:1".
        dtypes: Any of "bfloat16", "float16", "float32" and "float64".
        strict: Whether values that are merely imprecise fail the verdict.

    Returns:
        The worst error, the smallest failing input and every finding.

    Examples:
        >>> import numpy as np
        >>> import logitkit as lk
        >>> def naive(x):
        ...     return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)
        >>> report = lk.validate.audit(naive, "softmax")
        >>> report.ok, report.smallest_input
        (False, [[1000.0, 1001.0, 1002.0]])
        >>> lk.validate.audit(lk.softmax, "softmax").ok
        True
    """
    if not callable(fn):
        raise TypeError(f"fn is {fn!r}, but it must be the function to audit")
    if op not in OPS:
        raise ValueError(f"op is {op!r}, but it must be one of {', '.join(OPS)}")
    found, absent = find_backends([backend])
    if not found:
        raise ValueError(f"backend {backend!r} cannot run here: {absent[backend]}")
    target = found[0]
    names = [dtype_name(dtype) for dtype in ([dtypes] if isinstance(dtypes, str) else dtypes)]
    available = [name for name in FORMATS if target.supports(name)]
    if not names or not set(names) <= set(available):
        raise ValueError(f"dtypes is {names}, but {target.name} takes {', '.join(available)}")

    trials = [_try(fn, op, target, dtype, case) for dtype in names for case in hard_cases(dtype)]
    worst_ulp = {dtype: max(t.ulp for t in trials if t.dtype == dtype) for dtype in names}
    findings = [finding for trial in trials for finding in trial.findings]
    findings += dict.fromkeys(habit for trial in trials for habit in trial.habits)
    findings.sort(key=lambda finding: _KINDS.index(finding.kind))
    summary = (op, target.name, strict, worst_ulp, tuple(findings))
    for kind in ("wrong", "imprecise") if strict else ("wrong",):
        if failures := [trial for trial in trials if trial.shows(kind)]:
            first = min(failures, key=lambda trial: trial.case.logits.size)
            least = _shrink(first, lambda case, dtype: _try(fn, op, target, dtype, case))
            labels = list(least.case.labels) if op == "cross_entropy" else None
            return AuditReport(*summary, least.findings[0], least.case.logits.tolist(), labels)
    return AuditReport(*summary)


class _Trial(NamedTuple):
    case: Case
    dtype: str
    ulp: float
    findings: list[Finding]  # none, or one about the values
    habits: list[Finding]  # conventions that do not depend on the case

    def shows(self, kind: str) -> bool:
        return any(finding.kind == kind for finding in self.findings)


def _try(fn: Function, op: str, backend: Backend, dtype: str, case: Case) -> _Trial:
    habits: list[str] = []

    def trial(ulp: float, kind: Any = None, detail: str = "") -> _Trial:
        if case.by_convention:
            ulp, kind = 0.0, kind and "convention"
        findings = [Finding(kind, case.name, dtype, detail)] if kind else []
        conventions = [Finding("convention", "-", dtype, habit) for habit in habits]
        return _Trial(case, dtype, ulp, findings, conventions)

    try:
        with backend.scope([dtype]):
            arguments = [backend.asarray(case.logits, dtype)]
            if op == "cross_entropy":
                arguments.append(backend.asarray(np.array(case.labels), "int64"))
            result = as_array(fn(*arguments))
            got = to_logits(result)
            if not np.array_equal(to_logits(arguments[0]), case.logits, equal_nan=True):
                habits.append("writes to its input")
    except Exception as error:
        return trial(np.inf, "wrong", f"raises {one_line(error)}")
    if (returned := dtype_name(result.dtype)) != dtype:
        habits.append(f"returns {returned}")

    want = exact(op, case.logits, case.labels)
    if op == "cross_entropy" and got.ndim == 0:
        want = Exact(*(field.mean(keepdims=True) for field in want))
    if got.squeeze().shape != want.value.squeeze().shape:
        return trial(np.inf, "wrong", f"gives shape {got.shape} for {want.value.shape}")
    got = got.reshape(want.value.shape)
    level, ulp, index = grade(got, want, dtype, logarithmic=op != "softmax")
    if level == RIGHT:
        return trial(ulp)
    place = f" at {list(index)}" if got.size > 1 else ""
    digits = 17 if dtype == "float64" and level == IMPRECISE else 8
    detail = f"gives {got[index]:.{digits}g} for {want.value[index]:.{digits}g}{place}"
    return trial(ulp, "imprecise" if level == IMPRECISE else "wrong", detail)


def _shrink(failure: _Trial, attempt: Callable[[Case, str], _Trial]) -> _Trial:
    """Drop rows, then trailing classes, for as long as the same kind of failure remains."""
    kind, dtype, case = failure.findings[0].kind, failure.dtype, failure.case
    if len(case.labels) > 1:
        alone = (
            attempt(case._replace(logits=row[None], labels=(label,)), dtype)
            for row, label in zip(case.logits, case.labels, strict=True)
        )
        failure = next((trial for trial in alone if trial.shows(kind)), failure)
    case = failure.case
    # Three classes are as readable as fewer, and the live entries of a row must not all go.
    passing = max(2, int((case.logits != -np.inf).argmax(axis=1).max()))
    while (failing := failure.case.logits.shape[1]) - passing > 1:
        width = (passing + failing) // 2
        labels = tuple(min(label, width - 1) for label in case.labels)
        trial = attempt(case._replace(logits=case.logits[:, :width], labels=labels), dtype)
        if trial.shows(kind):
            failure = trial
        else:
            passing = width
    return failure


def _show(logits: Floats) -> str:
    def row(values: Floats) -> str:
        cells = [f"{value:.8g}" for value in values[:4]]
        return f"[{', '.join(cells)}{f', ... {len(values):,} in all' if len(values) > 4 else ''}]"

    more = f", ... {len(logits)} rows" if len(logits) > 2 else ""
    return f"[{', '.join(map(row, logits[:2]))}{more}]"
