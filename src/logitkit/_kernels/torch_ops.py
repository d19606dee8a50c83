"""The launched kernels as custom operators, for torch.compile."""

from typing import Any

import torch
from torch import Tensor

from .._backends.torch import TORCH
from .._primitives import DEFINITIONS
from .._primitives.score import SKIP
from .._types import Array, DType, Limits, PerRow, Rows, Scores, Stream, Words
from .launched import Launched, resized
from .torch_glue import all_plain, eager_kernels, new_stats

_ROWS = "Tensor x, int axis, Tensor? temperature, Tensor? where"
_LIMITS = "Tensor? entries, Tensor? mass, Tensor? ratio"


def _operator(name: str, arguments: str, results: str, fake: Any) -> Any:
    """Register `function(kernels, rows, *arguments)`, with `fake(rows, *arguments)` for shapes."""

    def register(function: Any) -> Any:
        def real(x: Tensor, axis: int, temperature: Any, where: Any, *rest: Any) -> Any:
            rows = Rows(TORCH, x.detach(), axis, temperature, where)
            return function(eager_kernels(x, axis), rows, *rest)

        schema = f"({_ROWS}, {arguments}) -> {results}"
        operator = torch.library.custom_op(
            f"logitkit::{name}", real, mutates_args=(), schema=schema
        )
        operator.register_fake(lambda *given: fake(Rows(TORCH, *given[:4]), *given[4:]))
        return operator

    return register


def _like_logits(rows: Rows, *_: Any) -> Tensor:
    return rows.x.new_empty(rows.x.shape)


def _fake_normalised(rows: Rows, log: bool, dtype: DType) -> tuple[Tensor, Tensor]:
    return rows.x.new_empty(rows.x.shape, dtype=dtype), new_stats(rows.x, rows.axis)


@_operator("normalise", "bool log, ScalarType dtype", "(Tensor, Tensor)", _fake_normalised)
def _normalise(kernels: Any, rows: Rows, log: bool, dtype: DType) -> tuple[Tensor, Tensor]:
    stats = new_stats(rows.x, rows.axis)
    return kernels.normalise_directly(rows, log, dtype, stats), stats


@_operator("normalise_gradient", "bool log, Tensor stats, Tensor upstream", "Tensor", _like_logits)
def _normalise_gradient(kernels: Any, rows: Rows, *arguments: Any) -> Tensor:
    out = _like_logits(rows)
    kernels.launcher.normalise_gradient(*rows[1:], *arguments, out)
    return out


def _fake_scores(rows: Rows, *_: Any) -> tuple[Tensor, ...]:
    stats = new_stats(rows.x, rows.axis)
    return (*(stats.new_empty(resized(stats.shape, rows.axis, 1)) for _ in range(3)), stats)


@_operator("score", "Tensor? labels, bool mean", "(Tensor, Tensor, Tensor, Tensor)", _fake_scores)
def _score(kernels: Any, rows: Rows, labels: Tensor | None, mean: bool) -> tuple[Tensor, ...]:
    stats = new_stats(rows.x, rows.axis)
    scores = kernels.score(rows, labels, True, mean, stats)
    return (*(torch.zeros_like(scores.logsumexp) if s is None else s for s in scores), stats)


@_operator(
    "score_gradient",
    "Tensor? labels, Tensor stats, Tensor? log_prob, Tensor? logsumexp, Tensor? mean",
    "Tensor",
    _like_logits,
)
def _score_gradient(kernels: Any, rows: Rows, labels: Tensor | None, *arguments: Any) -> Tensor:
    out = _like_logits(rows)
    kernels.launcher.score_gradient(*rows[1:], labels, SKIP, *arguments, 1.0, out)
    return out


@_operator("cut", _LIMITS, "Tensor", lambda rows, *_: _like_logits(rows).bool())
def _cut(kernels: Any, rows: Rows, *limits: Any) -> Tensor:
    return kernels.cut(rows, Limits(*limits)).contiguous()


def _fake_draws(rows: Rows, count: int, *_: Any) -> Tensor:
    shape = rows.x.shape
    return rows.x.new_empty(
        (*shape[: rows.axis], *shape[rows.axis + 1 :], count), dtype=torch.int64
    )


@_operator(
    "draw", f"SymInt count, bool seed_per_row, Tensor[] words, {_LIMITS}", "Tensor", _fake_draws
)
def _draw(kernels: Any, rows: Rows, count: int, per_row: bool, words: Any, *limits: Any) -> Tensor:
    stream = Stream(Words(*words[:2]), Words(*words[2:]), per_row)
    limited = any(limit is not None for limit in limits)
    return kernels.draw(rows, Limits(*limits) if limited else None, stream, count)


def _keep_for_normalise(ctx: Any, inputs: Any, output: Any) -> None:
    x, ctx.axis, temperature, where, ctx.log, _ = inputs
    ctx.save_for_backward(x, temperature, where, output[1])


def _normalise_backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, temperature, where, stats = ctx.saved_tensors
    gradient = _normalise_gradient(x, ctx.axis, temperature, where, ctx.log, stats, upstream)
    return (gradient, *[None] * 5)


def _keep_for_score(ctx: Any, inputs: Any, output: Any) -> None:
    x, ctx.axis, temperature, where, labels, ctx.mean = inputs
    ctx.save_for_backward(x, temperature, where, labels, output[3])


def _score_backward(
    ctx: Any, log_prob: Tensor, logsumexp: Tensor, mean: Tensor, _: Tensor
) -> tuple[Tensor | None, ...]:
    x, temperature, where, labels, stats = ctx.saved_tensors
    upstreams = (None if labels is None else log_prob, logsumexp, mean if ctx.mean else None)
    return (
        _score_gradient(x, ctx.axis, temperature, where, labels, stats, *upstreams),
        *[None] * 5,
    )


_normalise.register_autograd(_normalise_backward, setup_context=_keep_for_normalise)
_score.register_autograd(_score_backward, setup_context=_keep_for_score)


def _tensor(rows: Rows, value: PerRow, dtype: DType = torch.float64) -> Tensor | None:
    """Numbers go in as tensors, so that a new value compiles nothing."""
    if value is None or isinstance(value, Tensor):
        return value
    return rows.x.new_ones((1,) * rows.x.ndim, dtype=dtype) * value


def _operands(rows: Rows) -> tuple[Any, ...]:
    return rows.x, rows.axis, _tensor(rows, rows.temperature), rows.where


def _limit_operands(rows: Rows, limits: Limits | None) -> tuple[Tensor | None, ...]:
    entries, mass, ratio = (None, None, None) if limits is None else limits
    return _tensor(rows, entries, torch.int64), _tensor(rows, mass), _tensor(rows, ratio)


class _Compiled(Launched):
    @property
    def name(self) -> str:
        return "compiled"

    def normalise_directly(self, rows: Rows, log: bool, dtype: DType, stats: Array = None) -> Array:
        return _normalise(*_operands(rows), log, dtype)[0]

    def score(
        self, rows: Rows, labels: Array, logsumexp: bool, mean: bool, stats: Array = None
    ) -> Scores:
        if not all_plain(labels):
            return DEFINITIONS.score(rows, labels, logsumexp, mean)
        results = _score(*_operands(rows), labels, mean)
        wanted = (labels is not None, logsumexp, mean)
        return Scores(*[results[at] if flag else None for at, flag in enumerate(wanted)])

    def label_loss(self, rows: Rows, labels: Array, skip: int, mean: bool) -> None:
        """The compiler fuses the general form's small steps."""

    def cut(self, rows: Rows, limits: Limits) -> Array:
        return _cut(*_operands(rows), *_limit_operands(rows, limits))

    def draw(self, rows: Rows, limits: Limits | None, stream: Stream, count: int) -> Array:
        words = [_tensor(rows, word, torch.int32) for word in (*stream.seed, *stream.step)]
        limited = _limit_operands(rows, limits)
        return _draw(*_operands(rows), count, stream.seed_per_row, words, *limited)


COMPILED = _Compiled(torch)
