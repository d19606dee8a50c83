"""Choosing between the kernels and the definitions."""

import contextlib
import sys
from collections.abc import Iterator

from ._alignment import align
from ._arguments import accept
from ._backends.base import settings
from ._types import Array


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Run the array API definitions alone, with no kernel, in this thread.

    Examples:
        >>> with lk.portable():
        ...     lk.code_path([2.0, 1.0])
        'definitions'
    """
    before = getattr(settings, "portable", False)
    settings.portable = True
    try:
        with contextlib.ExitStack() as stack:
            if "jax" in sys.modules:
                from ._backends.jax import portable_traces

                stack.enter_context(portable_traces(True))
            torch = sys.modules.get("torch")
            if torch is not None and not torch.compiler.is_compiling():
                # A GPU's backward pass, which may recompute a call, would run in another thread.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
    finally:
        settings.portable = before


def code_path(x: Array) -> str:
    """Name the code that serves arrays of this library, dtype and device here and now.

    Returns:
        `"definitions"`, `"cpu-"` and an instruction set, `"xla"` or `"triton"`.
    """
    rows = accept("x", x, -1, 1.0, None)
    return rows.backend.primitives(align(rows)).name
