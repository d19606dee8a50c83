"""The `Launcher` on Triton: which kernels each operation starts.

Rows that fit in a tile take one kernel, and are read once. A longer row is split among programs,
each of which summarises its part, so that even a single row keeps the whole card busy.
"""

import functools
import math
from typing import Any

from ..._core.types import Array, Operands, PerRow
from ..._definitions.score import SKIP
from . import filters, kl, plan, sampling, score, softmax, tiling
from .shift import TINY
from .tiling import Reach, Tiling

_FILTERS = ("top_k", "top_p", "min_p")
_STREAM = ("seed_low", "seed_high", "step_low", "step_high", "row_number")
_SCORES = (
    *("log_prob", "logsumexp", "entropy", "mean_log_prob", "target_log_prob"),
    *("target_sum", "target_weight", "target_min"),
    *("stats", "mean_shifted", "mean_stats", "target_stats", "counted"),
)
_SCORE_GRAD = (
    *("stats", "labels", "targets", "class_weight", "mean_shifted", "mean_stats", "target_stats"),
    *("grad_log_prob", "factor", "grad_logsumexp", "grad_entropy"),
    *("grad_mean_log_prob", "grad_target_log_prob", "grad_x"),
)


def _rows(slots: Operands) -> tuple[Array, PerRow | None, Array | None]:
    """The kernels take a temperature that is a number as its reciprocal."""
    temperature = slots.get("temperature")
    if isinstance(temperature, (int, float)):
        temperature = math.inf if temperature < TINY.value else max(1 / temperature, TINY.value)
    return slots["x"], temperature, slots.get("where")


def _has(slots: Operands, *names: str) -> bool:
    return any(slots.get(name) is not None for name in names)


def _ignore_index(slots: Operands) -> int | None:
    """None if no label can equal it. The kernels read labels as int64, where uint64 wraps."""
    labels, index = slots.get("labels"), slots.get("ignore_index")
    if labels is None:
        return None
    index = SKIP if index is None else index
    least = 0 if "uint" in str(labels.dtype) else -(2**63)
    return index if least <= index < 2**63 else None


def _with_last_axis(operand: Any) -> Any:
    return operand[..., None] if getattr(operand, "ndim", 0) else operand


class TritonLauncher:
    """Each kernel's name is that of a method."""

    name = "triton"

    def __init__(self, memory: plan.Memory, kernels: frozenset[str]) -> None:
        self.memory, self.kernels = memory, kernels
        self.start = functools.partial(plan.launch, memory)

    def launch(self, kernel: str, axis: int, slots: Operands, /) -> None:
        getattr(self, kernel)(axis, slots)

    def softmax(self, axis: int, slots: Operands, log: bool = False) -> None:
        x, stats = slots["x"], slots.get("stats")
        tiles = self._tiles(x, axis, tiling.SOFTMAX)
        if tiles.parts > 1:
            stats = self._stats(x, axis, slots, stats)
        operands = *_rows(slots), stats, slots.get("output")
        self.start(softmax.softmax, tiles, axis, *operands, flags=(log, tiles.parts == 1))

    def log_softmax(self, axis: int, slots: Operands) -> None:
        self.softmax(axis, slots, log=True)

    def softmax_grad(
        self, axis: int, slots: Operands, log: bool = False, from_output: bool = False
    ) -> None:
        x, flags = slots["x"], (log, from_output)
        tiles = self._tiles(x, axis, tiling.SOFTMAX_GRAD)
        given = *_rows(slots), slots["stats"], slots["grad_output"]
        sums: list[Any] = [None] * 3
        if tiles.parts > 1:
            sums[: 2 if log else 3] = self._per_part(x, axis, tiles, 2 if log else 3)
            self.start(softmax.softmax_grad_parts, tiles, axis, *given, *sums, flags=flags)
            sums = self._added(sums, axis, 1)
        operands = *given, *sums, slots.get("grad_x")
        self._gradient(softmax.softmax_grad, tiles, axis, slots, operands, flags)

    def log_softmax_grad(self, axis: int, slots: Operands) -> None:
        self.softmax_grad(axis, slots, log=True)

    def softmax_output_grad(self, axis: int, slots: Operands) -> None:
        self.softmax_grad(axis, slots | {"where": None}, from_output=True)

    def score(self, axis: int, slots: Operands) -> None:
        x, stats, parts = slots["x"], slots.get("stats"), None
        classes, targets = x.shape[axis], slots.get("targets")
        entropy = _has(slots, "entropy", "mean_shifted")
        mean = _has(slots, "mean_log_prob", "mean_stats")
        unit = 2.0 ** -classes.bit_length() if mean else None
        given = *_rows(slots), targets, slots.get("class_weight"), unit
        sections = score.SECTIONS if entropy or mean or targets is not None else 2
        tiles = self._tiles(x, axis, tiling.REDUCE)
        while tiles.parts > 1:
            out = self._per_row(x, axis, tiles.parts * sections)
            self.start(score.score_parts, tiles, axis, *given, parts, out, flags=(entropy, mean))
            parts, tiles = out, self._tiles(out, axis, tiling.REDUCE, tiles.parts)
        labels = slots.get("labels"), _ignore_index(slots), classes
        flags = entropy, mean, stats is not None and stats.shape[axis] > 2
        results = map(slots.get, _SCORES)
        self.start(score.score, tiles, axis, *given, parts, *labels, *results, flags=flags)

    def score_grad(self, axis: int, slots: Operands) -> None:
        tiles = self._tiles(slots["x"], axis, tiling.ENTRYWISE)
        operands = *_rows(slots), *map(slots.get, _SCORE_GRAD)
        self._gradient(score.score_grad, tiles, axis, slots, operands)

    def label_loss(self, axis: int, slots: Operands) -> None:
        log_prob, counted = self._per_row(slots["x"], axis, 1), self._per_row(slots["x"], axis, 1)
        self.score(axis, slots | {"log_prob": log_prob, "counted": counted})
        terms = self._added([log_prob.ravel(), counted.ravel(), None], 0, tiling.TOTAL.whole)
        tiles = self._tiles(terms[0], 0, tiling.TOTAL)
        operands = *terms[:2], slots.get("loss"), slots.get("factor")
        self.start(score.total_loss, tiles, 0, *operands, flags=(bool(slots["mean"]),))

    def label_loss_grad(self, axis: int, slots: Operands) -> None:
        self.score_grad(axis, slots | {"grad_log_prob": slots["grad_loss"]})

    def kl(self, axis: int, slots: Operands) -> None:
        x, q = slots["x"], slots["q"]
        tiles, given = self._tiles(x, axis, tiling.KL), (*_rows(slots), q)
        found: list[Any] = [None] * 5
        if tiles.parts > 1:
            stats = [self._stats(logits, axis, slots, None) for logits in (x, q)]
            sums = self._per_part(x, axis, tiles, 3)
            self.start(kl.kl_parts, tiles, axis, *given, *stats, *sums)
            sums = self._added(sums, axis, 1)
            found, tiles = stats + sums, self._tiles(sums[0], axis, tiling.KL)
        self.start(kl.kl, tiles, axis, *given, *found, slots.get("kl"), slots.get("stats"))

    def kl_grad(self, axis: int, slots: Operands) -> None:
        tiles = self._tiles(slots["x"], axis, tiling.ENTRYWISE)
        operands = *_rows(slots), *map(slots.get, ("q", "stats", "grad_kl", "grad_x", "grad_q"))
        self._gradient(kl.kl_grad, tiles, axis, slots, operands)

    def keep_mask(self, axis: int, slots: Operands) -> None:
        tiles = self._tiles(slots["x"], axis, tiling.KEEP_MASK)._replace(parts=1)
        operands = *_rows(slots), *map(slots.get, _FILTERS), slots["keep"]
        self.start(filters.keep_mask, tiles, axis, *operands)

    def draw(self, axis: int, slots: Operands) -> None:
        x, draws = slots["x"], slots["draws"]
        if _has(slots, *_FILTERS):
            keep = self.memory.empty(x, x.shape, "bool")
            self.keep_mask(axis, slots | {"keep": keep})
            slots = slots | {"where": keep}
        rows, length, count = _rows(slots), x.shape[axis], draws.shape[axis]
        tiles, blocks = tiling.for_blocks(length), None
        if tiles.parts > 1:
            blocks = self._per_row(x, axis, tiles.parts * 2)
            operands = *rows, None, None, None, None, blocks
            self.start(score.score_parts, tiles, axis, *operands, flags=(False, False))
        given = [*rows, blocks, *map(slots.get, _STREAM)]
        if count > 1:
            given, draws = list(map(_with_last_axis, given)), draws[..., None].swapaxes(axis, -1)
        self.start(sampling.draw, tiling.for_draws(length), axis, draws, *given, count)

    def _tiles(self, array: Array, axis: int, reach: Reach, length: int | None = None) -> Tiling:
        _, shape, strides = self.memory.layout(array)
        return tiling.for_rows(shape, strides, axis, length or shape[axis], reach)

    def _per_row(self, x: Array, axis: int, size: int) -> Any:
        return self.memory.empty(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))

    def _per_part(self, x: Array, axis: int, tiles: Tiling, count: int) -> list[Any]:
        return [self._per_row(x, axis, tiles.parts) for _ in range(count)]

    def _stats(self, x: Array, axis: int, slots: Operands, stats: Array | None) -> Array:
        """The maximum and the sum of exponentials of each row."""
        stats = self._per_row(x, axis, 2) if stats is None else stats
        rows = {"x": x, "temperature": slots.get("temperature"), "where": slots.get("where")}
        self.score(axis, rows | {"stats": stats})
        return stats

    def _gradient(
        self, kernel: Any, tiles: Tiling, axis: int, slots: Operands, operands: Any, flags: Any = ()
    ) -> None:
        """Start a kernel whose last operand takes each part's share of `grad_temperature`."""
        parts = total = slots.get("grad_temperature")
        if total is not None and tiles.parts > 1:
            parts = self._per_row(total, axis, tiles.parts)
        self.start(kernel, tiles, axis, *operands, parts, flags=flags)
        if parts is not total:
            self._added([parts, None, None], axis, 1, [total, None, None])

    def _added(
        self, terms: list[Any], axis: int, longest: int, into: list[Any] | None = None
    ) -> list[Any]:
        """Add up to three arrays along `axis`, until they are no longer than `longest`."""
        while terms[0].shape[axis] > longest:
            tiles = self._tiles(terms[0], axis, tiling.REDUCE)
            if into is not None and tiles.parts == 1:
                sums = into
            else:
                sums = [a if a is None else self._per_row(a, axis, tiles.parts) for a in terms]
            self.start(score.add_parts, tiles, axis, *terms, *sums)
            terms = sums
        return terms
