"""Print the tables of docs/accuracy.md. Needs SciPy, PyTorch, JAX and optax."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
import torch
from torch.nn import functional

import logitkit as lk
from logitkit.validate import audit

OPS = ("softmax", "log_softmax", "logsumexp", "cross_entropy")
DTYPES = ("float64", "float32", "float16", "bfloat16")
inf = float("inf")


def last_axis(fn, keyword="axis"):
    return lambda x: fn(x, **{keyword: -1})


LOGITKIT = {op: getattr(lk, op) for op in OPS[:3]}
LOGITKIT["cross_entropy"] = lambda x, y: lk.cross_entropy(x, y, reduction="none")
SCIPY = {op: last_axis(getattr(scipy.special, op)) for op in OPS[:3]}
PYTORCH = {op: last_axis(getattr(torch, op), "dim") for op in OPS[:3]}
PYTORCH["cross_entropy"] = lambda x, y: functional.cross_entropy(x, y, reduction="none")
JAX = {op: last_axis(getattr(jax.nn, op)) for op in OPS[:3]}
JAX["cross_entropy"] = optax.softmax_cross_entropy_with_integer_labels

# Column title, backend, functions.
COLUMNS = [
    ("logitkit on NumPy", "numpy", LOGITKIT),
    ("on PyTorch", "torch", LOGITKIT),
    ("on JAX", "jax", LOGITKIT),
    ("SciPy", "numpy", SCIPY),
    ("PyTorch", "torch", PYTORCH),
    ("JAX, optax", "jax", JAX),
]


def print_table(header, rows):
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |")
    print()


def audit_cell(backend, functions, op, dtype):
    if op not in functions or (backend, dtype) == ("numpy", "bfloat16"):
        return "-"
    report = audit(functions[op], op, backend, dtypes=[dtype], sweep="none", gradients=False)
    ulp = report.worst_ulp[dtype]
    figure = f"{ulp:.1f}" if ulp < 100 else f"{ulp:.0f}" if ulp < 1e4 else f"{ulp:.0e}"
    return figure if report.ok else f"{figure} ({report.smallest_failure.kind})"


def torch_gradient(fn, values):
    x = torch.tensor(values, requires_grad=True)
    return torch.autograd.grad(fn(x), x)[0]


def known_cases():
    """Yield each case with the calls of logitkit, SciPy, PyTorch and JAX, or None."""

    def loss(logits, targets, dtype="float32"):
        x, y = np.array(logits, dtype), np.array(targets)
        soft = y.dtype.kind == "f"
        y = y.astype(dtype) if soft else y
        theirs = optax.softmax_cross_entropy if soft else JAX["cross_entropy"]
        return (
            lambda: lk.cross_entropy(x, y),
            None,
            lambda: functional.cross_entropy(torch.tensor(x), torch.tensor(y)),
            lambda: theirs(jnp.asarray(x), jnp.asarray(y)).mean(),
        )

    def first_entry(op, x, axis=-1):
        return (
            lambda: getattr(lk, op)(x, axis).ravel()[0],
            lambda: getattr(scipy.special, op)(x, axis).ravel()[0],
            lambda: getattr(torch, op)(torch.tensor(x), axis).ravel()[0],
            lambda: getattr(jax.nn, op)(jnp.asarray(x), axis).ravel()[0],
        )

    def slope(values):
        def nested(functions):
            return lambda x: functions["logsumexp"](functions["logsumexp"](x))

        return (
            lambda: torch_gradient(nested(LOGITKIT), values)[0, 0],
            None,
            lambda: torch_gradient(nested(PYTORCH), values)[0, 0],
            lambda: jax.grad(nested(JAX))(jnp.array(values))[0, 0],
        )

    tail = np.full((2**18, 2), -17, np.float32)
    tail[0] = 0
    yield "loss of `[0, -20]`, label 0", loss([[0, -20]], [0])
    yield "loss of `[1e8, 1e8, 1e8]`, label 0", loss([[1e8] * 3], [0])
    yield "loss of `[0, 1, 2]`, label -1", loss([[0, 1, 2]], [-1])
    yield "loss of `[-inf, 0, 1]`, target `[0., 0., 1.]`", loss([[-inf, 0, 1]], [[0.0, 0.0, 1.0]])
    yield (
        "mean loss of 70,000 float16 rows `[0, 0]`",
        loss([[0, 0]] * 70_000, [0] * 70_000, "float16"),
    )
    yield "gradient of logsumexp of `[1e8, 1e8, 1e8]`", slope([[1e8] * 3])
    yield (
        "gradient of the logsumexp of the row logsumexps of `[[-inf, -inf], [0, 1]]`",
        slope([[-inf, -inf], [0.0, 1.0]]),
    )
    yield (
        "log_softmax of 70,000 float16 zeros",
        first_entry("log_softmax", np.zeros(70_000, np.float16)),
    )
    yield (
        "softmax on axis 0 of shape `(2**18, 2)`, first row 0, the rest -17",
        first_entry("softmax", tail, 0),
    )
    yield "softmax of int8 `[-100, 100]`", first_entry("softmax", np.array([-100, 100], np.int8))


def case_cell(call):
    if call is None:
        return "-"
    try:
        return f"{float(call()) + 0.0:.7g}"
    except (IndexError, RuntimeError, ValueError):
        return "error"


def main():
    libraries = (np, scipy, torch, jax, optax)
    print(", ".join(f"{module.__name__} {module.__version__}" for module in libraries))
    print(f"logitkit's code path for NumPy: {lk.code_path(np.zeros(3, np.float32))}\n")
    print_table(
        ["Function", "dtype", *(title for title, _, _ in COLUMNS)],
        (
            [op, dtype, *(audit_cell(*column[1:], op, dtype) for column in COLUMNS)]
            for op in OPS
            for dtype in DTYPES
        ),
    )
    with warnings.catch_warnings(action="ignore"):
        print_table(
            ["Input", "logitkit", "SciPy", "PyTorch", "JAX, optax"],
            ([name, *map(case_cell, calls)] for name, calls in known_cases()),
        )


if __name__ == "__main__":
    main()
