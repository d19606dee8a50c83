"""JAX's transforms and keys. The harness keeps dtype and rank promotion strict."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import stream
from cases import CALLS, DIFFERENTIABLE, LABELS, OPTIONS, SHAPE, SMOOTH_CALLS, each, options_on
from harness import assert_close, f32, normal
from numpy import inf

import logitkit as lk

pytestmark = pytest.mark.needs("jax")

X, DIRECTION = normal(*SHAPE, scale=1), normal(*SHAPE, scale=1, seed=1)
LONG = normal(2, 600, scale=1)
same = functools.partial(assert_close, rtol=1e-5, atol=1e-6)


@each(CALLS)
def test_jit_vmap_and_scan_with_every_option_traced(backend, name):
    call, x = CALLS[name], backend.asarray(normal(2, *SHAPE))
    options = options_on(backend.asarray)
    expected = np.stack([call(item, OPTIONS) for item in np.asarray(x)])

    @jax.jit
    def transformed(x, options):
        pairs = jax.tree.map(lambda value: jnp.stack([value, value]), options)
        scanned = jax.lax.scan(lambda _, item: (None, call(item, options)), None, x)[1]
        return jax.vmap(call)(x, pairs), scanned

    for result in transformed(x, options):
        same(result, expected)


@each(SMOOTH_CALLS)
def test_forward_reverse_and_checkpoint_agree(backend, name):
    def function(x):
        return CALLS[name](x, OPTIONS)

    @jax.jit
    def jacobians(x):
        return jax.jacfwd(function)(x), jax.jacrev(jax.checkpoint(function))(x)

    forward, reverse = jacobians(backend.asarray(X))
    assert np.any(forward)
    same(forward, reverse)


@pytest.mark.needs("default")  # forward mode runs no kernel
@each(DIFFERENTIABLE, without=["logsumexp", "filter_logits"])
def test_both_modes_match_the_oracle_at_a_fixed_temperature(backend, name):
    def function(m, x):
        return np.sum(DIFFERENTIABLE[name](m, x, temperature=0.25) ** 2)

    ours = functools.partial(function, lk)
    both = jax.jit(lambda x: (jax.jvp(ours, (x,), (DIRECTION,))[1], jax.grad(ours)(x)))
    forward, reverse = both(backend.asarray(X))
    (expected,) = oracle.grad(functools.partial(function, oracle), X)
    assert_close(reverse, expected, rtol=1e-4, atol=1e-5)
    assert_close(forward, (expected * DIRECTION).sum(), rtol=1e-4)


@each(DIFFERENTIABLE, without=["filter_logits"])
def test_hessian_matches_the_oracle(backend, name):
    function = DIFFERENTIABLE[name]
    hessian = jax.jit(jax.hessian(lambda x: (function(lk, x) ** 2).sum()))(backend.asarray(X))
    (expected,) = oracle.hvp(lambda x: function(oracle, x) ** 2, X, directions=[DIRECTION])
    assert_close(np.tensordot(hessian, DIRECTION), expected, rtol=1e-4, atol=1e-5)


@each(CALLS)
def test_debug_nans_finds_nothing(backend, name):
    x, call = X.copy(), functools.partial(CALLS[name], a=OPTIONS)
    x[:, 3] = -inf
    if name in SMOOTH_CALLS:
        x[2] = -inf
    with jax.debug_nans(True):
        assert not np.isnan(call(backend.asarray(x))).any()
        if name in SMOOTH_CALLS:
            assert not np.isnan(backend.grad(call, x)).any()


@each(["label_loss", "softmax_options", "linear_loss"])
def test_debug_nans_finds_nothing_with_jit_disabled(backend, name):
    call = functools.partial(CALLS[name], a=OPTIONS)
    with jax.debug_nans(True), jax.disable_jit():
        same(call(backend.asarray(X)), call(X))
        assert np.isfinite(backend.grad(call, X)).all()


def test_pmap(backend):
    loss, gradient = jax.pmap(jax.value_and_grad(lk.cross_entropy))(X[None], np.int32([LABELS]))
    same(loss[0], oracle.cross_entropy(X, LABELS))
    same(gradient, oracle.grad(lambda x: oracle.cross_entropy(x, LABELS), X))


def test_new_values_do_not_retrace(backend):
    traces = []

    @jax.jit
    def draw(x, temperature, top_k, seed, step):
        traces.append(None)
        return lk.sample(x, temperature=temperature, top_k=top_k, seed=seed, step=step)

    for temperature, top_k, seed, step in [(0.5, 0, 1, 2), (2.0, 50, 3, 4), (0.0, 1, 5, 6)]:
        expected = lk.sample(LONG, temperature=temperature, top_k=top_k, seed=seed, step=step)
        same(draw(backend.asarray(LONG), temperature, top_k, seed, step), expected)
    assert len(traces) == 1


@pytest.mark.needs("default")
@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: lk.softmax(x, temperature=n / 2),
        lambda x, n: lk.logsumexp(x),
        lambda x, n: lk.cross_entropy(x, [n, 0, 1], label_smoothing=n / 8, z_loss=n / 8),
        lambda x, n: lk.kl_divergence(x, x, temperature=n / 2),
        lambda x, n: lk.sample(x, temperature=n / 2, top_p=n / 8, seed=n, step=n),
    ],
    ids=["softmax", "logsumexp", "cross_entropy", "kl_divergence", "sample"],
)
def test_an_eager_call_compiles_one_computation_once(backend, call, caplog):
    def compilations(number):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
            call(x, number)
        return [text for text in caplog.messages if text.startswith("Compiling")]

    x = backend.asarray(normal(3, 23))  # a shape that no other test has compiled
    assert len([text for text in compilations(3) if "[3,23]" in text]) == 1
    assert compilations(5) == []


def test_a_generation_loop_under_scan(backend):
    def next_tokens(_, step):
        return None, lk.sample(backend.asarray(LONG), seed=jnp.int32([7, 8]), step=step)

    tokens = jax.lax.scan(next_tokens, None, jnp.arange(3))[1]
    rows = list(zip(LONG.tolist(), (7, 8), strict=True))
    assert tokens.tolist() == [[stream.draw(*row, step) for row in rows] for step in range(3)]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_key_is_its_seed(backend, transform):
    draw, x = transform(lambda x, key: lk.sample(x, seed=key)), backend.asarray(LONG)
    wide = jax.random.wrap_key_data(jnp.uint32([2**31 + 1, 5]))
    for key, seed in [
        (jax.random.key(7), 7),
        (jax.random.PRNGKey(7), 7),
        (wide, 2**63 + 2**32 + 5),
    ]:
        expected = [stream.draw(row, seed, row=i) for i, row in enumerate(LONG.tolist())]
        assert draw(x, key).tolist() == expected


def test_keys_by_row_and_under_vmap(backend):
    x, keys = backend.asarray(LONG), jax.vmap(jax.random.key)(jnp.int32([7, 8]))
    expected = [stream.draw(row, 7 + i) for i, row in enumerate(LONG.tolist())]
    assert lk.sample(x, seed=keys, step=0).tolist() == expected
    assert jax.vmap(lambda row, key: lk.sample(row, seed=key))(x, keys).tolist() == expected


def test_an_old_key_that_could_be_two_row_seeds_is_refused(backend):
    with pytest.raises((TypeError, ValueError), match=r"(?s)jax\.random\.key.*int32"):
        lk.sample(backend.asarray(LONG), seed=jax.random.PRNGKey(7), step=1)
    x = backend.asarray(X)
    same(lk.sample(x, seed=jax.random.PRNGKey(7), step=1), lk.sample(x, seed=7, step=1))


@pytest.mark.parametrize("seed", [None, np.random.default_rng(0)], ids=["none", "generator"])
@pytest.mark.parametrize("logits", ["traced", "constant"])
def test_a_seed_that_tracing_would_freeze_is_refused(backend, seed, logits):
    constant = backend.asarray(X)
    with pytest.raises((TypeError, ValueError), match="seed"):
        jax.jit(lambda x: lk.sample(x if logits == "traced" else constant, seed=seed))(constant)


def test_concrete_logits_inside_jit(backend):
    x, labels = backend.asarray(X), backend.asarray(LABELS)
    loss = jax.jit(lambda: lk.cross_entropy(x, labels, sample_weight=f32([1, 1, 1, 1])))()
    same(loss, oracle.cross_entropy(X, LABELS))


@pytest.mark.needs("default")
def test_portable_has_its_own_jit_cache(backend):
    seen, x = [], backend.asarray(X)
    function = jax.jit(lambda x: seen.append(lk.code_path(x)))
    function(x)
    with lk.portable():
        function(x)
    assert seen == [lk.code_path(x), "definitions"]
    assert seen[0] != "definitions"


def test_a_jax_array_does_not_follow_numpy_logits(backend):
    with pytest.raises(TypeError, match=r"(?is)(?=.*jax)(?=.*numpy)"):
        lk.cross_entropy(X, backend.asarray(LABELS))


@pytest.mark.parametrize("option", ["top_k", "top_p"])
def test_shard_map_with_only_a_filter_split(backend, option):
    mesh, split = jax.sharding.Mesh(jax.devices()[:1], ("rows",)), jax.P("rows")
    limit = np.int32([5, 9]) if option == "top_k" else f32([0.5, 0.9])
    filtered = jax.shard_map(
        lambda x, limit: lk.filter_logits(x, **{option: limit}),
        mesh=mesh,
        in_specs=(jax.P(), split),
        out_specs=split,
    )
    same(np.asarray(filtered(LONG, limit)), oracle.filter_logits(LONG, **{option: limit}))


@pytest.mark.parametrize("seed", [None, np.random.default_rng(0)], ids=["none", "generator"])
@pytest.mark.parametrize("transform", ["vmap", "jit", "scan"])
@pytest.mark.parametrize("library", ["jax", "numpy"])
def test_a_fresh_draw_from_untraced_logits_is_not_repeated(backend, seed, transform, library):
    x = backend.asarray(X) if library == "jax" else X
    repeat = {"vmap": jax.vmap, "jit": jax.jit, "scan": lambda f: functools.partial(jax.lax.map, f)}
    with pytest.raises(ValueError, match=r"seed is .* repeated"):
        repeat[transform](lambda _: lk.sample(x, seed=seed))(jnp.ones(8))


def test_a_fresh_draw_under_an_eager_gradient_is_allowed(backend):
    def reinforce(x):
        return lk.log_prob(x, lk.sample(x)).sum()

    assert np.isfinite(jax.grad(reinforce)(backend.asarray(X))).all()


def test_a_loop_over_top_k_compiles_once_for_each_power_of_two(backend, caplog):
    x = backend.asarray(normal(2, 131))  # a shape that no other test has compiled
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        for top_k in range(33, 65):
            assert np.isfinite(np.asarray(lk.filter_logits(x, top_k=top_k))).sum() == 2 * top_k
    assert len([text for text in caplog.messages if text.startswith("Compiling")]) == 1


@pytest.mark.needs("cpu")
def test_numpy_calls_in_a_callback_ignore_xlas_floating_point_mode(backend):
    def draw(x):
        return np.int32(lk.sample(np.asarray(x), top_k=3, seed=0, num_samples=50))

    x = np.tile(np.arange(2000) == 5, (64, 1)).astype(np.float32)
    drawn = jax.jit(lambda x: jax.pure_callback(draw, jnp.zeros((64, 50), jnp.int32), x))(x)
    assert set(np.asarray(drawn).flat) == set(draw(x).flat) == {0, 1, 5}
