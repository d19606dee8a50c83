"""The records that pass between the public functions, the definitions and the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from ._backends.base import Backend

Array: TypeAlias = Any
DType: TypeAlias = Any
Axes: TypeAlias = int | tuple[int, ...] | None
PerRow: TypeAlias = Any
"""A number, or an array with one value a row."""


class _Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=_Shaped)


class Rows(NamedTuple):
    """Logits, with what shapes their distribution.

    Once aligned, `axis` is not negative, every array has the rank of `x`, and whatever holds one
    value a row has size 1 on `axis`. Row primitives return per-row results in that shape too.
    """

    backend: Backend
    x: Array
    axis: Any
    temperature: PerRow = None
    where: Array = None


class Scores(NamedTuple):
    """What a loss needs of each row. All are 0 in a skipped row, and None unless asked for."""

    log_prob: Array
    logsumexp: Array
    mean_log_prob: Array


class Limits(NamedTuple):
    """How long a prefix of each row's ranking to keep. None sets no limit."""

    entries: PerRow
    mass: PerRow
    ratio: PerRow


class Words(NamedTuple):
    """A 64-bit number as two int32, which every library has."""

    low: PerRow
    high: PerRow


class Stream(NamedTuple):
    """Where a call's random numbers come from."""

    seed: Words
    step: Words
    seed_per_row: bool
