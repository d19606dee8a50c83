"""What a definition sees: rows of logits, and a backend for all that the array API lacks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from .operation import Operation
from .types import Array, Arrays, DType, Names, PerRow, Shape

T = TypeVar("T")
Step: TypeAlias = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""`step(sums, slices)` returns the new sums, and its results for the slices."""

# A plain local, read with getattr, is the one kind of setting that torch.compile follows.
# It compiles again if an attribute has appeared, so a setting is deleted when it ends.
settings = threading.local()


def is_portable() -> bool:
    """Whether this thread is inside `portable()`."""
    return getattr(settings, "portable", False)


def as_dict(record: NamedTuple) -> dict[str, Any]:
    """`_asdict`, which torch.compile cannot trace in PyTorch 2.7."""
    return {name: record[at] for at, name in enumerate(type(record)._fields)}


class Rows(NamedTuple):
    """Logits, with what shapes their distribution.

    Once aligned, `axis` is not negative, every array has the rank of `x`, and whatever holds one
    value a row has size 1 on `axis`. Operations return per-row results in that shape too.
    """

    backend: Backend
    x: Array
    axis: Any
    temperature: PerRow | None
    where: Array | None
    raises: bool = False
    """Whether a bad value that can be read is an error. Inside an operation it only gives NaN."""

    def replace(self, **changes: Any) -> Rows:
        return Rows(**{**as_dict(self), **changes})

    def map(self, function: Callable[[Array], Array], axis: int | None = None) -> Rows:
        """Move, slice or detach all of the arrays."""
        temperature = self.temperature
        if temperature is not None and not isinstance(temperature, float):
            temperature = function(temperature)
        return Rows(
            backend=self.backend,
            x=function(self.x),
            axis=self.axis if axis is None else axis,
            temperature=temperature,
            where=None if self.where is None else function(self.where),
            raises=self.raises,
        )


class Backend(Protocol):
    @property
    def xp(self) -> Any: ...
    @property
    def dtypes(self) -> Dtypes: ...
    @property
    def reduce(self) -> Reductions: ...
    @property
    def products(self) -> Products: ...

    def apply(self, op: Operation, rows: Rows, want: Names = (), **operands: Any) -> Arrays:
        """Run an operation on aligned rows, by a kernel or its definition, with derivatives."""

    def fuses_steps(self) -> bool:
        """Whether a loss may be one operation, as no transform or sharding needs its steps."""

    def is_concrete_on_cpu(self, array: Array) -> bool:
        """Whether the values can be read at no cost."""

    def defer(self, find_bad: Callable[[], Array]) -> None:
        """Take note of bad values that cannot be read yet, if they can be reported later."""

    def stop_gradient(self, array: Array) -> Array: ...

    def differentiating(self, *arrays: PerRow | None) -> bool:
        """Whether the steps that follow from these arrays may be differentiated one by one."""

    def if_differentiated(self, array: Array, then: Callable[[], Array], otherwise: Array) -> Array:
        """Choose flags by whether `array` is differentiated, and pay for `then` only if it is."""

    def scan(
        self, step: Callable[[T, Arrays], tuple[T, Arrays]], carry: T, arrays: Arrays, size: int
    ) -> tuple[T, Arrays]:
        """Run `step` on slices of `size` along the first axis, and join its results on that."""

    def is_split(self, array: Array) -> bool:
        """Whether the array may lie in blocks, which a reshape would move."""

    def across(self, axes: Shape) -> Backend:
        """A backend whose rows span several axes."""

    def scalar(self, value: float, dtype: DType, like: Array) -> Array: ...

    def arange(self, length: int, dtype: DType, like: Array) -> Array: ...

    def threefry(self, *words: Array) -> tuple[Array, Array]: ...


class Dtypes(Protocol):
    def kind(self, dtype: DType) -> str | None:
        """`"float"`, `"integer"` or `"bool"`; None for the rest."""

    def is_signed(self, dtype: DType) -> bool: ...

    def compute(self, dtype: DType) -> DType:
        """float32 for half precision."""

    def default_float(self, like: Array) -> DType: ...

    def widest_float(self, like: Array) -> DType: ...

    def index(self, like: Array) -> DType: ...

    def of_product(self, like: Array, *dtypes: DType) -> DType:
        """The dtype of a linear layer."""


class Reductions(Protocol):
    """Steps along rows that libraries do in different ways. Each keeps its axis."""

    fuses_rows: bool
    """Whether a compiler makes one GPU kernel of a row, in which a step on each entry is cheap."""

    def max(self, values: Array, axis: int) -> Array:
        """It may pass over a NaN, as XLA's does."""

    def any(self, flags: Array, axis: int) -> Array: ...

    def sum(self, values: Array, axis: int) -> Array:
        """Accurate at any length and layout."""

    def total(self, values: Array) -> Array:
        """The sum of everything, with no axes."""

    def all_within(self, values: Array, least: float, most: float) -> bool:
        """For concrete values. False for NaN, and wherever it cannot tell quickly."""

    def positions(self, like: Array, axis: int) -> Array:
        """Each entry's index along `axis`, in a shape that broadcasts to `like`."""

    def pick(self, values: Array, indices: Array, axis: int) -> Array: ...

    def add_at(self, values: Array, indices: Array, terms: Array, axis: int) -> Array:
        """The transpose of `pick`: add `terms` to `values` at `indices`, maybe in place."""

    def lookup(self, table: Array, indices: Array) -> Array:
        """`table[indices]`, for a vector and indices of any shape."""

    def squeeze(self, array: Array, axis: int) -> Array: ...

    def move_axis(self, array: Array, source: int, destination: int) -> Array: ...

    def largest(self, values: Array, count: int | None) -> Array:
        """The `count` largest along the last axis, or all, from the largest down."""

    def running_sum(self, values: Array) -> Array:
        """Along the last axis."""

    def among_first(self, flags: Array, count: Array) -> Array:
        """True up to the `count`th set flag along the last axis, and False at any later one."""


class Products(Protocol):
    """The matrix products of a linear head, and its loop over the tokens."""

    def on_accelerator(self, like: Array) -> bool: ...

    def may_branch_on(self, size: int) -> bool:
        """False for a size that an exported program must leave open."""

    def can_pad(self, array: Array, axis: int) -> bool:
        """Whether lengthening the axis is a plain copy, on the devices that hold the array."""

    def count_shards(self, array: Array) -> int:
        """Among how many devices the first axis is split, or 0 if that is not known yet."""

    def with_whole_features(self, weight: Array) -> Array:
        """Gather a weight whose features may be split, so that no turn of a loop has to."""

    def scan_tokens(
        self, step: Step, sums: Arrays, arrays: Arrays, size_for: Callable[[int], int], shards: int
    ) -> tuple[Arrays, Arrays]:
        """`scan`, from sums of 0. A device takes its own n tokens in slices of `size_for(n)`."""

    def columns(self, matrix: Array, start: int, count: int) -> Array:
        """A slice whose `start` was carried through `scan`, and so may be traced."""

    def checkpointed(self, step: Step, weights: list[Array]) -> Step:
        """`step`, which is run again in the backward pass if autograd would keep its logits."""

    def projector(self) -> Callable[[Array, Array], Array]:
        """A function for `hidden @ weight.T`. Each call of it may overwrite the last result."""

    def add_product(
        self, total: Array | None, a: Array, b: Array, axis: int, out: Array | None
    ) -> Array:
        """Sum `a * b` over `axis` of a and the first of b. Add that to `total`, maybe in place.

        With no `total`, it is written into `out`, which is given only where `may_overwrite`.
        """

    def may_overwrite(self, *operands: Any) -> bool:
        """Whether a step on these may write its result into an existing array."""

    def scaled(self, array: Array, factor: Array, dtype: DType) -> Array:
        """`array * factor`, rounded to `dtype`."""

    def apply(self, op: Operation, rows: Rows, want: Names, out: Arrays, **operands: Any) -> Arrays:
        """`Backend.apply`, which may write a result over the array of its name in `out`."""
