"""DDP and FSDP2 on two gloo processes, against one unpatched model that takes both batches."""

import datetime
import os
import warnings

import pytest
import tiny
import torch
import torch.distributed as dist
from test_peft import ADAPTERS, wrap
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from logitkit.transformers import head_of, patch

BATCHES = [tiny.batch([12, 6]), tiny.batch([5, 9, 11], seed=1)]


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(*names, **options):
    """Each layer is a unit, and so are the named modules together. Every unit frees its weights."""

    def shard(model):
        settings = {"mesh": init_device_mesh("cpu", (2,)), "reshard_after_forward": True, **options}
        inner = model.get_base_model() if hasattr(model, "peft_config") else model
        for layer in inner.model.layers:
            fully_shard(layer, **settings)
        if names:
            fully_shard([inner.get_submodule(name) for name in names], **settings)
        return fully_shard(model, **settings)

    return shard


def tied():
    return tiny.model("gemma2")


def untied():
    return tiny.model("phi")


def adapted():
    return wrap(tiny.model(), **ADAPTERS["lora on the head"] | {"lora_dropout": 0})


def unfused():
    return tiny.model("dory")


SETUPS = {
    "ddp, tied": (tied, ddp),
    "ddp, lora": (adapted, ddp),
    "root, tied": (tied, fsdp()),
    "root, untied": (untied, fsdp()),
    "root, lora": (adapted, fsdp()),
    "own, tied": (tied, fsdp("model.embed_tokens", "lm_head")),
    "own, untied": (untied, fsdp("lm_head")),
    "own with the norm, untied": (untied, fsdp("model.final_layernorm", "lm_head")),
    "own, lora": (adapted, fsdp("lm_head")),
    "own, bfloat16": (untied, fsdp("lm_head", mp_policy=MixedPrecisionPolicy(torch.bfloat16))),
    "own, unfused": (unfused, fsdp("lm_head")),
}
LOSSES = {
    "labels": lambda model, batch: model(**batch).loss,
    "head_of": lambda model, batch: head_of(model, **batch)[:, :-1].cross_entropy(
        batch["labels"][:, 1:]
    ),
}
CASES = [(setup, loss) for setup in SETUPS for loss in LOSSES]
CASES.remove(("own, unfused", "head_of"))


def two_steps(setup, loss, rank):
    """This rank's loss and the whole gradients, in a step that starts from another's state."""
    make, distribute = SETUPS[setup]
    model = patch(make())
    wrapped = distribute(model)
    for _ in range(2):
        model.zero_grad()
        value = LOSSES[loss](wrapped, BATCHES[rank])
        value.backward()
    found = tiny.gradients(model)
    found = {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in found.items()}
    return {"loss": value.detach(), **found}


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=60), 2, rank
    )
    found = {}
    for case in CASES:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found[case] = two_steps(*case, rank), [str(warning.message) for warning in caught]
    dist.destroy_process_group()
    torch.save(found, folder / str(rank))
    os._exit(0)  # gloo's threads sometimes abort a process while its interpreter shuts down


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.set_forkserver_preload(["peft"])  # The ranks share one slow import.
    torch.multiprocessing.start_processes(main, (folder,), 2, start_method="forkserver")
    return [torch.load(folder / str(rank)) for rank in range(2)]


@pytest.mark.parametrize(("setup", "loss"), CASES)
def test_each_rank_gets_its_loss_and_the_mean_gradient(ranks, setup, loss):
    model = SETUPS[setup][0]()
    losses = [model(**batch).loss for batch in BATCHES]
    (sum(losses) / 2).backward()
    for rank, own in zip(ranks, losses, strict=True):
        found, warned = rank[setup, loss]
        assert len(warned) == ("unfused" in setup), warned
        tolerance = tiny.BFLOAT16 if "bfloat16" in setup else tiny.FLOAT32
        tiny.assert_same(found, {"loss": own.detach(), **tiny.gradients(model)}, tolerance)
