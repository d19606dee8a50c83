"""Each way in which a head divides its work gives the same values and gradients."""

import contextlib
from unittest import mock

import numpy as np
import oracle
import pytest
import test_linear_heads as small
from cases import each
from harness import assert_close, dtypes, f32, normal
from test_linear_heads import BIAS, HIDDEN, SPOILED, WEIGHT, T, assert_gradients

import logitkit as lk
from logitkit._backends import backend_of
from logitkit._definitions.heads import layout, method


@pytest.fixture
def miniature(backend, monkeypatch):
    """An accelerator whose tiles are a few entries, and which pads odd sizes to even ones."""
    products = type(backend_of(backend.asarray(0)).products)
    monkeypatch.setattr(products, "on_accelerator", lambda self, like: True)
    for module, name, value in [
        (method, "_ACCELERATOR_TILE", 2),
        (method, "_ACCELERATOR_LOGITS", 1),
        (method, "ALIGNMENT", 2),
        (layout, "ALIGNMENT", 2),
        (layout, "_VECTOR", 2),
        (layout, "_FEW_TOKENS", 1),
    ]:
        monkeypatch.setattr(module, name, value)
    # Another name for "highest", so that JAX shares no trace with the other tests.
    jax = backend.has("jax") and backend.jax.default_matmul_precision("float32")
    with jax or contextlib.nullcontext():
        yield


@pytest.mark.needs("quick")
@pytest.mark.usefixtures("miniature")
@each(["losses", "entropy", "kl"])
def test_padded_classes_and_features_change_nothing(backend, name):
    def of(m):
        return lambda *layer: small.FUNCTIONS[name](m, *layer, T, size=None)

    assert_close(backend.run(of(lk), SPOILED, WEIGHT, BIAS), of(oracle)(HIDDEN, WEIGHT, BIAS), 5e-6)
    if backend.has("grad"):
        found = backend.grad(of(lk), SPOILED, WEIGHT, BIAS, upstream=small.UPSTREAM)
        right = oracle.grad(of(oracle), HIDDEN, WEIGHT, BIAS, upstream=small.UPSTREAM)
        assert_gradients(found, right)


def in_float64(h, w, labels, upstream):
    """The gradients of sum(upstream * losses), for sizes at which the oracle is too slow."""
    h, w = h.astype(float), w.astype(float)
    p = np.exp(h @ w.T)
    g = (p / p.sum(-1, keepdims=True) - np.eye(len(w))[labels]) * upstream[:, None]
    return g @ w, g.T @ h


@pytest.mark.needs("grad", "default")
@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("reduction", ["sum", "none"], ids=["precomputed", "recomputed"])
@pytest.mark.parametrize("masked", [False, True])
def test_several_uneven_chunks_of_a_padded_head(backend, reduction, masked):
    h, labels = normal(23, 3, scale=1), np.int32(np.arange(23) % 7)
    where = (np.arange(23) % 5 != 1)[:, None] if masked else None
    upstream = f32(3) if reduction == "sum" else normal(23, scale=1, seed=1)

    def loss(h, w):
        return lk.linear_cross_entropy(h, w, labels, reduction=reduction, where=where)

    each_token = upstream * (where[:, 0] if masked else np.ones(23))
    found = backend.grad(loss, h, WEIGHT, upstream=upstream)
    assert_gradients(found, in_float64(h, WEIGHT, labels, each_token))


@pytest.mark.parametrize("least", [1, 64, 2048])
def test_every_slice_is_long_enough_and_none_is_twice_that(least):
    for length in [*range(least, 3 * least + 2), *range(30 * least, 31 * least + 40)]:
        size = method._even_size(length, least, 1)
        assert least <= (length % size or size) <= size < 2 * least


@pytest.mark.needs("torch", "cpu", "quick")
@dtypes("float16", "bfloat16")
@pytest.mark.parametrize("size", [4, None], ids=["recomputed", "precomputed"])
def test_a_cpu_with_no_half_precision_instructions(backend, dtype, size, monkeypatch):
    from logitkit._backends.torch import internals, products

    monkeypatch.setattr(internals, "cpu_multiplies", lambda dtype: False)
    monkeypatch.setattr(products, "_WIDENED_BLOCK", 8)
    # Multiples of 1/4, so that the logits are exact.
    h, w = (np.round(normal(n, 10, scale=2, seed=n)).clip(-4, 4) / 4 for n in (35, 41))
    h, w, labels = h.astype(dtype), w.astype(dtype), np.arange(35)

    def loss(h, w):
        return lk.linear_cross_entropy(h, w, labels, reduction="sum", chunk_size=size)

    with mock.patch("torch.mm") as mm, mock.patch("torch.addmm", wraps=backend.xp.addmm) as addmm:
        found = backend.grad(loss, h, w)
    assert not mm.called
    assert {call.args[1].dtype for call in addmm.call_args_list} == {backend.xp.float32}
    for ours, right in zip(found, in_float64(h, w, labels, np.ones(35)), strict=True):
        assert_close(ours, right, atol=2.0**-7 * np.abs(right).max())


@pytest.mark.needs("torch", "cpu", "quick")
@pytest.mark.parametrize("tokens", [8, 300], ids=["kept", "precomputed"])
@pytest.mark.parametrize("autocast", [False, True])
def test_three_products_on_a_cpu(backend, tokens, autocast):
    from torch.utils.flop_counter import FlopCounterMode

    h, w = (backend.asarray(normal(n, 16)).requires_grad_() for n in (tokens, 40_000))
    with FlopCounterMode(display=False) as counter, backend.xp.autocast("cpu", enabled=autocast):
        lk.linear_cross_entropy(h, w, np.arange(tokens)).backward()
    assert counter.get_total_flops() == 3 * 2 * tokens * 16 * 40_000


@pytest.mark.large
@pytest.mark.needs("default", "quick")
@dtypes("float32", "bfloat16")
def test_a_bias_scale_and_cap_on_more_logits_than_a_cache_holds(backend, dtype):
    h, w = (np.round(normal(n, 2, scale=4, seed=n)).clip(-8, 8) / 4 for n in (70, 16_001))
    bias, labels = np.arange(16_001) % 3 / 2, np.int32(np.arange(70) * 200)
    z = (8 * np.tanh((h @ w.T + bias) * 0.5 / 8)).astype(dtype).astype(float)
    right = np.log(np.exp(z).sum(-1)) - z[np.arange(70), labels]
    options = {"bias": bias.astype(dtype), "logit_scale": 0.5, "softcap": 8.0, "reduction": "none"}
    found = backend.run(
        lk.linear_cross_entropy, h.astype(dtype), w.astype(dtype), labels, **options
    )
    assert_close(found, right)


@pytest.mark.needs("grad", "quick")
@dtypes("bfloat16")
def test_a_saturated_cap_passes_no_gradient_even_if_the_dtype_cannot_hold_it(backend, dtype):
    def loss(h, w):
        return lk.linear_cross_entropy(h, w, [0], softcap=1.001, logit_scale=1e4)

    layer = np.ones((1, 1), dtype), np.array([[1], [2], [-1]], dtype)
    assert not any(gradient.any() for gradient in backend.grad(loss, *layer))


@pytest.mark.needs("torch")
def test_a_quantised_subclass_needs_only_linear_and_keeps_no_logits(backend):
    torch = backend.xp

    class Quantised(torch.Tensor):
        def __new__(cls, codes, scale):
            weight = cls._make_wrapper_subclass(cls, codes.shape, device=codes.device)
            weight.codes, weight.scale = codes, scale
            return weight

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            if function is torch.nn.functional.linear:
                hidden, weight = arguments
                return function(hidden, weight.codes * weight.scale)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **(options or {}))

        @classmethod
        def __torch_dispatch__(cls, operator, *_):
            raise NotImplementedError(operator)

    codes, labels = np.int8(normal(100, 3, scale=20)), np.int32([0, 99, 5, 5, 7])
    weight, saved = Quantised(backend.asarray(codes), 2.0**-5), []

    def loss(h):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            return lk.linear_cross_entropy(h, weight, labels, reduction="sum", chunk_size=2)

    right = in_float64(HIDDEN, codes * 2.0**-5, labels, np.ones(5))
    assert_gradients(backend.grad(loss, HIDDEN), right[:1])
    assert not [tensor for tensor in saved if 100 in tensor.shape]
