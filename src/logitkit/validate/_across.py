"""Run one array API function on every backend and compare the results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._common.adapters import Adapter, Function, find_backends
from ._common.host import as_array, dtype_name, is_floating, require_real, to_numpy
from ._common.report import Report, one_line, table

# Coarsest first.
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 3e-5, "float64": 1e-12}


@dataclass(frozen=True)
class Run:
    """What one backend did in one mode.

    Attributes:
        backend: The library and device, such as "torch:cuda:0".
        mode: "eager", "torch.compile" or "jax.jit".
        status: "ok", "differs", "raised" or "not run".
        value_error: The largest scaled difference of a result from the reference, if compared.
        gradient_error: The same for the gradients.
        detail: What differs, the exception, or why the backend did not run.
    """

    backend: str
    mode: str
    status: Literal["ok", "differs", "raised", "not run"]
    value_error: float | None = None
    gradient_error: float | None = None
    detail: str = ""


@dataclass(frozen=True, repr=False)
class BackendsReport(Report):
    """What `across_backends` found.

    Attributes:
        runs: One entry for each backend and mode, including those that did not run.
    """

    runs: tuple[Run, ...]

    @property
    def ok(self) -> bool:
        """Whether something ran, and nothing differed or raised."""
        return {run.status for run in self.runs} - {"not run"} == {"ok"}

    def __str__(self) -> str:
        rows = [["backend", "mode", "status", "values", "gradients", ""]]
        for run in self.runs:
            errors = [
                "-" if e is None else f"{e:.2g}" for e in (run.value_error, run.gradient_error)
            ]
            rows.append([run.backend, run.mode, run.status, *errors, run.detail])
        statuses = [run.status for run in self.runs if run.status != "not run"]
        verdict = "AGREE" if self.ok else "DIFFER"
        return f"{verdict}: {statuses.count('ok')} of {len(statuses)} runs are ok\n{table(rows)}"


class _HostArray(NamedTuple):
    values: NDArray[Any]
    dtype: str  # the values of a bfloat16 array are float32

    @classmethod
    def of(cls, x: Any) -> "_HostArray":
        x = as_array(x)
        return cls(to_numpy(x), dtype_name(x.dtype))


def across_backends(
    fn: Function,
    *arrays: Any,
    backends: Iterable[str] | None = None,
    compiled: bool = True,
    gradients: bool = True,
    tolerance: float | None = None,
) -> BackendsReport:
    """Run an array API function on every installed backend and device, and compare the results.

    The first run that gives values is the reference for values, shapes and dtypes, and the first
    that gives gradients is the reference for those. A backend that raises is a finding; one that
    is absent is listed as not run.

    Args:
        fn: Takes the arrays and returns an array, or tuples, lists and dicts of arrays.
        *arrays: The inputs, from any library. Each run gets its own copies.
        backends: Names such as "numpy", "jax" or "torch:cuda". All by default.
        compiled: Whether to run under `torch.compile` and `jax.jit` as well.
        gradients: Whether to compare, on PyTorch and JAX, the gradient of a fixed random
            weighting of the floating results with respect to each floating input.
        tolerance: The largest difference allowed, relative to the reference entry or to the
            array's largest entry (clipped to [0.01, 1]), whichever is larger. By default it
            follows the coarsest dtype. Integers and booleans must be equal.

    Returns:
        One line for each backend and mode.

    Examples:
        >>> import numpy as np
        >>> import logitkit as lk
        >>> x = np.array([[2.0, 1.0, 0.1]], dtype=np.float32)
        >>> lk.validate.across_backends(lk.log_softmax, x, compiled=False).ok
        True
    """
    if not arrays:
        raise TypeError("across_backends needs at least one array to pass to fn")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}, but it must be 0 or more")
    for position, x in enumerate(arrays):
        require_real(as_array(x), f"arrays[{position}]")
        if np.ma.is_masked(x):
            raise TypeError(f"arrays[{position}] is a masked array; pass its mask as an array")
    inputs = [_HostArray.of(x) for x in arrays]
    found, absent = find_backends(backends)
    judge = _Judge(inputs, tolerance)
    runs = []
    for backend in found:
        if unsupported := [x.dtype for x in inputs if not backend.supports(x.dtype)]:
            absent[backend.name] = f"has no {unsupported[0]}"
            continue
        for mode in ["eager", backend.compiler] if compiled and backend.compiler else ["eager"]:
            runs.append(_run(fn, inputs, backend, mode, judge, gradients))
    runs += [Run(name, "-", "not run", detail=reason) for name, reason in absent.items()]
    return BackendsReport(tuple(runs))


def _run(
    fn: Function,
    inputs: Sequence[_HostArray],
    backend: Adapter,
    mode: str,
    judge: "_Judge",
    gradients: bool,
) -> Run:
    errors: dict[str, float | None] = {}
    problems: list[str] = []
    stage = ""
    try:
        with backend.scope([x.dtype for x in inputs]):
            call = fn if mode == "eager" else backend.compile(fn)
            results = _leaves(call(*(backend.asarray(*x) for x in inputs)))
            if not results:
                raise TypeError("fn returned no array")
            problems += [
                f"result {i} is a {type(x).__name__} that is not on {backend.name}"
                for i, x in enumerate(results)
                if not backend.owns(x)
            ]
            outputs = [_HostArray.of(x) for x in results]
            errors["value_error"] = judge.error("result", outputs, backend, problems)
            floating = all(any(is_floating(x.dtype) for x in xs) for xs in (inputs, outputs))
            if gradients and backend.differentiates and floating and not problems:
                stage = "in the gradient: "
                grads = backend.gradients(
                    _weighted_sum(call, outputs, backend), [backend.asarray(*x) for x in inputs]
                )
                outputs = [_HostArray.of(x) for x in grads]
                errors["gradient_error"] = judge.error("gradient", outputs, backend, problems)
    except Exception as error:
        return Run(backend.name, mode, "raised", **errors, detail=stage + one_line(error))
    status: Any = "differs" if problems else "ok"
    return Run(backend.name, mode, status, **errors, detail="; ".join(problems))


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]  # jax.jit sorts the keys
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _leaves(item)]
    return [] if result is None else [result]


def _weighted_sum(fn: Function, outputs: Sequence[_HostArray], backend: Adapter) -> Function:
    """Reduce `fn` to a scalar. The weights are random, as a softmax's plain sum is constant."""
    rng = np.random.default_rng(0)
    weights = {
        i: backend.asarray(np.asarray(rng.uniform(-1, 1, x.values.shape)), x.dtype)
        for i, x in enumerate(outputs)
        if is_floating(x.dtype)
    }

    def scalar_fn(*arrays: Any) -> Any:
        results = _leaves(fn(*arrays))
        return sum((results[i] * weight).sum() for i, weight in weights.items())

    return scalar_fn


class _Judge:
    """Keeps the first results and the first gradients, and measures later ones against them."""

    def __init__(self, inputs: Sequence[_HostArray], tolerance: float | None) -> None:
        self.input_dtypes = {x.dtype for x in inputs}
        self.tolerance = tolerance
        self.references: dict[str, tuple[str, Sequence[_HostArray]]] = {}

    def error(
        self, what: str, outputs: Sequence[_HostArray], backend: Adapter, problems: list[str]
    ) -> float | None:
        """Return the largest scaled difference, and describe each mismatch in `problems`."""
        source, references = self.references.setdefault(what, (backend.name, outputs))
        if references is outputs:
            return None
        if len(outputs) != len(references):
            problems.append(f"{len(outputs)} {what}s, but {len(references)} on {source}")
            return None
        errors = []
        for i, (got, want) in enumerate(zip(outputs, references, strict=True)):
            # JAX without x64 narrows every 64-bit integer.
            narrowed = backend.module_name == "jax" and want.dtype.endswith("int64")
            if got.dtype not in (want.dtype, narrowed and want.dtype.replace("64", "32")):
                problems.append(f"{what} {i} is {got.dtype}, but {want.dtype} on {source}")
            if got.values.shape != want.values.shape:
                problems.append(
                    f"{what} {i} has shape {got.values.shape}, but {want.values.shape} on {source}"
                )
            elif got.values.size:
                difference = _scaled_difference(got.values, want.values)
                errors.append(float(difference.max()))
                if errors[-1] > self._tolerance(got.dtype, want.dtype):
                    at = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
                    problems.append(
                        f"{what} {i} is {got.values[at]!s} at {list(at)},"
                        f" but {want.values[at]!s} on {source}"
                    )
        return max(errors, default=None)

    def _tolerance(self, *dtypes: str) -> float:
        if any(name.startswith(("int", "uint", "bool")) for name in dtypes):
            return 0.0
        if self.tolerance is not None:
            return self.tolerance
        present = {*dtypes, *self.input_dtypes}
        return max(TOLERANCES.get(name, TOLERANCES["float64"]) for name in present)


def _scaled_difference(got: NDArray[Any], want: NDArray[Any]) -> NDArray[Any]:
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    got, want = (x.astype(np.result_type(x, np.float64)) for x in (got, want))
    # Errors are relative to at most 1, so that a mask of -1e9 hides none, and to at least 0.01,
    # so that noise around 0 passes.
    scale = np.clip(np.abs(want).max(where=np.isfinite(want), initial=0), 0.01, 1)
    difference = np.abs(got - want) / np.maximum(np.abs(want), scale)
    # Unequal entries with no positive difference are NaN, or int64s that round to one float.
    return np.where(same, 0.0, np.where(difference > 0, difference, np.inf))
