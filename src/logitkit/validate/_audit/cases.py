"""The hard inputs that `audit` tries."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._common.host import FORMATS, Floats
from .layouts import CONTIGUOUS

# Above float16's largest number, so that a sum of ones overflows, and odd.
LONG_ROW = 70_001


class Case(NamedTuple):
    name: str
    logits: Floats  # (rows, classes), exact in the dtype under test
    labels: tuple[int, ...]
    by_convention: bool = False  # mathematics leaves the answer open
    layout: str = CONTIGUOUS


def hard_cases(dtype: str) -> list[Case]:
    """List the cases, the plainest first. They share few shapes, as JAX compiles for each."""
    inf, nan, largest = np.inf, np.nan, FORMATS[dtype].largest
    huge = min(1e8, largest / 2)
    rng = np.random.default_rng(0)
    spread = rng.normal(size=(8, 67)) * np.geomspace(0.01, 30, 8)[:, None]
    long_row = rng.choice(rng.normal(size=200) * 3, size=LONG_ROW)

    def case(name: str, logits: ArrayLike, *labels: int, by_convention: bool = False) -> Case:
        return Case(name, _round_to(np.atleast_2d(logits), dtype), labels, by_convention)

    return [
        case("ordinary row", [2.0, 1.0, 0.1], 1),
        case("large logits", [1000, 1001, 1002], 0),
        case("very negative logits", [-1002, -1001, -1000], 0),
        case("huge equal logits", [huge, huge, huge], 0),
        case("limits of the dtype", [largest, 0, -largest], 1),
        case("confident and right", [0, -20, -40], 0),
        case("confident and wrong", [0, -200, -2000], 2),
        case("masked entry", [-inf, 0, 1], 2),
        case("masked with the dtype's minimum", [-largest, 0, 1], 1),
        case("one class", [3.0], 0),
        case("rows far apart", [[0, 1, 2], [1000, 1001, 1002]], 0, 2),
        case("NaN beside a sound row", [[0, nan, 1], [0.0, 1, 2]], 0, 1),
        case("random rows", spread, *rng.integers(67, size=8).tolist()),
        case("random rows, top label", spread - 50, *spread.argmax(axis=1).tolist()),
        case("long flat row", np.zeros(LONG_ROW), 0),
        case("long random row", long_row, LONG_ROW - 1),
        case("long tail", np.r_[0, np.full(LONG_ROW - 1, -17)], 0),
        case("long row, maximum last", np.r_[long_row[1:], 120], 0),
        case("long row, masked start", np.r_[np.full(2**16, -inf), long_row[2**16 :]], 2**16),
        case("label on a masked entry", [-inf, 0, 1], 0, by_convention=True),
        case("no live entry", [-inf, -inf, -inf], 0, by_convention=True),
        case("+inf entries", [inf, 0, inf], 0, by_convention=True),
    ]


def _round_to(values: Floats, dtype: str) -> Floats:
    if dtype != "bfloat16":
        return values.astype(dtype).astype(np.float64)
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.ldexp(np.rint(fraction * 256), exponent - 8)
