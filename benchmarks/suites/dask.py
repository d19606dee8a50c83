"""Score a memory-mapped array that is several times the Dask workers' memory."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import logitkit as lk
from benchmarks import inputs
from benchmarks.checks import TOLERANCE, Close
from benchmarks.harness import OURS, PLAIN, Meter, race, status_bytes
from benchmarks.shapes import VOCABULARY, Shape

WORKERS, WORKER_BYTES = 2, 400_000_000
METHOD = f"""Cross-entropy of each row of a float32 file, on {WORKERS} one-thread workers of
{WORKER_BYTES // 10**6} MB each, on loopback. The file was just written, so it is in the page cache.
Plain is logitkit on the map in one process. Our memory is the largest worker's peak."""


def add_arguments(parser):
    parser.add_argument("--rows", type=int, default=6144, help="the default makes a file of 3 GB")


def write_logits(path, shape):
    logits = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    for seed, slab in enumerate(np.array_split(logits, 48)):
        slab[:] = inputs.normal(slab.shape, seed=seed % 8)
    logits.flush()


def read_chunk(path, block_info):
    """Map the file anew for each chunk, so that its pages leave the worker with the chunk."""
    return np.load(path, mmap_mode="r")[
        tuple(slice(*s) for s in block_info[None]["array-location"])
    ]


def score(shape, chunks):
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_BYTES,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=folder,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        path = Path(folder, "logits.npy")
        write_logits(path, shape.dims)
        labels = inputs.labels(shape)
        chunks = da.core.normalize_chunks(chunks, shape.dims)
        lazy = da.map_blocks(read_chunk, path, chunks=chunks, meta=np.empty((0, 0), np.float32))
        loss = partial(lk.cross_entropy, targets=labels, reduction="none")
        builders = {
            OURS: lambda: lambda: loss(lazy).compute(),
            PLAIN: lambda: lambda: loss(np.load(path, mmap_mode="r")),
        }
        found = race(builders, Close(TOLERANCE["float32"]), Meter(), budget=2)
        if OURS in found.seconds:
            found.memory[OURS] = max(client.run(status_bytes, "VmHWM").values())
        return found


def jobs(arguments):
    shape = Shape((arguments.rows, VOCABULARY))
    splits = {"rows split": (32, VOCABULARY), "rows and classes split": (128, VOCABULARY // 4)}
    for name, chunks in splits.items():
        yield {"Case": name, "Shape": str(shape)}, partial(score, shape, chunks)
