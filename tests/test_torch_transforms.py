"""Autograd modes, torch.func, and the kinds of tensor that a kernel must not mistake."""

import functools

import numpy as np
import oracle
import pytest
import torch
from cases import CALLS, DIFFERENTIABLE, LABELS, LINEAR, SHAPE, SMOOTH_CALLS, each, options_on
from harness import assert_close, dtypes, f32, normal
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import logitkit as lk
from logitkit._kernels import cpu

pytestmark = [
    pytest.mark.needs("torch"),
    # PyTorch's forward mode scripts its own decompositions on first use.
    pytest.mark.filterwarnings("ignore:.*torch.jit.script.*"),
]

X, DIRECTION = normal(*SHAPE, scale=1), normal(*SHAPE, scale=1, seed=1)
same = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)


def bind(backend, name):
    options = options_on(backend.asarray)
    return lambda x: CALLS[name](x, options)


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


@each(SMOOTH_CALLS)
def test_first_derivatives_agree_in_every_mode(backend, name):
    function, x, direction = bind(backend, name), backend.asarray(X), backend.asarray(DIRECTION)
    jacobian = torch.autograd.functional.jacobian(function, x)
    same(torch.func.jacrev(function)(x), jacobian)
    same(torch.func.jacfwd(function)(x), jacobian)
    same(torch.autograd.functional.jacobian(function, x, vectorize=True), jacobian)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent
    same(tangent, (jacobian * direction).sum((-2, -1)))


@each(DIFFERENTIABLE, without=["filter_logits"])
def test_hessian_matches_the_oracle(backend, name):
    function = DIFFERENTIABLE[name]
    hessian = torch.func.hessian(lambda x: function(lk, x).square().sum())(backend.asarray(X))
    (expected,) = oracle.hvp(lambda x: function(oracle, x) ** 2, X, directions=[DIRECTION])
    assert_close(np.tensordot(backend.to_numpy(hessian), DIRECTION), expected, 1e-4, atol=1e-5)


@each(CALLS)
@pytest.mark.parametrize("axis", [0, 2])
def test_vmap_over_logits(backend, name, axis):
    function, x = bind(backend, name), backend.asarray(normal(3, *SHAPE))
    mapped = torch.vmap(function, axis)(x.movedim(0, axis))
    same(mapped, torch.stack([function(item) for item in x]))


@each(CALLS)
def test_vmap_over_options_alone(backend, name):
    x, options = backend.asarray(X), options_on(backend.asarray)
    pairs = {key: torch.stack([value, value.flip(0)]) for key, value in options.items()}
    pairs["where"] = torch.stack([options["where"]] * 2)
    expected = [CALLS[name](x, {key: pair[i] for key, pair in pairs.items()}) for i in range(2)]
    same(torch.vmap(lambda options: CALLS[name](x, options))(pairs), torch.stack(expected))


def test_vmap_over_requests_draws_as_a_batch_does(backend):
    x, seeds = backend.asarray(normal(4, 600)), backend.asarray(LABELS)

    def draw(x, seed):
        return lk.sample(x, top_p=0.9, seed=seed, step=2)

    same(torch.vmap(draw)(x, seeds), draw(x, seeds))


def test_per_sample_gradients(backend):
    gradients = torch.vmap(torch.func.grad(lk.cross_entropy))(*map(backend.asarray, (X, LABELS)))
    (expected,) = oracle.grad(lambda x: oracle.cross_entropy(x, LABELS, reduction="sum"), X)
    assert_close(backend.to_numpy(gradients), expected, rtol=1e-5)


@each(SMOOTH_CALLS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, name, reentrant):
    function, x = bind(backend, name), backend.asarray(X).requires_grad_()
    checkpoint(function, x, use_reentrant=reentrant).square().sum().backward()
    same(x.grad, gradient(function, x))


@each(SMOOTH_CALLS)
def test_backward_twice_over_one_graph(backend, name):
    x = backend.asarray(X).requires_grad_()
    total = bind(backend, name)(x).square().sum()
    same(*(torch.autograd.grad(total, x, retain_graph=True) for _ in range(2)))
    assert np.array_equal(backend.to_numpy(x), X)


@each(CALLS)
def test_inference_mode_and_no_grad(backend, name):
    function = bind(backend, name)
    expected = function(backend.asarray(X))
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            result = function(backend.asarray(X).requires_grad_())
        assert not result.requires_grad
        same(result, expected)


@each(CALLS, without=LINEAR)
@dtypes("float32", "bfloat16")
def test_autocast_changes_nothing(backend, name, dtype):
    function, x = bind(backend, name), backend.asarray(X, dtype)
    with torch.autocast(backend.device, torch.bfloat16):
        result = function(x)
    same(result, function(x))


class Tagged(torch.Tensor):
    pass


@each(CALLS)
def test_subclasses_and_lazy_views(backend, name):
    function, x = bind(backend, name), backend.asarray(X)
    expected = function(x)
    tagged = function(x.as_subclass(Tagged))
    assert type(tagged) is Tagged
    same(tagged.as_subclass(torch.Tensor), expected)
    same(function(torch.nn.Parameter(x)), expected)
    same(function(torch.complex(x, -x).conj().imag), expected)  # has the negative bit
    pair = function(TwoTensor(x, x * 2))  # a wrapper with no memory of its own
    same((pair.a, pair.b), (expected, function(x * 2)))


def test_changing_logits_before_backward_is_caught_or_harmless(backend):
    x = backend.asarray(X).requires_grad_()
    logits = x * 1
    loss = lk.cross_entropy(logits, LABELS)
    logits.mul_(2)
    try:
        loss.backward()
    except RuntimeError as error:
        outcome = str(error)
    else:
        same(x.grad, torch.func.grad(lk.cross_entropy)(x, LABELS))
        outcome = "harmless"
    assert outcome == "harmless" or "inplace" in outcome


@pytest.mark.needs("native")
@dtypes("float32", "bfloat16")
def test_cross_entropy_saves_nothing_large_but_the_logits(backend, dtype):
    x, saved = backend.asarray(normal(4, 1000, dtype=dtype)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        lk.cross_entropy(x, LABELS, sample_weight=f32([1, 2, 3, 4]), temperature=0.5)
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() >= 1000} == {x.data_ptr()}


@pytest.mark.needs("cpu", "large")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")
def test_forked_data_loader_workers(backend):
    x = backend.asarray(normal(4, 64, 5000))
    with backend.threads(2):
        expected = lk.log_softmax(x)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(x, None, collate_fn=lk.log_softmax, **options)
    same(torch.stack(list(loader)), expected)


def test_torch_seeds(backend):
    x = backend.asarray(np.zeros((6, 600), np.float32))

    def two_calls(seed):
        return [lk.sample(x, seed=seed).tolist() for _ in range(2)]

    def by_global_seed():
        torch.manual_seed(3)
        return two_calls(None)

    def by_generator():
        return two_calls(torch.Generator(backend.device).manual_seed(3))

    for draws in (by_global_seed, by_generator):
        first, second = draws()
        assert first != second
        assert draws() == [first, second]


def test_integers_become_torchs_default_float(backend):
    torch.set_default_dtype(torch.float64)
    try:
        assert lk.softmax(backend.asarray([1, 2])).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tensor_does_not_follow_numpy_logits(backend):
    with pytest.raises(TypeError, match=r"(?is)(?=.*torch)(?=.*numpy)"):
        lk.cross_entropy(X, backend.asarray(LABELS))


@pytest.mark.parametrize("logits", ["tensor", "numpy"])
@pytest.mark.parametrize("transform", [torch.vmap, make_fx], ids=["vmap", "make_fx"])
def test_a_numpy_generator_is_not_repeated(backend, transform, logits):
    generator = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"seed is a Generator.* repeated"):
        transform(lambda x: lk.sample(x if logits == "tensor" else X, seed=generator))(
            backend.asarray(X)
        )
    assert generator.random() == np.random.default_rng(0).random()


@pytest.mark.needs("cpu", "large")
def test_flushing_subnormals_changes_no_draw(backend):
    x = np.tile(np.arange(2000) == 5, (64, 1)).astype(np.float32)
    torch.set_flush_denormal(True)
    try:
        with backend.threads(2):
            for logits in (x, backend.asarray(x)):
                assert set(lk.sample(logits, top_k=3, seed=0).tolist()) == {0, 1, 5}
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("offset", [0, 5])
def test_a_tensor_whose_storage_was_freed_is_an_error(backend, offset):
    """As FSDP leaves a parameter. Reading it would crash the process."""
    x, labels = backend.asarray(normal(5, 5)).clone()[offset // 5 :][:4], backend.asarray([0] * 4)
    x = x.detach().requires_grad_()
    losses = [lk.cross_entropy(x, labels) for _ in range(2)]  # The second has a plan.
    x.untyped_storage().resize_(0)
    calls = [lambda: lk.cross_entropy(x, labels), lambda: lk.kl_divergence(torch.zeros_like(x), x)]
    for call in [*calls, *[loss.backward for loss in losses]]:
        with pytest.raises(ValueError, match="storage has been freed"):
            call()


def test_float32_softmax_saves_nothing_large_but_its_output(backend):
    x, saved = backend.asarray(normal(4, 1000)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = lk.softmax(x, temperature=0.5)
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() >= 1000} == {output.data_ptr()}


@each(DIFFERENTIABLE, without=["filter_logits"])
def test_a_gradient_of_a_gradient_under_torch_func(backend, name):
    function, direction = DIFFERENTIABLE[name], backend.asarray(DIRECTION)
    inner = torch.func.grad(lambda x: function(lk, x).square().sum())
    found = torch.func.grad(lambda x: (inner(x) * direction).sum())(backend.asarray(X))
    (expected,) = oracle.hvp(lambda x: function(oracle, x) ** 2, X, directions=[DIRECTION])
    assert_close(backend.to_numpy(found), expected, 1e-4, atol=1e-5)


@each(["softmax", "label_loss", "kl_from"])
def test_an_outer_gradient_of_what_the_inner_one_holds_fixed(backend, name):
    def function(x, temperature):
        return DIFFERENTIABLE[name](lk, x, temperature=temperature).square().sum()

    x, temperature = backend.asarray(X), backend.asarray(2.0)
    mixed = torch.func.grad(lambda t: (torch.func.grad(function)(x, t) * x).sum())(temperature)
    same(mixed, (torch.func.jacfwd(torch.func.grad(function), 1)(x, temperature) * x).sum())


@pytest.mark.needs("native")
def test_torch_func_runs_the_kernels(backend, monkeypatch):
    launched, launch = [], cpu.CPU.launch
    monkeypatch.setattr(cpu.CPU, "launch", lambda *a: launched.append(a[0]) or launch(*a))
    x, labels = backend.asarray(X), backend.asarray(LABELS)
    torch.vmap(torch.func.grad(lk.cross_entropy))(x, labels)
    torch.func.grad(lambda x: torch.vmap(lk.softmax)(x)[0, 0])(x)
    assert launched == ["score", "score_grad", "softmax", "softmax_output_grad"]
