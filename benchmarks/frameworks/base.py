"""Turning a case into a call, on any framework."""

from functools import lru_cache, partial

import numpy as np

from benchmarks.harness import Meter
from benchmarks.inputs import Input, normal


@lru_cache(2)
def _made(*owner):
    """The arguments made so far. Two sets stay, so that a small warm-up evicts no large one."""
    return {}


class Framework(Meter):
    """A subclass has `adapter`, `plain`, `array_type` and `call`."""

    float32 = np.float32

    def __init__(self, device="cpu"):
        self.device = device
        self.shares_cores = device == "cpu"

    def begin_cell(self):
        """Forget what the last cell compiled."""

    def array(self, values, dtype):
        return self.adapter.asarray(values, dtype or values.dtype.name)

    def seed(self, number):
        return number

    def plain_function(self, name, dtype):
        return getattr(self.plain, name)

    def value(self, argument, shape, dtype):
        """An argument in this framework. Successive cells of one shape share their arrays."""
        if not isinstance(argument, Input):
            return argument
        made = _made(type(self).__module__, self.device, shape, dtype)
        if argument.make not in made:
            value = argument.make(shape)
            if isinstance(value, np.ndarray):
                value = self.array(value, dtype if argument.narrow else None)
            elif isinstance(value, np.random.SeedSequence):
                value = self.seed(value.entropy)
            elif isinstance(value, np.dtype):
                value = self.float32
            made[argument.make] = value
        return made[argument.make]

    def bind(self, function, case, shape, dtype, gradient):
        """A call without arguments that returns the results, and then any gradients."""
        given = dict(enumerate(case.arguments)) | case.options
        values = {key: self.value(argument, shape, dtype) for key, argument in given.items()}
        if case.takes_axis and shape.axis != -1:
            values["axis"] = self.axis(shape)
        traced = [key for key, value in values.items() if isinstance(value, self.array_type)]
        operands = [(given[key], values[key]) for key in traced]
        results = case.differentiable_results if gradient else 0
        # A masked log-probability is a constant here, and not in PyTorch.
        mask = values.get("where") if case.function == "log_softmax" else None
        grad_output = partial(self.grad_output, mask=mask)
        return self.call(_of_arrays(function, values, traced), operands, results, grad_output)

    def axis(self, shape):
        return shape.axis

    def grad_output(self, result, mask):
        """Dense and random, since a constant one would let a compiler skip work."""
        dims, dtype = tuple(result.shape), str(result.dtype).removeprefix("torch.")
        values = self.array(normal(dims, 1, seed=8) if dims else np.ones((), np.float32), dtype)
        return values if mask is None else values * mask


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _of_arrays(function, values, traced):
    """`function` of the traced values alone, with as little wrapping as tiny shapes allow."""
    fixed = {key: value for key, value in values.items() if key not in traced}
    count = sum(isinstance(key, int) for key in traced)  # The arrays come first.
    settings = [fixed.pop(key) for key in list(fixed) if isinstance(key, int)]
    names = traced[count:]
    if not settings and not names:
        return partial(function, **fixed) if fixed else function

    def of_arrays(*arrays):
        named = dict(zip(names, arrays[count:], strict=True))
        return function(*arrays[:count], *settings, **named, **fixed)

    return of_arrays
