"""Linear heads at low temperatures, in float16, on unusual inputs and under tracing settings."""

import re
import warnings

import numpy as np
import oracle
import pytest
from harness import assert_close, dtypes, f32, normal

import logitkit as lk

HIDDEN, WEIGHT = normal(5, 3, scale=1), normal(7, 3, scale=1, seed=1)
LABELS = np.int32([0, 6, -100, 2, 2])
LOSS = oracle.cross_entropy(oracle.head(HIDDEN, WEIGHT), LABELS)

SATURATED = {
    "loss": lambda h, w, y, **options: lk.linear_cross_entropy(h, w, y, **options),
    "entropy": lambda h, w, y, **options: sum(
        lk.linear_log_prob(h, w, y, return_entropy=True, **options)
    ),
    "kl": lambda h, w, y, **options: lk.linear_kl_divergence(h, w, h * 1.5, w, **options),
}
COLD = {
    "0": {"temperature": 0.0},
    "1e-4": {"temperature": 1e-4},
    "1e-9, scaled and capped": {"temperature": 1e-9, "logit_scale": 1.7, "softcap": 30.0},
    "large scale": {"logit_scale": 1e9},
}


def assert_no_gradient(backend, name, tokens, classes, **options):
    """Each label leads its row by so much that every other probability underflows to 0."""
    h, w = normal(tokens, 512, scale=1), normal(classes, 512, scale=512**-0.5, seed=1)
    z = h.astype(float) @ w.astype(float).T
    runner_up, top = np.sort(z)[:, -2:].T
    labels = np.int32(z.argmax(-1))
    h[top - runner_up < 0.02] *= 0.02 / (top - runner_up)[top - runner_up < 0.02, None]
    for gradient in backend.grad(lambda h, w: SATURATED[name](h, w, labels, **options), h, w):
        assert not gradient.any()


@pytest.mark.needs("grad", "default")
@pytest.mark.parametrize("name", SATURATED)
@pytest.mark.parametrize("options", COLD.values(), ids=COLD)
def test_recomputed_logits_keep_a_saturated_row_saturated(backend, name, options):
    assert_no_gradient(backend, name, 3, 300, chunk_size=1, **options)


@pytest.mark.needs("grad", "quick")
def test_tied_maxima_at_temperature_0_have_a_gradient_of_0(backend):
    """Recomputed, some of the ties round to above the saved maximum."""
    h, w = normal(8, 512, scale=1), np.tile(normal(3, 512, scale=512**-0.5, seed=1), (100, 1))
    labels = np.int32((h @ w[:3].T).argmax(-1))

    def loss(h, w):
        return lk.linear_cross_entropy(h, w, labels, temperature=0.0, chunk_size=1)

    assert not any(gradient.any() for gradient in backend.grad(loss, h, w))


@pytest.mark.large
@pytest.mark.needs("grad", "default", "quick")
def test_a_greedy_token_among_many_has_a_gradient_of_0(backend):
    h, w = normal(132, 512, scale=1), normal(32_000, 512, scale=512**-0.5, seed=1)
    labels, temperature = np.int32((h @ w.T).argmax(-1)), f32(np.arange(132) != 131)

    def loss(h, w):
        return lk.linear_cross_entropy(h, w, labels, temperature=temperature, chunk_size=131)

    of_hidden, of_weight = backend.grad(loss, h, w)
    assert np.isfinite(of_weight).all()
    assert np.array_equal(of_hidden.any(-1), temperature > 0)


@pytest.mark.needs("default")
@dtypes("float16")
@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(("scale", "cap"), [(1, 1e5), (1, 1e30), (2**17, None), (2**17, 30)])
def test_a_scale_or_cap_beyond_the_range_of_float16(backend, dtype, as_array, scale, cap):
    # Small powers of two, whose products and sums are exact.
    h = np.array([[1, -2], [4, 1]], dtype) / np.array(1 if scale == 1 else 2**9, dtype)
    w = np.array([[1, 0], [0, 1], [-1, 1]], dtype) / np.array(1 if scale == 1 else 2**9, dtype)
    given = {"logit_scale": scale, "softcap": cap}
    given = {n: f32(v) if as_array else v for n, v in given.items() if v is not None}

    def ours(h, w):
        return lk.linear_cross_entropy(h, w, [1, 2], chunk_size=1, **given)

    def exact(h, w):
        return oracle.cross_entropy(oracle.head(h, w, logit_scale=scale, softcap=cap), [1, 2])

    assert_close(backend.run(ours, h, w), exact(h, w), rtol=1e-3)
    if backend.has("grad"):
        upstream = f32(1 / scale**0.5)
        right = oracle.grad(exact, h, w, upstream=upstream)
        for found, expected in zip(backend.grad(ours, h, w, upstream=upstream), right, strict=True):
            assert_close(found, expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.needs("default")
def test_the_cap_is_accurate_from_small_logits_to_saturated_ones(backend):
    h, labels = f32(np.geomspace(0.01, 400, 200)[:, None]), np.ones(200, np.int32)
    found = backend.run(lk.linear_log_prob, h, f32([[1], [0]]), labels, softcap=30.0)
    assert_close(found, -np.logaddexp(0, 30 * np.tanh(h[:, 0].astype(float) / 30)), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_a_quantised_weight_is_refused(backend, dtype):
    quantised = (WEIGHT * 10).astype(dtype)
    with pytest.raises(TypeError, match=f"^weight has dtype .*{dtype}.*dequantise"):
        backend.run(lk.linear_cross_entropy, HIDDEN, quantised, LABELS)
    with pytest.raises(TypeError, match=r"^q_weight has dtype"):
        backend.run(lk.linear_kl_divergence, HIDDEN, WEIGHT, HIDDEN, quantised)


@pytest.mark.needs("quick")
def test_integer_masks_and_boolean_labels(backend):
    where, labels = np.int32([2, -1, 0, 1, 0, 1, 1]), np.arange(5) % 2 == 0
    logits = oracle.head(HIDDEN, WEIGHT)
    found = backend.run(lk.linear_cross_entropy, HIDDEN, WEIGHT, labels, where=where)
    assert_close(found, oracle.cross_entropy(logits, np.int32(labels), where=where != 0))
    found = backend.run(
        lk.linear_kl_divergence, HIDDEN, WEIGHT, HIDDEN * 0, WEIGHT, token_mask=where[:5]
    )
    assert_close(found, oracle.kl_divergence(logits, logits * 0) * (where[:5] != 0), rtol=5e-6)


@pytest.mark.needs("quick")
def test_a_list_of_integers_is_no_quantised_weight(backend):
    assert_close(backend.run(lk.linear_log_prob, f32([[1]]), [[2], [2]], [0]), [-np.log(2)])


@pytest.mark.needs("torch")
def test_a_float8_weight_is_refused(backend):
    weight = backend.asarray(WEIGHT).to(backend.xp.float8_e4m3fn)
    with pytest.raises(TypeError, match=r"float8.*dequantise"):
        lk.linear_log_prob(backend.asarray(HIDDEN), weight, LABELS)


@pytest.mark.needs("torch")
def test_nested_hidden_states_are_refused_and_the_advice_is_right(backend):
    torch, weight = backend.xp, backend.asarray(WEIGHT)

    def with_a_hole(array):
        dense = backend.asarray(np.stack([array[:3], array[[3, 4, 0]]]))
        return torch.nested.narrow(dense, 1, 0, backend.asarray([3, 2]), layout=torch.jagged)

    hidden, labels = with_a_hole(HIDDEN), with_a_hole(LABELS)
    with pytest.raises(TypeError, match=r"hidden is a nested.*hidden.contiguous\(\).values\(\)"):
        lk.linear_cross_entropy(hidden, weight, labels)
    with pytest.raises(TypeError, match="q_hidden is a nested"):
        lk.linear_kl_divergence(backend.asarray(HIDDEN), weight, hidden, weight)
    hidden, labels = (nested.contiguous().values() for nested in (hidden, labels))
    assert_close(backend.to_numpy(lk.linear_cross_entropy(hidden, weight, labels)), LOSS)


@pytest.mark.needs("torch")
def test_a_traced_head_takes_another_number_of_tokens(backend):
    def loss(h, w, y):
        return lk.linear_cross_entropy(h, w, y, chunk_size=2)

    h, w, y = map(backend.asarray, (HIDDEN, WEIGHT, LABELS))
    with warnings.catch_warnings(action="ignore"):  # The tracer's, at each check of a shape.
        traced = backend.xp.jit.trace(loss, (h[:3], w, y[:3]))
    assert_close(backend.to_numpy(traced(h, w, y)), LOSS)


@pytest.mark.needs("jax")
@pytest.mark.parametrize("transform", ["value", "grad", "jvp", "vmap"])
@pytest.mark.parametrize(("outside", "inside"), [(None, "highest"), ("highest", "default")])
def test_jax_products_have_the_precision_of_their_call(backend, transform, outside, inside):
    jax = backend.jax

    def loss(h):
        with jax.default_matmul_precision(inside):
            return lk.linear_cross_entropy(h, WEIGHT, LABELS, chunk_size=2)

    function = {
        "value": loss,
        "grad": jax.grad(loss),
        "jvp": lambda h: jax.jvp(loss, (h,), (h,)),
        "vmap": lambda h: jax.vmap(loss)(h[None]),
    }[transform]
    with jax.default_matmul_precision(outside):
        text = jax.jit(function).lower(HIDDEN).as_text()
    assert {"HIGHEST" in line for line in re.findall("dot_general.*", text)} == {
        inside == "highest"
    }


@pytest.mark.needs("jax", "default")
def test_jax_head_in_64_bit_mode_inside_jit(backend):
    from logitkit._backends.jax.internals import enable_x64

    def loss(h):
        with enable_x64(True):
            wide = h.astype(np.float64), WEIGHT.astype(np.float64)
            return lk.linear_cross_entropy(*wide, LABELS, chunk_size=2).astype(np.float32)

    value, gradient = backend.jax.jit(backend.jax.value_and_grad(loss))(backend.asarray(HIDDEN))
    (right,) = oracle.grad(lambda h: oracle.cross_entropy(oracle.head(h, WEIGHT), LABELS), HIDDEN)
    assert_close(value, LOSS, rtol=1e-7)
    assert_close(gradient, right, rtol=1e-7)


@pytest.mark.needs("grad", "default")
def test_a_mapped_scale_and_cap_stay_with_their_examples(backend):
    """As many examples as classes, so that a factor on the wrong axis would still broadcast."""
    h, factors = backend.asarray(HIDDEN), f32(np.arange(1, 8))

    def loss(factor):
        return lk.linear_cross_entropy(h, WEIGHT, LABELS, logit_scale=factor, softcap=2 * factor)

    vmap = backend.jax.vmap if backend.has("jax") else backend.xp.vmap
    logits = [oracle.head(HIDDEN, WEIGHT, logit_scale=f, softcap=2 * f) for f in range(1, 8)]
    found = backend.to_numpy(vmap(loss)(backend.asarray(factors)))
    assert_close(found, [oracle.cross_entropy(z, LABELS) for z in logits])
