"""Check each CuPy name and keyword in the source against CuPy itself, which needs no card."""

import ast
import inspect
import sys
from pathlib import Path

import array_api_compat.cupy
import cupy

SOURCE = Path(__file__).parents[1] / "src/logitkit"
# In these, `xp` may be CuPy's namespace.
SHARED = [
    "_api/*",
    "_core/*",
    "_definitions/*",
    "_definitions/*/*",
    "_backends/generic/*",
    "_backends/numpy.py",
]
# What the names in CuPy's own backend hold, and what its attributes and calls give.
ARRAYS = dict.fromkeys(("array", "like", "x"), cupy.ndarray)
GIVES = {
    cupy.ndarray.data: cupy.cuda.MemoryPointer,
    cupy.ndarray.device: cupy.cuda.Device,
    cupy.cuda.get_current_stream: cupy.cuda.Stream.null,
    cupy.cuda.Device: cupy.cuda.Device,
}


def resolve(node, roots):
    """The CuPy object that an expression names, or None. It raises where CuPy has no such thing."""
    match node:
        case ast.Attribute(attr="xp" | "module" as name):
            return roots.get(name)
        case ast.Name(name):
            return roots.get(name)
        case ast.Attribute(value, name) if (owner := resolve(value, roots)) is not None:
            found = getattr(owner, name)
            return GIVES.get(found) if inspect.isdatadescriptor(found) else found
        case ast.Call(function, arguments, keywords):
            called = resolve(function, roots)
            try:
                signature = inspect.signature(called)
            except (TypeError, ValueError):  # not CuPy's, or compiled without a signature
                return GIVES.get(called)
            plain = [value for value in arguments if not isinstance(value, ast.Starred)]
            signature.bind_partial(*plain, **{k.arg: k.value for k in keywords if k.arg})
            return GIVES.get(called)


def faults(tree, roots):
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == "CuPy" and "module" not in roots:
            yield from faults(node, {"module": cupy, **ARRAYS, "array": None})  # validate's adapter
        try:
            resolve(node, roots)
        except (AttributeError, TypeError) as error:
            yield f"{node.lineno}: {ast.unparse(node)}: {error}"


def roots_of(path):
    if path.name == "cupy.py":
        return {"cupy": cupy, "xp": array_api_compat.cupy, **ARRAYS}
    return {"cupy": cupy, "xp": array_api_compat.cupy if any(map(path.match, SHARED)) else None}


if __name__ == "__main__":
    for planted in "cupy.indices(s, sparse=True)", "self.xp.errstate", "x.data.address":
        assert list(faults(ast.parse(planted), roots_of(Path("cupy.py")))), planted
    found = [
        f"{path}:{fault}"
        for path in sorted(SOURCE.rglob("*.py"))
        for fault in faults(ast.parse(path.read_bytes()), roots_of(path))
    ]
    sys.exit("\n".join(found) or None)
