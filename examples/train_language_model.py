"""Fine-tuning, a GRPO step and a distillation step that never hold the logits.

Each is checked against the plain code's loss and gradients, on tiny random models.
Needs torch and transformers.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, CohereConfig, Gemma2Config, LlamaConfig, PhiConfig

from logitkit.transformers import head_of, patch, unpatch

VOCABULARY, PROMPT, LENGTH = 1000, 4, 12


def tiny(configuration, width=32, **options):
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    settings = configuration(initializer_range=0.3, **sizes, **heads, **tokens, **options)
    return AutoModelForCausalLM.from_config(settings)


def batch(lengths):
    """Right-padded sequences. Only what follows the prompt has a label."""
    ids, positions = torch.randint(VOCABULARY, (len(lengths), LENGTH)), torch.arange(LENGTH)
    present = positions < torch.tensor(lengths)[:, None]
    labels = ids.masked_fill(~present | (positions < PROMPT), -100)
    return {"input_ids": ids, "attention_mask": present.long()}, labels


def check(name, model, ours, plain):
    """Compare two functions that give a loss: `ours` with the patch, and `plain` without it."""

    def step(loss):
        model.zero_grad()
        loss.backward()
        return loss.detach(), [parameter.grad for parameter in model.parameters()]

    unpatch(model)
    expected = step(plain())
    patch(model)
    found = step(ours())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    print(f"{name}: loss {found[0]:.6f} with logitkit, {expected[0]:.6f} with the plain code")


def fine_tune(name, model):
    """The training code is the same with the patch as without it."""
    inputs, labels = batch([12, 7, 9])

    def loss():
        return model(**inputs, labels=labels).loss

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in (1, 2):
        check(f"{name}, step {number}", model, loss, loss)
        optimizer.step()


def grpo(policy, temperature=0.7):
    """A clipped policy gradient over one group of completions, with an entropy bonus."""
    inputs, labels = batch([12, 9, 6, 11])
    tokens, rewards = labels[:, 1:], torch.tensor([1.0, 0.0, 0.25, 0.5])
    advantages, labelled = ((rewards - rewards.mean()) / rewards.std())[:, None], tokens != -100

    def scores():
        head = head_of(policy, **inputs)[:, :-1]  # Each position predicts the next token.
        return head.log_prob(tokens, temperature=temperature, return_entropy=True)

    def plain_scores():
        log_p = (policy(**inputs).logits[:, :-1] / temperature).log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
        return log_p.gather(-1, tokens.clamp(min=0)[..., None])[..., 0], entropy

    with torch.no_grad():  # Stands for the policy that wrote the completions.
        old = scores()[0] + 0.2 * torch.randn(tokens.shape)

    def objective(log_prob, entropy):
        ratio = (log_prob - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return -(gain + 0.01 * entropy)[labelled].mean()

    check("GRPO", policy, lambda: objective(*scores()), lambda: objective(*plain_scores()))


def distil(teacher, student, temperature=2.0):
    """The two share a vocabulary, but neither a width nor a kind of head."""
    inputs, labels = batch([12, 7, 10])
    labelled = labels[:, 1:] != -100
    teacher.requires_grad_(False)

    def ours():
        p, q = (head_of(model, **inputs)[:, :-1][labelled] for model in (teacher, student))
        return temperature**2 * p.kl_divergence(q, temperature=temperature).mean()

    def plain():
        log_p, log_q = (
            (model(**inputs).logits[:, :-1][labelled] / temperature).log_softmax(-1)
            for model in (teacher, student)
        )
        return temperature**2 * F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")

    check("Distillation", student, ours, plain)


def main():
    torch.manual_seed(0)
    llama, gemma = patch(tiny(LlamaConfig)), patch(tiny(Gemma2Config, final_logit_softcapping=3.0))
    fine_tune("Llama", llama)
    fine_tune("Gemma 2, tied and capped", gemma)
    grpo(patch(tiny(CohereConfig, logit_scale=0.5)))
    distil(gemma, patch(tiny(PhiConfig, width=64)))


if __name__ == "__main__":
    main()
