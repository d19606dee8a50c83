"""The types in public signatures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np


class Shaped(Protocol):
    """An array of any library."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


Floats: TypeAlias = np.ndarray[Any, np.dtype[np.floating[Any]]]
Indices: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
OnHost: TypeAlias = np.ndarray[Any, Any] | Sequence[Any]
ArrayLike: TypeAlias = Shaped | Sequence[Any] | float
"""An array, nested lists or a number."""
Reduction: TypeAlias = Literal["mean", "sum", "none"]

if TYPE_CHECKING:
    import typing_extensions

    # A list says nothing of the type, and gives a NumPy array.
    ArrayT = typing_extensions.TypeVar("ArrayT", bound=Shaped, default=Floats)
else:
    ArrayT = TypeVar("ArrayT", bound=Shaped)
