"""A model's head, as the arguments of logitkit's linear functions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import linear_cross_entropy, linear_kl_divergence, linear_log_prob
from ._internals import pytree


@pytree
@dataclass(eq=False)
class LinearHead:
    """What a model's logits are made of. `head_of` returns one.

    The logits are `z = (hidden @ weight.T + bias) * logit_scale`, and then
    `softcap * tanh(z / softcap)` if there is a cap. A head is indexed as its logits would
    be, as in `head[:, :-1]` or `head[mask]`, but its class axis takes only a slice.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    @property
    def shape(self) -> torch.Size:
        """The shape of the logits."""
        return torch.Size([*self.hidden.shape[:-1], self.weight.shape[0]])

    def __getitem__(self, index: Any) -> LinearHead:
        parts = index if isinstance(index, tuple) else (index,)
        axes = sum(_axes_taken(part) for part in parts)
        if parts[-1] is ... or (axes < self.hidden.ndim and all(p is not ... for p in parts)):
            return replace(self, hidden=self.hidden[parts])
        classes = parts[-1]
        if not isinstance(classes, slice):
            raise IndexError("a head's class axis takes only a slice; use log_prob to pick classes")
        hidden = self.hidden[(*parts[:-1], slice(None))]
        if classes.start is None and classes.stop is None and classes.step is None:
            return replace(self, hidden=hidden)  # A slice of the weight would copy its gradient.
        bias = None if self.bias is None else self.bias[classes]
        return replace(self, hidden=hidden, weight=self.weight[classes], bias=bias)

    def cross_entropy(self, targets: Tensor, **options: Any) -> Any:
        """Call `linear_cross_entropy` on this head."""
        return linear_cross_entropy(self.hidden, self.weight, targets, **self._options(), **options)

    def log_prob(self, indices: Tensor, **options: Any) -> Any:
        """Call `linear_log_prob` on this head."""
        return linear_log_prob(self.hidden, self.weight, indices, **self._options(), **options)

    def kl_divergence(self, q: LinearHead, **options: Any) -> Tensor:
        """Call `linear_kl_divergence` with this head as p, the teacher, and the other as q."""
        scales: Any = self.logit_scale, q.logit_scale
        caps: Any = self.softcap, q.softcap
        return linear_kl_divergence(
            self.hidden,
            self.weight,
            q.hidden,
            q.weight,
            p_bias=self.bias,
            q_bias=q.bias,
            logit_scale=scales,
            softcap=caps,
            **options,
        )

    def _options(self) -> dict[str, Any]:
        return {"bias": self.bias, "logit_scale": self.logit_scale, "softcap": self.softcap}


def _axes_taken(part: Any) -> int:
    is_mask = isinstance(part, Tensor) and part.dtype == torch.bool
    return part.ndim if is_mask else int(part is not None and part is not ...)
