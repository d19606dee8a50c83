"""The oldest release of each library that logitkit works with, and what others must provide."""

import re
import sys
from typing import Any

OLDEST = {"torch": (2, 7), "jax": (0, 7, 2), "dask": (2025, 1)}
OLDEST_STANDARD = "2024.12"

# The names that the definitions use. Some libraries report the standard and still lack a few.
_NEEDED = """
    __array_namespace_info__ abs add any arange argmax argsort asarray astype bitwise_right_shift
    bool broadcast_arrays broadcast_to concat cumulative_sum empty empty_like exp expand_dims expm1
    finfo flip float32 floor full full_like iinfo int32 int64 int8 isdtype isfinite isinf isnan log
    log1p max maximum min minimum moveaxis ones_like permute_dims reshape result_type round sort
    square squeeze sum take take_along_axis tanh tensordot uint64 where zeros_like
""".split()  # noqa: SIM905


def is_supported(library: str) -> bool:
    """Whether a library has been imported, and is new enough."""
    version = getattr(sys.modules.get(library), "__version__", None)
    numbers = tuple(map(int, re.findall(r"\d+", str(version))[:3]))
    return numbers >= OLDEST[library]


def require(library: str) -> None:
    if not is_supported(library):
        raise ImportError(
            f"logitkit needs {library} {'.'.join(map(str, OLDEST[library]))} or later for its "
            f"arrays, but {sys.modules[library].__version__} is installed; upgrade {library}"
        )


def require_standard(namespace: Any) -> None:
    version = getattr(namespace, "__array_api_version__", None)
    missing = [name for name in _NEEDED if not hasattr(namespace, name)]
    if version is None or version < OLDEST_STANDARD or missing:
        lacks = f", and lacks {', '.join(missing)}" if missing else ""
        raise TypeError(
            f"{namespace.__name__} does not conform to the array API standard of "
            f"{OLDEST_STANDARD}, which logitkit needs (it reports {version or 'no version'}"
            f"{lacks}); convert its arrays to NumPy"
        )
