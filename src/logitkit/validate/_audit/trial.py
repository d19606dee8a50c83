"""Run the function under audit on one case, and grade its values and its gradient."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._common.adapters import Adapter, Function
from .._common.host import Floats, as_array, dtype_name, to_logits
from .._common.report import one_line
from .cases import Case
from .gradients import exact_gradient, random_grad_output
from .grading import IMPRECISE, RIGHT, grade
from .layouts import BROADCAST, CONTIGUOUS, LAYOUTS
from .reference import Exact, exact
from .report import KINDS, Finding

_AS_WRONG = 4  # times the baseline's error


class Trial(NamedTuple):
    case: Case
    dtype: str
    ulp: float  # of the values
    finding: Finding | None
    remarks: list[Finding]  # conventions that hold for every case, such as the result's dtype

    def shows(self, kind: str) -> bool:
        return self.finding is not None and self.finding.kind == kind


class _Fault(NamedTuple):
    kind: Any
    detail: str
    ulp: float | None = None  # None for an exception or a wrong shape

    def beside(self, baseline: "_Fault | None") -> "_Fault":
        """Mark this fault as shared, if the baseline's on the same input is as bad."""
        if baseline is None:
            return self
        if self.ulp is None or baseline.ulp is None:
            shared = self.ulp is baseline.ulp
        else:
            as_wrong = baseline.kind == "wrong" and self.ulp <= _AS_WRONG * baseline.ulp
            shared = self.kind == "imprecise" or as_wrong
        return self._replace(kind="shared") if shared else self


@dataclass(frozen=True)
class Subject:
    """The function under audit."""

    fn: Function
    op: str
    backend: Adapter
    gradients: bool
    baseline: Function | None = None

    def attempt(self, case: Case, dtype: str) -> Trial:
        remarks: list[str] = []
        ulp, faults = self._faults(case, dtype, remarks)
        if self.baseline and any(faults):
            theirs = replace(self, fn=self.baseline)._faults(case, dtype, [])[1]
            faults = [ours and ours.beside(its) for ours, its in zip(faults, theirs, strict=True)]
        fault = min(filter(None, faults), key=lambda fault: KINDS.index(fault.kind), default=None)
        if case.by_convention:
            ulp, fault = 0.0, fault and fault._replace(kind="convention")
        finding = Finding(fault.kind, case.name, dtype, fault.detail) if fault else None
        conventions = [Finding("convention", "-", dtype, remark) for remark in remarks]
        return Trial(case, dtype, ulp, finding, conventions)

    def _faults(
        self, case: Case, dtype: str, remarks: list[str]
    ) -> tuple[float, list[_Fault | None]]:
        """The values' error in ULP, and the faults of the values and of the gradient."""
        ulp, fault, result = self._values(case, dtype, remarks)
        # Where the values are a matter of convention or NaN, so is the gradient.
        defined = not (case.by_convention or np.isnan(case.logits).any())
        # Wrong values end the trial, unless a baseline may excuse them.
        proceeds = not fault or fault.kind != "wrong" or (self.baseline and fault.ulp is not None)
        if self.gradients and defined and proceeds and case.layout != BROADCAST:
            return ulp, [fault, self._gradient(case, dtype, result)]
        return ulp, [fault, None]

    def why_forward_only(self, case: Case, dtype: str) -> str:
        """Say why the function cannot be differentiated, or return "" if it can."""
        try:
            with self.backend.scope([dtype]):
                self._vjp(case, dtype)
        except Exception as error:
            return one_line(error)
        return ""

    def _values(
        self, case: Case, dtype: str, remarks: list[str]
    ) -> tuple[float, _Fault | None, Any]:
        try:
            with self.backend.scope([dtype]):
                logits = self._place(case.logits, dtype, case.layout)
                result = as_array(self.fn(logits, *self._labels(case)))
                got = to_logits(result)
                if not np.array_equal(to_logits(logits), case.logits, equal_nan=True):
                    remarks.append("writes to its input")
        except Exception as error:
            return np.inf, _Fault("wrong", f"raises {one_line(error)}"), None
        if (returned := dtype_name(result.dtype)) != dtype:
            remarks.append(f"returns {returned}")
        want = exact(self.op, case.logits, case.labels)
        if self.op == "cross_entropy" and got.ndim == 0:
            want = Exact(*(field.mean(keepdims=True) for field in want))
        return *_judge("gives", got, want, dtype, logarithmic=self.op != "softmax"), result

    def _gradient(self, case: Case, dtype: str, result: Any) -> _Fault | None:
        rows = len(case.labels)
        by_row = self.op in ("logsumexp", "cross_entropy")
        values = to_logits(result).reshape(-1 if by_row else case.logits.shape)
        grad_output = random_grad_output(values, dtype)
        try:
            with self.backend.scope([dtype]):
                pull_back = self._vjp(case, dtype)
                # grad_output can be strided too, so it gets the layout of the input.
                place = self._place_vector if by_row else self._place
                weights = place(grad_output, dtype_name(result.dtype), case.layout)
                buffer = to_logits(pull_back(weights.reshape(result.shape)))
        except Exception as error:
            return _Fault("wrong", f"gradient raises {one_line(error)}")
        if len(grad_output) < rows:  # the function returned the mean loss
            grad_output = grad_output.repeat(rows) / rows
        got = LAYOUTS[case.layout].view(buffer, *case.logits.shape)
        want = exact_gradient(self.op, case, grad_output, dtype)
        return _judge("gradient is", got, want, dtype, logarithmic=False, terms=got.shape[1])[1]

    def _vjp(self, case: Case, dtype: str) -> Function:
        """Run the forward pass, and return its pullback to the buffer behind the logits."""
        layout, labels = LAYOUTS[case.layout], self._labels(case)
        return self.backend.vjp(
            lambda buffer: self.fn(layout.view(buffer, *case.logits.shape), *labels),
            self.backend.asarray(layout.buffer(case.logits), dtype),
        )

    def _labels(self, case: Case) -> list[Any]:
        if self.op != "cross_entropy":
            return []
        return [self._place_vector(np.array(case.labels), "int64", case.layout)]

    def _place(self, matrix: Floats, dtype: str, layout: str) -> Any:
        if layout == CONTIGUOUS:
            return self.backend.asarray(matrix, dtype)
        buffer = self.backend.asarray(LAYOUTS[layout].buffer(matrix), dtype)
        return LAYOUTS[layout].view(buffer, *matrix.shape)

    def _place_vector(self, vector: Any, dtype: str, layout: str) -> Any:
        if layout == CONTIGUOUS:
            return self.backend.asarray(vector, dtype)
        return self.backend.asarray(vector.repeat(2), dtype)[::2]


def _judge(
    verb: str, got: Floats, want: Exact, dtype: str, logarithmic: bool, terms: int = 0
) -> tuple[float, _Fault | None]:
    if got.squeeze().shape != want.value.squeeze().shape:
        return np.inf, _Fault("wrong", f"{verb} shape {got.shape} for {want.value.shape}")
    got = got.reshape(want.value.shape)
    level, ulp, index = grade(got, want, dtype, logarithmic, terms)
    if level == RIGHT:
        return ulp, None
    place = f" at {list(index)}" if got.size > 1 else ""
    digits = 17 if dtype == "float64" and level == IMPRECISE else 8
    detail = f"{verb} {got[index]:.{digits}g} for {want.value[index]:.{digits}g}{place}"
    return ulp, _Fault("imprecise" if level == IMPRECISE else "wrong", detail, ulp)
