"""Generate text from distilgpt2 for requests that each have their own settings and seed.

The same text comes out whether the logits are sampled as NumPy, PyTorch or JAX arrays.
Needs torch, jax and transformers. The first run downloads the model.
"""

import jax.numpy as jnp
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitkit as lk

MODEL = "distilbert/distilgpt2"
NEW_TOKENS = 12
PROMPTS = ["The capital of France is", "Once upon a time", "My favourite food is", "In the morning"]
SEEDS = [1, 2, 3, 4]
SETTINGS = {  # One value a request: greedy, top-k with top-p, min-p, and unfiltered.
    "temperature": [0.0, 0.8, 1.2, 1.0],
    "top_k": [0, 50, 0, 0],
    "top_p": [1.0, 0.9, 1.0, 1.0],
    "min_p": [0.0, 0.0, 0.1, 0.0],
}
PENALTIES = {"repetition": [1.3, 1.0, 1.1, 1.0], "frequency": [0.0, 0.5, 0.0, 0.0]}


@torch.inference_mode()
def generate(model, batch, xp):
    """Return the new tokens and their log-probabilities, and the top three at the first step."""
    ids, mask = batch.input_ids, batch.attention_mask
    prompt = ids.masked_fill(mask == 0, -100).numpy()
    tokens, log_probs = [], []
    for step in range(NEW_TOKENS):
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        output = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=1)
        logits = xp.asarray(output.logits[:, -1].numpy())

        generated = ids[:, prompt.shape[1] :].numpy()
        logits = lk.apply_penalties(logits, generated, prompt=prompt, **PENALTIES)
        if step == 0:
            top = lk.top_log_probs(logits, 3)
        drawn, log_prob = lk.sample(logits, **SETTINGS, seed=SEEDS, step=step, return_log_prob=True)

        tokens.append(drawn.tolist())
        log_probs.append(log_prob.tolist())
        new = torch.tensor(tokens[-1])[:, None]
        ids, mask = torch.cat([ids, new], dim=1), torch.cat([mask, torch.ones_like(new)], dim=1)
    return np.transpose(tokens), np.transpose(log_probs), top


def scored(tokenizer, tokens, scores):
    pairs = zip(tokens, scores, strict=True)
    return "  ".join(f"{tokenizer.decode(token)!r} {score:.2f}" for token, score in pairs)


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>", padding_side="left")
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    libraries = {"NumPy": np, "PyTorch": torch, "JAX": jnp}
    results = {name: generate(model, batch, xp) for name, xp in libraries.items()}

    tokens, log_probs, top = results["NumPy"]
    for row, prompt in enumerate(PROMPTS):
        print(", ".join(f"{name}={values[row]}" for name, values in (SETTINGS | PENALTIES).items()))
        for name, (drawn, *_) in results.items():
            print(f"  {name:<8}{prompt + tokenizer.decode(drawn[row])!r}")
        print("  drawn  ", scored(tokenizer, tokens[row], log_probs[row]))
        print("  first  ", scored(tokenizer, top.indices[row], top.log_probs[row]))

    assert np.isfinite(log_probs).all(), "a drawn token was one that the filters cut"
    for drawn, scores, first in results.values():
        np.testing.assert_array_equal(first.indices, top.indices)
        np.testing.assert_array_equal(drawn, tokens)
        np.testing.assert_allclose(scores, log_probs, atol=1e-4)


if __name__ == "__main__":
    main()
