"""A model's head, as the arguments of logitkit's linear functions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .. import linear_cross_entropy, linear_kl_divergence, linear_log_prob
from ._internals import pytree


@pytree
@dataclass(eq=False)
class LinearHead:
    """What a model's logits are made of. `head_of` returns one.

    The logits are `z = (hidden @ weight.T + bias) * logit_scale`, and then
    `softcap * tanh(z / softcap)` if there is a cap. Indexing selects tokens, so `head[:, :-1]`
    stands for `logits[:, :-1]`.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def __getitem__(self, tokens: Any) -> LinearHead:
        tokens = tokens if isinstance(tokens, tuple) else (tokens,)
        return replace(self, hidden=self.hidden[(*tokens, slice(None))])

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
