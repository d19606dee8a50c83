"""Faster row operations. A kernel fills arrays that it is given, and knows no public option."""

from collections.abc import Container
from typing import Protocol

from .._core.types import Operands


class KernelFailure(Exception):
    """A kernel could not be compiled or started. The launcher has warned; use the definition."""


class Launcher(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def kernels(self) -> Container[str]:
        """The `Operation.kernel` of each operation that it computes."""

    def launch(self, kernel: str, axis: int, slots: Operands, /) -> None:
        """`slots` holds the operands, and an empty array for each result that is wanted."""
