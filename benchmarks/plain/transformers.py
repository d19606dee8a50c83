"""What Transformers' `generate` does to float32 logits: its processors, then a multinomial."""

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from benchmarks.plain.torch import Functional


class Processors(Functional):
    def filter_logits(self, x, axis=-1, where=None, **filters):
        return _unflatten(_warp(_rows(self.prepare(x, None, where), axis), **filters), x, axis)

    def sample(
        self, x, axis=-1, where=None, seed=None, step=0, num_samples=None, return_log_prob=False,
        **filters,
    ):  # fmt: skip
        if filters.get("temperature") == 0:
            return x.argmax(axis)
        scores = _warp(_rows(self.prepare(x, None, where), axis), **filters)
        draws = torch.multinomial(scores.softmax(-1), num_samples or 1, replacement=True)
        log_probs = scores.log_softmax(-1).gather(-1, draws) if return_log_prob else None
        draws = draws.view(*x.movedim(axis, -1).shape[:-1], -1)
        draws = draws if num_samples else draws[..., 0]
        return (draws, log_probs.view(draws.shape)) if return_log_prob else draws

    def apply_penalties(
        self, x, tokens, axis=-1, repetition=1.0, presence=0.0, frequency=0.0, ignore_index=None,
        prompt=None,
    ):  # fmt: skip
        tokens = tokens.movedim(axis, -1).reshape(-1, tokens.shape[axis])
        if ignore_index is not None:
            tokens = torch.where(tokens == ignore_index, tokens[:, :1], tokens)
        seen = tokens
        if prompt is not None:
            seen = torch.cat([prompt.movedim(axis, -1).reshape(len(tokens), -1), tokens], 1)
        scores = RepetitionPenaltyLogitsProcessor(repetition)(seen, _rows(x, axis))
        if presence:
            scores.scatter_(1, tokens, scores.gather(1, tokens) - presence)
        if frequency:
            scores.scatter_add_(1, tokens, scores.new_full(tokens.shape, -frequency))
        return _unflatten(scores, x, axis)


def _warp(scores, temperature=None, top_k=None, top_p=None, min_p=None):
    for warper, setting in [
        (TemperatureLogitsWarper, temperature),
        (TopKLogitsWarper, top_k),
        (TopPLogitsWarper, top_p),
        (MinPLogitsWarper, min_p),
    ]:
        if setting:
            scores = warper(setting)(None, scores)
    return scores


def _rows(x, axis):
    if x.ndim != 2 or axis != -1:
        x = x.movedim(axis, -1).reshape(-1, x.shape[axis])
    return x.float()


def _unflatten(rows, x, axis):
    return rows.view(x.movedim(axis, -1).shape).movedim(-1, axis)
