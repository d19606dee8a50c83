"""One module or package a library. Only libraries that the caller has imported are looked at."""

import sys
from typing import Any

import numpy as np

from . import versions
from .generic import GenericBackend
from .numpy import NUMPY

_NUMPY_TYPES = (np.ndarray, np.generic)
_BUILT_IN_TYPES = (list, tuple, int, float)


def backend_of(value: Any) -> GenericBackend | None:
    """The backend of an array, or None for anything else."""
    if isinstance(value, _NUMPY_TYPES):
        return NUMPY
    # `import a.b as c` is the quickest form for a loaded module, and torch.compile can trace it.
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if type(value) is tensor or isinstance(value, tensor):
        import logitkit._backends.torch as torch_backend

        return torch_backend.TORCH if type(value) is tensor else torch_backend.backend_for(value)
    if type(value) in _BUILT_IN_TYPES:
        return None
    if is_instance(value, "jax", "Array"):
        import logitkit._backends.jax as jax_backend

        return jax_backend.JAX
    if is_instance(value, "cupy", "ndarray"):
        import logitkit._backends.cupy as cupy_backend

        return cupy_backend.CUPY
    if is_instance(value, "dask.array", "Array"):
        versions.require("dask")
        import logitkit._backends.dask as dask_backend

        return dask_backend.DASK
    if hasattr(value, "__array_namespace__") and not hasattr(value, "__jax_array__"):
        namespace = value.__array_namespace__()
        versions.require_standard(namespace)
        return GenericBackend(namespace, namespace.__name__)
    return None


def backend_of_generator(value: Any) -> GenericBackend | None:
    """The backend of a stateful random generator, or None for anything else."""
    if is_instance(value, "torch", "Tensor"):  # torch.compile cannot ask if it is a Generator.
        return None
    if is_instance(value, "numpy.random", "Generator"):
        return NUMPY
    if is_instance(value, "torch", "Generator"):
        import logitkit._backends.torch as torch_backend

        return torch_backend.TORCH
    return None


def tracing_backends(besides: str) -> list[GenericBackend]:
    """The backends of the loaded libraries that can trace a program, except one."""
    found: list[GenericBackend] = []
    if besides != "torch" and versions.is_supported("torch"):
        import logitkit._backends.torch as torch_backend

        found.append(torch_backend.TORCH)
    if besides != "jax" and versions.is_supported("jax"):
        import logitkit._backends.jax as jax_backend

        found.append(jax_backend.JAX)
    return found


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that may not have been imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, getattr(loaded, name, ()))
