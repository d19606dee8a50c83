"""A head whose tokens are split among four CPU devices."""

import contextlib
import functools
import math
import re

import jax
import numpy as np
import oracle
import pytest
from jax.sharding import AxisType

import logitkit as lk

jax.config.update("jax_num_cpu_devices", 4)

BOTH = ("data", "model")
# How the tokens are split, and then the weight's classes and features.
LAYOUTS = {
    "replicated": (BOTH, None, None),
    "by class": ("data", "model", None),
    "fully sharded": (BOTH, None, BOTH),
    "fully sharded by class": (BOTH, BOTH, None),
    "both ways": ("data", "model", "data"),
}
COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    mesh = jax.make_mesh((2, 2), BOTH, (getattr(AxisType, request.param),) * 2)
    with jax.set_mesh(mesh) if request.param == "Explicit" else contextlib.nullcontext():
        yield mesh


def shardings(mesh, layout):
    tokens, *weight = LAYOUTS[layout]
    return [
        jax.NamedSharding(mesh, spec) for spec in (jax.P(tokens), jax.P(*weight), jax.P(tokens))
    ]


def inside_loops(text):
    """The instructions that the loops of a compiled program reach."""
    bodies = dict(re.findall(r"^%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    left, reached = re.findall(r"body=%?([\w.\-]+)", text), {}
    while left:
        if (name := left.pop()) not in reached:
            reached[name] = bodies[name]
            left += re.findall(r"(?:calls|to_apply|body)=%?([\w.\-]+)", bodies[name])
    return "".join(reached.values())


def sizes(shapes):
    return [math.prod(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", "".join(shapes))]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_loop_moves_the_weight_or_shares_its_tokens(mesh, layout, reduction):
    chunk, features, classes = 512, 2048, 128_256
    shapes = (8, 4096, features), (classes, features), (8, 4096)
    dtypes = np.float32, np.float32, np.int32
    places = shardings(mesh, layout)
    arrays = [
        jax.ShapeDtypeStruct(*each, sharding=place)
        for *each, place in zip(shapes, dtypes, places, strict=True)
    ]

    def loss(*arrays):
        return lk.linear_cross_entropy(*arrays, reduction=reduction).sum()

    step = jax.jit(jax.grad(loss, (0, 1)), out_shardings=tuple(places[:2]))
    loops = inside_loops(step.lower(*arrays).compile().as_text())
    assert max(sizes(re.findall(COLLECTIVE, loops)), default=0) <= 4 * chunk * features
    # Each device's logits are a whole chunk's, or as many of a share of the classes.
    of_products = sizes(re.findall(r"= (\S+) dot\(", loops))
    assert {chunk * classes, chunk * classes // 2} & set(of_products)


HIDDEN, WEIGHT = np.split(np.random.default_rng(0).standard_normal((32, 4), np.float32), [20])
LABELS = np.int32(np.where(np.arange(20) % 7 == 3, -100, np.arange(20) % 12))


@functools.cache
def truth():
    def exact(h, w):
        return oracle.cross_entropy(oracle.head(h, w), LABELS)

    return float(exact(HIDDEN, WEIGHT)), *oracle.grad(exact, HIDDEN, WEIGHT)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_devices_own_sums_add_up(mesh, layout):
    """Each device has several turns of the loop, and a shorter last chunk."""
    loss = functools.partial(lk.linear_cross_entropy, chunk_size=2, return_argmax=True)
    arrays = map(jax.device_put, (HIDDEN, WEIGHT, LABELS), shardings(mesh, layout))
    (value, argmax), gradients = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(*arrays)
    assert np.array_equal(argmax, np.where(LABELS == -100, -100, (HIDDEN @ WEIGHT.T).argmax(-1)))
    for ours, right in zip((value, *gradients), truth(), strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-6)
