"""Compiling a kernel for the types of its arguments, or running it in Triton's interpreter.

Triton's own dispatch inspects every argument on each call, and knows only PyTorch's streams. So
the kernels are compiled here, and started on plain addresses.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource

from .. import KernelFailure

INTERPRETED = triton.knobs.runtime.interpret


class Parameter(NamedTuple):
    """What the compiler is told of one value: its type, and a constant or a divisor of it."""

    type: str
    known: int | None = None


class Variant(NamedTuple):
    """A kernel, with all that its machine code depends on."""

    kernel: Any
    parameters: tuple[Any, ...]
    """Nested as the arguments are."""
    constants: tuple[Any, ...]
    warps: int
    registers: int | None

    def __str__(self) -> str:
        return f"{self.kernel.fn.__name__}{self.constants}"

    def options(self) -> dict[str, Any]:
        limits = {"num_warps": self.warps, "maxnreg": self.registers}
        return {**limits, "enable_fp_fusion": True, "sanitize_overflow": False}

    def source(self) -> Any:
        fixed: dict[tuple[int, ...], Any]
        fixed = {(len(self.parameters) + at,): value for at, value in enumerate(self.constants)}
        hints = {}

        def declared(parameter: Any, path: tuple[int, ...]) -> Any:
            if not isinstance(parameter, Parameter):
                return tuple(declared(inner, (*path, at)) for at, inner in enumerate(parameter))
            if parameter.type == "constexpr":
                fixed[path] = parameter.known
            elif parameter.known:
                hints[path] = [["tt.divisibility", parameter.known]]
            return parameter.type

        types = (*declared(self.parameters, ()), *["constexpr"] * len(self.constants))
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        return ASTSource(self.kernel, signature, fixed, hints)


def build(variant: Variant, target: Any) -> Any:
    return triton.compile(variant.source(), target, variant.options())


def load(variant: Variant, programs: int, device: int) -> Callable[..., None]:
    """Return `start(*arguments, stream=...)`, or raise `KernelFailure`. `device` is current."""
    if INTERPRETED:
        return functools.partial(_interpret, variant, programs)
    compiled = _compiled(variant, device)
    if isinstance(compiled, str):
        raise KernelFailure(compiled)
    return compiled[programs, 1, 1]


@functools.cache
def _compiled(variant: Variant, device: int) -> Any:
    """The loaded code, which belongs to one device, or else why it failed."""
    try:
        compiled = build(variant, triton.runtime.driver.active.get_current_target())
        compiled[1, 1, 1]  # Loads the code, and refuses it if the card lacks the shared memory.
    except Exception as error:
        return report(variant, error)
    return compiled


def report(variant: Variant, error: Exception) -> str:
    """Warn that a kernel failed, and return the cause."""
    cause = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"logitkit's Triton kernel {variant.kernel.fn.__name__} failed ({cause}), so calls like "
        "this one run on the slower definitions",
        RuntimeWarning,
        stacklevel=2,
    )
    return cause


def _interpret(variant: Variant, programs: int, *arguments: Any, stream: int) -> None:
    from triton.runtime.interpreter import TensorHandle

    def typed(value: Any, parameter: Any) -> Any:
        """Give addresses and 64-bit integers the types that the compiler would."""
        if not isinstance(parameter, Parameter):
            return tuple(map(typed, value, parameter))
        if parameter.type[0] != "*" and parameter.type != "i64":
            return value
        dtype = tl.str_to_ty(parameter.type, None)
        data = np.array([value], np.int64 if parameter.type == "i64" else np.uint64)
        return tl.tensor(TensorHandle(data, dtype), dtype)

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        variant.kernel[programs,](*typed(arguments, variant.parameters), *variant.constants)
