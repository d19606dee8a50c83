"""The CuPy backend with no GPU: NumPy stands in for CuPy, and Triton's interpreter for the card."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

import array_api_compat
import array_api_compat.numpy
import numpy as np
import pytest
from cases import CALLS, FUNCTIONS, LINEAR, SHAPE, each, options_on
from harness import assert_close, normal

import logitkit as lk
from logitkit import _backends
from logitkit._api.planned import forget_plans
from logitkit._core.call import OpCall
from logitkit._kernels import triton

pytestmark = pytest.mark.needs("torch", "cpu")  # which here means the interpreter

FLOAT64_RESULTS = ("kl_divergence", "signed_logsumexp")  # from float64 logits q, or weights
STREAM = SimpleNamespace(ptr=0, is_capturing=lambda: False)


class Card(contextlib.nullcontext):
    id = 0


class CuPyArray(np.ndarray):
    device = Card()

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data, device_id=0)


def on_card(value):
    return (
        np.asarray(value).view(CuPyArray) if isinstance(value, np.ndarray | np.generic) else value
    )


class Namespace:
    def __getattr__(self, name):
        found = getattr(array_api_compat.numpy, name)
        if isinstance(found, type) or not callable(found):
            return found
        return lambda *args, device=None, **kwargs: on_card(found(*args, **kwargs))


class OnHost(type):
    def __instancecheck__(cls, value):
        return isinstance(value, np.ndarray | np.generic) and not isinstance(value, CuPyArray)


@pytest.fixture(autouse=True)
def _cupy(monkeypatch):
    cuda = SimpleNamespace(
        Device=Card,
        get_device_id=lambda: 0,
        get_current_stream=lambda device: STREAM,
        runtime=SimpleNamespace(getDevice=lambda: 0),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CuPyArray, cuda=cuda))
    monkeypatch.setitem(sys.modules, "array_api_compat.cupy", Namespace())
    monkeypatch.setattr(array_api_compat, "cupy", Namespace(), raising=False)
    monkeypatch.setattr(_backends, "_NUMPY_TYPES", OnHost("NumPyArray", (), {}))
    monkeypatch.setattr(triton, "allowed", lambda: True)
    importlib.import_module("logitkit._backends.cupy")
    with np.errstate(all="ignore"):  # CuPy gives no floating-point warnings.
        yield
    del sys.modules["logitkit._backends.cupy"], _backends.cupy
    forget_plans()


def only_kernels(monkeypatch):
    def define(call, *arguments):
        pytest.fail(f"{call.op.name} ran on its definition")

    monkeypatch.setattr(OpCall, "define", define)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@each(CALLS, without=LINEAR)
def test_settings_of_either_dtype_reach_the_kernels(name, dtype, monkeypatch):
    """float64 is CuPy's default, and what a list becomes."""
    x = normal(*SHAPE, scale=1)
    expected = CALLS[name](x, options_on(np.asarray))
    options = options_on(lambda a: on_card(a.astype(dtype) if a.dtype.kind == "f" else a))
    if dtype == "float32" or name not in FLOAT64_RESULTS:
        only_kernels(monkeypatch)
    for _ in ("recorded", "planned"):
        found = CALLS[name](on_card(x), options)
        assert type(found) is CuPyArray
        assert_close(found, expected, rtol=1e-5, atol=1e-6)


@each(LINEAR)
def test_linear_heads(name):
    x = normal(*SHAPE, scale=1)
    found = CALLS[name](on_card(x), options_on(on_card))
    assert type(found) is CuPyArray
    assert_close(found, CALLS[name](x, options_on(np.asarray)), rtol=1e-5, atol=1e-6)


def test_float64_logits_run_on_the_definitions():
    assert lk.code_path(on_card(np.zeros(3, "float32"))) == "triton"
    assert lk.code_path(on_card(np.zeros(3, "float64"))) == "definitions"


@each(FUNCTIONS)
@pytest.mark.parametrize("length", [10, 300])
def test_negative_strides(name, length, monkeypatch):
    """Tensors have none, so no other test gives them to the kernels."""
    x = normal(length, 3).T[::-1, ::-1]
    expected = FUNCTIONS[name](x)
    only_kernels(monkeypatch)
    assert_close(FUNCTIONS[name](on_card(x)), expected, rtol=1e-5, atol=1e-6)
