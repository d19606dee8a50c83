"""Softmax, cross-entropy and sampling for NumPy, PyTorch, JAX and CuPy arrays."""

import importlib
import inspect
from typing import TYPE_CHECKING, Any

from ._api.classifiers import binary_cross_entropy, fit_temperature
from ._api.generation import apply_penalties, top_log_probs
from ._api.information import entropy, kl_divergence
from ._api.linear import linear_cross_entropy, linear_kl_divergence, linear_log_prob
from ._api.losses import cross_entropy, log_prob
from ._api.paths import code_path, portable
from ._api.sampling import filter_logits, sample
from ._api.softmax import log_softmax, logsumexp, softmax

__version__ = "0.3.0"
__all__ = [
    "apply_penalties",
    "binary_cross_entropy",
    "code_path",
    "cross_entropy",
    "entropy",
    "filter_logits",
    "fit_temperature",
    "kl_divergence",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "linear_log_prob",
    "log_prob",
    "log_softmax",
    "logsumexp",
    "portable",
    "sample",
    "softmax",
    "top_log_probs",
]


def _hide_annotations(function: Any) -> None:
    """Spelled out, they would bury the parameters in what `help` shows."""
    parameters = inspect.signature(function).parameters.values()
    function.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


for _name in __all__:
    _hide_annotations(globals()[_name])

# These load on first use, to keep the import short and matplotlib optional.
if TYPE_CHECKING:
    from . import plot as plot
    from . import validate as validate
else:

    def __getattr__(name):
        if name in ("plot", "validate"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted([*__all__, "__version__", "plot", "validate"])
