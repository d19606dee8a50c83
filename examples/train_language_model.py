"""Fine-tuning, a GRPO step and a distillation step that never hold the logits.

Each is checked against the plain code's loss and gradients, on tiny random models.
Needs torch and transformers.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, Gemma2Config, LlamaConfig

import logitkit as lk

VOCABULARY, PROMPT, LENGTH = 1000, 4, 12


def tiny(configuration, width=32, **options):
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    settings = configuration(
        vocab_size=VOCABULARY, initializer_range=0.3, **sizes, **heads, **options
    )
    return AutoModelForCausalLM.from_config(settings)


def batch(lengths):
    """Right-padded sequences. Only what follows the prompt has a label."""
    ids, positions = torch.randint(VOCABULARY, (len(lengths), LENGTH)), torch.arange(LENGTH)
    present = positions < torch.tensor(lengths)[:, None]
    labels = ids.masked_fill(~present | (positions < PROMPT), -100)
    return {"input_ids": ids, "attention_mask": present.long()}, labels


def head_of(model, inputs):
    """The hidden states that predict each next token, and the weight that gives their logits."""
    return model.base_model(**inputs).last_hidden_state[:, :-1], model.lm_head.weight


def check(name, model, ours, plain):
    """Each is a function that yields the losses of one optimiser step."""

    def step(losses):
        model.zero_grad()
        total = 0
        for loss in losses():
            loss.backward()
            total += loss.detach()
        return total, [parameter.grad for parameter in model.parameters()]

    found, expected = step(ours), step(plain)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    print(f"{name}: loss {found[0]:.6f} with logitkit, {expected[0]:.6f} with the plain code")


def fine_tune(name, model):
    """The batches of a step are uneven, so each is summed and divided by the step's count."""
    batches = [batch([12, 7]), batch([5, 9, 6])]
    count = sum((labels != -100).sum() for _, labels in batches)
    softcap = getattr(model.config, "final_logit_softcapping", None)

    def ours():
        for inputs, labels in batches:
            hidden, weight = head_of(model, inputs)
            options = {"softcap": softcap, "reduction": "sum"}
            yield lk.linear_cross_entropy(hidden, weight, labels[:, 1:], **options) / count

    def plain():
        for inputs, labels in batches:
            yield model(**inputs, labels=labels, num_items_in_batch=count).loss

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in (1, 2):
        check(f"{name}, step {number}", model, ours, plain)
        optimizer.step()


def grpo(policy, temperature=0.7):
    """A clipped policy gradient over one group of completions, with an entropy bonus."""
    inputs, labels = batch([12, 9, 6, 11])
    tokens, rewards = labels[:, 1:], torch.tensor([1.0, 0.0, 0.25, 0.5])
    advantages, counts = ((rewards - rewards.mean()) / rewards.std())[:, None], tokens != -100

    def scores():
        options = {"temperature": temperature, "return_entropy": True}
        return lk.linear_log_prob(*head_of(policy, inputs), tokens, **options)

    def plain_scores():
        log_p = (policy(**inputs).logits[:, :-1] / temperature).log_softmax(-1)
        return log_p.gather(-1, tokens.clamp(min=0)[..., None])[..., 0], -(log_p.exp() * log_p).sum(
            -1
        )

    with torch.no_grad():  # Stands for the policy that wrote the completions.
        old = scores()[0] + 0.2 * torch.randn(tokens.shape)

    def objective(log_prob, entropy):
        ratio = (log_prob - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        yield -(gain + 0.01 * entropy)[counts].mean()

    check("GRPO", policy, lambda: objective(*scores()), lambda: objective(*plain_scores()))


def distil(teacher, student, temperature=2.0):
    """The two share a vocabulary, but not a width."""
    inputs, labels = batch([12, 7, 10])
    counts = labels[:, 1:] != -100
    teacher.requires_grad_(False)

    def ours():
        heads = *head_of(teacher, inputs), *head_of(student, inputs)
        kl = lk.linear_kl_divergence(*heads, temperature=temperature, token_mask=counts)
        yield temperature**2 * kl.sum() / counts.sum()

    def plain():
        log_p, log_q = (
            (model(**inputs).logits[:, :-1][counts] / temperature).log_softmax(-1)
            for model in (teacher, student)
        )
        yield temperature**2 * F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")

    check("Distillation", student, ours, plain)


def main():
    torch.manual_seed(0)
    fine_tune("Llama", tiny(LlamaConfig))
    fine_tune("Gemma 2, tied and capped", tiny(Gemma2Config, final_logit_softcapping=3.0))
    grpo(tiny(LlamaConfig))
    distil(tiny(LlamaConfig, width=64), tiny(LlamaConfig))


if __name__ == "__main__":
    main()
