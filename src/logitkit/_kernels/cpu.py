"""The C++ kernels, which an install with no compiler lacks."""

import importlib
import importlib.util
from typing import Any

_MODULE = "logitkit._native"
native: Any = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None

LONGEST_ROW = 2**31 - 1
"""The kernels count a row's entries in 32 bits."""


class Named:
    @property
    def name(self) -> str:
        return f"cpu-{native.instruction_set()}"
