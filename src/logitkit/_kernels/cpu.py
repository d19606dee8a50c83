"""The C++ kernels, which an install with no compiler lacks."""

import functools
import importlib
import math
import sys
import warnings
from typing import Any

LONGEST_ROW = 2**31 - 1
"""The kernels count a row's entries in 32 bits."""

_MODULE = "logitkit._native"
_LARGE_CALL = 2**20

native: Any = None
try:
    native = importlib.import_module(_MODULE)
    _broken = None
except ImportError as error:
    _broken = None if isinstance(error, ModuleNotFoundError) else str(error)
    if _broken is not None:
        warnings.warn(
            f"logitkit's C++ kernels cannot be loaded ({error}), so it runs on its slower "
            "definitions; reinstall it on this machine",
            RuntimeWarning,
            stacklevel=2,
        )


KERNELS: frozenset[str] = frozenset(() if native is None else native.kernels())


class CpuLauncher:
    def __init__(self) -> None:
        self.kernels, self.launch, self.within = KERNELS, native.launch, native.within

    @property
    def name(self) -> str:
        return f"cpu-{native.instruction_set()}"


CPU = None if native is None else CpuLauncher()


def launcher_for(shape: tuple[int, ...], axis: int) -> CpuLauncher | None:
    """None for logits that the kernels cannot take. If they are absent, a large call warns once."""
    entries = math.prod(shape)
    if CPU is None and entries >= _LARGE_CALL and _broken is None:
        _warn_missing()
    return CPU if shape and entries and shape[axis] <= LONGEST_ROW else None


def explain_missing() -> str:
    cure = "install a wheel, or a C++ compiler and then logitkit again"
    if sys.platform == "win32":
        cure = "they do not build on Windows, but do under WSL"
    return (
        "logitkit was installed without its C++ kernels, so large calls on a CPU are several "
        f"times slower; {cure}"
    )


@functools.cache
def _warn_missing() -> None:
    warnings.warn(explain_missing(), RuntimeWarning, stacklevel=2)
