"""linear_cross_entropy equals the loss of the full logits, and never holds them."""

import numpy as np
import oracle
import pytest
from harness import assert_close, dtypes, f32, normal, peak_bytes

import logitkit as lk

HIDDEN, WEIGHT = normal(2, 4, 3, scale=1), normal(5, 3, scale=1, seed=1)
BIAS = normal(5, scale=1, seed=2)
TARGETS = [[0, 4, -100, 2], [1, 1, 3, 0]]
UPSTREAM = normal(2, 4, scale=1, seed=3)
TEMPERATURE, CLASS_WEIGHT = f32([[0.7], [1.5]]), f32([1, 2, 0.5, 3, 1])
OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum", "temperature": 0.5, "where": [True] * 5},
    "smoothed": {"reduction": "none", "label_smoothing": 0.1, "z_loss": 0.01},
    "everything": {
        "label_smoothing": 0.2,
        "z_loss": 0.1,
        "temperature": TEMPERATURE.tolist(),
        "class_weight": CLASS_WEIGHT.tolist(),
        "sample_weight": [[1, 0, 2, 1], [0.5, 1, 1, 3]],
        "where": [[[True, True, True, False, True]], [[True, True, False, True, True]]],
    },
}


def chunked(hidden, weight, bias, **options):
    return lk.linear_cross_entropy(hidden, weight, TARGETS, bias=bias, chunk_size=3, **options)


def exact(hidden, weight, bias, **options):
    hidden, weight, bias = (oracle.exact(a) + oracle.mp.zero for a in (hidden, weight, bias))
    return oracle.cross_entropy(hidden @ weight.T + bias, TARGETS, **options)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_value(backend, options):
    loss = backend.run(chunked, HIDDEN, WEIGHT, BIAS, **options)
    assert loss.dtype == np.float32
    assert_close(loss, exact(HIDDEN, WEIGHT, BIAS, **options))


@pytest.mark.needs("grad")
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_gradients(backend, options):
    upstream = UPSTREAM if options.get("reduction") == "none" else None
    layer = (HIDDEN, WEIGHT, BIAS)
    found = backend.grad(lambda *layer: chunked(*layer, **options), *layer, upstream=upstream)
    right = oracle.grad(lambda *layer: exact(*layer, **options), *layer, upstream=upstream)
    for ours, expected in zip(found, right, strict=True):
        assert_close(ours, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.needs("grad")
def test_gradients_of_options_and_second_derivatives(backend):
    def of(loss):
        return lambda h, w, b, t, c: loss(
            h, w, b, temperature=t, class_weight=c, label_smoothing=0.1
        )

    arrays = (HIDDEN, WEIGHT, BIAS, TEMPERATURE, CLASS_WEIGHT)
    steps = [normal(*array.shape, scale=1, seed=4) for array in arrays]
    found = backend.grad(of(chunked), *arrays) + backend.hvp(of(chunked), *arrays, directions=steps)
    right = oracle.grad(of(exact), *arrays) + oracle.hvp(of(exact), *arrays, directions=steps)
    for ours, expected in zip(found, right, strict=True):
        assert_close(ours, expected, atol=2e-6 * np.abs(expected).max())


@pytest.mark.needs("grad")
def test_nan_in_an_ignored_token_reaches_nothing(backend):
    hidden = HIDDEN.copy()
    hidden[0, 2] = np.nan
    found = backend.grad(chunked, hidden, WEIGHT, BIAS)
    for ours, expected in zip(found, oracle.grad(exact, HIDDEN, WEIGHT, BIAS), strict=True):
        assert_close(ours, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.large
@pytest.mark.needs("grad")
@dtypes("bfloat16")
def test_half_precision_gradients_add_up_in_float32(backend, dtype):
    # In bfloat16, a sum of equal parts stalls at 256 of them.
    def loss(weight, bias):
        hidden = backend.asarray(np.ones((300, 1)), dtype)
        return lk.linear_cross_entropy(
            hidden, weight, [0] * 300, bias=bias, reduction="sum", chunk_size=1
        )

    of_weight, of_bias = backend.grad(loss, np.zeros((2, 1), dtype), np.zeros(2, dtype))
    right = np.asarray([-150, 150], dtype)
    assert_close(of_weight[:, 0], right, rtol=0)
    assert_close(of_bias, right, rtol=0)


@pytest.mark.needs("grad")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradients_of_weights_by_token(backend, reduction):
    def of(loss):
        return lambda w, s, z: loss(
            *layer, sample_weight=w, label_smoothing=s, z_loss=z, reduction=reduction
        )

    arrays = np.abs(UPSTREAM), TEMPERATURE / 4, f32(0.125)
    upstream, layer = UPSTREAM if reduction == "none" else f32(3), (HIDDEN, WEIGHT, BIAS)
    right = oracle.grad(of(exact), *arrays, upstream=upstream)
    layer = tuple(map(backend.asarray, layer))
    found = backend.grad(of(chunked), *arrays, upstream=upstream)
    for ours, expected in zip(found, right, strict=True):
        assert_close(ours, expected, atol=2e-6 * np.abs(expected).max())


@pytest.mark.needs("grad", "default")
def test_a_sample_weight_of_0_has_its_gradient_where_the_loss_is_finite(backend):
    hidden, weights = HIDDEN.copy(), f32([[0, 0, 1, 2], [1, 0, 1, 1]])
    hidden[0, 1] = np.nan

    def ours(weight, weights):
        options = {"sample_weight": weights, "reduction": "sum"}
        return chunked(backend.asarray(hidden), weight, BIAS, **options)

    of_weight, of_weights = backend.grad(ours, WEIGHT, weights)
    losses = exact(HIDDEN, WEIGHT, BIAS, reduction="none")
    assert_close(of_weights, np.where(np.isnan(hidden[..., 0]), 0, losses))
    options = {"sample_weight": weights, "reduction": "sum"}
    (right,) = oracle.grad(lambda w: exact(HIDDEN, w, BIAS, **options), WEIGHT)
    assert_close(of_weight, right, atol=1e-6 * np.abs(right).max())


@pytest.mark.needs("quick")
def test_scaling_the_class_weights_leaves_the_z_loss_alone(backend):
    options = {"class_weight": [0.01, 0.01], "z_loss": 1e-4}
    loss = backend.run(lk.linear_cross_entropy, f32([[10]]), f32([[1], [1]]), [0], **options)
    assert_close(loss, np.log(2) + 1e-4 * (10 + np.log(2)) ** 2)


@pytest.mark.needs("grad")
@dtypes("float16")
def test_a_loss_scale_saves_small_float16_gradients(backend, dtype):
    def loss(bias):
        hidden, weight = (backend.asarray(np.zeros((2, 1)), dtype) for _ in range(2))
        return lk.linear_cross_entropy(hidden, weight, [0, 0], bias=bias, chunk_size=1)

    (gradient,) = backend.grad(loss, np.array([0, -18], dtype), upstream=f32(2**15))
    assert_close(gradient, 2**15 * np.exp(-18) * np.array([-1, 1]), rtol=2e-3)


@pytest.mark.needs("torch")
def test_autocast_rounds_the_logits_as_it_does_a_linear_layers(backend):
    hidden, weight = backend.asarray(HIDDEN), backend.asarray(WEIGHT)
    with backend.xp.autocast(hidden.device.type, backend.xp.bfloat16):
        loss, logits = backend.run(chunked, hidden, weight, None), hidden @ weight.T
    assert_close(loss, oracle.cross_entropy(backend.to_numpy(logits), TARGETS))


@pytest.mark.needs("grad")
def test_a_chunk_of_ignored_tokens(backend):
    hidden, targets = HIDDEN.reshape(8, 3), [0, 4, -100, -100, -100, -100, 3, 0]
    found = backend.grad(
        lambda h, w: lk.linear_cross_entropy(h, w, targets, chunk_size=2), hidden, WEIGHT
    )
    right = oracle.grad(
        lambda h, w: oracle.cross_entropy(oracle.exact(h) @ oracle.exact(w).T, targets),
        *(array.astype(float) for array in (hidden, WEIGHT)),
    )
    for ours, expected in zip(found, right, strict=True):
        assert_close(ours, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.needs("torch")
@pytest.mark.parametrize("reduction", ["mean", "none"], ids=["precomputed", "kept"])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_a_retained_graph_gives_its_gradient_again(backend, reduction, cap):
    layer = [backend.asarray(array).requires_grad_() for array in (HIDDEN, WEIGHT)]
    loss = lk.linear_cross_entropy(*layer, TARGETS, softcap=cap, reduction=reduction).sum()
    right = oracle.grad(
        lambda *layer: oracle.cross_entropy(
            oracle.head(*layer, softcap=cap), TARGETS, reduction=reduction
        ),
        HIDDEN,
        WEIGHT,
    )
    atol = 1e-6 if reduction == "mean" else 5e-6  # A sum's gradient is larger than a mean's.
    for scale in (3, 0.5):
        found = backend.xp.autograd.grad(scale * loss, layer, retain_graph=True)
        for ours, expected in zip(found, right, strict=True):
            assert_close(backend.to_numpy(ours), scale * expected, atol=atol)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("early_stop", [True, False])
def test_a_checkpoint_runs_the_loss_twice(backend, early_stop):
    from torch.utils import checkpoint

    def loss(hidden):
        calls.append(None)
        return chunked(hidden * 1, WEIGHT, BIAS)

    calls = []
    with checkpoint.set_checkpoint_early_stop(early_stop):
        found = backend.grad(lambda h: checkpoint.checkpoint(loss, h, use_reentrant=False), HIDDEN)
    assert_close(found[0], oracle.grad(exact, HIDDEN, WEIGHT, BIAS)[0], atol=1e-6)
    assert len(calls) == 2


@pytest.mark.needs("torch")
@pytest.mark.parametrize("mode", ["batched", "inference"])
def test_unusual_backward_passes(backend, mode):
    torch, hidden = backend.xp, backend.asarray(HIDDEN).requires_grad_()
    losses, batched = chunked(hidden, WEIGHT, BIAS, reduction="none"), mode == "batched"
    upstream = backend.asarray(UPSTREAM[None] if batched else UPSTREAM)
    with torch.inference_mode(not batched):
        (found,) = torch.autograd.grad(losses, hidden, upstream, is_grads_batched=batched)
    right = oracle.grad(
        lambda h: exact(h, WEIGHT, BIAS, reduction="none"), HIDDEN, upstream=UPSTREAM
    )
    assert_close(backend.to_numpy(found).reshape(HIDDEN.shape), right[0], atol=1e-6)


def test_no_tokens(backend):
    loss = backend.run(lk.linear_cross_entropy, HIDDEN[0, :0], WEIGHT, np.zeros(0, np.int32))
    assert loss == 0


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_features(backend, reduction):
    layer = HIDDEN[..., :0], WEIGHT[:, :0], BIAS
    expected = oracle.cross_entropy(np.tile(BIAS, (2, 4, 1)), TARGETS, reduction=reduction)
    assert_close(backend.run(chunked, *layer, reduction=reduction), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": WEIGHT.T}, r"weight has shape \(3, 5\).*\(classes, features\)"),
        ({"bias": BIAS[:4]}, r"bias has shape \(4,\).*\(5,\)"),
        ({"targets": [0, 1]}, r"targets has shape \(2,\).*\(2, 4\)"),
        ({"where": [True] * 3}, r"where has shape \(3,\).*\(2, 4, 5\)"),
        ({"chunk_size": 0}, "chunk_size is 0"),
    ],
)
def test_wrong_arguments(backend, change, message):
    arguments = {"weight": WEIGHT, "targets": TARGETS} | change
    with pytest.raises(ValueError, match=message):
        backend.run(lk.linear_cross_entropy, HIDDEN, **arguments)


@pytest.mark.needs("raises")
def test_a_bad_label_names_its_row(backend):
    with pytest.raises(ValueError, match=r"targets is 5 in row \(1, 2\)"):
        backend.run(lk.linear_cross_entropy, HIDDEN, WEIGHT, [[0] * 4, [0, 0, 5, 0]], chunk_size=3)


@pytest.mark.needs("numpy")
def test_holds_one_chunk(backend):
    hidden, weight, targets = normal(2048, 4), normal(4096, 4), np.arange(2048)
    held = peak_bytes(lambda: lk.linear_cross_entropy(hidden, weight, targets, chunk_size=32))
    assert held < 0.15 * 2048 * 4096 * 4


@pytest.mark.needs("jax")
def test_jax_program_does_not_grow_with_the_chunks(backend):
    def compiled(tokens):
        loss = backend.jax.grad(lambda *a: lk.linear_cross_entropy(*a, chunk_size=32), (0, 1))
        arrays = normal(tokens, 4), normal(4096, 4), np.zeros(tokens, np.int32)
        return backend.jax.jit(loss).lower(*map(backend.asarray, arrays))

    few, many = compiled(256), compiled(2048)
    assert few.as_text().count("\n") == many.as_text().count("\n")
    assert many.compile().memory_analysis().temp_size_in_bytes < 0.15 * 2048 * 4096 * 4


@pytest.mark.needs("jax")
def test_jax_holds_no_copy_of_the_hidden_states(backend):
    loss = backend.jax.grad(lambda *a: lk.linear_cross_entropy(*a, chunk_size=32), (0, 1))
    hidden = normal(4001, 256)
    arrays = map(backend.asarray, (hidden, normal(64, 256), np.zeros(len(hidden), np.int32)))
    memory = backend.jax.jit(loss).lower(*arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < hidden.nbytes / 4


@pytest.mark.needs("torch")
def test_torch_program_does_not_grow_with_the_chunks(backend):
    torch, sizes = backend.xp, []

    def measure(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for size in (1, 8):
        torch.compiler.reset()
        loss = torch.compile(
            lambda h, w, b, size=size: lk.linear_cross_entropy(
                h, w, TARGETS, bias=b, chunk_size=size
            ),
            fullgraph=True,
            backend=measure,
        )
        found = backend.grad(loss, HIDDEN, WEIGHT, BIAS)
        for ours, expected in zip(found, oracle.grad(exact, HIDDEN, WEIGHT, BIAS), strict=True):
            assert_close(ours, expected, atol=1e-6 * np.abs(expected).max())
    assert sizes[0] == sizes[1]
