"""PEFT's adapters, with the model patched before or after it is wrapped."""

import peft
import pytest
import tiny
import torch

from logitkit.transformers import patch

ADAPTERS = {
    "lora": {},
    "lora on the head": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2},
    "only the head": {"target_modules": ["lm_head"]},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
}


def wrap(model, **options):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=12, **options)
    )


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("name", ["llama", "gemma2", "phi"])
def test_adapters(name, adapter, before):
    plain, model = (tiny.model(name, tie_word_embeddings=False) for _ in range(2))
    options = ADAPTERS[adapter]
    model = wrap(patch(model), **options) if before else patch(wrap(model, **options))
    output, found = tiny.step(model)
    assert output.logits is None
    assert any("lm_head" in key for key in found) == (adapter != "lora")
    tiny.assert_same(found, tiny.step(wrap(plain, **options))[1])


def test_a_saved_module_that_holds_the_output_layer():
    options = {"target_modules": ["query"], "modules_to_save": ["lm_head"]}
    plain, model = (tiny.model("roberta", tie_word_embeddings=False) for _ in range(2))
    plain, model = wrap(plain, **options), wrap(patch(model), **options)
    output, found = tiny.step(model)
    assert output.logits is None
    tiny.assert_same(found, tiny.step(plain)[1])
    assert model.state_dict().keys() == plain.state_dict().keys()


def test_two_adapters_with_biases_on_the_head():
    model = wrap(tiny.model("phi"), target_modules=["lm_head"], lora_bias=True)
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    tiny.assert_fused(model)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_float32_adapters_on_a_bfloat16_head(autocast):
    model = wrap(tiny.model().bfloat16(), **ADAPTERS["lora on the head"])
    tiny.assert_fused(model, autocast=autocast, tolerance=tiny.BFLOAT16)


@pytest.mark.parametrize("adapter", ["lora on the head", "modules_to_save"])
def test_disabled_adapters(adapter):
    expected = tiny.model()(**tiny.batch()).loss
    model = patch(wrap(tiny.model(), **ADAPTERS[adapter]))
    with model.disable_adapter(), torch.no_grad():
        output = model(**tiny.batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, expected)


def test_prompt_tuning():
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tiny.assert_fused(peft.get_peft_model(tiny.model(), settings))


def test_dora_on_the_head_keeps_the_models_own_loss():
    tiny.assert_own_loss(wrap(tiny.model(), target_modules=["lm_head"], use_dora=True), "applies")
