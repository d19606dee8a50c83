"""CuPy arrays."""

import cupy
import cupyx.scipy.special
import numpy as np

from benchmarks.frameworks.numpy import NumPy
from benchmarks.plain.numpy import SciPy


class CuPy(NumPy):
    array_type = cupy.ndarray
    plain = SciPy(cupy, cupyx.scipy.special)

    def array(self, values, dtype):
        values = super().array(values, dtype)
        if dtype == "bfloat16":
            return cupy.asarray(values.view(np.uint16)).view(values.dtype)
        return cupy.asarray(values)

    def finish(self, result):
        cupy.cuda.Device().synchronize()

    def watch_memory(self, call):
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()  # The pool keeps what it takes, so its growth is the peak.
        before = pool.total_bytes()
        return lambda: pool.total_bytes() - before
