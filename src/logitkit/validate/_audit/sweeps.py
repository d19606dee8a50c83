"""The shapes and layouts on which kernels break, though their arithmetic is right."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._common.host import Floats
from .cases import Case
from .layouts import BROADCAST, CONTIGUOUS


class Sweep(NamedTuple):
    widths: tuple[int, ...]
    tall: tuple[tuple[int, int], ...]
    moving_maximum: tuple[tuple[int, int], ...]
    strided: bool = True


SWEEPS = {
    "full": Sweep(
        widths=(
            *(2**k + step for k in range(2, 13) for step in (-1, 0, 1)),
            *(2**k + step for k in range(13, 17) for step in (0, 1)),
            *(2, 96, 192, 1000),
        ),
        # The last has more rows than the second axis of a CUDA grid.
        tall=((9, 5), (16, 64), (33, 1025), (128, 32), (257, 67), (1025, 17), (2**16 + 1, 2)),
        moving_maximum=((131, 131), (17, 4099)),
    ),
    "short": Sweep((63, 64, 1024, 1025, 2**14), ((257, 17),), ((131, 131),)),
    "large": Sweep((), ((2049, 520), (128, 16_391)), (), strided=False),
}
_WIDE = 2**13  # a case this wide has only two rows, to keep the reference quick

# So far above the rest that exp overflows in every dtype if the maximum is missed.
_SPIKE = 1024.0
# Enough to hold a share of even a wide row's mass, so that leaving it out of the sum shows.
_HEAVY = 10.0
_DISTINCT_ROWS = 61


def sweep_cases(sweep: Sweep, layouts: Iterable[str]) -> Iterator[Case]:
    """Yield cases whose logits are exact in every dtype."""
    rng = np.random.default_rng(0)

    def mild(rows: int, classes: int) -> Floats:
        # Few distinct values and rows keep the reference cheap. Neighbouring rows get different
        # offsets, so a kernel that uses the wrong row's sum fails.
        pool = min(rows, _DISTINCT_ROWS)
        values = rng.integers(-6, 7, (pool, classes)) / 2 - np.arange(pool)[:, None] % 13 / 4
        return values[np.arange(rows) % pool]

    def case(name: str, logits: Floats, layout: str = CONTIGUOUS) -> Case:
        rows, classes = logits.shape
        labels = rng.integers(0, classes, size=(rows,))
        labels[[0, -1]] = classes - 1, 0
        name = f"{rows:,} x {classes:,}{name and ', '}{name}"
        return Case(name, logits, tuple(labels.tolist()), layout=layout)

    for width in sweep.widths:
        logits = mild(2 if width >= _WIDE else 6, width)
        places = [-1, 0, width // 2]
        logits[0, places] = _HEAVY
        for row, place in zip(logits[1:], places, strict=False):
            row[place] = _SPIKE
        yield case("", logits)
    for shape in sweep.tall:
        yield case("", mild(*shape))
    for rows, width in sweep.moving_maximum:
        logits = mild(1, width).repeat(rows, axis=0)
        logits[np.arange(rows), np.linspace(0, width - 1, rows).astype(int)] = _SPIKE
        yield case("moving maximum", logits)
    for layout in layouts if sweep.strided else ():
        for rows, width in (3, 4), (10, 64), (3, 2051):
            repeated = layout == BROADCAST
            logits = mild(1, width).repeat(rows, axis=0) if repeated else mild(rows, width)
            yield case(layout, logits, layout)
