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


@pytest.mark.parametrize(("bf16", "checkpointing"), [(False, False), (True, False), (True, True)])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it after a graph break.
def test_compiling_through_inductor(bf16, checkpointing, tmp_path):
    torch.compiler.reset()
    changes = {"bf16": bf16, "activation_checkpointing": checkpointing}
    expected, _ = train(trainer_of(tiny.model("gemma2"), tmp_path, **changes))
    trainer = trainer_of(patch(tiny.model("gemma2")), tmp_path, torch_compile=True, **changes)
    # A checkpointed layer breaks the graph by itself, in the `kernels` package.
    trainer.accelerator.state.dynamo_plugin.fullgraph = not checkpointing
    found, gave_logits = train(trainer)
    assert hasattr(trainer.model_wrapped, "_orig_mod")
    assert not gave_logits
    tiny.assert_same(found, expected, tiny.BFLOAT16 if bf16 else tiny.FLOAT32)


def test_trl_trains_a_patched_model_with_its_own_chunked_head(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    table = datasets.table.InMemoryTable.from_pydict({k: v.tolist() for k, v in BATCH.items()})
    data = datasets.Dataset(
        table, fingerprint="tiny"
    )  # datasets 5.2 cannot hash pyarrow 27's types

    def run(model):
        settings = trl.SFTConfig(tmp_path, bf16=False, **SETTINGS)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        return {"loss": torch.tensor(trainer.train().training_loss), **model.state_dict()}

    tiny.assert_same(run(patch(tiny.model())), run(tiny.model()))
