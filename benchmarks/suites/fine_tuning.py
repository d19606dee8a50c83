"""A whole training step of a Transformers model, patched and as it comes."""

import itertools
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks import options
from benchmarks.checks import TOLERANCE, Close
from benchmarks.frameworks import load
from benchmarks.harness import OURS, PLAIN, race
from logitkit.transformers import patch, unpatch

METHOD = """A step is the forward pass, the backward pass and AdamW, on sequences of 512 random
tokens whose first half is prompt. bfloat16 is autocast over float32 weights. Memory is the peak
beyond the weights and the optimiser's state."""
MODELS = ["distilbert/distilgpt2"]
LENGTH = 512


def add_arguments(parser):
    parser.add_argument("--model", nargs="+", default=MODELS, help="names on the Hub, or folders")
    options.add_filter(parser, "--dtype", TOLERANCE)
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options.add_budget(parser, 60)


def measure(name, dtype, arguments):
    device = arguments.device
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()
    if arguments.checkpointing:
        model.activation_checkpointing_enable()
    # At a rate of 0, every step sees the same weights and must give the same answer.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (arguments.sequences, LENGTH), device=device)
    labels = ids.masked_fill(torch.arange(LENGTH, device=device) < LENGTH // 2, -100)

    def step():
        torch.manual_seed(0)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        gradient = model.get_output_embeddings().weight.grad.norm(dim=0)
        optimizer.zero_grad()
        return loss.detach(), gradient

    def step_after(prepare):
        prepare(model)
        return step()

    builders = {
        OURS: lambda: partial(step_after, patch),
        PLAIN: lambda: partial(step_after, unpatch),
    }
    return race(builders, Close(TOLERANCE[dtype]), load("torch", device), arguments.budget)


def jobs(arguments):
    shape = f"{arguments.sequences}x{LENGTH}" + ", checkpointed" * arguments.checkpointing
    for name, dtype in itertools.product(arguments.model, arguments.dtype):
        labels = {"Case": name.rpartition("/")[2], "Shape": shape, "Dtype": dtype}
        yield labels, partial(measure, name, dtype, arguments)
