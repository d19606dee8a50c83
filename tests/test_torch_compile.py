"""torch.compile and torch.export. Inductor is slow, so aot_eager gives the breadth."""

import functools
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest
import torch
from cases import CALLS, LABELS, SHAPE, SMOOTH_CALLS, each, options_on
from harness import normal

import logitkit as lk
from logitkit._api.planned import forget_plans

pytestmark = [pytest.mark.needs("torch"), pytest.mark.large]

X = normal(*SHAPE, scale=1)
same = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def check_against_eager(compiled, eager, x, *args):
    """Both functions return lists; compare those, and the gradients of what has one."""

    def results(function):
        leaf = x.clone().requires_grad_()
        outputs = function(leaf, *args)
        total = sum(output.square().sum() for output in outputs if output.requires_grad)
        return outputs, torch.autograd.grad(total, leaf)

    same(results(compiled), results(eager), atol=1e-5)


@each(CALLS)
def test_every_call_is_one_graph(backend, name):
    def function(x, options):
        return [CALLS[name](x, options), x]

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    check_against_eager(compiled, function, backend.asarray(X), options_on(backend.asarray))


def differentiable(x, labels):
    return [
        lk.softmax(x, temperature=0.5),
        lk.log_softmax(x),
        lk.logsumexp(x),
        lk.cross_entropy(x, labels, label_smoothing=0.1),
        lk.log_prob(x, labels),
        lk.entropy(x),
        lk.kl_divergence(x, x * 2),
    ]


def everything(x, labels):
    draws = lk.sample(x, top_p=0.9, seed=labels, step=1)
    return [*differentiable(x, labels), lk.filter_logits(x, top_k=3).exp(), draws]


def test_inductor_with_dynamic_shapes(backend, pytestconfig):
    # As C++, the definitions of the filters and the random stream take half a minute to compile.
    whole = backend.has("default") or backend.has("gpu") or pytestconfig.getoption("--full")
    function = everything if whole else differentiable
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for shape, stance in [((4, 300), "default"), ((7, 411), "fail_on_recompile")]:
        x, labels = backend.asarray(normal(*shape, scale=1)), backend.asarray(range(shape[0]))
        with torch.compiler.set_stance(stance):
            check_against_eager(compiled, function, x, labels)


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["numbers", "tensors"])
def test_a_new_seed_or_step_does_not_recompile(backend, kind):
    def draw(x, seed, step):
        return lk.sample(x, top_k=100, seed=seed, step=step)

    compiled = torch.compile(draw, fullgraph=True, dynamic=True, backend="aot_eager")
    x, wrap = (
        backend.asarray(normal(4, 300, scale=1)),
        int if kind == "numbers" else backend.asarray,
    )
    compiled(x, wrap(11), wrap(12))
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed, step in [(5, 6), (2**40 + 3, 7), (9, 2**33)]:
            same(compiled(x, wrap(seed), wrap(step)), draw(x, seed, step))


def test_no_seed_stays_fresh_and_follows_manual_seed(backend):
    compiled = torch.compile(lambda x: lk.sample(x), fullgraph=True, backend="aot_eager")
    x = backend.asarray(normal(8, 300, scale=0))
    torch.manual_seed(0)
    first, second = compiled(x).tolist(), compiled(x).tolist()
    torch.manual_seed(0)
    assert compiled(x).tolist() == first != second


@pytest.mark.needs("default")
def test_compiled_code_works_on_both_sides_of_portable(backend):
    compiled = torch.compile(lambda x: lk.softmax(x), fullgraph=True, backend="aot_eager")
    x = backend.asarray(X)
    with lk.portable():
        inside = compiled(x)
    same(inside, compiled(x))


@pytest.mark.needs("default")
def test_other_calls_and_other_threads_do_not_recompile(backend):
    compiled = torch.compile(lambda x: lk.softmax(x), fullgraph=True, backend="eager")
    x = backend.asarray(X)

    def after_other_calls():
        compiled(x)
        forget_plans()
        expected = lk.softmax(x)
        with lk.portable():
            lk.softmax(x)
        with torch.compiler.set_stance("fail_on_recompile"):
            same(compiled(x), expected)

    with ThreadPoolExecutor(1) as pool:  # a thread that has never called logitkit
        pool.submit(after_other_calls).result()
    with torch.compiler.set_stance("fail_on_recompile"):
        after_other_calls()


@pytest.mark.needs("default")
def test_a_later_import_does_not_recompile(backend, monkeypatch):
    compiled = torch.compile(lambda x: lk.kl_divergence(x, 2 * x), fullgraph=True, backend="eager")
    x = backend.asarray(X)
    monkeypatch.delitem(sys.modules, "numpy.ma", raising=False)
    expected = compiled(x)
    monkeypatch.setitem(sys.modules, "numpy.ma", ModuleType("numpy.ma"))
    with torch.compiler.set_stance("fail_on_recompile"):
        same(compiled(x), expected)


@pytest.mark.needs("default")
def test_portable_inside_compiled_code_ends_with_its_block(backend):
    def paths(x):
        with lk.portable():
            inside = lk.code_path(x)
        return x + 1, inside, lk.code_path(x)

    compiled, x = torch.compile(paths, backend="eager"), backend.asarray(X)
    before = lk.code_path(x)
    _, inside, after = compiled(x)
    assert inside == "definitions" != after
    assert lk.code_path(x) == before


class Module(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.calls = [CALLS[name] for name in (*names, "sample_options")]

    def forward(self, x, options):
        return [call(x, options) for call in self.calls]


@pytest.mark.needs("default")  # An exported program is the definitions on either path.
@pytest.mark.parametrize("strict", [False, True])
def test_export(backend, strict):
    # Strict export traces ten times as slowly.
    few = ["softmax_options", "label_loss", "linear_loss"]
    options, module = options_on(backend.asarray), Module(few if strict else SMOOTH_CALLS)
    program = torch.export.export(module, (backend.asarray(X), options), strict=strict)
    x, options["labels"] = backend.asarray(X[::-1] * 2), backend.asarray(LABELS[::-1], "int32")
    same(program.module()(x, options), module(x, options))


@pytest.mark.costly
@each(SMOOTH_CALLS)
def test_every_call_is_one_graph_with_dynamic_shapes(backend, name):
    def function(x, options):
        return [CALLS[name](x, options), x]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    check_against_eager(compiled, function, backend.asarray(X), options_on(backend.asarray))


@pytest.mark.parametrize("name", ["log_prob", "logsumexp", "softmax"])
def test_an_axis_that_is_an_argument_of_a_dynamic_program(backend, name):
    x, labels = backend.asarray(normal(4, 4)), backend.asarray([3, 0, 1, 2])
    call = {
        "log_prob": lambda x, axis: lk.log_prob(x, labels, axis),
        "logsumexp": lambda x, axis: lk.logsumexp(x, axis),
        "softmax": lambda x, axis: lk.softmax(x, axis, temperature=labels + 1.0),
    }[name]
    compiled = torch.compile(call, dynamic=True, fullgraph=True, backend="eager")
    for axis in (-1, -2):
        same(compiled(x, axis), call(x, axis))


def traced_nodes(function, *args):
    graphs = []
    torch.compile(function, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)(*args)
    calls = [node for node in graphs[0].graph.nodes if node.op.startswith("call")]
    return [
        node for node in calls if isinstance(node.meta.get("example_value"), torch.Tensor | list)
    ]


@pytest.mark.needs("default")
@pytest.mark.parametrize(
    "name", ["softmax_options", "label_loss_options", "soft_loss", "binary_loss"]
)
def test_a_call_with_a_kernel_leaves_the_compiler_nothing_but_views(backend, name):
    nodes = traced_nodes(CALLS[name], backend.asarray(X), options_on(backend.asarray))
    names = [getattr(node.target, "__name__", node.target) for node in nodes]
    assert [name for name in names if name != "getitem"] == ["apply"]


@pytest.mark.needs("default")
def test_a_compiled_call_names_the_source_that_it_expands_to(backend, tmp_path):
    """The graph is the key of PyTorch's disk cache, so it must change with any upgrade."""
    from logitkit._backends.torch import compiled

    (node, *_) = traced_nodes(lk.softmax, backend.asarray(X))
    assert compiled.source_digest(Path(lk.__file__).parent) in node.args
    copy = shutil.copytree(
        Path(lk.__file__).parent, tmp_path / "new", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    assert compiled.source_digest(copy) in node.args
    with (copy / "_definitions/softmax.py").open("a") as file:
        file.write("\n")
    assert compiled.source_digest(copy) not in node.args


@pytest.mark.needs("default", "cpu")
def test_where_no_kernel_can_run_the_definitions_are_traced(backend, monkeypatch):
    """As on ROCm, an old card or an old Triton."""
    from logitkit._backends.torch import kernels

    monkeypatch.setattr(kernels, "INTERPRETED", True)
    monkeypatch.setattr(kernels.triton, "launcher_for", lambda memory, device: None)
    names = [str(node.target) for node in traced_nodes(lk.softmax, backend.asarray(X))]
    assert any("exp" in name for name in names)
    assert not any("logitkit" in name for name in names)
