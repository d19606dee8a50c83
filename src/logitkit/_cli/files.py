"""Read one array from a .npy, .npz or .safetensors file. Nothing is ever unpickled."""

import importlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..validate._common.host import FP8_ADVICE, list_some

_WITH_KEY = re.compile(r"(.+?\.(?:npz|safetensors)):(.*)", re.IGNORECASE | re.DOTALL)
_PICKLES = re.compile(r".*\.(pt|pth|ckpt|pkl|pickle)(:.*)?", re.IGNORECASE)

# A phrase of NumPy's error message, and the cause that we report for it.
_CAUSES = {
    "EOF": "is empty or truncated",
    "greater than file size": "is truncated: it holds less data than its header declares",
    "magic string is not correct": "is not a .npy file; write one array with numpy.save, or name"
    " an archive .npz or .safetensors",
    "not a zip file": "is truncated or is not a .npz file; write one with numpy.savez",
    "descriptor: '<f1'": f"holds {FP8_ADVICE}",
    "Python objects": "holds pickled Python objects, which are never loaded",
    "Object arrays": "holds pickled Python objects, which are never loaded",
}


class _Refusal(ValueError):
    """A message that is already in the user's terms."""


def load(name: str) -> Any:
    """Return the array that `file` or `file:key` names."""
    if _PICKLES.fullmatch(name):
        raise ValueError(
            f"{name} is a pickle, which is never loaded; convert it with numpy.save('logits.npy',"
            " torch.load(file).detach().float().cpu().numpy()), and give its dtype as --precision"
        )
    path, key = match.groups() if (match := _WITH_KEY.fullmatch(name)) else (name, None)
    try:
        match Path(path).suffix.lower():
            case ".npz":
                with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
                    return archive[_choose(path, key, archive)]
            case ".safetensors":
                return _from_safetensors(path, key)
            case _:
                return np.lib.format.open_memmap(path, mode="r")
    except _Refusal:
        raise
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from error
    except Exception as error:  # each format's parser raises its own exception types
        message = str(error).partition("\n")[0]
        causes = (cause for words, cause in _CAUSES.items() if words in message)
        raise ValueError(f"{path} {next(causes, f'cannot be read: {message}')}") from error


def _from_safetensors(path: str, key: str | None) -> Any:
    with _import("safetensors", path).safe_open(path, framework="numpy") as file:
        key = _choose(path, key, file.keys())
        dtype = file.get_slice(key).get_dtype()
        if dtype.startswith("F8"):
            raise _Refusal(f"{path} holds {FP8_ADVICE}")
        if dtype == "BF16":
            _import("ml_dtypes", path)  # it teaches NumPy the dtype
        return file.get_tensor(key)


def _import(module: str, path: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _Refusal(f"{path} needs {module}: pip install 'logitkit[safetensors]'") from error


def _choose(path: str, key: str | None, keys: Iterable[str]) -> str:
    names = list(keys)
    if key in names or (key is None and len(names) == 1):
        return key or names[0]
    listed = list_some(list(map(repr, names)))
    if key is not None:
        raise _Refusal(f"{path} has no array {key!r}; it holds {listed}")
    if not names:
        raise _Refusal(f"{path} holds no array")
    raise _Refusal(f"{path} holds several arrays; name one as {path}:KEY, from {listed}")
