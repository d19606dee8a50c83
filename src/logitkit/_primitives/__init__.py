"""The row primitives and their array API definitions."""

from .._types import Array, DType, Limits, Rows, Scores, Stream
from . import cut, draw, normalise, score


class Primitives:
    """What a kernel may replace. A subclass overrides the methods that it can do faster.

    All take aligned `Rows`, and are differentiable where the result is a float.
    """

    @property
    def name(self) -> str:
        return "definitions"

    def normalise(self, rows: Rows, log: bool, dtype: DType) -> Array:
        """softmax, or log_softmax."""
        return normalise.normalise(rows, log, dtype)

    def score(self, rows: Rows, labels: Array, logsumexp: bool, mean: bool) -> Scores:
        """Summarise each row. `logsumexp` is only asked for at temperature 1.

        `labels` is None, or holds a class, `SKIP` (0, gradient 0) or `SPOIL` (NaN) for each row.
        """
        return score.score(rows, labels, logsumexp, mean)

    def label_loss(self, rows: Rows, labels: Array, skip: int, mean: bool) -> Array | None:
        """Minus the sum or mean of `score`'s log-probabilities, in one step, on unchecked labels.

        `labels` has the batch shape. None leaves the work, and any error, to `cross_entropy`.
        """
        return None

    def cut(self, rows: Rows, limits: Limits) -> Array:
        """Booleans for the entries within the limits. Dead entries and NaN rows may be either."""
        return cut.cut(rows, limits, cut.sorted_boundary)

    def filtered(self, rows: Rows, limits: Limits | None) -> Array:
        """The shifted logits, with -inf beyond the limits; at temperature 0, beyond the first."""
        return cut.filtered(rows, limits)

    def draw(self, rows: Rows, limits: Limits | None, stream: Stream, count: int) -> Array:
        """`count` indices a row on a new last axis of the batch shape, or `NO_DRAW`."""
        return draw.draw(rows, None if limits is None else self.cut(rows, limits), stream, count)


DEFINITIONS = Primitives()
