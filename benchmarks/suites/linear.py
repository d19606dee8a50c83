"""`linear_cross_entropy`, forward and backward, against building the logits."""

from functools import partial

import jax
import torch
import torch.nn.functional as F

import logitkit as lk
from benchmarks import contenders as c
from benchmarks import inputs
from benchmarks import targets as t
from benchmarks.harness import CPU, OURS, Measurements, close, race
from benchmarks.inputs import VOCABULARY, shrunk, title
from benchmarks.report import Case, Row, Table

PLAIN, CHUNKED = "plain", "PyTorch's chunked"
CHUNK = 256  # PyTorch's default here is a few tokens a chunk, which rereads the weight far more.


def arrays(tokens, features, classes):
    hidden = inputs.normal((tokens, features), scale=1)
    weight = inputs.normal((classes, features), scale=3 * features**-0.5, seed=2)
    return hidden, weight, inputs.labels(tokens, classes)


def torch_call(loss, shape):
    return c.with_gradients(loss, *map(torch.from_numpy, arrays(*shape)))


def jax_call(loss, shape):
    def value_and_gradients(*arguments):
        value, gradients = jax.value_and_grad(loss, argnums=(0, 1))(*arguments)
        return value, *gradients

    return c.Jitted(value_and_gradients, *jax.device_put(arrays(*shape)))


def plain(library):
    return lambda hidden, weight, y: library[c.LOSS](hidden @ weight.T, y)


def against_plain(make_call, peers, shape):
    losses = {OURS: lk.linear_cross_entropy} | peers
    calls = {name: make_call(loss, shape) for name, loss in losses.items()}
    return race(calls, close(inputs.TOLERANCE["float32"]), 4 * shape[0] * shape[2], c.Xla())


def torch_scratch(shape):
    call = torch_call(lk.linear_cross_entropy, shape)
    peak = CPU.watch_memory(call)
    outputs = call()
    return max(0, peak() - sum(output.nbytes for output in outputs))


def jax_scratch(shape):
    return jax_call(lk.linear_cross_entropy, shape).memory().temp_size_in_bytes


def tenfold(scratch, shape, larger):
    return Measurements(memory={t.TENTH: scratch(shape), OURS: scratch(larger)})


def scratch_of(name=None):
    def cell(found, ours):
        scratch = t.scratch_bytes(found, name or ours)
        return f"{t.megabytes(scratch)} ({scratch / found.logits_bytes:.0%})"

    return cell


def tables(shrink):
    shape = shrunk((4096, 256, VOCABULARY), shrink)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=CHUNK, chunking_method=None)
    chunked = partial(F.linear_cross_entropy, options=options)
    frameworks = [
        ("PyTorch", torch_call, {PLAIN: plain(c.TORCH), CHUNKED: chunked}),
        ("jitted JAX", jax_call, {PLAIN: plain(c.JAX)}),
    ]
    targets = [t.within(1.3, PLAIN), t.scratch_at_most(0.15)]
    yield Table(
        "Linear cross-entropy, forward and backward",
        "float32; shapes are tokens x features x classes. Plain is the framework's own loss of "
        f"`hidden @ weight.T`. PyTorch's chunked version takes {CHUNK} tokens a chunk. JAX's "
        "memory is from XLA's analysis.",
        t.speedups(PLAIN, CHUNKED)
        | {"Scratch": scratch_of(), "Plain's": scratch_of(PLAIN), "Chunked's": scratch_of(CHUNKED)},
        [
            Case(
                title(name, shape),
                partial(against_plain, make_call, peers, shape),
                [Row(targets, [t.faster(1, peer) for peer in peers])],
            )
            for name, make_call, peers in frameworks
        ],
    )
    larger = (10 * shape[0], *shape[1:])
    flat = t.Target(
        "scratch ≤ 1.25x a tenth's",
        lambda found, ours: found.memory[ours] <= 1.25 * found.memory[t.TENTH],
    )
    yield Table(
        "Ten times the tokens",
        "Memory beyond the inputs and their gradients. PyTorch runs once; JAX is only compiled.",
        {"Scratch": t.memory_of(), "With a tenth": t.memory_of(t.TENTH)},
        [
            Case(title(name, larger), partial(tenfold, scratch, shape, larger), [Row([flat])])
            for name, scratch in [("PyTorch", torch_scratch), ("jitted JAX", jax_scratch)]
        ],
    )
