"""Trainer's runs with and without the patch. One step of SGD at a rate of 1 shows each gradient."""

import os
from unittest import mock

import pytest
import tiny
import torch
import transformers
from accelerate.state import AcceleratorState

from logitkit.transformers import patch

BATCH = tiny.batch([12, 5, 7, 11, 4, 9])
EXAMPLES = [{name: value[at] for name, value in BATCH.items()} for at in range(6)]
SETTINGS = {
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "max_grad_norm": 0,
    "disable_tqdm": True,
    "save_strategy": "no",
}


def train(trainer):
    """The run's loss and each parameter's change, and whether any step gave logits."""
    model, gave_logits = trainer.model, []
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    compute_loss = trainer.compute_loss

    def watched(*arguments, **options):
        loss, output = compute_loss(*arguments, **options | {"return_outputs": True})
        gave_logits.append(output.logits is not None)
        return loss

    trainer.compute_loss = watched
    loss = torch.tensor(trainer.train().training_loss)
    del trainer.compute_loss
    changes = {name: before[name] - value.detach() for name, value in model.named_parameters()}
    return {"loss": loss, **changes}, any(gave_logits)


def trainer_of(model, folder, **changes):
    arguments = transformers.TrainingArguments(folder, **SETTINGS | changes)
    return transformers.Trainer(model, arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in the environment and in its classes."""
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("qwen3_moe", {}),
        ("gemma2", {"bf16": True}),
        ("gpt2", {"activation_checkpointing": True}),
        (
            "granite",
            {
                "activation_checkpointing": True,
                "activation_checkpointing_kwargs": {"use_reentrant": True},
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_accumulation_over_uneven_batches(name, changes, tmp_path):
    expected, _ = train(trainer_of(tiny.model(name), tmp_path, **changes))
    found, gave_logits = train(trainer_of(patch(tiny.model(name)), tmp_path, **changes))
    assert not gave_logits
    tiny.assert_same(found, expected, tiny.BFLOAT16 if "bf16" in changes else tiny.FLOAT32)


def test_evaluation_saving_and_resuming(tmp_path):
    def run(prepare, folder):
        changes = {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
        trainer_of(prepare(tiny.model()), folder, **changes).train()
        trainer = trainer_of(prepare(tiny.model()), folder, **changes)
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
        trainer.compute_metrics = lambda found: {"largest": found.predictions.max()}
        metrics = trainer.evaluate()
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-2")
        return {key: torch.tensor(metrics[f"eval_{key}"]) for key in ("loss", "largest")} | dict(
            loaded.state_dict()
        )

    tiny.assert_same(run(patch, tmp_path / "patched"), run(lambda model: model, tmp_path / "plain"))
