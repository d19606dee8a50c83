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
from benchmarks import targets as t
from benchmarks.harness import OURS, close, race, status_bytes
from benchmarks.inputs import VOCABULARY, shrunk, title
from benchmarks.report import Case, Row, Table

WORKERS, WORKER_BYTES = 2, 400_000_000
ONE_PROCESS = "NumPy, no limit"


def write_logits(path, shape):
    logits = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    for seed, slab in enumerate(np.array_split(logits, 48)):
        slab[:] = inputs.normal(slab.shape, seed=seed)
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
        write_logits(path, shape)
        labels = inputs.labels(*shape)
        chunks = da.core.normalize_chunks(chunks, shape)
        lazy = da.map_blocks(read_chunk, path, chunks=chunks, meta=np.empty((0, 0), np.float32))
        loss = partial(lk.cross_entropy, targets=labels, reduction="none")
        calls = {
            OURS: lambda: loss(lazy).compute(),
            ONE_PROCESS: lambda: loss(np.load(path, mmap_mode="r")),
        }
        found = race(calls, close(inputs.TOLERANCE["float32"]), lazy.nbytes)
        if OURS in found.seconds:
            found.memory[OURS] = max(client.run(status_bytes, "VmHWM").values())
        return found


def tables(shrink):
    shape = shrunk((6144, VOCABULARY), shrink)
    splits = {"rows split": (32, shape[1]), "rows and classes split": (128, shape[1] // 4)}
    fits = t.Target("under the limit", lambda found, ours: found.memory[ours] < WORKER_BYTES)
    file_bytes = 4 * shape[0] * shape[1]
    yield Table(
        "Dask on a memory-mapped file",
        f"Cross-entropy of each row of a {t.megabytes(file_bytes)} float32 file, which is "
        f"{t.figure(file_bytes / WORKERS / WORKER_BYTES)}x the memory of {WORKERS} one-thread "
        f"workers limited to {t.megabytes(WORKER_BYTES)} each, on loopback. The file was just "
        "written, so it is in the page cache. The peer is logitkit on the map in one process.",
        t.speedups(ONE_PROCESS) | {"Largest worker's peak": t.memory_of()},
        [
            Case(title(name, shape), partial(score, shape, chunks), [Row([fits])])
            for name, chunks in splits.items()
        ],
    )
