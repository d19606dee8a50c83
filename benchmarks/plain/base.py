"""What reads the same in every framework: masks, temperature, entropy, KL and the linear heads."""

from math import inf

from benchmarks.plain import VERY_LOW


class Plain:
    xp = None

    def prepare(self, x, temperature=None, where=None, fill=-inf):
        if temperature is not None:
            x = x / temperature
        return x if where is None else self.xp.where(where, x, fill)

    def entropy(self, x, axis=-1, temperature=None, where=None):
        log_p = self.log_softmax(self.prepare(x, temperature, where, VERY_LOW), axis)
        return -(self.xp.exp(log_p) * log_p).sum(axis)

    def kl_divergence(self, p, q, axis=-1, temperature=None, where=None):
        log_p = self.log_softmax(self.prepare(p, temperature, where, VERY_LOW), axis)
        log_q = self.log_softmax(self.prepare(q, temperature, where, VERY_LOW), axis)
        return (self.xp.exp(log_p) * (log_p - log_q)).sum(axis)

    def head(self, hidden, weight, bias=None, logit_scale=None, softcap=None):
        logits = self.linear(hidden, weight, bias)
        if logit_scale is not None:
            logits = logits * logit_scale
        return logits if softcap is None else softcap * self.xp.tanh(logits / softcap)

    def linear_cross_entropy(
        self, hidden, weight, y, bias=None, logit_scale=None, softcap=None, chunk_size=None,
        return_argmax=False, **rest,
    ):  # fmt: skip
        logits = self.head(hidden, weight, bias, logit_scale, softcap)
        loss = self.cross_entropy(logits, y, **rest)
        return (loss, logits.argmax(-1)) if return_argmax else loss

    def linear_log_prob(
        self, hidden, weight, y, bias=None, logit_scale=None, softcap=None, chunk_size=None,
        return_entropy=False, return_argmax=False, ignore_index=None, **rest,
    ):  # fmt: skip
        logits = self.head(hidden, weight, bias, logit_scale, softcap)
        if not return_entropy:
            log_prob = self.log_prob(logits, y, ignore_index=ignore_index, **rest)
            return (log_prob, logits.argmax(-1)) if return_argmax else log_prob
        log_p = self.log_softmax(logits, **rest)
        counts = True if ignore_index is None else y != ignore_index
        entropy = -(self.xp.exp(log_p) * log_p).sum(-1)
        return self.pick(log_p, y * counts) * counts, entropy * counts

    def linear_kl_divergence(
        self, p_hidden, p_weight, q_hidden, q_weight, p_bias=None, q_bias=None, logit_scale=None,
        softcap=None, chunk_size=None, token_mask=None, **rest,
    ):  # fmt: skip
        p = self.head(p_hidden, p_weight, p_bias, logit_scale, softcap)
        q = self.head(q_hidden, q_weight, q_bias, logit_scale, softcap)
        divergence = self.kl_divergence(p, q, **rest)
        return divergence if token_mask is None else divergence * token_mask

    def log_prob(self, x, y, axis=-1, temperature=None, where=None, ignore_index=None):
        log_p = self.log_softmax(x, axis, temperature, where)
        if ignore_index is None:
            return self.pick(log_p, y, axis)
        counts = y != ignore_index
        return self.pick(log_p, y * counts, axis) * counts
