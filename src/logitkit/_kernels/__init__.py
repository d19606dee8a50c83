"""Faster row operations. A kernel fills arrays that it is given, and knows no public option."""

from collections.abc import Callable, Container
from typing import Any, Protocol

from .._core.types import Operands


class KernelFailure(Exception):
    """A kernel could not be compiled or started. The launcher has warned; use the definition."""


class Launcher(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def kernels(self) -> Container[str]:
        """The `Operation.kernel` of each operation that it computes."""

    @property
    def within(self) -> Callable[[Any, float, float], bool] | None:
        """`within(array, least, most)`, for kernels that need settings cast and checked for them.

        None if they take any real dtype, and themselves make a row NaN for a value out of range.
        """

    def launch(self, kernel: str, axis: int, slots: Operands, /) -> bool | None:
        """`slots` holds the operands, and an empty array for each result that is wanted.

        An array has the logits' rank, or lacks the `missing_axes` of its extent. Returns True if
        the kernel met what may be a bad value, and can say so without waiting for a device.
        """
