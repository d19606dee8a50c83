"""The Triton kernels, and when they are used. This module alone does not import Triton."""

import functools
import importlib.util
import os
import warnings
from typing import TYPE_CHECKING

from .. import Launcher

if TYPE_CHECKING:
    from .launcher import Memory

SETTING = "LOGITKIT_TRITON"
KERNELS = {
    "softmax": "softmax",
    "softmax_grad": "softmax",
    "softmax_output_grad": "softmax",
    "log_softmax": "softmax",
    "log_softmax_grad": "softmax",
    "score": "score",
    "score_grad": "score_grad",
    "loss": "loss",
    "loss_grad": "loss",
    "binary_loss": "binary",
    "binary_loss_grad": "binary",
    "binary_total": "binary",
    "binary_total_grad": "binary",
    "weighted_logsumexp": "weighted",
    "weighted_logsumexp_grad": "weighted",
    "pick": "pick",
    "pick_grad": "pick",
    "kl": "kl",
    "kl_grad": "kl",
    "epilogue": "epilogue",
    "epilogue_grad": "epilogue",
    "bias_grad": "epilogue",
    "keep_mask": "filters",
    "filter": "filters",
    "filter_grad": "filters",
    "top_k": "top_k",
    "penalise": "penalties",
    "penalise_grad": "penalties",
    "draw": "draw",
}
"""Each kernel's name, and the module that has its `launch_<name>`: see `recorder.py`."""

_OLDEST_TRITON = (3, 6)
_OLDEST_CARD = 80


def allowed() -> bool:
    """Whether arrays on a card may use the kernels."""
    return os.environ.get(SETTING) != "0" and os.environ.get("TRITON_INTERPRET") != "1"


def interpreted() -> bool:
    """Whether CPU tensors are to go through Triton's interpreter."""
    return os.environ.get(SETTING) == "1" and os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def launcher_for(memory: "Memory", device: int) -> Launcher | None:
    """None where the kernels cannot run, with a warning if Triton is there but at fault."""
    try:
        if importlib.util.find_spec("triton") is None or not _runs_on(memory, device):
            return None
        from .launcher import TritonLauncher
    except Exception as error:
        # PyTorch installs Triton even where it cannot start, as on an image with no C compiler.
        _warn_once(f"{type(error).__name__}: {error}")
        return None
    return TritonLauncher(memory, device)


def _runs_on(memory: "Memory", device: int) -> bool:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise ImportError(f"it is version {triton.__version__}, and {oldest} is the oldest to work")
    if interpreted():
        return True
    with memory.on(device):
        target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= _OLDEST_CARD


_warned: list[str] = []


def _warn_once(cause: str) -> None:
    if not _warned:
        _warned.append(cause)
        warnings.warn(
            f"Triton cannot start ({cause}), so logitkit runs on its slower definitions; "
            f"set {SETTING}=0 to choose them without this warning",
            RuntimeWarning,
            stacklevel=3,
        )
