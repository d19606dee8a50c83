"""The Triton kernels, and when they are used. This module alone does not import Triton."""

import functools
import importlib.util
import os
import subprocess
from typing import TYPE_CHECKING, Any

from ..launched import Launched, Launcher

if TYPE_CHECKING:
    from .plan import Memory

SETTING = "LOGITKIT_TRITON"
_OLDEST_TRITON = (3, 6)
_OLDEST_CARD = 80


def allowed(by_default: bool) -> bool:
    """The kernels are a library's default once its whole suite has passed with them on a card."""
    setting = os.environ.get(SETTING)
    wanted = setting != "0" if by_default else setting == "1"
    return wanted and os.environ.get("TRITON_INTERPRET") != "1"


def interpreted() -> bool:
    """Whether CPU tensors are to go through Triton's interpreter."""
    return os.environ.get(SETTING) == "1" and os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def runs_on(memory: "Memory", device: int) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return False
    try:
        with memory.on(device):
            target = triton.runtime.driver.active.get_current_target()
    except (ImportError, RuntimeError, subprocess.CalledProcessError):
        # PyTorch installs Triton even where it cannot start, as on an image with no C compiler.
        return False
    return target.backend == "cuda" and target.arch >= _OLDEST_CARD


class OnTriton(Launched):
    """Runs the Triton kernels, which it imports on first use."""

    @property
    def name(self) -> str:
        return "triton"

    def __init__(self, memory: "Memory", library: Any) -> None:
        self.memory, self.library = memory, library

    @functools.cached_property
    def launcher(self) -> Launcher:  # type: ignore[override]
        from .launcher import TritonLauncher

        return TritonLauncher(self.memory)
