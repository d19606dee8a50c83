"""Put somebody's softmax, log_softmax, logsumexp or cross-entropy through the hard cases."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from .._common.adapters import Function, find_backends
from .._common.host import FORMATS, dtype_name
from .cases import Case, hard_cases
from .layouts import strided_layouts
from .report import KINDS, AuditReport, Finding
from .sweeps import SWEEPS, sweep_cases
from .trial import Subject, Trial

OPS = ("softmax", "log_softmax", "logsumexp", "cross_entropy")
_ROWS_TRIED_ALONE = 16


def audit(
    fn: Function,
    op: str,
    backend: str = "numpy",
    *,
    baseline: Function | None = None,
    dtypes: Iterable[Any] = ("float32", "float64"),
    strict: bool = True,
    gradients: bool | None = None,
    sweep: Literal["full", "short", "large", "none"] | None = None,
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
        baseline: Another function with the same arguments, such as the framework's own. A fault
            that it has on the same input is reported as "shared", and fails nothing.
        dtypes: Any of "bfloat16", "float16", "float32" and "float64".
        strict: Whether values that are merely imprecise fail the verdict.
        gradients: Whether to audit the gradient too. By default it is audited on PyTorch and JAX,
            unless `fn` is forward-only, which the report then says. True fails such a function.
        sweep: How many row counts, widths and places of the maximum to try, besides the hard
            cases. By default "full", but "short" on JAX, which compiles for each shape.
            "large" is two shapes of over a million entries, where a GPU kernel may change tiles.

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
    if baseline is not None and not callable(baseline):
        raise TypeError(f"baseline is {baseline!r}, but it must be a function, as fn is")
    if op not in OPS:
        raise ValueError(f"op is {op!r}, but it must be one of {', '.join(OPS)}")
    if sweep not in (None, *SWEEPS, "none"):
        raise ValueError(f"sweep is {sweep!r}, but it must be 'full', 'short', 'large' or 'none'")
    found, absent = find_backends([backend])
    if not found:
        raise ValueError(f"backend {backend!r} cannot run here: {absent[backend]}")
    target = found[0]
    names = [dtype_name(dtype) for dtype in ([dtypes] if isinstance(dtypes, str) else dtypes)]
    available = [name for name in FORMATS if target.supports(name)]
    if not names or not set(names) <= set(available):
        raise ValueError(f"dtypes is {names}, but {target.name} takes {', '.join(available)}")

    if gradients and not target.differentiates:
        raise ValueError(f"gradients is True, but {target.name} has none; use torch or jax")

    subject = Subject(fn, op, target, target.differentiates and gradients is not False, baseline)
    if baseline:  # a baseline that computes something else would excuse every fault
        first = Subject(baseline, op, target, False).attempt(hard_cases(names[0])[0], names[0])
        if first.finding and first.shows("wrong"):
            raise ValueError(f"baseline is no {op}: on an ordinary row it {first.finding.detail}")
    findings = []
    if subject.gradients and gradients is None:
        causes = [subject.why_forward_only(hard_cases(dtype)[0], dtype) for dtype in names]
        if all(causes):
            subject = replace(subject, gradients=False)
            findings.append(Finding("convention", "-", "-", f"has no gradient: {causes[0]}"))
    sweep = sweep or ("short" if target.compiles_each_shape else "full")
    layouts = strided_layouts(target.strides)
    swept = [] if sweep == "none" else list(sweep_cases(SWEEPS[sweep], layouts))
    trials = [subject.attempt(case, dtype) for dtype in names for case in hard_cases(dtype) + swept]

    findings += [trial.finding for trial in trials if trial.finding]
    findings += dict.fromkeys(remark for trial in trials for remark in trial.remarks)
    findings.sort(key=lambda finding: KINDS.index(finding.kind))
    worst_ulp = {dtype: max(t.ulp for t in trials if t.dtype == dtype) for dtype in names}
    report = AuditReport(
        op,
        target.name,
        strict,
        worst_ulp,
        tuple(findings),
        gradients=subject.gradients,
        has_baseline=baseline is not None,
    )
    for kind in ("wrong", "imprecise") if strict else ("wrong",):
        if failures := [trial for trial in trials if trial.shows(kind)]:
            least = _shrink(subject, min(failures, key=lambda trial: trial.case.logits.size), kind)
            return replace(
                report,
                smallest_failure=least.finding,
                smallest_input=least.case.logits.tolist(),
                smallest_labels=list(least.case.labels) if op == "cross_entropy" else None,
                smallest_layout=least.case.layout,
            )
    return report


def _shrink(subject: Subject, failure: Trial, kind: str) -> Trial:
    """Drop rows, then trailing classes, for as long as the same kind of failure remains."""

    def attempt(case: Case, rows: slice, width: int | None = None) -> Trial | None:
        logits = case.logits[rows, :width]
        labels = tuple(min(label, logits.shape[1] - 1) for label in case.labels[rows])
        trial = subject.attempt(case._replace(logits=logits, labels=labels), failure.dtype)
        return trial if trial.shows(kind) else None

    case = failure.case
    rows = len(case.labels)
    alone = (attempt(case, slice(row, row + 1)) for row in range(min(rows, _ROWS_TRIED_ALONE)))
    fewer = next(filter(None, alone), None) or _bisect(lambda n: attempt(case, slice(n)), 1, rows)
    failure = fewer or failure
    case = failure.case
    # Stop at three classes, which is readable enough, and keep a live entry in every row.
    passing = max(2, int((case.logits != -np.inf).argmax(axis=1).max()))
    return (
        _bisect(lambda n: attempt(case, slice(None), n), passing, case.logits.shape[1]) or failure
    )


def _bisect(attempt: Callable[[int], Trial | None], passing: int, failing: int) -> Trial | None:
    """Return the smallest failure that bisection finds between two sizes, if any."""
    smallest = None
    while failing - passing > 1:
        size = (passing + failing) // 2
        if trial := attempt(size):
            smallest, failing = trial, size
        else:
            passing = size
    return smallest
