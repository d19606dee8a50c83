"""Ports of any PyTorch model to JAX, correct or with a planted bug, and small networks to port."""

import jax
import jax.numpy as jnp
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

BUGS = (
    *("GELU", "QuickGELU", "norm epsilon", "attention scale", "dropped head"),
    *("no bias", "padding", "no last activation"),
)


def to_jax(x):
    return jnp.from_dlpack(x.detach().contiguous()) if torch.is_tensor(x) else x


class Port(TorchFunctionMode):
    """While it is active, JAX computes every layer that a method below is named after.

    Args:
        bug: One of `BUGS`. `planted` then tells whether the model had a place for it.
        activations: How many the model has, which `seen` counts in a run without the bug.
    """

    def __init__(self, bug=None, activations=0):
        super().__init__()
        self.bug, self.planted, self.activations, self.seen = bug, False, activations, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        layer = getattr(self, f"_{func.__name__}", None)
        if layer is None:
            return func(*args, **kwargs or {})
        args, kwargs = jax.tree.map(to_jax, (args, kwargs or {}))
        return torch.from_dlpack(layer(*args, **kwargs).block_until_ready()).clone()

    def has(self, bug):
        self.planted |= self.bug == bug
        return self.bug == bug

    def biased(self, x, bias):
        return x if bias is None or (bias.any() and self.has("no bias")) else x + bias

    def activated(self, x):
        self.seen += 1
        return x * 0 if self.seen == self.activations and self.has("no last activation") else x

    def _linear(self, x, weight, bias=None):
        return self.biased(x @ weight.T, bias)

    def _addmm(self, bias, x, weight):
        return self.biased(x @ weight, bias)

    def _conv2d(self, x, weight, bias, stride, padding, dilation, groups):
        pads = [(p, p) for p in padding]
        if stride[0] > 1 and padding[0] and self.has("padding"):
            pads = "SAME"
        x = jax.lax.conv_general_dilated(x, weight, stride, pads, None, dilation, None, groups)
        return self.biased(x, None if bias is None else bias[:, None, None])

    def epsilon(self, eps):
        return (1e-6 if eps == 1e-5 else 1e-5) if self.has("norm epsilon") else eps

    def _layer_norm(self, x, shape, weight, bias, eps):
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))  # as Flax does
        wide = jax.nn.standardize(wide, epsilon=self.epsilon(eps))
        return self.biased(wide.astype(x.dtype) * weight, bias)

    def _batch_norm(self, x, mean, variance, weight, bias, training, momentum, eps):
        scale = weight * jax.lax.rsqrt(variance + self.epsilon(eps))
        return self.biased((x - mean[:, None, None]) * scale[:, None, None], bias[:, None, None])

    def _gelu(self, x, approximate="none"):
        if self.has("QuickGELU"):
            return self.activated(x * jax.nn.sigmoid(1.702 * x))
        return self.activated(jax.nn.gelu(x, (approximate == "tanh") != self.has("GELU")))

    def _silu(self, x, inplace=False):
        return self.activated(jax.nn.silu(x))

    def _relu(self, x, inplace=False):
        return self.activated(jax.nn.relu(x))

    def _scaled_dot_product_attention(
        self, q, k, v, attn_mask=None, dropout_p=0, is_causal=False, scale=None, enable_gqa=False
    ):
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scale = 1.0 if self.has("attention scale") else scale or q.shape[-1] ** -0.5
        scores = (q @ k.mT).astype(jnp.promote_types(q.dtype, jnp.float32)) * scale
        visible = jnp.tri(q.shape[-2], dtype=bool) if is_causal else None
        if attn_mask is not None and attn_mask.dtype == bool:
            visible = attn_mask
        elif attn_mask is not None:
            scores += attn_mask
        heads = jax.nn.softmax(scores, where=visible).astype(v.dtype) @ v
        # One head of one layer, the first after an activation.
        dropped = self.seen and not self.planted and self.has("dropped head")
        return heads.at[:, 0].set(0) if dropped else heads


class OneBlock(nn.Module):
    """An embedding of 64, a layer norm, one residual MLP and 1,003 classes."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1003, 64), nn.Linear(64, 1003)
        self.mlp = nn.Sequential(
            nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)
        )

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.mlp(x))


def small_cnn():
    """Two strided convolutions and ten classes, for images of 16 by 16."""
    layers = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.GELU()]
    layers += [nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.GELU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


def variants(model, inputs, dtype, bugs=BUGS):
    """Yield the logits of PyTorch, of each correct variant and of each bug that has a place."""
    model = model.eval().to(dtype)
    inputs = jax.tree.map(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def run():
        with torch.no_grad(), jax.enable_x64(dtype == torch.float64):
            output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
        return getattr(output, "logits", output)

    yield "PyTorch", run()
    with Port() as correct:
        logits = run()
    yield "port", logits
    for bug in bugs:
        with Port(bug, correct.seen) as port:
            logits = run()
        if port.planted:
            yield bug, logits
    if getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa":
        model.set_attn_implementation("eager")
        yield "eager attention", run()
