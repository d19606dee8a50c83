"""CuPy arrays."""

import cupy
import cupyx.scipy.special

from benchmarks.frameworks.numpy import NumPy
from benchmarks.plain.numpy import SciPy
from logitkit.validate._common import adapters


class CuPy(NumPy):
    adapter, array_type = adapters.CuPy(), cupy.ndarray
    plain = SciPy(cupy, cupyx.scipy.special)

    def finish(self, result):
        cupy.cuda.Device().synchronize()

    def watch_memory(self, call):
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()  # The pool keeps what it takes, so its growth is the peak.
        before = pool.total_bytes()
        return lambda: pool.total_bytes() - before
