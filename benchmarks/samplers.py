"""Other libraries' ways to draw a token, and a check that draws obey the filters."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from benchmarks.inputs import TEMPERATURE


def describe_filters(filters):
    return ", ".join(f"{name}={value}" for name, value in filters.items()) or "no filter"


def warpers(top_k=None, top_p=None):
    steps = [transformers.TemperatureLogitsWarper(TEMPERATURE)]
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p)] if top_p else []

    def warp(scores):
        for step in steps:
            scores = step(None, scores)
        return scores

    return warp


def torch_sampler(**filters):
    """What Transformers' `generate` does: its warpers, softmax and `torch.multinomial`."""
    warp = warpers(**filters)
    return lambda logits: torch.multinomial(torch.softmax(warp(logits), -1), 1)[:, 0]


def cumulative_sampler(xp, top_k=None, top_p=None):
    """Plain NumPy or CuPy: partition for top-k, sort for top-p, then search a cumulative sum."""
    generator = xp.random.default_rng(0)

    def sample(logits):
        order = None
        if top_k:
            order = xp.argpartition(logits, -top_k, axis=-1)[:, -top_k:]
            logits = xp.take_along_axis(logits, order, -1)
        if top_p:
            ranks = xp.argsort(-logits, axis=-1)
            logits = xp.take_along_axis(logits, ranks, -1)
            order = ranks if order is None else xp.take_along_axis(order, ranks, -1)
        sums = xp.cumsum(xp.exp((logits - logits.max(-1, keepdims=True)) / TEMPERATURE), -1)
        total = sums[:, -1:]
        if top_p:
            total = xp.take_along_axis(sums, (sums < top_p * total).sum(-1, keepdims=True), -1)
        point = total * generator.random(total.shape, dtype=xp.float32)
        draws = (sums < point).sum(-1, keepdims=True)
        return (draws if order is None else xp.take_along_axis(order, draws, -1))[:, 0]

    return sample


def jax_sampler(top_p=None):
    """`jax.random.categorical`, after a sort for top-p."""

    def sample(logits, key):
        logits = logits.astype(jnp.float32) / TEMPERATURE
        if top_p:
            ranked = -jnp.sort(-logits)
            last = (jnp.cumsum(jax.nn.softmax(ranked), -1) < top_p).sum(-1, keepdims=True)
            logits = jnp.where(logits >= jnp.take_along_axis(ranked, last, -1), logits, -jnp.inf)
        return jax.random.categorical(key, logits)

    return sample


def draws_obey(logits, **filters):
    """A check that no draw has a lower logit than Transformers keeps in float64.

    Libraries use different random streams and break ties differently, so draws are not compared.
    """
    logits = np.asarray(logits, np.float64)
    kept = warpers(**filters)(torch.from_numpy(logits)).isfinite().numpy()
    lowest = np.where(kept, logits, np.inf).min(-1) - 0.05  # Peers' float32 sums drift at the cut.

    def obeys(draws):
        in_range = draws.shape == lowest.shape and np.all((draws >= 0) & (draws < logits.shape[1]))
        return in_range and np.all(logits[np.arange(len(logits)), draws.astype(int)] >= lowest)

    return lambda ours, theirs: obeys(*ours) and obeys(*theirs)
