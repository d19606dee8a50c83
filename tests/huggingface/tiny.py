"""Tiny random models of any architecture, and a training step to compare them by."""

import contextlib
import dataclasses

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from logitkit.transformers import patch

CLASSES, LENGTH, PROMPT = 97, 12, 3
FLOAT32, BFLOAT16 = 2e-5, 2**-5  # relative errors, after rounding in each layer's backward pass

# Configurations have several names for each size. A model takes those that it has.
SIZES = {
    CLASSES: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim d_inner "
    "ffn_hidden_size dim_ff intermediate_size_mlp dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    8: "head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input global_head_dim "
    "index_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads rotary_dim",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SETTINGS = {name: size for size, names in SIZES.items() for name in names.split()}
# Large logits, and no scale or cap at its neutral value, so that one left out would show.
SETTINGS |= {
    "initializer_range": 0.2,
    "final_logit_softcapping": 3.0,
    "logits_soft_cap": 3.0,
    "output_logit_soft_cap": 3.0,
    "logit_scale": 0.5,
    "logits_scaling": 2.0,
    "lm_head_multiplier": 0.5,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.1,
    "is_decoder": True,
    "use_cache": False,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
# What single architectures need besides.
NEEDS = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},  # or its first step draws new weights
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "hidden_dropout_prob": 0.0,  # It reseeds from the system in each step.
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["hybrid", "hybrid"], "n_mamba_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def configuration(kind, **changes):
    names = {field.name for field in dataclasses.fields(kind)}
    settings = {name: value for name, value in SETTINGS.items() if name in names}
    for name, default in vars(kind()).items() if kind.sub_configs else ():
        if isinstance(default, transformers.PreTrainedConfig):
            settings[name] = configuration(type(default))
    return kind(**settings | changes)


def model(name="llama", **changes):
    settings = configuration(CONFIG_MAPPING[name], **NEEDS.get(name, {}) | changes)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(settings).num_parameters() > 2e7:
            raise MemoryError("not tiny")
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    with torch.no_grad():
        if getattr(made.get_output_embeddings(), "bias", None) is not None:
            made.get_output_embeddings().bias.normal_()
    return made.train()


def batch(lengths=(12, 7, 9), seed=0):
    """Right-padded sequences, in which only what follows the prompt has a label."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, CLASSES, (len(lengths), LENGTH), generator=generator)
    present = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    labels = ids.masked_fill(~present | (torch.arange(LENGTH) < PROMPT), -100)
    return {"input_ids": ids, "attention_mask": present.long(), "labels": labels}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model, inputs=None, autocast=None):
    """The output, and then the loss and every gradient. Dropout is the same in every step."""
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
        output = model(**inputs or batch())
    output.loss.backward()
    return output, {"loss": output.loss.detach(), **gradients(model)}


def assert_same(found, expected, tolerance=FLOAT32):
    """Each error is judged by its tensor's size, or if that is rounding noise, by the largest's."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(value.float().norm() for name, value in expected.items() if name != "loss")
    for name, value in expected.items():
        assert found[name].dtype == value.dtype, name
        error = (found[name] - value).float().norm() / max(value.float().norm(), floor)
        assert error <= tolerance, f"{name} is off by {error:.2g}"


def assert_fused(model, inputs=None, autocast=None, tolerance=FLOAT32):
    expected = step(model, inputs, autocast)[1]
    output, found = step(patch(model), inputs, autocast)
    assert output.logits is None
    assert_same(found, expected, tolerance)
    return output


def assert_own_loss(model, cause, inputs=None, tolerance=0):
    """The model warns in its first step only, since any other warning fails a test."""
    plain, expected = step(model, inputs)
    with pytest.warns(UserWarning, match=cause) as caught:
        step(patch(model), inputs)
    assert len(caught) == 1
    output, found = step(model, inputs)
    assert torch.equal(output.logits, plain.logits)
    assert_same(found, expected, tolerance)
