"""JAX arrays on a mesh of four CPU devices. JAX must not have started before this is imported."""

import contextlib
import functools
import re

import calls
import jax
import numpy as np
import pytest
from cases import each
from harness import assert_close, normal
from jax.sharding import AxisType

import logitkit as lk

jax.config.update("jax_num_cpu_devices", 4)

SHAPE = (8, 12)
SPECS = {"batch": ("rows", None), "classes": (None, "classes"), "both": ("rows", "classes")}
MESHES = [(kind, layout) for kind in ("Auto", "Explicit") for layout in calls.LAYOUTS]


@pytest.fixture(params=MESHES, ids="-".join)
def arrays(request):
    """The inputs, each split like the logits along the axes that it shares with them."""
    kind, layout = request.param
    mesh = jax.make_mesh((2, 2), ("rows", "classes"), (getattr(AxisType, kind),) * 2)
    along = dict(zip(SHAPE, SPECS[layout], strict=True))

    def place(array):
        return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*map(along.get, array.shape))))

    with jax.set_mesh(mesh) if kind == "Explicit" else contextlib.nullcontext():
        yield jax.tree.map(place, calls.inputs(*SHAPE))


def assert_split_like_the_logits(result, arrays):
    like = {2: arrays["x"], 1: arrays["labels"]}.get(result.ndim)
    assert like is None or result.sharding.is_equivalent_to(like.sharding, result.ndim)


@each(calls.REDUCING)
def test_forward_and_backward_need_only_all_reduces(arrays, name):
    call = calls.REDUCING[name]

    def value_and_gradients(arrays):
        def function(*values):
            return call.function(lk, arrays | dict(zip(call.wrt, values, strict=True)))

        value, pull = jax.vjp(function, *(arrays[key] for key in call.wrt))
        return value, pull(jax.numpy.zeros_like(value) + calls.upstream(value.shape))

    compiled = jax.jit(value_and_gradients).lower(arrays).compile()
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    value, gradients = compiled(arrays)
    assert_split_like_the_logits(value, arrays)
    assert_split_like_the_logits(gradients[0], arrays)
    calls.check_value(name, SHAPE, np.asarray(value))
    calls.check_gradients(name, SHAPE, list(map(np.asarray, gradients)))


def test_the_search_would_find_a_gather(arrays):
    whole = jax.NamedSharding(arrays["x"].sharding.mesh, jax.P())
    gather = jax.jit(lambda x: x, out_shardings=whole)
    assert "all-gather" in gather.lower(arrays["x"]).compile().as_text()


@each(["softmax", "label_loss_options"])
def test_an_eager_call(arrays, name):
    value = calls.REDUCING[name].function(lk, arrays)
    assert_split_like_the_logits(value, arrays)
    calls.check_value(name, SHAPE, np.asarray(value))


@each(calls.GATHERING)
def test_cuts_and_draws_equal_the_whole_arrays(arrays, name):
    calls.check_unsplit(name, SHAPE, np.asarray(calls.GATHERING[name](arrays)))


@pytest.mark.parametrize(("kind", "classes"), [("Auto", 1003), ("Explicit", 12)])
def test_steps_along_rows_move_nothing_of_a_split_batch(kind, classes):
    def steps(x, tokens):
        gradient = jax.grad(lambda x: lk.log_prob(x, tokens).sum())(x)
        return *lk.top_log_probs(x, 5), lk.apply_penalties(x, tokens, frequency=0.5), gradient

    x = np.round(normal(8, classes))  # with ties
    tokens = np.int32([[1, classes - 1, 1]] * 8)
    mesh = jax.make_mesh((4,), ("rows",), (getattr(AxisType, kind),))
    with jax.set_mesh(mesh):
        split = jax.device_put((x, tokens), jax.P("rows"))
        compiled = jax.jit(steps).lower(*split).compile()
        _, top, penalised, gradient = map(np.asarray, compiled(*split))
    moved = r"all-gather|all-to-all|collective-permute|\[\d\S* all-reduce"
    assert not re.findall(moved, compiled.as_text())
    counts = np.bincount(tokens[0])
    assert (top == np.argsort(-x, stable=True)[:, :5]).all()
    assert (penalised == x - counts / 2).all()
    p = np.exp(np.float64(x))
    assert_close(gradient, counts - 3 * p / p.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "classes"), [("log_softmax", None), ("label_loss_options", "classes")]
)
def test_gradients_through_a_shard_map_that_is_manual_over_some_axes(name, classes):
    call, arrays = calls.REDUCING[name], calls.inputs(*SHAPE)

    def on_one_copy(*values):
        given = {key: value[0] for key, value in zip(call.wrt, values, strict=True)}
        return (call.function(lk, arrays | given) * weights).sum()[None]

    def twice(array):
        spec = jax.P("copies", *[classes if size == SHAPE[1] else None for size in array.shape])
        if array.ndim == 1 and jax.__version_info__ < (0, 10):
            spec = jax.P("copies")  # its shard_map cannot save an array split on the first axis
        return jax.device_put(np.stack([array, array]), spec)

    weights = calls.upstream(calls.truth(name, SHAPE)[0].shape)
    with jax.set_mesh(jax.make_mesh((2, 2), ("copies", "classes"), (AxisType.Explicit,) * 2)):
        specs = {"in_specs": jax.P("copies"), "out_specs": jax.P("copies")}
        mapped = jax.shard_map(on_one_copy, **specs, axis_names={"copies"})
        step = jax.jit(jax.grad(lambda values: mapped(*values).sum()))
        gradients = step([twice(arrays[key]) for key in call.wrt])
    calls.check_gradients(name, SHAPE, [np.asarray(gradient)[1] for gradient in gradients])


def test_a_bad_label_is_named(arrays):
    with pytest.raises(ValueError, match="targets is 12 in row 0"):
        lk.cross_entropy(arrays["x"], arrays["labels"] + 1)


@each(calls.LINEAR)
def test_a_linear_head_gathers_neither_its_weight_nor_its_logits(arrays, name):
    sharding, (rows, classes) = arrays["x"].sharding, arrays["x"].sharding.spec
    hidden = jax.device_put(calls.HIDDEN[:8], sharding.update(spec=jax.P(rows, None)))
    weight = jax.device_put(calls.WEIGHT[:12], sharding.update(spec=jax.P(classes, None)))
    step = jax.jit(jax.value_and_grad(functools.partial(calls.LINEAR[name], lk), (0, 1)))
    compiled = step.lower(hidden, weight, arrays["targets"]).compile()
    gathered = re.findall(r"\[([\d,]*)\]\S* all-gather", compiled.as_text())
    assert not [shape for shape in gathered if "12" in shape.split(",")]
    value, gradients = compiled(hidden, weight, arrays["targets"])
    calls.check_linear(name, SHAPE, *map(np.asarray, (value, *gradients)))


def test_arrays_on_one_of_several_devices_get_the_kernels():
    text = jax.jit(lk.softmax).lower(np.zeros(SHAPE, np.float32)).as_text()
    assert "@logitkit(" in text
