"""Inductor and TRL, which `nox -s transformers` runs and the default sessions do not."""

import datasets
import pytest
import tiny
import tokenizers
import torch
import transformers
import trl
from test_trainer import BATCH, SETTINGS, fresh_accelerate, train, trainer_of  # noqa: F401

from logitkit.transformers import patch


@pytest.mark.parametrize("bf16", [False, True])
def test_compiling_through_inductor_with_no_graph_break(bf16, tmp_path):
    torch.compiler.reset()
    changes = {"bf16": bf16, "activation_checkpointing": bf16}
    expected, _ = train(trainer_of(tiny.model("gemma2"), tmp_path, **changes))
    trainer = trainer_of(patch(tiny.model("gemma2")), tmp_path, torch_compile=True, **changes)
    trainer.accelerator.state.dynamo_plugin.fullgraph = True
    found, gave_logits = train(trainer)
    assert hasattr(trainer.model_wrapped, "_orig_mod")
    assert not gave_logits
    tiny.assert_same(found, expected, tiny.BFLOAT16 if bf16 else tiny.FLOAT32)


def test_trl_trains_a_patched_model_with_its_own_chunked_head(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    data = datasets.Dataset.from_dict({name: value.tolist() for name, value in BATCH.items()})

    def run(model):
        settings = trl.SFTConfig(tmp_path, bf16=False, **SETTINGS)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        return {"loss": torch.tensor(trainer.train().training_loss), **model.state_dict()}

    tiny.assert_same(run(patch(tiny.model())), run(tiny.model()))
