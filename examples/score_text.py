"""Score a padded batch of texts with distilgpt2, and match Transformers' own loss.

Needs torch and transformers. The first run downloads the model.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitkit as lk

MODEL = "distilbert/distilgpt2"
TEXTS = [
    "The cat sat on the mat.",
    "Mat the on sat cat the.",
    "It was late in the evening when the last train finally left the station.",
]


@torch.inference_mode()
def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    output = AutoModelForCausalLM.from_pretrained(MODEL)(**batch, labels=labels)

    # Position t predicts token t + 1. The (texts, positions, vocabulary) logits need no reshape.
    logits, targets = output.logits[:, :-1], labels[:, 1:]
    loss = lk.cross_entropy(logits, targets)
    token_losses = lk.cross_entropy(logits, targets, reduction="none")  # 0 on padding
    perplexities = (token_losses.sum(-1) / (targets != -100).sum(-1)).exp()

    for text, perplexity in zip(TEXTS, perplexities, strict=True):
        print(f"perplexity {perplexity:9.1f}  {text}")
    print(f"loss {loss:.6f} with logitkit, {output.loss:.6f} with Transformers")
    torch.testing.assert_close(loss, output.loss)
    assert perplexities[0] < perplexities[1], "the scrambled sentence should score worse"


if __name__ == "__main__":
    main()
