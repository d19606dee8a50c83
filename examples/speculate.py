"""Speculative decoding that changes no token: distilgpt2 drafts for gpt2.

A draw is Gumbel-max, so a draft that samples with the target's seed and step usually picks the
target's token. Keeping the prefix that equals the target's own draws gives exactly the text that
the target alone would write (Daliri et al., arXiv 2408.07978).

Needs torch and transformers. The first run downloads the models. For brevity it keeps no cache of
keys and values.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitkit as lk

TARGET, DRAFT = "openai-community/gpt2", "distilbert/distilgpt2"
SETTINGS = {"temperature": 0.8, "top_p": 0.95}


def draws(model, tokens, count, seed):
    """The model's draw after each of the last `count` prefixes. A token's step is its position."""
    logits = model(torch.tensor([tokens]), logits_to_keep=count).logits[0]
    steps = list(range(len(tokens) - count + 1, len(tokens) + 1))
    return lk.sample(logits, **SETTINGS, seed=[seed] * count, step=steps).tolist()


@torch.inference_mode()
def generate(target, draft, prompt, new_tokens, seed, lookahead=3):
    """Return the new tokens, and how often the target ran. `draft` may be None."""
    tokens, end, runs = list(prompt), len(prompt) + new_tokens, 0
    while len(tokens) < end:
        guesses = []
        for _ in range(0 if draft is None else lookahead):
            guesses += draws(draft, tokens + guesses, 1, seed)
        own, runs = draws(target, tokens + guesses, len(guesses) + 1, seed), runs + 1
        # A draw is the target's own as long as every guess before it was.
        agreed = next((i for i, guess in enumerate(guesses) if guess != own[i]), len(guesses))
        tokens += own[: agreed + 1]
    return tokens[len(prompt) : end], runs


def main():
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    target, draft = map(AutoModelForCausalLM.from_pretrained, (TARGET, DRAFT))
    prompt, texts = tokenizer.encode("The best way to learn a language is"), set()
    for name, model in {"alone": None, "with a draft": draft}.items():
        tokens, runs = generate(target, model, prompt, new_tokens=16, seed=1)
        texts.add(text := tokenizer.decode(prompt + tokens))
        print(f"{name:<13}{runs:>3} runs of the target  {text!r}")
    assert len(texts) == 1


if __name__ == "__main__":
    main()
