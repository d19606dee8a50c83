"""A stand-in for a card: CPU tensors take the Triton path, and its launches are only listed.

No kernel is compiled or run, so results hold garbage. It is for counting launches, and for timing
the host.
"""

import contextlib
from unittest import mock

import torch  # noqa: F401 (its backend loads only after it)

from logitkit._api.planned import forget_plans
from logitkit._backends.torch import kernels
from logitkit._kernels import triton
from logitkit._kernels.triton import compiler


@contextlib.contextmanager
def stand_in():
    """Yield a list that gets each launch's variant, number of programs and arguments."""
    started = []

    def load(variant, programs, device):
        return lambda *arguments, stream: started.append((variant, programs, arguments))

    with (
        mock.patch.object(compiler, "load", load),
        mock.patch.object(triton, "interpreted", return_value=True),
        mock.patch.object(kernels, "INTERPRETED", True),
    ):
        forget()
        try:
            yield started
        finally:
            forget()


def forget():
    """Drop every recorded launch."""
    forget_plans()
    triton.launcher_for.cache_clear()
