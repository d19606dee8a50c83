"""A patched model against the same model unpatched, in its loss and every gradient."""

import copy
import functools
import inspect
import math
import pickle
import subprocess
import sys

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils._python_dispatch import TorchDispatchMode

from logitkit.transformers import patch, unpatch

ARCHITECTURES = ["llama", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gemma3", "cohere"]
ARCHITECTURES += ["granite", "phi", "gpt2", "opt", "bart", "bert"]


class Shapes(TorchDispatchMode):
    """Notes the shape of each tensor that is computed. A view computes nothing."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.seen.add(tuple(result.shape))
        return result


def between(model, change):
    """Put `change` between the product of a model's output layer and its loss."""
    layer = model.lm_head
    layer.forward = lambda hidden: change(F.linear(hidden, layer.weight))
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    tiny.assert_fused(tiny.model(name))


def test_the_auxiliary_loss_is_part_of_the_loss():
    assert tiny.assert_fused(tiny.model("qwen3_moe")).aux_loss > 1


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": tiny.batch(seed=1)["labels"]},
        {"labels": tiny.batch()["labels"].clamp(min=5), "ignore_index": 5},
        {"labels": tiny.batch()["labels"][:, -5:], "logits_to_keep": 5},
    ],
    ids=lambda extra: list(extra)[-1],
)
def test_keywords_of_the_loss(extra):
    tiny.assert_fused(tiny.model(), tiny.batch() | extra)


@pytest.mark.parametrize("count", [None, 40])
def test_a_batch_with_no_label(count):
    model = tiny.model()
    inputs = tiny.batch([2, 3]) | {"num_items_in_batch": count}
    expected = tiny.step(model, inputs)[1]
    torch.testing.assert_close(tiny.step(patch(model), inputs)[1], expected, equal_nan=True)


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_bfloat16(name, autocast):
    model = tiny.model(name) if autocast else tiny.model(name).bfloat16()
    tiny.assert_fused(model, autocast=autocast, tolerance=tiny.BFLOAT16)


def test_float16():
    tiny.assert_fused(tiny.model(), autocast=torch.float16, tolerance=tiny.BFLOAT16 / 8)


def test_a_head_that_turns_autocast_off_stays_in_float32():
    model = tiny.model()
    model.lm_head.forward = torch.autocast("cpu", enabled=False)(model.lm_head.forward)
    model.model.requires_grad_(False)
    tiny.assert_fused(model, autocast=torch.bfloat16)


def test_only_the_labelled_tokens_are_projected():
    model, inputs = tiny.model(), tiny.batch()
    labelled = int((inputs["labels"] != -100).sum())

    def rows_of_logits():
        with Shapes() as shapes:
            tiny.step(model)
        return {shape[0] for shape in shapes.seen if shape[1:] == (tiny.CLASSES,)}

    assert inputs["labels"].numel() in rows_of_logits()
    patch(model)
    assert max(rows_of_logits()) == labelled


def test_a_real_vocabulary_against_float64():
    model = tiny.model("gemma2", vocab_size=32_000, num_hidden_layers=1)
    ids = torch.randint(32_000, (2, 300), generator=torch.Generator().manual_seed(0))
    exact = copy.deepcopy(model).double()
    loss = F.cross_entropy(exact(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    expected = {"loss": loss.detach(), **tiny.gradients(exact)}
    with Shapes() as shapes:
        found = tiny.step(patch(model), {"input_ids": ids, "labels": ids})[1]
    tiny.assert_same(found, {name: value.float() for name, value in expected.items()})
    assert max(map(math.prod, shapes.seen)) < ids.numel() * 32_000 / 2


def test_labels_by_position_and_a_tuple_for_output():
    model, inputs = tiny.model(), tiny.batch()
    arguments = [inputs.get(name) for name in list(inspect.signature(model.forward).parameters)[:6]]
    expected = model(*arguments).loss
    loss, logits = patch(model)(*arguments, return_dict=False)
    torch.testing.assert_close(loss, expected)
    assert logits is None


def test_other_calls_are_as_they_were():
    model, inputs = tiny.model("gemma2"), tiny.batch()
    ids = inputs["input_ids"]

    def results():
        unlabelled, evaluated = model.train()(ids).logits, model.eval()(**inputs)
        return unlabelled, evaluated.logits, evaluated.loss, model.generate(ids, max_new_tokens=3)

    expected = results()
    patch(model)
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_one_instance_changes_until_it_is_unpatched():
    model, other = tiny.model(), tiny.model()
    attributes, signature = dict(vars(model)), inspect.signature(model.forward)
    assert patch(patch(model)) is model
    assert inspect.signature(model.forward) == signature
    assert model(**tiny.batch()).logits is None
    assert other(**tiny.batch()).logits is not None
    assert unpatch(unpatch(model)) is model
    assert vars(model) == attributes
    assert type(model.lm_head) is torch.nn.Linear


def test_unpatch_keeps_other_wrappers_of_forward():
    model, calls = tiny.model(), []

    def wrap(name):
        inner = model.forward
        model.forward = functools.wraps(inner)(lambda **kw: calls.append(name) or inner(**kw))

    wrap("below")
    unpatch(patch(model))
    patch(model)
    wrap("above")
    assert unpatch(model)(**tiny.batch()).logits is not None
    assert calls == ["above", "below"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_independent(duplicate):
    model = tiny.model()
    twin = duplicate(patch(model))
    expected = tiny.step(unpatch(model))[1]
    output, found = tiny.step(twin)
    assert output.logits is None
    tiny.assert_same(found, expected)


def test_a_replica_of_data_parallel_runs_on_its_own_modules():
    model, other = patch(tiny.model()), tiny.model(initializer_range=0.1)
    replica = model._replicate_for_data_parallel()
    replica.model, replica.lm_head = other.model, other.lm_head
    output = replica(**tiny.batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, other(**tiny.batch()).loss)


def test_saving_and_loading(tmp_path):
    for name, model in {"plain": tiny.model("gpt2"), "patched": patch(tiny.model("gpt2"))}.items():
        model.save_pretrained(tmp_path / name)
    plain, patched = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("plain", "patched")
    )
    assert patched == plain


def test_a_head_that_is_replaced_after_the_patch():
    model = patch(tiny.model())
    model.resize_token_embeddings(128, mean_resizing=False)
    model.set_output_embeddings(torch.nn.Linear(32, 128))
    output, found = tiny.step(model)
    assert output.logits is None
    tiny.assert_same(found, tiny.step(unpatch(model))[1])


def test_accelerates_hooks_for_a_device_map():
    model = tiny.model("gemma2")
    add_hook_to_module(model.lm_head, AlignDevicesHook("cpu"))
    add_hook_to_module(model, AlignDevicesHook("cpu", io_same_device=True))
    tiny.assert_fused(model)


def test_an_interrupted_step_leaves_the_model_as_it_was():
    model = patch(tiny.model())

    def interrupt(*arguments):
        raise KeyboardInterrupt

    model.model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(**tiny.batch())
    assert type(model.lm_head) is torch.nn.Linear


@pytest.mark.parametrize(
    "change",
    [
        lambda z: 2 * torch.tanh(z.mul(0.3).div(2)) / 0.7,
        lambda z: z.to("cpu", torch.float64, non_blocking=True).float().contiguous(),
        lambda z: z.reshape(-1, z.size(-1)).view((3, 12, z.shape[-1])),
        lambda z: z[:, :][..., : tiny.CLASSES],
        lambda z: z * 0.5 + z * 3,
    ],
)
def test_operations_that_leave_a_linear_head(change):
    tiny.assert_fused(between(tiny.model(), change))


def test_a_padded_vocabulary_that_is_cut_from_the_logits():
    inputs = tiny.batch()
    inputs["labels"].clamp_(max=89)
    tiny.assert_fused(tiny.model("inkling_text", unpadded_vocab_size=90), inputs)


def ban_through_a_view(z):
    flat = z.view(-1, tiny.CLASSES)
    flat[:, 2] = -torch.inf
    return z


def shift_without_gradient(z):
    with torch.no_grad():
        half = z * 0.5
    return z + half


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("mul", lambda z: z * -1),
        ("mul", lambda z: z * torch.linspace(1, 2, tiny.CLASSES)),
        ("tanh", lambda z: z.tanh().tanh()),
        ("add", lambda z: z.tanh() + z),
        ("add", lambda z: torch.arange(tiny.CLASSES) + z),
        ("rsub", lambda z: 1 - z),
        ("clamp", lambda z: z.clamp(max=1)),
        ("cat", lambda z: torch.cat([z[..., 5:], z[..., :5]], -1)),
        ("view", lambda z: z.view(3, -1).view(z.shape)),
        ("setitem", ban_through_a_view),
        ("mul", shift_without_gradient),
    ],
)
def test_any_other_operation_keeps_the_models_own_loss(cause, change):
    tiny.assert_own_loss(between(tiny.model(), change), f"applies `{cause}`")


def test_logits_that_are_needed_after_the_loss():
    model = tiny.model("bamba", z_loss_coefficient=0.1)
    tiny.assert_own_loss(model, "applies `logsumexp`", tolerance=tiny.FLOAT32)


def test_a_loss_function_of_the_users():
    model = tiny.model()
    model.loss_function = lambda logits, **rest: logits.square().mean()
    tiny.assert_own_loss(model, "loss_function of its own")


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_on_the_head_gets_real_tensors(register):
    model, seen = tiny.model(), []
    getattr(model.lm_head, register)(lambda module, inputs, output: seen.append(output[0]))
    tiny.assert_own_loss(model, "has hooks")
    assert [type(value) for value in seen] == [torch.Tensor] * 3


class Dequantise(torch.autograd.Function):
    """A product with 8-bit weights, in the manner of bitsandbytes."""

    @staticmethod
    def forward(context, hidden, weight):
        context.weight = weight.float() / 100
        return F.linear(hidden, context.weight)

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.weight, None


@pytest.mark.parametrize(
    ("storage", "cause"),
    [(torch.int8, "quantised"), (torch.float8_e4m3fn, "quantised"), (torch.bfloat16, "F.linear")],
)
def test_a_quantised_head(storage, cause):
    model = tiny.model()
    layer = model.lm_head
    layer.weight = torch.nn.Parameter((100 * layer.weight).to(storage), requires_grad=False)
    layer.forward = lambda hidden: Dequantise.apply(hidden, layer.weight)
    tiny.assert_own_loss(model, cause)


def test_a_model_with_no_output_layer():
    model = transformers.AutoModelForTokenClassification.from_config(tiny.model().config)
    tiny.assert_own_loss(
        model, "no output layer", tiny.batch() | {"labels": torch.ones(3, 12).long()}
    )


def test_a_gradient_is_never_lost_in_an_autograd_function():
    model = between(tiny.model(), lambda z: Dequantise.apply(z, torch.eye(tiny.CLASSES)))
    with pytest.raises(RuntimeError, match="unpatch"):
        tiny.step(patch(model))


@pytest.mark.parametrize("function", [patch, unpatch])
@pytest.mark.parametrize("model", ["gpt2", torch.nn.Linear(2, 2)], ids=["name", "module"])
def test_what_is_no_transformers_model_is_refused(function, model):
    with pytest.raises(TypeError, match="must be a Transformers model"):
        function(model)


def test_compiles_to_one_graph(request):
    torch.compiler.reset()
    model, graphs = tiny.model("gemma2", num_hidden_layers=1), []
    backend, dynamic = (
        ("inductor", True) if request.config.getoption("--full") else ("aot_eager", None)
    )

    def count(graph, examples):
        graphs.append(torch._dynamo.lookup_backend(backend)(graph, examples))
        return graphs[-1]

    compiled = torch.compile(
        patch(copy.deepcopy(model)), backend=count, fullgraph=True, dynamic=dynamic
    )
    for inputs in tiny.batch(), tiny.batch([5, 12, 6]):
        output = tiny.step(compiled, inputs)[0]
        assert output.logits is None
        found = {"loss": output.loss, **tiny.gradients(compiled._orig_mod)}
        tiny.assert_same(found, tiny.step(model, inputs)[1])
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it after a graph break.
@pytest.mark.parametrize("part", ["model.norm", "lm_head"])
def test_a_graph_break_of_the_models_leaves_it_fused(part):
    torch.compiler.reset()
    model = tiny.model(num_hidden_layers=0)
    model.get_submodule(part).register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    model.compile(backend="eager")
    tiny.assert_fused(model)


def test_the_models_own_loss_compiles_to_one_graph_too():
    torch.compiler.reset()
    model = between(tiny.model(num_hidden_layers=0), lambda z: z.clamp(max=1))
    expected = model(**tiny.batch())
    with pytest.warns(UserWarning, match="applies `clamp`"):
        found = torch.compile(patch(model), backend="eager", fullgraph=True)(**tiny.batch())
    torch.testing.assert_close((found.loss, found.logits), (expected.loss, expected.logits))


def test_logitkit_alone_does_not_import_transformers():
    program = "import sys, logitkit; dir(logitkit); sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
