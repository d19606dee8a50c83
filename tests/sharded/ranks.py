"""What each of the two gloo processes runs."""

import datetime
import os
import pickle
import warnings

import calls
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.utils._python_dispatch import TorchDispatchMode

import logitkit as lk

SHAPE = (7, 13)  # Neither axis divides evenly.
MESHES = {"batch": {0: 2}, "classes": {1: 2}, "both": {0: 1, 1: 2}}


class Collectives(TorchDispatchMode):
    """Lists each collective with the number of values that this rank puts in."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # Comes back as the plain operations that it turns into.
        name = operator._opname
        alone = name == "all_gather_into_tensor" and arguments[1] == 1  # a group of one rank
        if "c10d" in operator.namespace and not (alone or name.startswith(("wait", "_wrap"))):
            self.seen.append((name, arguments[0].numel()))
        return operator(*arguments, **(options or {}))


def placed(layout):
    mesh = init_device_mesh("cpu", tuple(MESHES[layout].values()))

    def place(array):
        sizes = [SHAPE[axis] for axis in MESHES[layout]]
        shape = array.shape
        placements = [Shard(shape.index(n)) if n in shape else Replicate() for n in sizes]
        return distribute_tensor(torch.from_numpy(array), mesh, placements)

    return {name: place(array) for name, array in calls.inputs(*SHAPE).items()}


def whole(tensor):
    return tensor.detach().full_tensor().numpy()


def reduced(call, arrays):
    leaves = {key: arrays[key].detach().requires_grad_() for key in call.wrt}
    with Collectives() as forward:
        value = call.function(lk, arrays | leaves)
    upstream = torch.from_numpy(calls.upstream(tuple(value.shape)))
    upstream = distribute_tensor(upstream, value.device_mesh, value.placements)
    with Collectives() as backward:
        gradients = torch.autograd.grad(value, list(leaves.values()), upstream)
    like = {2: arrays["x"], 1: arrays["labels"]}.get(value.ndim, value)
    return {
        "value": whole(value),
        "gradients": list(map(whole, gradients)),
        "keeps_placements": value.placements == like.placements
        and gradients[0].placements == arrays["x"].placements,
        "forward": forward.seen,
        "backward": backward.seen,
    }


def linear(arrays, layout):
    """Each function of a head whose weight is split as the classes are."""
    mesh, found = arrays["x"].device_mesh, {}

    def placed_along(array, axis):
        placements = [Shard(0) if own == axis else Replicate() for own in MESHES[layout]]
        return distribute_tensor(torch.from_numpy(array), mesh, placements).requires_grad_()

    for name, function in calls.LINEAR.items():
        leaves = placed_along(calls.HIDDEN[:7], 0), placed_along(calls.WEIGHT[:13], 1)
        with Collectives() as travelled:
            value = function(lk, *leaves, arrays["targets"])
            gradients = torch.autograd.grad(value, leaves)
        found[name] = [whole(value), *map(whole, gradients)], travelled.seen
    return found


def under_fsdp(rank):
    """Follow each piece of advice in the error for a sharded weight beside this rank's tokens."""
    from torch.distributed.fsdp import fully_shard

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.from_numpy(calls.WEIGHT.copy()))

        def forward(self, hidden, labels):
            return lk.linear_cross_entropy(hidden, self.weight, labels)

    tokens = slice(3 * rank, 3 * rank + 3)
    hidden, labels = torch.from_numpy(calls.HIDDEN[tokens]), torch.arange(6)[tokens]
    found = {"gradients": []}
    for shape in ((2,), (2, 1)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        head = fully_shard(Head(), mesh=mesh)
        try:
            lk.linear_cross_entropy(hidden, head.weight, labels)
        except TypeError as error:
            found["message"] = str(error)
        weight = head.weight.full_tensor(grad_placements=[Partial("avg")] * mesh.ndim)
        loss = lk.linear_cross_entropy(hidden, weight, labels)
        found["gradients"].append(whole(torch.autograd.grad(loss, head.weight)[0]))
    head = fully_shard(Head(), mesh=init_device_mesh("cpu", (2,)))
    head(hidden, labels).backward()
    found["gradients"].append(whole(head.weight.grad))
    return found


def results(layout, rank):
    arrays = placed(layout)
    found = {name: reduced(call, arrays) for name, call in calls.REDUCING.items()}
    found |= {name: whole(call(arrays)) for name, call in calls.GATHERING.items()}
    torch.manual_seed(rank)
    found["fresh"] = whole(lk.sample(arrays["other"], num_samples=20))
    for name, seed in {
        "numpy": np.random.default_rng(rank),
        "torch": torch.Generator().manual_seed(rank),
    }.items():
        found[name] = whole(lk.sample(arrays["other"], num_samples=20, seed=seed))
    found["linear"] = linear(arrays, layout)
    found["bad_label"] = whole(lk.log_prob(arrays["x"], arrays["labels"] + 1))
    found["path"] = lk.code_path(arrays["x"])
    return found


def main(rank, folder):
    warnings.simplefilter("error")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", (folder / "store").as_uri(), patience, 2, rank)
    try:
        found = {layout: results(layout, rank) for layout in MESHES}
        found["fsdp"] = under_fsdp(rank) if torch.__version__ >= "2.8" else None
    finally:
        dist.destroy_process_group()
    (folder / str(rank)).write_bytes(pickle.dumps(found))
    os._exit(0)  # gloo's threads sometimes abort a process while its interpreter shuts down
