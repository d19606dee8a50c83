"""Any library that conforms to the array API: no derivatives, tracing or kernels.

The other backends are subclasses. `_core/protocols.py` says what each method is for.
"""

from .backend import GenericBackend
from .dtypes import GenericDtypes
from .products import GenericProducts, MutableProducts
from .reductions import GenericReductions, UfuncReductions
from .seeds import GenericSeeds

__all__ = [
    "GenericBackend",
    "GenericDtypes",
    "GenericProducts",
    "GenericReductions",
    "GenericSeeds",
    "MutableProducts",
    "UfuncReductions",
]
