"""Each operation as each library spells it, a function of `(logits, labels)`, and its wrappers."""

from functools import partial

import jax
import numpy as np
import optax
import scipy.special
import torch
import torch.nn.functional as F

import logitkit as lk
from benchmarks.harness import Device

DEFINITIONS = "definitions alone"
EAGER, COMPILED, JITTED = "PyTorch", "compiled PyTorch", "JAX"
LOSS, BACKWARD = "cross-entropy", "cross-entropy and gradient"
FULL_SIZE_OUTPUT = {"softmax", "log_softmax", BACKWARD}

LOGITKIT = {
    "softmax": lambda x, _: lk.softmax(x),
    "log_softmax": lambda x, _: lk.log_softmax(x),
    "logsumexp": lambda x, _: lk.logsumexp(x),
    LOSS: lk.cross_entropy,
}
TORCH = {
    "softmax": lambda x, _: torch.softmax(x, -1),
    "log_softmax": lambda x, _: torch.log_softmax(x, -1),
    "logsumexp": lambda x, _: torch.logsumexp(x, -1),
    LOSS: F.cross_entropy,
}
JAX = {
    "softmax": lambda x, _: jax.nn.softmax(x),
    "log_softmax": lambda x, _: jax.nn.log_softmax(x),
    "logsumexp": lambda x, _: jax.nn.logsumexp(x, -1),
    LOSS: lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y).mean(),
}


def scipy_style(special, xp):
    """The operations from `scipy.special` or its CuPy twin."""
    return {
        "softmax": lambda x, _: special.softmax(x, axis=-1),
        "log_softmax": lambda x, _: special.log_softmax(x, axis=-1),
        "logsumexp": lambda x, _: special.logsumexp(x, axis=-1),
        LOSS: lambda x, y: (special.logsumexp(x, axis=-1) - x[xp.arange(len(y)), y]).mean(),
    }


SCIPY = scipy_style(scipy.special, np)


def portable(function):
    def on_definitions(*arguments):
        with lk.portable():
            return function(*arguments)

    return on_definitions


def with_gradients(loss, *tensors):
    """A call that returns `loss(*tensors)` and its gradient for each floating tensor."""
    tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    leaves = [t for t in tensors if t.requires_grad]

    def call():
        value = loss(*tensors)
        return value.detach(), *torch.autograd.grad(value, leaves)

    return call


def torch_call(library, work, x, y, wrap=lambda function: function):
    if work == BACKWARD:
        return with_gradients(wrap(library[LOSS]), x, y)
    return partial(wrap(library[work]), x, y)


def compiled(function):
    torch.compiler.reset()  # Past its limit of shapes, Dynamo would fall back to eager.
    return torch.compile(function, dynamic=False)


class Jitted:
    """A function compiled by XLA for fixed arguments."""

    def __init__(self, function, *arguments):
        self.arguments = arguments
        self.executable = jax.jit(function).lower(*arguments).compile()

    def enqueue(self):
        return self.executable(*self.arguments)

    def __call__(self):
        return jax.block_until_ready(self.enqueue())

    def memory(self):
        return self.executable.memory_analysis()


def jax_function(library, work):
    return jax.value_and_grad(library[LOSS]) if work == BACKWARD else library[work]


class Xla(Device):
    """XLA frees buffers from another thread, so its own analysis is the steadier measure."""

    def watch_memory(self, call):
        if not isinstance(call, Jitted):
            return super().watch_memory(call)
        return lambda: call.memory().temp_size_in_bytes + call.memory().output_size_in_bytes


def floor(work, logits_bytes):
    """A call that moves the bytes that `work` must move, on all cores, and does nothing else."""
    source = torch.from_numpy(np.ones(logits_bytes // 4, np.float32))
    if work not in FULL_SIZE_OUTPUT:
        return source.sum
    # NumPy's allocator asks for huge pages, which makes it the cheaper source of new memory.
    return lambda: torch.from_numpy(np.empty(len(source), np.float32)).copy_(source)
