"""Tensors: eager, under `torch.compile`, under `torch.func.vjp` and under `torch.vmap`."""

from functools import partial

import torch

from benchmarks.frameworks.base import Framework, as_tuple
from benchmarks.plain.torch import Functional
from logitkit.validate._common import adapters


class Eager(Framework):
    array_type, float32, plain = torch.Tensor, torch.float32, Functional()

    def plain_function(self, name, dtype):
        if hasattr(self.plain, name):
            return getattr(self.plain, name)
        from benchmarks.plain.transformers import Processors  # This import takes seconds.

        return getattr(Processors(), name)

    @property
    def adapter(self):
        return adapters.Torch(self.device)

    def finish(self, result):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def watch_memory(self, call):
        if self.device == "cpu":
            return super().watch_memory(call)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before

    def call(self, function, operands, results, grad_output):
        if not results:
            return partial(function, *(array for _, array in operands))
        arrays = [array.detach().requires_grad_(argument.learned) for argument, array in operands]
        leaves, grad_outputs = [array for array in arrays if array.requires_grad], []

        def step():
            outputs = as_tuple(function(*arrays))[:results]
            if not grad_outputs:
                grad_outputs.extend(map(grad_output, outputs))
            return *outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)

        return step


class Compiled(Eager):
    def begin_cell(self):
        torch.compiler.reset()  # Past its limit of shapes, Dynamo would fall back to eager.

    def call(self, function, *rest):
        return super().call(torch.compile(function, dynamic=False), *rest)


class Func(Eager):
    """`torch.func.grad` is `vjp` for a scalar, and `vjp` also serves the other results."""

    def transform(self, function, operands):
        return partial(function, *(array for _, array in operands))

    def call(self, function, operands, results, grad_output):
        forward = self.transform(function, operands)
        if not results:
            return forward
        learned = [n for n, (argument, _) in enumerate(operands) if argument.learned]

        def step(*arrays):
            def of_learned(*values):
                new = dict(zip(learned, values, strict=True))
                merged = (new.get(n, array) for n, array in enumerate(arrays[: len(operands)]))
                return as_tuple(function(*merged))[:results]

            outputs, pull_back = torch.func.vjp(of_learned, *(arrays[n] for n in learned))
            return *outputs, *pull_back(arrays[len(operands) :], retain_graph=False)

        grad_outputs = [(None, grad_output(out)) for out in as_tuple(forward())[:results]]
        return self.transform(step, operands + grad_outputs)


class Vmap(Func):
    """Maps the first axis. With gradients, it gives one for each example."""

    def axis(self, shape):
        return shape.axis - 1

    def transform(self, function, operands):
        shared = [argument is not None and argument.shared for argument, _ in operands]
        arrays = [
            array[0] if same and array.ndim > 1 else array
            for same, (_, array) in zip(shared, operands, strict=True)
        ]
        in_dims = tuple(None if same else 0 for same in shared)
        return partial(torch.vmap(function, in_dims, randomness="different"), *arrays)
