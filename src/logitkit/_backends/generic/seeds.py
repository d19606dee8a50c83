"""Random seeds for a library that has no generator and traces nothing."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._core.types import Array
from ..._definitions.sampling import Words, words_of

if TYPE_CHECKING:
    from .backend import GenericBackend


class GenericSeeds:
    def __init__(self, backend: "GenericBackend") -> None:
        self.backend = backend

    def traceable(self, numbers: Any) -> Any:
        """Hold an int32, or `Words`, so that a new value does not compile the call again."""
        return numbers

    def is_tracing(self) -> bool:
        """Whether this library would repeat a value that is drawn on the host now."""
        return False

    def would_freeze(self, generator: Any, like: Array) -> bool:
        """Whether a draw from `generator`, or from None, for this library's logits would repeat."""
        return self.is_tracing()

    def fresh(self, generator: Any, like: Array) -> Words:
        """64 bits from a generator of this library, or from its default source."""
        return words_of(int.from_bytes(os.urandom(8)))

    def agreed(self, words: Words, like: Array) -> Words:
        """The same words in every process that holds a part of `like`."""
        return words

    def rewinder(self, generator: Any) -> Callable[[], None]:
        """What puts a generator of this library back as it is now."""
        return lambda: None

    def key_words(self, seed: Array, could_be_row_seeds: bool) -> Words | None:
        """The words of a random key, or None for any other array."""
        return None
