"""Importing the package, and which code serves a call."""

import subprocess
import sys
import threading

import pytest

import logitkit as lk

FRAMEWORKS = {"torch", "jax", "cupy", "dask", "triton", "scipy", "matplotlib", "array_api_strict"}


def test_import_and_numpy_calls_load_no_framework():
    script = "import sys, logitkit as lk; lk.sample(lk.log_softmax([1, 2])); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "logitkit" in loaded
    assert not FRAMEWORKS.intersection(loaded)


def test_code_path(backend):
    """A build that lost its kernels fails here, where it would pass every other test."""
    if backend.has("native") or (backend.has("jax") and {"cpu", "default"} <= backend.features):
        expected = {"cpu-avx512", "cpu-avx2", "cpu-baseline"}
    elif backend.has("portable") or backend.library in ("strict", "ndonnx", "dask"):
        expected = {"definitions"}
    elif backend.has("jax"):
        expected = {"xla"}
    else:
        expected = {"triton", "definitions"} if backend.has("gpu") else {"triton"}
    assert lk.code_path(backend.asarray([1.0, 2.0])) in expected


@pytest.mark.needs("default")
def test_portable_nests_and_ends_after_an_error(backend):
    x = backend.asarray([1.0, 2.0])
    default = lk.code_path(x)
    with lk.portable():
        with lk.portable():
            assert lk.code_path(x) == "definitions"
        assert lk.code_path(x) == "definitions"
    with pytest.raises(ValueError, match="axis"), lk.portable():
        lk.softmax(x, 3)
    assert lk.code_path(x) == default


@pytest.mark.needs("default")
def test_portable_leaves_other_threads_alone(backend):
    x, seen = backend.asarray([1.0, 2.0]), []
    thread = threading.Thread(target=lambda: seen.append(lk.code_path(x)))
    with lk.portable():
        thread.start()
        thread.join()
    assert seen == [lk.code_path(x)]
