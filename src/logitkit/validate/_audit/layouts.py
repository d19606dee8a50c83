"""The ways in which `audit` lays a matrix out in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import array_api_compat as compat  # type: ignore[import-untyped, unused-ignore]
import numpy as np

from .._common.host import Floats


class Layout(NamedTuple):
    """A view of a buffer, large enough that a kernel which ignores strides does not crash."""

    buffer_shape: Callable[[int, int], tuple[int, ...]]
    view: Callable[[Any, int, int], Any]

    def buffer(self, values: Floats) -> Floats:
        """Return a buffer whose view holds `values`. All else is NaN, so a stray read shows."""
        shape = self.buffer_shape(*values.shape)
        buffer = np.full(shape, np.nan)
        places = self.view(np.arange(buffer.size).reshape(shape), *values.shape)
        buffer.ravel()[places] = values
        return buffer


def _repeat_first_row(x: Any, rows: int, classes: int) -> Any:
    return compat.array_namespace(x).broadcast_to(x[:1], (rows, classes))


CONTIGUOUS, REVERSED, BROADCAST = "contiguous", "reversed classes", "broadcast rows"
LAYOUTS = {
    CONTIGUOUS: Layout(lambda r, c: (r, c), lambda x, r, c: x),
    "column-major": Layout(lambda r, c: (c, r), lambda x, r, c: x.T),
    "padded rows": Layout(lambda r, c: (r, c + 13), lambda x, r, c: x[:, :c]),
    "every other class": Layout(lambda r, c: (r, 2 * c), lambda x, r, c: x[:, ::2]),
    "unaligned start": Layout(lambda r, c: (r * c + 1,), lambda x, r, c: x[1:].reshape(r, c)),
    REVERSED: Layout(lambda r, c: (r + 1, c), lambda x, r, c: x[:r, ::-1]),
    BROADCAST: Layout(lambda r, c: (r, c), _repeat_first_row),
}


def strided_layouts(strides: str) -> list[str]:
    """The layouts, other than the contiguous one, that a library with these strides can make."""
    lacking = {"any": [], "non-negative": [REVERSED], "none": list(LAYOUTS)}[strides]
    return [name for name in LAYOUTS if name not in (CONTIGUOUS, *lacking)]
