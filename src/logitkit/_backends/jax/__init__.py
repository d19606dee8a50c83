"""JAX."""

from ..versions import require

require("jax")

from .backend import JAX  # noqa: E402
from .internals import separate_traces  # noqa: E402

__all__ = ["JAX", "separate_traces"]
