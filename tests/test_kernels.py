"""The C++ kernels: instruction sets, equal bits, threads, fork and memory."""

import concurrent.futures
import functools
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
import test_accuracy
import test_filters
import test_gradients
import test_sample
import test_special_values
from cases import FUNCTIONS, each
from harness import dtypes, normal, peak_bytes

import logitkit as lk
from logitkit import _native

pytestmark = pytest.mark.needs("native")

SHAPES = [(20_001, 10), (301, 1001), (3, 300_007)]
# The functions that a kernel serves whole, with draws that do not depend on the row's place.
KERNELS = {
    name: FUNCTIONS[name]
    for name in ("softmax", "log_softmax", "logsumexp", "cross_entropy", "filter_logits")
} | {
    "top_p": functools.partial(lk.filter_logits, top_p=0.9, temperature=0.7),
    "sample": lambda x, axis=-1: lk.sample(
        x, axis, seed=np.ones(x.shape[axis + 1], np.int32), step=0
    ),
}
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    before = _native.instruction_set()
    _native.use_instruction_set(request.param)
    yield request.param
    _native.use_instruction_set(before)


def test_the_best_instruction_set_is_the_default():
    assert _native.instruction_set() == _native.instruction_sets()[0]
    assert _native.instruction_sets()[-1] == "baseline"
    with pytest.raises(ValueError, match="instruction_sets"):
        _native.use_instruction_set("mmx")


@dtypes()
def test_each_instruction_set_keeps_the_contract(backend, instruction_set, dtype):
    assert lk.code_path(backend.asarray([1.0])) == f"cpu-{instruction_set}"
    for length in [*test_accuracy.EDGES, 20_011]:
        for axis in (-1, 0):
            test_accuracy.check_bound(backend, length, dtype, axis=axis)
    for name in test_special_values.EXPECTED:
        test_special_values.test_special_rows(backend, name, dtype)
    for name in test_filters.FILTERS:
        test_filters.test_the_kept_set_is_exact(backend, name, dtype)


def test_each_instruction_set_selects(backend, instruction_set):
    for top_k in (0, 12, 400):
        test_filters.test_the_kept_set_on_thousands_of_different_rows(backend, top_k)


@dtypes("float16", "bfloat16")
@pytest.mark.parametrize("peak", [0.125, 0.25, 1, 1.5])
def test_each_instruction_set_rounds_ties_to_even(backend, instruction_set, dtype, peak):
    x = np.r_[peak, -256 - 2 * np.arange(200.0), -np.inf].astype(dtype)
    expected = (x.astype(np.float32) - peak).astype(dtype)  # The peak holds all the mass.
    np.testing.assert_array_equal(backend.run(lk.log_softmax, x).astype(float), expected)


def test_each_instruction_set_draws_the_stream(backend, instruction_set):
    test_sample.test_a_mixed_batch_draws_from_its_filtered_rows(backend)
    for special in (np.nan, np.inf, -np.inf):
        test_special_values.test_special_value_in_every_position(backend, special, 17)


@pytest.mark.needs("grad")
def test_each_instruction_set_differentiates(backend, instruction_set):
    for length in (3, 33, 1025):
        test_gradients.test_longer_rows(backend, length)


@shapes
@each(KERNELS)
def test_bits_do_not_depend_on_threads(backend, name, shape):
    x, results = normal(*shape), set()
    for count in (1, 2, 5):
        with backend.threads(count):
            results.add(backend.run(KERNELS[name], x).tobytes())
    assert len(results) == 1


@shapes
@dtypes("float32", "float64")
@each(KERNELS)
def test_bits_do_not_depend_on_batch_alignment_or_layout(backend, name, shape, dtype):
    x, function = normal(*shape, dtype=dtype), KERNELS[name]
    expected = backend.run(function, x)
    for rows in (slice(0, 1), slice(1, None), slice(-2, None)):
        assert np.array_equal(backend.run(function, x[rows]), expected[rows])
    shifted = backend.asarray(np.pad(x, [(0, 0), (1, 2)]))[:, 1:-2]
    columns = backend.asarray(x.T.copy())
    assert np.array_equal(backend.run(function, shifted), expected)
    assert np.array_equal(backend.run(function, columns.T), expected)
    assert np.array_equal(backend.run(function, columns, 0).T, expected)


def results(x):
    return [np.asarray(function(x)).tobytes() for function in KERNELS.values()]


def test_calls_from_many_python_threads(backend):
    inputs = [backend.asarray(normal(64, 5000, seed=seed)) for seed in range(8)]
    with backend.threads(2), concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(results, inputs * 3)) == list(map(results, inputs)) * 3


@pytest.mark.needs("numpy")
@pytest.mark.filterwarnings("ignore:.*fork.*")  # JAX's and Python's own, about any threads
def test_calls_after_fork(backend, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    x = normal(64, 5000)
    expected = results(x)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(results, [x] * 4).get(timeout=60) == [expected] * 4
    assert results(x) == expected


COUNT_THREADS = """
import os, sys, numpy as np, logitkit as lk
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
before = len(os.listdir("/proc/self/task"))
lk.softmax(np.ones((512, 8192), np.float32))
print(1 + len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.needs("numpy")
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize(("cpus", "limit"), [(1, None), (2, 1), (2, None)])
def test_threads_follow_affinity_and_omp_num_threads(cpus, limit, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if limit:
        monkeypatch.setenv("OMP_NUM_THREADS", str(limit))
    used = int(subprocess.check_output([sys.executable, "-c", COUNT_THREADS, str(cpus)]))
    assert used == (limit or min(cpus, len(os.sched_getaffinity(0))))


@pytest.mark.needs("numpy")
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("options", [False, True])
@each(FUNCTIONS, without=["kl_divergence"])
def test_extra_memory_is_the_output_and_a_twentieth_of_the_input(backend, name, options, axis):
    x = normal(1000, 1000)
    extra = {"where": x > -5} | ({} if name == "logsumexp" else {"temperature": 0.7})
    call = functools.partial(FUNCTIONS[name], x, axis, **(extra if options else {}))
    output = call().nbytes
    assert peak_bytes(call) <= output + x.nbytes / 20
