"""Each row's top class."""

from math import inf

from .._core.operation import FLAG, Operation, Result
from .._core.protocols import Rows
from .._core.types import Array, Arrays, Names
from .shift import live_logits, row_maximum


def top_class(rows: Rows) -> Array:
    """The index of the largest live logit, the lowest among equals, and 0 in a row with NaN."""
    rows = rows.replace(temperature=None).map(rows.backend.stop_gradient)
    return rows.backend.apply(ARGMAX, rows, k=1)["tokens"]


def argmax(rows: Rows, want: Names, *, k: int) -> Arrays:
    """`top_k` with k = 1, by two maxima, so that a row that is split need not be gathered."""
    backend, xp, x = rows.backend, rows.backend.xp, live_logits(rows)
    exact = xp.float32 if x.shape[rows.axis] <= 2**24 else backend.dtypes.widest_float(x)
    positions = xp.astype(backend.reduce.positions(x, rows.axis), exact)
    keys = xp.where(x == row_maximum(rows, x), -positions, -inf)
    return {"tokens": -backend.reduce.max(xp.where(xp.isnan(x), 0.0, keys), rows.axis)}


ARGMAX = Operation(
    "argmax", argmax, {"tokens": Result(1, "index")}, operands={"k": FLAG}, kernel="top_k"
)
