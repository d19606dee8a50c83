"""Line up the two arguments of `compare`: their shapes, classes, mask and precisions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from .._common.host import (
    FORMATS,
    FP8_ADVICE,
    RAW_16_BITS,
    dtype_name,
    is_floating,
    require_array,
    require_count,
    require_real,
    to_numpy,
)
from .._common.tiles import one_a_row


class Pair(NamedTuple):
    arrays: tuple[Any, Any]  # of one rank
    names: tuple[str, str]
    axis: int
    batch: tuple[int, ...]
    classes: int
    mask: NDArray[np.bool_]  # of the batch shape
    precisions: tuple[str, str]
    bits: bool  # whether 16-bit integers hold bfloat16
    entrywise: bool

    @property
    def rows(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def precision(self) -> str:
        """The coarser of the two."""
        return next(name for name in FORMATS if name in self.precisions)


def line_up(
    a: Any,
    b: Any,
    name: str,
    axis: int,
    precision: Any,
    mask: Any,
    classes: int | None,
    entrywise: bool,
) -> Pair:
    """`name` is the argument that gave `b`."""
    a, b = require_array(a, "a"), require_array(b, name)
    shapes = f"a is {tuple(a.shape)} and {name} is {tuple(b.shape)}"
    # Rows keep the coordinates that they have in `a`.
    if b.ndim == a.ndim + 1 and b.shape[0] == 1:
        b = b[0, ...]
    elif a.ndim == b.ndim + 1 and a.shape[0] == 1:
        b = b[None, ...]
    if a.ndim != b.ndim:
        raise ValueError(f"the shapes differ: {shapes}")
    axis = normalize_axis_index(axis, a.ndim)
    batch, other = ((*x.shape[:axis], *x.shape[axis + 1 :]) for x in (a, b))
    if batch != other:
        raise ValueError(f"the shapes differ: {shapes}")
    if 0 in (*a.shape, *b.shape):
        raise ValueError(f"there is nothing to compare: {shapes}")
    classes = _count_classes(classes, a.shape[axis], b.shape[axis], shapes, entrywise)
    chosen = None if precision is None else dtype_name(precision)
    if chosen is not None and chosen not in FORMATS:
        raise ValueError(f"precision is {precision!r}, but it must be one of {', '.join(FORMATS)}")
    precisions = _precision(a, "a", chosen), _precision(b, name, chosen)
    mask = _read_mask(mask, batch, axis)
    return Pair(
        (a, b), ("a", name), axis, batch, classes, mask, precisions, chosen == "bfloat16", entrywise
    )


def _count_classes(classes: int | None, in_a: int, in_b: int, shapes: str, entrywise: bool) -> int:
    fewer = min(in_a, in_b)
    if classes is not None:
        require_count(classes, "classes", 1 if entrywise else 2)
        if classes > fewer:
            raise ValueError(f"classes is {classes}, but {shapes}")
        return int(classes)
    if fewer == 1 and not entrywise:
        raise ValueError(
            f"a row of one class has probability 1 whatever its logit, and {shapes}; set the class"
            " axis, or pass entrywise=True (--entrywise) for a binary classifier or a regression"
        )
    if in_a != in_b:
        raise ValueError(
            f"the shapes differ: {shapes}; if a vocabulary is padded, set classes to its true size"
        )
    return int(fewer)


def _precision(x: Any, argument: str, chosen: str | None) -> str:
    name = dtype_name(x.dtype)
    if name == "void8":
        raise TypeError(
            f"{argument} holds untyped 8-bit values, as np.save writes for {FP8_ADVICE}"
        )
    if name != RAW_16_BITS:
        require_real(x, argument)
    elif chosen != "bfloat16":
        raise TypeError(
            f"{argument} holds untyped 16-bit values, as np.save writes for bfloat16;"
            " set the precision to bfloat16 to read them as such"
        )
    if chosen is None and is_floating(name) and name not in (*FORMATS, "float96", "float128"):
        raise TypeError(f"{argument} is {name}, which has no default limits; set the precision")
    return chosen or (name if name in FORMATS else "float64")


def _read_mask(mask: Any, batch: tuple[int, ...], axis: int) -> NDArray[np.bool_]:
    if mask is None:
        return np.broadcast_to(True, batch)
    mask = require_array(mask, "mask")
    require_real(mask, "mask")
    values = to_numpy(mask)
    if (other := (values != 0) & (values != 1)).any():
        raise ValueError(
            f"mask holds {values[other][0]}, but it must hold True or 1 at the positions to"
            " compare, and False or 0 elsewhere"
        )
    if not values.any():
        raise ValueError("there is nothing to compare: mask keeps no position")
    # The mask may lack or have a leading axis of size 1, as the logits may.
    if batch == (1, *values.shape) or values.shape == (1, *batch):
        values = values.reshape(batch)
    return one_a_row(values.astype(bool), "mask", batch, axis)
