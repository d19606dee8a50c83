"""What a head costs on an accelerator, counted at real sizes on meta tensors.

The kernels are stand-ins that do nothing, so every operation that is seen here is PyTorch's own.
"""

import types
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import logitkit as lk
from logitkit._backends.torch import kernels, parts
from logitkit._kernels import triton

pytestmark = [pytest.mark.needs("torch", "default", "quick"), pytest.mark.pinned]

# Tokens, features and classes.
GPT2, LLAMA, GEMMA = (8192, 768, 50_257), (8192, 2048, 128_256), (4096, 2304, 256_000)
LONG, RAGGED = (32_768, 4096, 128_256), (3 * 2048 + 1, 1001, 50_257)


@pytest.fixture(autouse=True)
def _idle_kernels(backend, monkeypatch):
    idle = types.SimpleNamespace(kernels=triton.KERNELS, within=None, launch=lambda *_: None)
    monkeypatch.setattr(kernels, "launcher", lambda operands, axis: idle)


class Costs(TorchDispatchMode):
    """The products, the other operations on a tile of logits, and the most bytes that were held."""

    def __init__(self, features, inputs):
        super().__init__()
        self.features, self.products, self.others, self.held, self.peak = features, [], [], 0, 0
        self.known = weakref.WeakSet(tensor.untyped_storage() for tensor in inputs)

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        result, name = operator(*arguments, **(options or {})), operator._opname
        tensors = [t for t in tree_leaves((arguments, options, result)) if torch.is_tensor(t)]
        if name in ("mm", "addmm"):
            self.products.append([t for t in arguments if torch.is_tensor(t)][-2:])
            self.products[-1] = [
                (t.shape, t.stride(), t.storage_offset()) for t in self.products[-1]
            ]
        elif not operator.is_view and "empty" not in name and any(map(self.is_tile, tensors)):
            self.others.append(name)
        for storage in {t.untyped_storage() for t in tensors} - set(self.known):
            self.known.add(storage)
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def is_tile(self, tensor):
        sizes = set(tensor.shape) - {self.features, -(-self.features // 8) * 8}
        return len(sizes) == 2 and min(sizes) >= 2048 and 0 not in tensor.stride()

    def count(self, shape):
        """In units of one product of all tokens by all classes."""
        work = sum(a[0].numel() * b[0][1] for a, b in self.products)
        return round(work / (shape[0] * shape[1] * shape[2]), 1)


def head(shape, dtype=torch.bfloat16, trained=True):
    tokens, features, classes = shape
    hidden = torch.empty(tokens, features, dtype=dtype, device="meta", requires_grad=True)
    weight = torch.empty(classes, features, dtype=dtype, device="meta", requires_grad=trained)
    return hidden, weight, torch.empty(tokens, dtype=torch.int64, device="meta")


def loss(h, w, y):
    return lk.linear_cross_entropy(h, w, y)


def with_everything(h, w, y):
    bias = w.new_empty(len(w)).requires_grad_(w.requires_grad)
    options = {"logit_scale": 0.5, "softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4}
    return lk.linear_cross_entropy(h, w, y, bias=bias, return_argmax=True, **options)[0]


PER_TOKEN = {
    "none": lambda h, w, y: lk.linear_cross_entropy(h, w, y, reduction="none").sum(),
    "entropy": lambda h, w, y: sum(lk.linear_log_prob(h, w, y, return_entropy=True)).sum(),
    "several": lambda h, w, y: lk.linear_log_prob(h, w, y[:, None].expand(-1, 8)).sum(),
    "kl": lambda h, w, y: lk.linear_kl_divergence(h.detach(), w.detach(), h, w).sum(),
}


def measured(function, shape, arrays, heads=1, size=None):
    """Check all that holds for every call, and return the number of products."""
    tokens, features, classes = shape
    leaves, size = [a for a in arrays if a.requires_grad], size or arrays[0].itemsize
    with Costs(features, arrays) as costs:
        torch.autograd.grad(function(*arrays), leaves)
    assert not costs.others
    for (a, a_strides, a_start), (b, b_strides, b_start) in costs.products:
        assert sorted([*a, b[1]])[1] >= 2048
        assert min(*a, b[1]) >= min(features, 2048)
        assert not any(n * size % 16 for n in (max(a_strides), max(b_strides), a_start, b_start))
    chunk = max(2048, features) * (1 if tokens % 2048 == 0 else 1.5)
    allowed = heads * (2 * chunk * size + 3 * features * 2) * (classes + 64)
    allowed += 6 * 4 * tokens * features  # A few arrays the size of the hidden states.
    assert costs.peak - sum(leaf.nbytes for leaf in leaves) <= allowed
    return costs.count(shape)


@pytest.mark.parametrize("shape", [GPT2, LLAMA, GEMMA, LONG, RAGGED], ids=str)
@pytest.mark.parametrize("function", [loss, with_everything])
@pytest.mark.parametrize("trained", [True, False])
def test_a_mean_takes_as_many_products_as_the_plain_code(shape, function, trained):
    assert measured(function, shape, head(shape, trained=trained)) == 2 + trained


@pytest.mark.parametrize(
    ("shape", "dtype", "products"),
    [(LLAMA, torch.float32, 3), (GEMMA, torch.float16, 3), (LONG, torch.float16, 4)],
    ids=str,
)
def test_a_mean_in_other_dtypes(shape, dtype, products):
    assert measured(loss, shape, head(shape, dtype)) == products


@pytest.mark.parametrize("shape", [GPT2, LLAMA, GEMMA], ids=str)
def test_a_mean_under_autocast(shape, monkeypatch):
    # Meta tensors have no autocast, so this gives its answer.
    monkeypatch.setattr(parts.TorchDtypes, "of_product", lambda *_: torch.bfloat16)
    assert measured(loss, shape, head(shape, torch.float32), size=2) == 3


@pytest.mark.parametrize("name", PER_TOKEN)
@pytest.mark.parametrize(("shape", "again"), [((4096, 2048, 128_256), 0), (LONG, 1)], ids=str)
def test_results_by_token_take_one_more_only_if_the_logits_do_not_fit(name, shape, again):
    heads = 1 + (name == "kl")
    assert measured(PER_TOKEN[name], shape, head(shape), heads) == 2 + heads * (1 + again)


def test_a_chunk_size_bounds_what_is_held():
    arrays = head(LLAMA)
    with Costs(LLAMA[1], arrays) as costs:
        torch.autograd.grad(lk.linear_cross_entropy(*arrays, chunk_size=512), arrays[:2])
    beyond = costs.peak - arrays[0].nbytes - arrays[1].nbytes
    assert beyond <= 2 * 512 * LLAMA[2] * 2 + 3 * 4 * arrays[0].numel()


@pytest.mark.parametrize("shape", [LLAMA, GEMMA], ids=str)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_flop_counter_sees_the_same_products(shape, checkpointed):
    arrays = head(shape)
    with FlopCounterMode(display=False) as counter:
        value = checkpoint(loss, *arrays, use_reentrant=False) if checkpointed else loss(*arrays)
        value.backward()
    forward = 3 if shape == LLAMA else 1  # The gradients are precomputed, or the logits are kept.
    products = 3 + checkpointed * forward
    assert counter.get_total_flops() == products * 2 * shape[0] * shape[1] * shape[2]


def test_a_compiled_head_takes_the_same_products(pytestconfig):
    """A custom operator runs no code on meta tensors, so this reads which gradient it was given."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def note(graph, _):
        calls = [node.args for node in graph.graph.nodes if "logitkit" in str(node.target)]
        seen.extend(each for call in calls for each in call if str(each).startswith("linear"))
        return make_boxed_func(graph)

    seen, dynamic = [], pytestconfig.getoption("--full")  # Dynamic sizes take seconds to trace.
    torch.compiler.reset()
    options = {"backend": aot_autograd(fw_compiler=note), "fullgraph": True, "dynamic": dynamic}
    for function in (loss, PER_TOKEN["entropy"]):
        torch.compile(function, **options)(*head(LLAMA)).backward()
    assert [name for name in seen if "grad" in name] == [
        "linear_total_grad_scaled",
        "linear_scores_grad_kept",
    ]
