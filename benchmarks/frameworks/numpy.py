"""NumPy arrays."""

from functools import cached_property, partial

import numpy as np

from benchmarks.frameworks.base import Framework
from benchmarks.plain.numpy import SciPy
from logitkit.validate._common import adapters


class NumPy(Framework):
    adapter, array_type = adapters.Adapter(), np.ndarray

    @cached_property
    def plain(self):
        import scipy.special

        return SciPy(np, scipy.special)

    def array(self, values, dtype):
        if dtype == "bfloat16":
            import ml_dtypes  # noqa: F401 (it teaches NumPy the dtype)
        return super().array(values, dtype)

    def plain_function(self, name, dtype):
        """SciPy has no bfloat16, so its users widen first."""
        function = getattr(self.plain, name)
        if dtype == "float32":
            return function

        def widen(x):
            narrow = isinstance(x, self.array_type) and x.dtype.name == dtype
            return x.astype(np.float32) if narrow else x

        return lambda *a, **k: function(*map(widen, a), **{n: widen(v) for n, v in k.items()})

    def call(self, function, operands, results, grad_output):
        return partial(function, *(array for _, array in operands))
