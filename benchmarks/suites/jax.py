"""Jitted logitkit against jitted `jax.nn` and optax, on the CPU."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks import contenders as c
from benchmarks import inputs
from benchmarks import targets as t
from benchmarks.contenders import BACKWARD, JITTED, LOSS
from benchmarks.harness import FLOOR, OURS, close, race
from benchmarks.inputs import LARGE, shrunk, title
from benchmarks.report import Case, Row, Table

LIBRARIES = {OURS: c.LOGITKIT, JITTED: c.JAX}
ROWS = [Row([t.within(1.25, JITTED)], [t.faster(2, JITTED)])]


def against_jax(work, shape, dtype):
    x, y = jnp.asarray(inputs.normal(shape), dtype), jnp.asarray(inputs.labels(*shape))
    calls = {name: c.Jitted(c.jax_function(ops, work), x, y) for name, ops in LIBRARIES.items()}
    calls[FLOOR] = c.floor(work, x.nbytes)
    return race(calls, close(inputs.TOLERANCE[dtype]), x.nbytes, c.Xla())


def training_step(loss, weights, x, y):
    def objective(weights):
        return loss(jax.nn.gelu(x @ weights[0]) @ weights[1], y)

    value, gradients = jax.value_and_grad(objective)(weights)
    updated = [w - 0.01 * gradient for w, gradient in zip(weights, gradients, strict=True)]
    return value, gradients[0], *updated


def training(shape):
    tokens, features, classes = shape
    weights = [inputs.normal((features, n), features**-0.5, seed=2) for n in (features, classes)]
    batch = inputs.normal((tokens, features)), inputs.labels(tokens, classes)
    arguments = jax.device_put((weights, *batch))
    calls = {
        name: c.Jitted(partial(training_step, ops[LOSS]), *arguments)
        for name, ops in LIBRARIES.items()
    }
    return race(calls, close(inputs.TOLERANCE["float32"]), device=c.Xla())


def tables(shrink):
    memory = {"JAX's": t.memory_of(JITTED)}
    yield Table(
        "Jitted JAX on the CPU",
        "The peers are `jax.nn.softmax` and optax's loss. Memory is from XLA's analysis.",
        t.speedups(JITTED) | t.FLOOR_AND_MEMORY | memory,
        [
            Case(title(work, shape, dtype), partial(against_jax, work, shape, dtype), ROWS)
            for dtype in ["float32", "bfloat16"]
            for work in ["softmax", BACKWARD]
            for shape in [shrunk(shape, shrink) for shape in LARGE]
        ],
    )
    shapes = [shrunk(shape, shrink) for shape in inputs.TRAINING]
    yield Table(
        "A JAX training step",
        inputs.TRAINING_METHOD,
        t.speedups(JITTED) | {"Peak memory": t.memory_of()} | memory,
        [Case(title("step", s), partial(training, s), [Row(ROWS[0].targets)]) for s in shapes],
    )
