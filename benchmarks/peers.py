"""More contenders for a cell. Each is a function from the cell to a call."""

import os
from dataclasses import replace

import numpy as np

from benchmarks.frameworks.base import as_tuple
from benchmarks.harness import FLOOR
from benchmarks.inputs import LABELS, LOGITS

ONNX_GRAPHS = {
    "softmax": "(float[n, k] out) { out = Softmax(x) }",
    "log_softmax": "(float[n, k] out) { out = LogSoftmax(x) }",
    "logsumexp": "(float[n] out) { out = ReduceLogSumExp<axes=[1], keepdims=0>(x) }",
    "cross_entropy": "(float out) { out = SoftmaxCrossEntropyLoss(x, y) }",
}


def compiled(cell):
    """The plain PyTorch code under `torch.compile`."""
    other = replace(cell, interface="compile")
    other.framework.begin_cell()
    return other.plain()


def onnx_runtime(cell):
    """It keeps its output's memory from call to call, and so pays for no page faults."""
    import onnx
    import onnxruntime

    header = '<ir_version: 8, opset_import: ["" : 17]> graph (float[n, k] x, int64[n] y) => '
    model = onnx.parser.parse_model(header + ONNX_GRAPHS[cell.case.name]).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {"x": LOGITS.make(cell.shape), "y": LABELS.make(cell.shape)}
    return lambda: session.run(None, feed)[0]


def floor(cell):
    """Read each input once and write each result once, on all cores, and do nothing else."""
    import torch

    arguments = (*cell.case.arguments, *cell.case.options.values())
    arrays = [cell.framework.value(argument, cell.shape, cell.dtype) for argument in arguments]
    results = as_tuple(cell.ours()())
    if cell.gradient:
        arrays.append(results[0])  # Its incoming gradient is as large.
    reads, writes = (
        sum(x.nbytes for x in group if isinstance(x, cell.framework.array_type)) // 4
        for group in (arrays, results)
    )
    source = torch.ones(max(reads, writes), device=cell.device)
    copied, summed = source[:writes], source[writes:]

    def call():
        if cell.device == "cpu":  # NumPy asks for huge pages, so its new memory is the cheaper.
            result = torch.from_numpy(np.empty(writes, np.float32))
        else:
            result = torch.empty_like(copied)
        return result.copy_(copied), summed.sum()

    return call


def peers_for(cell, names):
    """Those of the named peers that can do this cell's work."""
    if (cell.interface, cell.device) == ("jax", "cuda"):  # It would not wait for PyTorch's stream.
        return {}
    simple = len(cell.shape.dims) == 2 and cell.shape.axis == -1 and cell.dtype == "float32"
    forward_on_cpu = not cell.gradient and cell.device == "cpu"
    available = {
        "compiled": cell.interface not in ("compile", "vmap")
        and replace(cell, interface="compile").exists,
        "onnx": cell.case.name in ONNX_GRAPHS and simple and forward_on_cpu,
        FLOOR: not cell.case.is_head,
    }
    return {name: PEERS[name] for name in names if available[name]}


PEERS = {"compiled": compiled, "onnx": onnx_runtime, FLOOR: floor}
