"""Each private name of JAX's that logitkit uses, and where the C++ kernels enter a program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import test_filters
from cases import LABELS, SHAPE, each
from harness import assert_close, normal

import logitkit as lk
from logitkit._backends.jax import ffi, internals

pytestmark = pytest.mark.needs("jax")

X = normal(*SHAPE)
MODES = {
    "eager": (lambda f: f, False),
    "grad": (jax.grad, False),
    "jit": (jax.jit, True),
    "vmap": (jax.vmap, True),
    "grad_in_jit": (lambda f: jax.jit(jax.grad(f)), True),
}


@pytest.mark.parametrize(("transform", "tracing"), MODES.values(), ids=MODES)
def test_is_tracing(transform, tracing):
    seen = []
    transform(lambda x: seen.append(internals.is_tracing()) or x.sum())(X)
    assert seen == [tracing]


def test_an_eager_gradient_names_a_bad_label(backend):
    if backend.has("raises"):
        with pytest.raises(ValueError, match="targets is 9 in row 1"):
            jax.grad(lk.cross_entropy)(backend.asarray(X), [0, 9, 0, 0])
    seen = []
    jax.grad(lambda x: seen.append(internals.concrete_value(x)) or x.sum())(backend.asarray(X))
    assert np.array_equal(seen[0], X)


def kernels_in(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("@logitkit(")


@pytest.mark.needs("cpu")
def test_a_jitted_loss_and_its_gradient_are_two_kernels(backend):
    loss = jax.grad(lambda x: lk.cross_entropy(x, LABELS))
    for function, x in [(loss, X), (jax.vmap(loss), X[None])]:
        assert kernels_in(function, backend.asarray(x)) == 2 * backend.has("default")


@pytest.mark.needs("cpu", "default")
def test_shard_map_runs_the_kernel(backend):
    mesh, split = jax.sharding.Mesh(jax.devices()[:1], ("rows",)), jax.P("rows")
    mapped = jax.shard_map(
        lambda x, t: lk.entropy(x, temperature=t),
        mesh=mesh,
        in_specs=(split, jax.P()),
        out_specs=split,
    )
    gradient, t = jax.grad(lambda *a: mapped(*a).sum(), (0, 1)), np.float32(2)
    assert kernels_in(gradient, X, t) == 2
    expected = oracle.grad(lambda x, t: oracle.entropy(x, temperature=t), X, t)
    for ours, right in zip(jax.jit(gradient)(X, t), expected, strict=True):
        assert_close(ours, right, atol=1e-6)


@pytest.mark.needs("default")
@each(test_filters.FILTERS)
def test_an_exported_program_needs_no_kernel(backend, name):
    """So this is also the cut that a GPU runs, which bisects."""
    x, expected = test_filters.case(name, 700, "float32")
    options = {key: np.reshape(value, (1, -1)) for key, value in test_filters.FILTERS[name].items()}
    x, expected = (np.tile(array, (61, 1, 1)) for array in (x, expected))
    exported = jax.export.export(jax.jit(functools.partial(lk.filter_logits, **options)))(x)
    assert "@logitkit(" not in exported.mlir_module()
    assert_close(exported.call(x), expected)


@pytest.mark.needs("cpu", "default")
def test_a_jax_that_refuses_the_handler_gets_the_definitions(backend, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("incompatible version")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    monkeypatch.setattr(ffi, "is_available", functools.cache(ffi.is_available.__wrapped__))
    x = normal(3, 29 + backend.has("int64"))  # a shape that no other test has compiled
    with pytest.warns(RuntimeWarning, match="incompatible version"):
        assert_close(lk.softmax(jnp.asarray(x)), oracle.softmax(x), rtol=1e-5)
    assert lk.code_path(jnp.asarray(x)) == "xla"
