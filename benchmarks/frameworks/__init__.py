"""Each framework's arrays, gradients and memory. A framework is imported only when it is used."""

import importlib
from functools import cache

INTERFACES = {
    "numpy": ("numpy", "NumPy"),
    "torch": ("torch", "Eager"),
    "compile": ("torch", "Compiled"),
    "func": ("torch", "Func"),
    "vmap": ("torch", "Vmap"),
    "jax": ("jax", "Jax"),
    "cupy": ("cupy", "CuPy"),
}


@cache
def load(interface, device="cpu"):
    module, name = INTERFACES[interface]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(device)
