"""What a head costs on an accelerator, read from programs lowered for one at real sizes."""

import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import logitkit as lk

pytestmark = [pytest.mark.needs("jax", "default", "cpu")]

# Tokens, features and classes.
GPT2, LLAMA, LONG = (8192, 768, 50_257), (4096, 2048, 128_256), (32_769, 4096, 128_256)


def products(text):
    """Each product's two shapes, and how often the loop around it turns."""
    functions = dict(re.findall(r"func.func \w+ @(\w+)(.*?)\n  }", text, re.S))

    def inside(body, turns):
        loop = 1
        for line in body.splitlines():
            if bound := re.search(r"stablehlo.while.*?: tensor<(\d+)xi32>", line):
                loop = int(bound[1])
            elif line == "    }":
                loop = 1
            elif call := re.search(r"call @(\w+)", line):
                yield from inside(functions[call[1]], turns * loop)
            elif "dot_general" in line:
                shapes = re.findall(r"tensor<(\d+)x(\d+)x", line)
                yield [tuple(map(int, shape)) for shape in shapes], turns * loop

    return list(inside(functions["main"], 1))


def loss(h, w, y):
    return lk.linear_cross_entropy(h, w, y, softcap=30.0, return_argmax=True)[0]


def entropy(h, w, y):
    return sum(lk.linear_log_prob(h, w, y, return_entropy=True)).sum()


@pytest.mark.parametrize(
    ("function", "shape", "trained", "count"),
    [
        (loss, GPT2, True, 3),
        (loss, LLAMA, True, 3),
        (loss, LONG, True, 3),
        (loss, LLAMA, False, 2),
        (entropy, LLAMA, True, 3),
        (entropy, LONG, True, 4),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_number_and_sizes_of_the_products(backend, function, shape, trained, count):
    tokens, features, classes = shape
    h, w = (jax.ShapeDtypeStruct((n, features), jnp.bfloat16) for n in (tokens, classes))
    step = jax.jit(jax.value_and_grad(function, (0, 1) if trained else 0))
    with jax.default_device(None), mock.patch("jax.default_backend", return_value="gpu"):
        traced = step.trace(h, w, jax.ShapeDtypeStruct((tokens,), jnp.int32))
        found = products(traced.lower(lowering_platforms=("cuda",)).as_text())
    work = 0
    for shapes, turns in found:
        sizes = math.prod(math.prod(each) for each in shapes)  # Each size is in two of the three.
        work += turns * math.isqrt(sizes)
        assert all(size >= 2048 or size == features for each in shapes for size in each)
        assert all(columns % 8 == 0 for _, columns in shapes)
    assert round(work / math.prod(shape), 1) == count
