import functools
import json
import sys
import types

import jax
import numpy as np
import pytest
import torch
from array_api_compat import array_namespace, is_jax_array, is_torch_array

import logitkit as lk
from logitkit.validate import across_backends

X = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)


def eager(fn, *arrays, **options):
    report = across_backends(
        fn, *arrays, backends=["numpy", "torch:cpu", "jax:cpu"], compiled=False, **options
    )
    return report, {run.backend.partition(":")[0]: run for run in report.runs}


def test_a_portable_function_agrees_eager_and_compiled(monkeypatch):
    # Both passes are still traced; only Inductor's C++ build, which takes 20 s, is left out.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))

    def fn(x):
        xp = array_namespace(x)
        return {"soft": xp.tanh(x), "best": xp.argmax(x, axis=-1)}

    report = across_backends(fn, X)
    report.assert_ok()
    runs = {(run.backend, run.mode): run for run in report.runs}
    for key in ("torch:cpu", "torch.compile"), ("jax:cpu", "eager"), ("jax:cpu", "jax.jit"):
        assert runs[key].value_error < 1e-6
        assert runs[key].gradient_error < 1e-5
    assert json.loads(json.dumps(report.to_dict()))["ok"] is True


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_logitkit_agrees_with_itself(dtype):
    report, runs = eager(lk.cross_entropy, X.astype(dtype), [0, 4, 2, 1])
    report.assert_ok()
    assert runs["jax"].gradient_error is not None
    assert jax.numpy.zeros(1).dtype == np.float32  # x64 is off again


def test_different_values_are_found():
    report, runs = eager(lambda x: x.std(), X)  # PyTorch alone divides by n - 1
    assert [run.status for run in runs.values()] == ["ok", "differs", "ok"]
    assert not report.ok
    assert eager(lambda x: x.std(), X, tolerance=0.1, gradients=False)[0].ok


def test_a_mask_value_does_not_excuse_other_entries():
    x = np.float32([-3e38, 1, 2])
    assert eager(lambda x: x + 0.01 * is_torch_array(x), x)[1]["torch"].status == "differs"


def test_different_dtypes_and_shapes_are_found():
    assert "float32, but float64" in eager(lambda x: x / 2, [1, 2])[1]["torch"].detail
    assert "shape (3, 5)" in eager(lambda x: x[1:] if is_jax_array(x) else x, X)[1]["jax"].detail


def test_different_gradients_are_found():
    _, runs = eager(lambda x: x.detach() if is_torch_array(x) else x, X)
    assert runs["jax"].value_error == 0
    assert runs["jax"].detail.startswith("gradient 0 is")


def test_leaving_the_library_is_found():
    assert "not on torch:cpu" in eager(np.asarray, X)[1]["torch"].detail


def test_a_backend_that_raises_is_a_finding_and_inputs_are_untouched():
    def writes(x):
        x[0] = 0
        return x

    x = X.copy()
    report, runs = eager(writes, x)
    assert [run.status for run in runs.values()] == ["ok", "ok", "raised"]
    assert "immutable" in str(report)
    np.testing.assert_array_equal(x, X)


def test_a_function_that_only_fails_when_compiled():
    report = across_backends(lambda x: x if x.sum() > 0 else -x, X, backends=["jax:cpu"])
    assert [(run.mode, run.status) for run in report.runs] == [
        ("eager", "ok"),
        ("jax.jit", "raised"),
    ]


def test_a_backend_without_the_dtype_is_not_run():
    report, runs = eager(lambda x: x * 2, torch.tensor(X).bfloat16())
    assert report.ok
    assert (runs["numpy"].status, runs["numpy"].detail) == ("not run", "has no bfloat16")


def test_absent_backends_are_listed_and_prove_nothing(monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    runtime = types.SimpleNamespace(getDeviceCount=no_driver)
    cupy = types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "array_api_strict", None)
    report = across_backends(abs, X, backends=["cupy", "array_api_strict"])
    assert [(run.status, run.detail) for run in report.runs] == [
        ("not run", "RuntimeError: cudaErrorInsufficientDriver"),
        ("not run", "not installed"),
    ]
    assert not report.ok
