"""Print the distilgpt2 table of docs/validation.md. Needs transformers and downloads the model."""

import codecs
import contextlib
import io
import sys

import jax
import jax.numpy as jnp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from logitkit.validate import compare

MODEL = "distilbert/distilgpt2"


def sample_tokens():
    """Eight windows of 128 tokens of English that every Python has: its own documentation."""
    from pydoc_data.topics import topics

    with contextlib.redirect_stdout(io.StringIO()):
        import this
    texts = [codecs.decode(this.s, "rot13")]
    texts += [topics[name] for name in sorted(topics) if len(topics[name]) > 5000][:7]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return torch.tensor(
        [tokenizer(" ".join(text.split())[:2000]).input_ids[:128] for text in texts]
    )


def torch_logits(tokens, dtype=torch.float32, **config):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **config)(tokens).logits


def jax_logits(tokens, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).transformer
    weights = {name: jnp.asarray(value.numpy()) for name, value in model.state_dict().items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    length = tokens.shape[1]
    x = weights["wte.weight"][tokens.numpy()] + weights["wpe.weight"][:length]
    for layer in (f"h.{i}" for i in range(model.config.n_layer)):
        qkv = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = jnp.unstack(qkv.reshape(-1, length, 3, model.config.n_head, 64), axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
        attention = jax.nn.softmax(scores, where=jnp.tri(length, dtype=bool))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape)
        x += dense(mixed, f"{layer}.attn.c_proj")
        hidden = jax.nn.gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x += dense(hidden, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def show(name, a, b):
    report = compare(a, b)
    figures = " | ".join(f"{x:.2g}" for x in (report.mean_tv, report.max_tv, report.max_centred))
    print(f"| {name} | {figures} | {report.flips} | {'agree' if report.ok else 'differ'} |")
    sys.stdout.flush()


def main():
    tokens = sample_tokens()
    reference, wide = torch_logits(tokens), torch_logits(tokens, torch.float64)
    erf = {"activation_function": "gelu"}
    print("| Variant | Mean TV | Largest TV | Largest centred | Top-1 flips | Verdict |")
    print("|---|---|---|---|---|---|")
    show("float64", reference, wide)
    show("correct JAX port", reference, jax_logits(tokens))
    show("bug: layer-norm epsilon 1e-6", reference, torch_logits(tokens, layer_norm_epsilon=1e-6))
    show("bug: erf GELU for tanh GELU", reference, torch_logits(tokens, **erf))
    show("float16", reference, torch_logits(tokens, torch.float16))
    show("bfloat16", reference, torch_logits(tokens, torch.bfloat16))
    show("bfloat16 with the GELU bug", reference, torch_logits(tokens, torch.bfloat16, **erf))
    with jax.enable_x64(True):
        show("JAX port against PyTorch, both float64", wide, jax_logits(tokens, torch.float64))


if __name__ == "__main__":
    main()
