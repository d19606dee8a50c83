"""Tensors without values prove that a call keeps its device and reads nothing back."""

import numpy as np
import pytest
import torch
from cases import CALLS, OPTIONS, SHAPE, SMOOTH_CALLS, each, options_on
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import logitkit as lk
from logitkit._backends.torch import parts

pytestmark = pytest.mark.needs("torch")

EVERY_CALL = CALLS | {"fresh_draw": lambda x, options: lk.sample(x, top_p=0.9)}


def blank(array, device):
    return torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, device=device)


@each(EVERY_CALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", ["tensors", "numpy"])
def test_meta(backend, name, dtype, source):
    call = EVERY_CALL[name]
    expected = call(torch.zeros(SHAPE, dtype=dtype), OPTIONS)
    options = OPTIONS if source == "numpy" else options_on(lambda array: blank(array, "meta"))
    result = call(torch.empty(SHAPE, dtype=dtype, device="meta"), options)
    assert (result.device.type, result.shape, result.dtype) == (
        "meta",
        expected.shape,
        expected.dtype,
    )


@each(SMOOTH_CALLS)
def test_meta_backward(backend, name):
    x = torch.empty(SHAPE, device="meta", requires_grad=True)
    CALLS[name](x, options_on(lambda array: blank(array, "meta"))).sum().backward()
    assert (x.grad.device.type, x.grad.shape) == ("meta", SHAPE)


class WithoutDriver(torch.overrides.TorchFunctionMode):
    """Indexing and `~` select the CUDA device first, which a CPU build of PyTorch cannot do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__invert__:
            return torch.bitwise_not(*args)
        if function is not torch.Tensor.__getitem__:
            return function(*args, **kwargs or {})
        tensor, index = args
        return tensor.new_empty(torch.empty(tensor.shape)[index].shape)


@each(EVERY_CALL)
def test_fake_cuda(backend, name):
    call = EVERY_CALL[name]
    expected = call(torch.zeros(SHAPE), OPTIONS)
    dtypes = {key: torch.from_numpy(array).dtype for key, array in OPTIONS.items()}
    with FakeTensorMode(), WithoutDriver():
        options = {
            key: torch.empty(array.shape, dtype=dtypes[key], device="cuda:0")
            for key, array in OPTIONS.items()
        }
        result = call(torch.empty(SHAPE, device="cuda:0"), options)
    assert (str(result.device), result.shape, result.dtype) == (
        "cuda:0",
        expected.shape,
        expected.dtype,
    )


@each(EVERY_CALL)
def test_the_default_device_is_not_used(backend, name):
    x, options = backend.asarray(OPTIONS["other"]), options_on(backend.asarray)
    with torch.device("meta"):
        assert EVERY_CALL[name](x, options).device == x.device


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            assert not (
                torch.is_tensor(tensor) and tensor.is_meta and tensor.dtype == torch.float64
            )
        return result


@each(EVERY_CALL)
def test_a_device_with_no_float64_gets_none(backend, name, monkeypatch):
    """The meta device stands in for Apple's and Intel's GPUs."""
    assert {"mps", "xpu"} <= set(parts._MAY_LACK_FLOAT64)
    monkeypatch.setattr(parts, "_MAY_LACK_FLOAT64", ("meta",))
    call, x = EVERY_CALL[name], torch.empty(SHAPE, device="meta", requires_grad=True)
    options = {key: np.float64(a) if a.dtype == np.float32 else a for key, a in OPTIONS.items()}
    with NoFloat64():
        result = call(x, options)
        if result.requires_grad:
            result.sum().backward()
    assert result.dtype != torch.float64


@pytest.mark.large
def test_a_compiled_head_passes_no_float64_to_such_a_device(backend, monkeypatch):
    monkeypatch.setattr(parts, "_MAY_LACK_FLOAT64", ("meta",))
    graphs, x = [], torch.empty(SHAPE, device="meta")
    torch.compiler.reset()
    torch.compile(
        CALLS["linear_entropy"], fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )(x, options_on(lambda array: blank(array, "meta")))
    assert "logitkit" in graphs[0].code
    assert "float64" not in graphs[0].code
