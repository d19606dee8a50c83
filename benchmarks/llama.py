"""llama.cpp's samplers, which run without a model, through ctypes."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class ChainParameters(ctypes.Structure):
    _fields_ = (("no_perf", c_bool),)


def sampler(path, row, top_k=None, top_p=None, min_p=None):
    """A call that draws one token from a row of logits, at temperature 1."""
    library = ctypes.CDLL(str(path))

    def new(name, *arguments):
        function = getattr(library, f"llama_sampler_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    chain = new("chain_init", ChainParameters(True))
    steps = [new("init_top_k", c_int32(top_k))] if top_k else []
    steps += [new("init_top_p", c_float(top_p), c_size_t(1))] if top_p else []
    steps += [new("init_min_p", c_float(min_p), c_size_t(1))] if min_p else []
    for step in [*steps, new("init_dist", c_uint32(0))]:
        library.llama_sampler_chain_add(chain, step)

    # The samplers overwrite the candidates, so llama.cpp fills them for each token. One block copy
    # stands in for its C loop, since NumPy's strided writes would be slower than that.
    filled = np.zeros(len(row), CANDIDATE)
    filled["id"], filled["logit"] = np.arange(len(row)), row
    work = filled.copy()
    source, target = filled.view(np.uint8), work.view(np.uint8)
    address, apply = work.ctypes.data, library.llama_sampler_apply

    def draw():
        np.copyto(target, source)
        candidates = Candidates(address, len(row), -1, False)
        apply(chain, ctypes.byref(candidates))
        chosen = candidates.data + candidates.selected * CANDIDATE.itemsize
        return c_int32.from_address(chosen).value

    return draw
