"""`head_of` against the model's own logits, in float64."""

import numpy as np
import pytest
import tiny
import torch
from test_peft import ADAPTERS, wrap

from logitkit.transformers import head_of, patch

INPUTS = tiny.batch()
TOKENS = INPUTS["labels"][:, 1:]
COUNTS = TOKENS != -100


def log_p(model):
    logits = model(INPUTS["input_ids"], INPUTS["attention_mask"]).logits
    return (logits[:, :-1].double() / 0.7).log_softmax(-1)


def head(model):
    return head_of(patch(model), **INPUTS)[:, :-1]


def differentiated(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach().float(), **tiny.gradients(model)}


@pytest.mark.parametrize("name", ["gemma2", "cohere", "granite", "phi", "lora"])
def test_a_policy_gradient(name):
    model = (
        wrap(tiny.model(), **ADAPTERS["lora on the head"]) if name == "lora" else tiny.model(name)
    )
    advantages, logs = torch.tensor([[1.0], [-2.0], [0.5]]), log_p(model.eval())

    def objective(log_prob, entropy):
        return differentiated(model, (advantages * log_prob + 0.1 * entropy)[COUNTS].mean())

    picked = logs.gather(-1, TOKENS.clamp(min=0)[..., None])[..., 0]
    expected = objective(picked, -(logs.exp() * logs).sum(-1))
    found = objective(*head(model).log_prob(TOKENS, temperature=0.7, return_entropy=True))
    tiny.assert_same(found, expected)


@pytest.mark.parametrize("names", [("gemma2", "phi"), ("phi", "gemma2"), ("cohere", "granite")])
def test_distillation(names):
    teacher, student = (tiny.model(name) for name in names)
    with torch.no_grad():
        logs, p = log_p(teacher), head(teacher)
    expected = differentiated(student, (logs.exp() * (logs - log_p(student)))[COUNTS].sum())
    kl = p.kl_divergence(head(student), temperature=0.7, token_mask=COUNTS)
    tiny.assert_same(differentiated(student, kl.sum()), expected)


@pytest.mark.parametrize(
    "index",
    [
        np.s_[0],
        np.s_[:, :-1],
        np.s_[..., :-1, :],
        np.s_[1:, ...],
        np.s_[:, None, 2],
        np.s_[..., :40],
        np.s_[:, 3, 40:],
        np.s_[INPUTS["labels"] != -100],
        np.s_[INPUTS["labels"] != -100, :40],
    ],
)
def test_a_head_is_indexed_as_its_logits(index):
    model = patch(tiny.model("phi"))
    found = head_of(model, INPUTS["input_ids"])[index]
    expected = model(INPUTS["input_ids"]).logits[index]
    torch.testing.assert_close(found.hidden @ found.weight.T + found.bias, expected)


def test_single_classes_are_refused():
    with pytest.raises(IndexError, match="only a slice"):
        head(tiny.model())[..., 5]


def test_the_head_has_the_dtype_that_autocast_gave_the_model():
    model = tiny.model()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert head(model).hidden.dtype == head(model).weight.dtype == torch.bfloat16


def test_an_unpatched_model_is_refused():
    with pytest.raises(ValueError, match="not patched"):
        head_of(tiny.model(), **INPUTS)


def test_logits_that_are_no_linear_head_are_refused():
    with pytest.raises(ValueError, match="no linear head to take: it applies `mul`"):
        head(tiny.model("dory"))
