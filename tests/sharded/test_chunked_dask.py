"""Dask arrays in uneven chunks. The shared suite covers the rest, with every axis halved."""

import calls
import dask
import dask.array as da
import numpy as np
import pytest
from cases import each

import logitkit as lk

SHAPE = (7, 13)
CHUNKS = {"batch": {7: 3}, "classes": {13: 5}, "both": {7: 3, 13: 5}}


@pytest.fixture(params=calls.LAYOUTS)
def arrays(request):
    def chunked(array):
        return da.from_array(array, [CHUNKS[request.param].get(n, -1) for n in array.shape])

    return {name: chunked(array) for name, array in calls.inputs(*SHAPE).items()}


def built_lazily(function, *arguments):
    def refuse(*_, **__):
        raise AssertionError("the call computed something")

    with dask.config.set(scheduler=refuse):
        return function(*arguments)


@each(calls.REDUCING)
def test_a_call_is_lazy_and_keeps_the_chunks(arrays, name):
    result = built_lazily(calls.REDUCING[name].function, lk, arrays)
    assert result.chunks == arrays["x"].chunks[: result.ndim]
    calls.check_value(name, SHAPE, result.compute(scheduler="threads"))


@each(calls.GATHERING)
def test_cuts_and_draws_equal_the_whole_arrays(arrays, name):
    calls.check_unsplit(name, SHAPE, built_lazily(calls.GATHERING[name], arrays).compute())


def test_different_calls_share_no_task_by_mistake(arrays):
    x = arrays["other"]
    results = [lk.softmax(x), lk.log_softmax(x), lk.softmax(x, temperature=2.0)]
    results += [lk.sample(x, seed=seed, num_samples=9) for seed in (0, 1)]
    for together, alone in zip(dask.compute(*results), results, strict=True):
        assert np.array_equal(together, alone.compute())


def test_kernels_serve_whole_rows(arrays):
    assert lk.code_path(arrays["x"]).startswith("cpu-") == (arrays["x"].numblocks[1] == 1)


def test_unknown_chunk_sizes_are_refused(arrays):
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        lk.softmax(arrays["x"][arrays["count"] > 0])


def test_masked_chunks_are_refused(arrays):
    with pytest.raises(TypeError, match="masked"):
        lk.softmax(da.ma.masked_less(arrays["x"], 0))
