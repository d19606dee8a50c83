"""Softmax, cross-entropy and sampling for NumPy, PyTorch, JAX and CuPy arrays."""

import importlib
from types import ModuleType

from ._cross_entropy import cross_entropy, log_prob
from ._information import entropy, kl_divergence
from ._linear import linear_cross_entropy
from ._paths import code_path, portable
from ._sampling import filter_logits, sample
from ._softmax import log_softmax, logsumexp, softmax

__version__ = "0.1.0"
__all__ = [
    "code_path",
    "cross_entropy",
    "entropy",
    "filter_logits",
    "kl_divergence",
    "linear_cross_entropy",
    "log_prob",
    "log_softmax",
    "logsumexp",
    "portable",
    "sample",
    "softmax",
]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, to keep the import short and matplotlib optional.
    if name in ("plot", "validate"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
