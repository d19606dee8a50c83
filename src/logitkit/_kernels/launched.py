"""Row primitives on top of a launcher: code that fills arrays which it is given.

The C++ extension and the Triton kernels are both launchers. Their arguments are aligned as in
`Rows`, and per-row ones may be numbers. `stats` has size 3 on the axis and holds what a gradient
needs: the row's maximum, its total mass less 1, and its live count (0 if the mean is -inf).
"""

from typing import Any, Protocol

from .._primitives import Primitives
from .._primitives.score import SKIP
from .._types import Array, DType, Limits, PerRow, Rows, Scores, Stream


class Launcher(Protocol):
    """Each call starts with the logits, axis, temperature and mask. None is an absent array."""

    def normalise(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        log: bool, stats: Array, out: Array, /,
    ) -> None: ...  # fmt: skip

    def normalise_gradient(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        log: bool, stats: Array, upstream: Array, out: Array, /,
    ) -> None: ...  # fmt: skip

    def score(
        self, x: Array, axis: int, temperature: PerRow, where: Array, labels: Array, skip: int,
        stats: Array, log_prob: Array, logsumexp: Array, mean: Array, /,
    ) -> None:  # fmt: skip
        """A label that is neither a class nor `skip` makes its row NaN."""

    def score_gradient(
        self, x: Array, axis: int, temperature: PerRow, where: Array, labels: Array, skip: int,
        stats: Array, log_prob: Array, logsumexp: Array, mean: Array, factor: PerRow, out: Array, /,
    ) -> None:  # fmt: skip
        """Takes the upstream gradient of each score, that of `log_prob` times `factor`."""

    def label_loss(
        self, x: Array, axis: int, labels: Array, skip: int, mean: bool, stats: Array, out: Array, /
    ) -> PerRow:
        """Return the `factor` for the gradient, or None on finding a bad label."""

    def cut(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        limits: Limits, out: Array, /,
    ) -> None: ...  # fmt: skip

    def draw(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        limits: Limits | None, stream: Stream, out: Array, /,
    ) -> None: ...  # fmt: skip


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Launched(Primitives):
    """For libraries that allocate as NumPy does and take no derivatives."""

    launcher: Launcher

    def __init__(self, library: Any) -> None:
        self.library = library

    def empty(self, like: Array, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.library.empty(shape, dtype)

    def empty_like(self, like: Array, dtype: DType) -> Array:
        return self.library.empty_like(like, dtype)

    def normalise(self, rows: Rows, log: bool, dtype: DType) -> Array:
        backend, x = rows.backend, rows.x
        if dtype != x.dtype and dtype != (computed := backend.compute_dtype(x.dtype)):
            return backend.xp.astype(self.normalise(rows, log, computed), dtype)
        return self.normalise_directly(rows, log, dtype)

    def normalise_directly(self, rows: Rows, log: bool, dtype: DType, stats: Array = None) -> Array:
        """`dtype` is that of the logits, or their compute dtype."""
        _, x, axis, temperature, where = rows
        out = self.empty_like(x, dtype)
        self.launcher.normalise(x, axis, temperature, where, log, stats, out)
        return out

    def score(
        self, rows: Rows, labels: Array, logsumexp: bool, mean: bool, stats: Array = None
    ) -> Scores:
        backend, x, axis, temperature, where = rows
        shape, dtype = resized(x.shape, axis, 1), backend.compute_dtype(x.dtype)
        wanted = (labels is not None, logsumexp, mean)
        scores = Scores(*[self.empty(x, shape, dtype) if flag else None for flag in wanted])
        self.launcher.score(x, axis, temperature, where, labels, SKIP, stats, *scores)
        return scores

    def label_loss(self, rows: Rows, labels: Array, skip: int, mean: bool) -> Array | None:
        out = self.empty(rows.x, (), rows.backend.compute_dtype(rows.x.dtype))
        factor = self.launcher.label_loss(rows.x, rows.axis, labels, skip, mean, None, out)
        return None if factor is None else out

    def cut(self, rows: Rows, limits: Limits) -> Array:
        out = self.empty_like(rows.x, rows.backend.xp.bool)
        self.launcher.cut(*rows[1:], limits, out)
        return out

    def draw(self, rows: Rows, limits: Limits | None, stream: Stream, count: int) -> Array:
        backend, x, axis, temperature, where = rows
        shape = (*x.shape[:axis], *x.shape[axis + 1 :], count)
        out = self.empty(x, shape, backend.index_dtype(x))
        self.launcher.draw(x, axis, temperature, where, limits, stream, out)
        return out
