"""The `Launcher` on Triton: which kernels each primitive starts.

Rows that fit in a tile take one kernel, and are read once. A longer row is split among programs,
each of which summarises its part, so that even a single row keeps the whole card busy.
"""

import functools
import math
from typing import Any

from ..._types import Array, Limits, PerRow, Stream
from ..launched import resized
from . import cut, draw, normalise, plan, score, tiling
from .shift import TINY
from .tiling import Reach, Tiling


def _inverted(temperature: PerRow) -> PerRow:
    """The kernels take a number as its reciprocal."""
    if not isinstance(temperature, float):
        return temperature
    return math.inf if temperature < TINY.value else max(1 / temperature, TINY.value)


def _with_last_axis(operand: Any) -> Any:
    return operand[..., None] if hasattr(operand, "shape") else operand


class TritonLauncher:
    def __init__(self, memory: plan.Memory) -> None:
        self.memory, self.launch = memory, functools.partial(plan.launch, memory)

    def normalise(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        log: bool, stats: Array, out: Array, /,
    ) -> None:  # fmt: skip
        tiles = self._tiles(x, axis, tiling.NORMALISE)
        if tiles.parts > 1:
            stats = self._beside(x, axis, 3) if stats is None else stats
            self.score(x, axis, temperature, where, None, 0, stats, None, None, None)
        rows = x, _inverted(temperature), where
        self.launch(
            normalise.normalise, tiles, axis, *rows, stats, out, flags=(log, tiles.parts == 1)
        )

    def normalise_gradient(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        log: bool, stats: Array, upstream: Array, out: Array, /,
    ) -> None:  # fmt: skip
        tiles = self._tiles(x, axis, tiling.NORMALISE_GRADIENT)
        given, sums = (x, _inverted(temperature), where, stats, upstream), [None, None]
        if tiles.parts > 1:
            sums = [self._beside(x, axis, tiles.parts) for _ in sums]
            self.launch(normalise.weigh_upstream, tiles, axis, *given, *sums, flags=(log,))
            sums = self._added(sums, axis, 1)
        self.launch(normalise.normalise_gradient, tiles, axis, *given, *sums, out, flags=(log,))

    def score(
        self, x: Array, axis: int, temperature: PerRow, where: Array, labels: Array, skip: int,
        stats: Array, log_prob: Array, logsumexp: Array, mean: Array, counted: Array = None, /,
    ) -> None:  # fmt: skip
        rows, parts = (x, _inverted(temperature), where), None
        tiles = self._tiles(x, axis, tiling.REDUCE)
        while tiles.parts > 1:
            parts = self._summaries(tiles, axis, rows, parts, mean is not None)
            tiles = self._tiles(parts, axis, tiling.REDUCE, tiles.parts)
        results = stats, log_prob, logsumexp, mean, counted
        self.launch(score.score, tiles, axis, *rows, parts, labels, skip, x.shape[axis], *results)

    def score_gradient(
        self, x: Array, axis: int, temperature: PerRow, where: Array, labels: Array, skip: int,
        stats: Array, log_prob: Array, logsumexp: Array, mean: Array, factor: PerRow, out: Array, /,
    ) -> None:  # fmt: skip
        tiles, rows = self._tiles(x, axis, tiling.ENTRYWISE), (x, _inverted(temperature), where)
        upstream = log_prob, logsumexp, mean, factor
        self.launch(score.score_gradient, tiles, axis, *rows, labels, skip, stats, *upstream, out)

    def label_loss(
        self, x: Array, axis: int, labels: Array, skip: int, mean: bool, stats: Array, out: Array, /
    ) -> PerRow:
        log_probs, counted = self._beside(x, axis, 1), self._beside(x, axis, 1)
        self.score(x, axis, None, None, labels, skip, stats, log_probs, None, None, counted)
        terms = self._added([log_probs.ravel(), counted.ravel()], 0, tiling.TOTAL.whole)
        tiles, factor = self._tiles(terms[0], 0, tiling.TOTAL), self.memory.empty(x, ())
        self.launch(score.total_loss, tiles, 0, *terms, out, factor, flags=(mean,))
        # On the CPU, in the interpreter, a bad label is owed its error.
        return None if plan.INTERPRETED and math.isnan(out) else factor

    def cut(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        limits: Limits, out: Array, /,
    ) -> None:  # fmt: skip
        tiles = self._tiles(x, axis, tiling.CUT)._replace(parts=1)
        self.launch(cut.cut, tiles, axis, x, _inverted(temperature), where, *limits, out)

    def draw(
        self, x: Array, axis: int, temperature: PerRow, where: Array,
        limits: Limits | None, stream: Stream, out: Array, /,
    ) -> None:  # fmt: skip
        if limits is not None:
            kept = self.memory.empty(x, x.shape, "bool")
            self.cut(x, axis, temperature, where, limits, kept)
            where = kept
        rows, length, count = (x, _inverted(temperature), where), x.shape[axis], out.shape[-1]
        tiles, blocks = tiling.for_blocks(length), None
        if tiles.parts > 1:
            blocks = self._summaries(tiles, axis, rows, None, False)
        given, shape = [*rows, blocks, *stream.seed, *stream.step], resized(x.shape, axis, 1)
        if count > 1:
            given = list(map(_with_last_axis, given))
            shape += (count,)
        tiles, out = tiling.for_draws(length), out.reshape(shape)
        self.launch(draw.draw, tiles, axis, out, *given, count, flags=(stream.seed_per_row,))

    def _tiles(self, array: Array, axis: int, reach: Reach, length: int | None = None) -> Tiling:
        _, shape, strides = self.memory.layout(array)
        return tiling.for_rows(shape, strides, axis, length or shape[axis], reach)

    def _beside(self, x: Array, axis: int, size: int) -> Array:
        return self.memory.empty(x, resized(x.shape, axis, size))

    def _summaries(self, tiles: Tiling, axis: int, rows: Any, parts: Array, mean: bool) -> Array:
        out = self._beside(rows[0], axis, tiles.parts * (4 if mean else 2))
        self.launch(score.summarise_parts, tiles, axis, *rows, parts, out, flags=(mean,))
        return out

    def _added(self, pair: list[Array], axis: int, longest: int) -> list[Array]:
        """Add up two arrays along `axis`, until they are no longer than `longest`."""
        while pair[0].shape[axis] > longest:
            tiles = self._tiles(pair[0], axis, tiling.REDUCE)
            sums = [self._beside(array, axis, tiles.parts) for array in pair]
            self.launch(score.add_parts, tiles, axis, *pair, *sums)
            pair = sums
        return pair
