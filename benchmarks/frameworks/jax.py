"""JAX arrays under `jax.jit`."""

import jax

from benchmarks.frameworks.base import Framework, as_tuple
from benchmarks.plain.jax import JaxNN
from logitkit.validate._common import adapters


class Jitted:
    """A function compiled for fixed arguments."""

    def __init__(self, function, arrays, waits):
        self.arrays, self.waits = arrays, waits
        self.executable = jax.jit(function).lower(*arrays).compile()

    def __call__(self):
        results = self.executable(*self.arrays)
        return jax.block_until_ready(results) if self.waits else results


class Jax(Framework):
    array_type, plain = jax.Array, JaxNN()

    @property
    def adapter(self):
        return adapters.Jax(jax.devices(self.device)[0])

    def seed(self, number):
        return jax.device_put(jax.random.key(number), self.adapter.device)

    def finish(self, result):
        jax.block_until_ready(result)

    def known_memory(self, call):
        """XLA frees buffers from another thread, so its own analysis is the steadier measure."""
        if isinstance(call, Jitted):
            analysis = call.executable.memory_analysis()
            return analysis.temp_size_in_bytes + analysis.output_size_in_bytes

    def call(self, function, operands, results, grad_output):
        arrays = [array for _, array in operands]
        waits = self.device == "cpu"  # A card's calls are queued back to back.
        if not results:
            return Jitted(function, arrays, waits)
        learned = [n for n, (argument, _) in enumerate(operands) if argument.learned]

        def step(arrays, grad_outputs):
            def of_learned(*values):
                new = dict(zip(learned, values, strict=True))
                merged = (new.get(n, array) for n, array in enumerate(arrays))
                return as_tuple(function(*merged))[:results]

            outputs, pull_back = jax.vjp(of_learned, *(arrays[n] for n in learned))
            return *outputs, *pull_back(grad_outputs)

        outputs = as_tuple(jax.eval_shape(function, *arrays))[:results]
        return Jitted(step, (arrays, tuple(map(grad_output, outputs))), waits)
