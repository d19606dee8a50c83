"""The C++ kernels, which an install with no compiler lacks."""

import importlib
import importlib.util
from typing import Any

from .._types import Array, Limits, Rows
from .launched import Launched

_MODULE = "logitkit._native"
native: Any = importlib.import_module(_MODULE) if importlib.util.find_spec(_MODULE) else None

LONGEST_ROW = 2**31 - 1
"""The kernels count a row's entries in 32 bits."""


class OnCpu(Launched):
    launcher = native

    @property
    def name(self) -> str:
        return f"cpu-{native.instruction_set()}"

    def filtered(self, rows: Rows, limits: Limits | None) -> Array:
        out = self.empty_like(rows.x, rows.backend.compute_dtype(rows.x.dtype))
        native.cut(*rows[1:], limits, out)  # It fills floats with the shifted logits that stay.
        return out
