"""Each private name of PyTorch's that logitkit uses still means what it is taken to."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from logitkit._backends.torch import internals

pytestmark = pytest.mark.needs("torch")

X = torch.ones(2, 3)


def exported(function, **options):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Module(), (X,), strict=False, **options)


def dual(function):
    with forward_ad.dual_level():
        function(X)


def watched(function):
    with FlopCounterMode(display=False):
        function(X)


MODES = {
    "eager": (lambda f: f(X), ""),
    "grad": (lambda f: torch.func.grad(f)(X), "is_transforming"),
    "vmap": (lambda f: torch.vmap(f)(X), "is_transforming repeats_host_values"),
    "dual": (dual, "in_forward_mode"),
    "watched": (watched, ""),
    "make_fx": (lambda f: make_fx(f)(X), "is_recording repeats_host_values"),
    "export": (exported, "is_exporting is_recording repeats_host_values"),
}
QUESTIONS = {word for _, answers in MODES.values() for word in answers.split()}


@pytest.mark.parametrize(("run", "answers"), MODES.values(), ids=MODES)
def test_modes(run, answers):
    seen = []
    run(lambda x: seen.append({q for q in QUESTIONS if getattr(internals, q)()}) or x.sum())
    assert seen == [set(answers.split())]


def test_which_transforms_pass_through_an_autograd_function():
    seen = []

    def function(x):
        seen.append(internals.only_grad_and_vmap())
        return x.sum()

    torch.vmap(torch.func.grad(function))(X)
    torch.func.functionalize(function)(X)
    assert seen == [True, False]


def test_plain_tensors_and_wrappers():
    seen = []
    torch.func.grad(lambda x: seen.append(x) or x.sum())(X)
    assert internals.will_be_plain(seen[0])
    assert not internals.is_plain(seen[0])
    assert internals.is_plain(internals.unwrap_if_dead(seen[0]))
    assert not internals.is_plain(torch.complex(X, X).conj().imag)
    assert not internals.is_plain(torch._efficientzerotensor(2))


def test_static_sizes():
    seen = []
    shapes = ({0: torch.export.Dim("batch")},)
    exported(lambda x: seen.extend(map(internals.is_static, x.shape)) or x, dynamic_shapes=shapes)
    assert seen == [False, True]


@pytest.mark.needs("gpu")
def test_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.cuda_stream(stream.device_index) == stream.cuda_stream


def test_a_flop_counter_is_noticed():
    with FlopCounterMode(display=False):
        assert internals.is_counting_flops()
    assert not internals.is_counting_flops()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_products_need_onednn(dtype, monkeypatch):
    assert internals.cpu_multiplies(dtype) in (False, True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert not internals.cpu_multiplies(dtype)
