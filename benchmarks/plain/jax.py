"""`jax.nn`, `jax.random` and optax."""

import jax
import jax.numpy as jnp
import optax

from benchmarks.plain.numpy import NumPyStyle


class JaxNN(NumPyStyle):
    xp = jnp

    def softmax(self, x, axis=-1, temperature=None, where=None, dtype=None):
        return jax.nn.softmax(self.prepare(x.astype(dtype or x.dtype), temperature), axis, where)

    def log_softmax(self, x, axis=-1, temperature=None, where=None, dtype=None):
        x = self.prepare(x.astype(dtype or x.dtype), temperature)
        return jax.nn.log_softmax(x, axis, where)

    def logsumexp(self, x, axis=-1, weights=None, **rest):
        return jax.nn.logsumexp(x, axis, weights, **rest)

    def label_loss(self, x, y, axis):
        return optax.softmax_cross_entropy_with_integer_labels(x, y, axis)

    def log_prob(self, x, y, axis=-1, **options):
        if any(value is not None for value in options.values()) or y.ndim == x.ndim:
            return super().log_prob(x, y, axis, **options)
        return -self.label_loss(x, y, axis)

    def binary_cross_entropy(self, x, y, reduction="mean", sample_weight=None, pos_weight=None):
        if pos_weight is None:
            losses = optax.sigmoid_binary_cross_entropy(x, y)
        else:
            losses = (1 - y) * x + (1 + (pos_weight - 1) * y) * jax.nn.softplus(-x)
        return self.reduce(losses, reduction, sample_weight)

    def top_values(self, x, k):
        return jax.lax.top_k(x, k)[0]

    def top_k(self, x, k):
        return jax.lax.top_k(x, k)

    def draw(self, x, seed, step, count):
        key = jax.random.fold_in(seed, step) if step else seed
        return jnp.moveaxis(jax.random.categorical(key, x, shape=(count, *x.shape[:-1])), 0, -1)

    def overwrite(self, x, seen, scores, frequency):
        x = x.at[seen].set(scores)
        return x.at[seen].add(-frequency) if frequency else x
