"""Run contenders side by side: check their answers, then measure their memory and time."""

import ctypes
import gc
import math
import re
import statistics
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

OURS = "logitkit"
FLOOR = "floor"


@dataclass
class Measurements:
    """Seconds a call, and peak bytes beyond the inputs, for each contender that ran."""

    logits_bytes: int = 0
    output_bytes: int = 0
    seconds: dict = field(default_factory=dict)
    memory: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)


def status_bytes(name):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{name}:\s+(\d+) kB", status)[1])


class Device:
    """How to wait for work and watch memory. This one is the CPU."""

    rounds = 5
    burst_seconds = 0.02
    slow_seconds = 0.1  # A longer call is timed alone, three times, or twice if it takes seconds.

    def finish(self, result):
        """Return once `result` is computed."""

    def settle(self):
        """Wait until the last contender's thread pool stops spinning on our cores."""
        for _ in range(100):
            before = time.process_time()
            time.sleep(0.01)  # Other threads' time is only counted at each kernel tick.
            if time.process_time() - before < 0.001:
                return

    def watch_memory(self, call):
        """Return a function that gives the peak bytes used by the next `call()`."""
        ctypes.CDLL(None).malloc_trim(0)  # Reused heap pages would not count.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the resident high-water mark.
        before = status_bytes("VmRSS")
        return lambda: max(0, status_bytes("VmHWM") - before)


CPU = Device()


def close(tolerance):
    """A check that two answers differ by at most `tolerance` of the largest value."""

    def agree(ours, theirs):
        return all(
            a.shape == b.shape and np.max(np.abs(a - b)) <= tolerance * np.max(np.abs(b))
            for a, b in zip(ours, theirs, strict=True)
        )

    return agree


def race(calls, agree, logits_bytes=0, device=CPU):
    """Measure `calls`, a dict of names and functions that return an array or a tuple of them.

    `agree(ours, theirs)` compares the first contender's answer with each other's; None skips that.
    A contender that raises is reported and left out.
    """
    gc.collect()
    found = Measurements(logits_bytes)
    ours = next(iter(calls))
    answers, samples = {}, {}
    for name, call in calls.items():
        try:
            if name != FLOOR and agree:
                answers[name], output_bytes = _answer(call)
                found.output_bytes = found.output_bytes or output_bytes
            else:
                device.finish(call())
            device.settle()
            peak = device.watch_memory(call)
            seconds = _time(call, 1, device)
            found.memory[name] = peak()
            samples[name] = [seconds] if seconds > device.slow_seconds else []
        except Exception as error:
            found.problems.append(f"{name} {describe(error)}")
    if ours in answers:
        found.problems += [
            f"{name} and {ours} disagree"
            for name in answers
            if name != ours and not agree(answers[ours], answers[name])
        ]
    slow = {name for name in samples if samples[name]}
    for _ in range(device.rounds):
        for name, times in samples.items():
            if name not in slow:
                times.append(_burst(calls[name], device))
            elif len(times) < (3 if times[0] < 2 else 2):
                device.settle()
                times.append(_time(calls[name], 1, device))
    found.seconds = {name: statistics.median(times) for name, times in samples.items()}
    return found


def describe(error):
    """Send the traceback to stderr and return one line for the report."""
    traceback.print_exception(error, limit=-4)
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _answer(call):
    """Evenly spaced rows of each output as NumPy arrays, and the outputs' full size."""
    result = call()
    outputs = result if isinstance(result, tuple) else (result,)
    excerpts = []
    for output in outputs:
        if output.ndim > 1:
            gaps = max(2, 2**16 // math.prod(output.shape[1:]))
            output = output[:: max(1, (len(output) - 1) // gaps)]
        excerpts.append(np.array(output.tolist(), dtype=np.float64))
    return excerpts, sum(output.nbytes for output in outputs)


def _time(call, count, device):
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    device.finish(call())
    return (time.perf_counter() - start) / count


def _burst(call, device):
    device.settle()
    warm_up = [_time(call, 1, device)]
    deadline = time.perf_counter() + device.burst_seconds / 4 - warm_up[0]
    while time.perf_counter() < deadline:
        warm_up.append(_time(call, 1, device))
    return _time(call, math.ceil(device.burst_seconds / min(warm_up)), device)
