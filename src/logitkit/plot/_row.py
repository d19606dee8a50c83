"""Which entries of a row get a bar, and what each is called."""

from collections.abc import Collection, Mapping, Set
from typing import Any, TypeAlias

import array_api_compat as compat  # type: ignore[import-untyped, unused-ignore]
import numpy as np

from ..validate._common.host import (
    Floats,
    require_array,
    require_count,
    require_real,
    to_logits,
    to_numpy,
)

Labels: TypeAlias = Collection[Any]
_SPACE = "\N{OPEN BOX}"


class Row:
    def __init__(self, logits: Any, labels: Labels | None, top: int, ranked: bool = False) -> None:
        logits = require_array(logits, "logits")
        require_real(logits, "logits")
        shape = tuple(logits.shape)
        if not shape or 0 in shape or any(size != 1 for size in shape[:-1]):
            raise ValueError(f"logits has shape {shape}, but a plot takes one row of classes")
        self.logits = to_logits(logits).ravel()
        classes = self.logits.size
        if np.isnan(self.logits).any():
            raise ValueError(f"logits[{np.isnan(self.logits).argmax()}] is NaN: nothing to plot")
        names = _in_class_order(range(classes) if labels is None else labels, classes)
        require_count(top, "top", 1)

        folds = classes > top + 1  # a bar for "1 others" may as well show that entry
        order = np.argsort(-self.logits, kind="stable") if folds or ranked else np.arange(classes)
        self.shown, self.rest = np.split(order, [top if folds else classes])
        self.names = [_visible(str(names[i])) for i in self.shown.tolist()]
        if folds:
            self.names.append(f"{self.rest.size:,} others")

    def fold(self, mass: Floats) -> Floats:
        """Return the height of each bar: the shown entries, then the sum of the rest."""
        heights = mass[self.shown]
        return np.append(heights, mass[self.rest].sum()) if self.rest.size else heights


def _in_class_order(labels: Any, classes: int) -> list[Any]:
    if isinstance(labels, Set):
        raise TypeError("labels is a set, which has no order; pass a list")
    if len(labels) != classes:
        raise ValueError(f"labels has {len(labels)} entries, but logits has {classes}")
    if isinstance(labels, Mapping):
        if missing := [i for i in range(classes) if i not in labels]:
            raise ValueError(f"labels has no key {missing[0]}; a dict maps class indices to names")
        return [labels[i] for i in range(classes)]
    # Iterating goes by position, where indexing a pandas Series would go by its index.
    return list(to_numpy(labels) if compat.is_array_api_obj(labels) else labels)


def _visible(name: str) -> str:
    """Show what would be blank: outer spaces, which tell tokens apart, and control characters."""
    if not name:
        return '""'
    inner = name.strip(" ")
    leading = len(name) - len(name.lstrip(" "))
    marked = (_SPACE * leading + inner).ljust(len(name), _SPACE)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in marked)
