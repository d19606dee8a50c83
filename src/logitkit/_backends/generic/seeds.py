"""Random seeds for a library that has no generator and traces nothing."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._core.types import Array
from ..._definitions.stream import Seed, Words

if TYPE_CHECKING:
    from .backend import GenericBackend


class GenericSeeds:
    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def traceable(self, numbers: Any) -> Any:
        """Wrap integers so that tracing treats them as inputs, and a new value compiles nothing."""
        return numbers

    def is_tracing(self) -> bool:
        """Whether this library is tracing, and would bake a seed drawn now into its program."""
        return False

    def would_freeze(self, generator: Any, like: Array) -> bool:
        """Whether a seed drawn now from `generator`, or the default one, would be reused."""
        return self.is_tracing()

    def fresh(self, generator: Any, like: Array) -> Seed:
        """64 bits from a generator of this library, or from its default source."""
        return int.from_bytes(os.urandom(8))

    def agreed(self, seed: Seed, like: Array) -> Seed:
        """The same seed in every process that holds a part of `like`."""
        return seed

    def rewinder(self, generator: Any) -> Callable[[], None]:
        """Return a function that restores the generator's present state."""
        return lambda: None

    def key_words(self, seed: Array, could_be_row_seeds: bool) -> Words | None:
        """The words of a random key, or None for any other array."""
        return None
