"""Choosing between the kernels and the definitions."""

import contextlib
import sys
from collections.abc import Iterator

from .._backends import versions
from .._core.alignment import align
from .._core.protocols import is_portable, settings
from .arguments import accept
from .hints import ArrayLike


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Run the array API definitions alone, with no kernel, in this thread.

    Examples:
        >>> with lk.portable():
        ...     lk.code_path([2.0, 1.0])
        'definitions'
    """
    torch = sys.modules.get("torch") if versions.is_supported("torch") else None
    before, compiling = is_portable(), torch and torch.compiler.is_compiling()
    settings.portable = True
    try:
        with contextlib.ExitStack() as stack:
            if versions.is_supported("jax"):
                from .._backends.jax import separate_traces

                stack.enter_context(separate_traces())
            if torch and not compiling:
                # A GPU's backward pass, which may recompute a call, would run in another thread.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
    finally:
        settings.portable = before
        if not (before or compiling):  # torch.compile cannot trace `del`
            del settings.portable


def code_path(x: ArrayLike) -> str:
    """Name the code that serves arrays of this library, dtype and device here and now.

    Returns:
        `"definitions"`, `"cpu-"` and an instruction set, `"xla"` or `"triton"`. Inside
        `torch.compile`, any kernel is `"compiled"`.
    """
    backend, rows = accept("x", x, -1, 1.0, None)
    aligned = align(rows)
    return "definitions" if is_portable() else backend.code_path(aligned.x)
