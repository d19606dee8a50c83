"""The scale and cap of a head, linear_log_prob and linear_kl_divergence, in every loop order."""

import functools

import numpy as np
import oracle
import pytest
from cases import each
from harness import assert_close, dtypes, f32, normal
from numpy import inf, nan

import logitkit as lk

# With a `chunk_size` and fewer tokens than classes, logits are recomputed by blocks of classes.
HIDDEN, WEIGHT = normal(5, 3, scale=1), normal(7, 3, scale=1, seed=1)
BIAS = np.where(np.arange(7) == 5, -inf, normal(7, scale=1, seed=2))
Q_HIDDEN, Q_WEIGHT = normal(5, 2, scale=1, seed=3), normal(7, 2, scale=1, seed=4)
LABELS, T = np.int32([0, 6, -100, 2, 2]), f32([0.5, 1, 2, 3, 0.8])
COUNTS, UPSTREAM = LABELS != -100, normal(5, scale=1, seed=5)
WHERE = np.arange(35).reshape(5, 7) % 11 != 4
HEAD = {"logit_scale": 1.5, "softcap": 2.0}
LOSS = {"label_smoothing": 0.1, "z_loss": 0.1, "class_weight": [1, 2, 3, 4, 5, 6, 0.5]}


def loss(m, h, w, b, t, size=2, **options):
    options |= {"temperature": t, "where": WHERE}
    if m is lk:
        return lk.linear_cross_entropy(h, w, LABELS, bias=b, chunk_size=size, **HEAD, **options)
    return oracle.cross_entropy(oracle.head(h, w, b, **HEAD), LABELS, **options)


def log_prob(m, h, w, b, t, entropy=False, size=2):
    options = {"temperature": t, "where": WHERE}
    if m is lk:
        found = lk.linear_log_prob(
            h, w, LABELS, bias=b, chunk_size=size, return_entropy=entropy, **HEAD, **options
        )
        return found[0] + 3 * found[1] if entropy else found
    z = oracle.head(h, w, b, **HEAD)
    found = oracle.log_prob(z, np.maximum(LABELS, 0), **options)
    return np.where(COUNTS, found + 3 * entropy * oracle.entropy(z, **options), 0)


def kl(m, h, w, b, t, q_hidden=Q_HIDDEN, q_weight=Q_WEIGHT, size=2):
    options = {"temperature": t, "where": WHERE}
    if m is lk:
        heads = {"p_bias": b, "logit_scale": (1.5, 1.0), "softcap": (2.0, None), "chunk_size": size}
        return lk.linear_kl_divergence(
            h, w, q_hidden, q_weight, token_mask=COUNTS, **heads, **options
        )
    found = oracle.kl_divergence(
        oracle.head(h, w, b, **HEAD), oracle.head(q_hidden, q_weight), **options
    )
    return np.where(COUNTS, found, 0)


FUNCTIONS = {
    "mean": loss,
    "losses": functools.partial(loss, reduction="none", **LOSS),
    "log_prob": log_prob,
    "entropy": functools.partial(log_prob, entropy=True),
    "kl": kl,
    "losses in one chunk": functools.partial(loss, reduction="none", size=None, **LOSS),
    "entropy in one chunk": functools.partial(log_prob, entropy=True, size=None),
    "kl in one chunk": functools.partial(kl, size=None),
}
SPOILED = np.where(COUNTS[:, None], HIDDEN, nan)


def assert_gradients(found, expected):
    for ours, right in zip(found, expected, strict=True):
        assert_close(ours, right, atol=3e-6 * np.abs(right).max())


@each(FUNCTIONS)
def test_value(backend, name):
    result = backend.run(functools.partial(FUNCTIONS[name], lk), SPOILED, WEIGHT, BIAS, T)
    assert_close(result, FUNCTIONS[name](oracle, HIDDEN, WEIGHT, BIAS, T), rtol=5e-6)


@pytest.mark.needs("grad")
@each(FUNCTIONS)
@pytest.mark.parametrize("trained", [1, 3, 4], ids=["hidden", "layer", "temperature"])
def test_gradients(backend, name, trained):
    rest, upstream = (WEIGHT, BIAS, T)[trained - 1 :], f32(2) if name == "mean" else UPSTREAM

    def of(m):
        return lambda *moving: FUNCTIONS[name](m, *moving, *rest)

    given = (WEIGHT, BIAS, T)[: trained - 1]
    found = backend.grad(of(lk), SPOILED, *given, upstream=upstream)
    assert_gradients(found, oracle.grad(of(oracle), HIDDEN, *given, upstream=upstream))


@pytest.mark.needs("grad")
@pytest.mark.parametrize("trained", [1, 2], ids=["hidden", "layer"])
def test_gradients_of_a_student(backend, trained):
    def of(m, teacher):
        return lambda *student: kl(m, teacher, WEIGHT, BIAS, T, *student)

    student = (Q_HIDDEN, Q_WEIGHT)[:trained]
    found = backend.grad(of(lk, backend.asarray(HIDDEN)), *student, upstream=UPSTREAM)
    assert_gradients(found, oracle.grad(of(oracle, HIDDEN), *student, upstream=UPSTREAM))


@pytest.mark.needs("grad")
def test_a_tied_weight_and_a_learned_scale(backend):
    def ours(weight, scale):
        return lk.linear_cross_entropy(
            weight[:5, :] + backend.asarray(SPOILED * 0),
            weight,
            LABELS,
            bias=BIAS,
            logit_scale=scale,
            chunk_size=2,
        )

    def exact(weight, scale):
        return oracle.cross_entropy(oracle.head(weight[:5], weight, BIAS, scale), LABELS)

    arrays = WEIGHT, f32(1.5)
    assert_gradients(backend.grad(ours, *arrays), oracle.grad(exact, *arrays))


@pytest.mark.large
@pytest.mark.needs("grad")
@dtypes("float32", "bfloat16")
def test_a_real_vocabulary(backend, dtype):
    """The reference is in float64, as the oracle would be too slow."""
    h, w = normal(130, 160, scale=0.3, dtype=dtype), normal(32_003, 160, scale=0.3, dtype=dtype)
    labels = np.int32(np.arange(130) * 246)
    z = h.astype(float) @ w.astype(float).T
    g = (
        np.exp(z) / np.exp(z).sum(-1, keepdims=True) - (np.arange(32_003) == labels[:, None])
    ) / 130
    found = backend.grad(lambda h, w: lk.linear_cross_entropy(h, w, labels), h, w)
    tolerance = 1e-5 if dtype == "float32" else 2.0**-6
    for ours, right in zip(found, (g @ w.astype(float), g.T @ h.astype(float)), strict=True):
        assert ours.dtype == dtype
        assert_close(ours, right, atol=tolerance * np.abs(right).max())


@pytest.mark.needs("grad")
def test_every_token_ignored(backend):
    def total(h, w):
        return lk.linear_log_prob(h, w, [-100] * 5, chunk_size=2)

    assert not backend.run(total, SPOILED, WEIGHT).any()
    assert not any(gradient.any() for gradient in backend.grad(total, SPOILED, WEIGHT))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"softcap": 0.0}, "softcap is 0.*above 0"),
        ({"logit_scale": -1.0}, "logit_scale is -1"),
        ({"logit_scale": (1.0, 2.0, 3.0)}, r"logit_scale has 3.*\(p, q\)"),
        ({"softcap": f32([1, 2])}, r"softcap has shape \(2,\)"),
        ({"q_weight": Q_WEIGHT[:6]}, r"q_weight.*\(5, 6\).*\(5, 7\)"),
        ({"q_weight": WEIGHT}, r"q_weight has shape \(7, 3\)"),
        ({"token_mask": [True] * 4}, r"token_mask has shape \(4,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(backend, change, message):
    arguments = {"p_weight": WEIGHT, "q_hidden": Q_HIDDEN, "q_weight": Q_WEIGHT} | change
    with pytest.raises(ValueError, match=message):
        backend.run(lk.linear_kl_divergence, HIDDEN, **arguments)


EXPORTED = {
    "loss": lambda h, w, y: lk.linear_cross_entropy(h, w, y, chunk_size=2, **HEAD),
    "log_prob": lambda h, w, y: sum(lk.linear_log_prob(h, w, y, return_entropy=True, chunk_size=2)),
    "kl": lambda h, w, y: lk.linear_kl_divergence(h, w, h * 2, w, token_mask=y > 0, chunk_size=2),
}


@pytest.mark.costly
@pytest.mark.needs("torch", "large")
@each(EXPORTED)
@pytest.mark.parametrize("strict", [False, True])
def test_torch_exports_a_symbolic_batch(backend, name, strict):
    torch, function = backend.xp, EXPORTED[name]

    class Head(torch.nn.Module):
        def forward(self, h, w, y):
            return function(h, w, y)

    h, w, y = map(backend.asarray, (HIDDEN, WEIGHT, LABELS))
    batch = {0: torch.export.Dim("batch", max=2**40)}
    program = torch.export.export(
        Head(), (h, w, y), dynamic_shapes=(batch, None, batch), strict=strict
    )
    torch.testing.assert_close(program.module()(h[:3], w, y[:3]), function(h[:3], w, y[:3]))


@pytest.mark.needs("jax")
@each(EXPORTED)
def test_jax_exports_a_symbolic_batch(backend, name):
    jax, function = backend.jax, EXPORTED[name]
    arrays = HIDDEN, WEIGHT, LABELS
    specs = jax.export.symbolic_args_specs(arrays, ("batch, _", "_, _", "batch"))
    exported = jax.export.export(jax.jit(function))(*specs)
    assert_close(exported.call(*arrays), function(*arrays), rtol=1e-5)


@pytest.mark.needs("torch")
def test_a_small_loss_saves_no_gradient_of_the_weight(backend):
    h, w = (backend.asarray(normal(n, 64)).requires_grad_() for n in (4, 1000))
    saved = []
    with backend.xp.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        lk.linear_cross_entropy(h, w, [0, 1, 2, 3])
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 4 * 1000} == {w.data_ptr()}


@pytest.mark.needs("torch", "cpu", "quick")
def test_ignored_tokens_are_not_projected(backend):
    from torch.profiler import profile

    h, w = backend.asarray(HIDDEN), backend.asarray(WEIGHT)
    with profile(record_shapes=True, acc_events=True) as recorded:
        lk.linear_cross_entropy(h, w, [-100, 1, -100, -100, 2])
    assert [e.input_shapes[0] for e in recorded.events() if e.name == "aten::mm"] == [[2, 3]]


@pytest.mark.needs("jax", "cpu", "default")
@pytest.mark.parametrize("tokens", [1, 4096, 4097])
def test_jax_holds_no_copy_of_a_bfloat16_weight(backend, tokens):
    jax, bfloat16 = backend.jax, backend.xp.bfloat16
    shapes = ((tokens, 2048), bfloat16), ((128_256, 2048), bfloat16), ((tokens,), np.int32)
    h, w, y = (jax.ShapeDtypeStruct(*shape) for shape in shapes)

    def copies_the_weight(function, *arrays):
        memory = jax.jit(function).lower(*arrays).compile().memory_analysis()
        return memory.temp_size_in_bytes >= 128_256 * 2048 * 2

    def product(h, w):
        return jax.numpy.tensordot(h, w, ((1,), (1,)), preferred_element_type=np.float32)

    if copies_the_weight(product, jax.ShapeDtypeStruct((8, 2048), bfloat16), w):
        pytest.skip("this XLA has no bfloat16 product for this CPU")
    assert not copies_the_weight(jax.grad(lk.linear_cross_entropy, (0, 1)), h, w, y)


@dtypes("float16")
def test_a_large_scale_does_not_overflow_float16_hidden_states(backend, dtype):
    h, w = np.array([[1024, 1]], dtype), np.array([[2.0**-10, 0], [0, 1]], dtype)
    assert_close(backend.run(lk.linear_cross_entropy, h, w, [0], logit_scale=100.0), np.log(2))


def test_a_huge_cap_is_no_cap(backend):
    result = backend.run(
        lk.linear_log_prob, HIDDEN, WEIGHT, np.ones((5, 1), np.int32), softcap=1e39
    )
    assert_close(result, oracle.log_softmax(oracle.head(HIDDEN, WEIGHT))[:, 1:2], rtol=5e-6)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("mapped", ["hidden", "weight"])
def test_gradients_under_torch_vmap(backend, mapped):
    """With no more features than tokens, the gradients are taken early."""
    torch, h, w = backend.xp, backend.asarray(HIDDEN), backend.asarray(WEIGHT)
    gradient = torch.func.grad(lambda w, h: lk.linear_cross_entropy(h, w, LABELS, chunk_size=2))
    arguments = (w, h[None]) if mapped == "hidden" else (w[None], h)
    found = torch.vmap(gradient, (None, 0) if mapped == "hidden" else (0, None))(*arguments)
    expected = oracle.grad(lambda w: oracle.cross_entropy(oracle.head(HIDDEN, w), LABELS), WEIGHT)
    assert_gradients(backend.to_numpy(found), expected)


@pytest.mark.needs("grad")
@pytest.mark.parametrize("name", ["softcap", "class_weight"])
def test_the_gradient_of_an_option_of_a_frozen_head(backend, name):
    def ours(value):
        options = {"label_smoothing": 0.1, "chunk_size": 2, name: value}
        return lk.linear_cross_entropy(backend.asarray(HIDDEN), WEIGHT, LABELS, **options)

    def exact(value):
        cap, weights = (value[()], 1) if name == "softcap" else (None, value)
        logits = oracle.head(HIDDEN, WEIGHT, softcap=cap)
        return oracle.cross_entropy(logits, LABELS, label_smoothing=0.1, class_weight=weights)

    value = f32(2 if name == "softcap" else LOSS["class_weight"])
    assert_gradients(backend.grad(ours, value), oracle.grad(exact, value))
