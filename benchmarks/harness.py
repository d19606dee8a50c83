"""Run contenders side by side: check their answers, then measure their time and memory."""

import ctypes
import math
import os
import re
import statistics
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

OURS, PLAIN, FLOOR = "logitkit", "plain", "floor"
ROUNDS = 5
SLOW = 0.02  # Seconds. A call this long needs no second warm-up.


@dataclass
class Measurements:
    """Seconds a call, and peak bytes beyond the inputs, for each contender that ran."""

    seconds: dict = field(default_factory=dict)
    memory: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)

    def fail(self, name, error):
        where = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
        self.problems.append(f"{name} failed: {text} ({Path(where.filename).name}:{where.lineno})")


def status_bytes(name):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{name}:\s+(\d+) kB", status)[1])


class Meter:
    """How to wait for work and watch memory. This one is for the CPU."""

    shares_cores = True

    def finish(self, result):
        """Return once `result` is computed."""

    def known_memory(self, call):
        """The peak bytes of `call()`, where they are known without running it."""

    def watch_memory(self, call):
        """Return a function that gives the peak bytes used by the next `call()`."""
        ctypes.CDLL(None).malloc_trim(0)  # Reused heap pages would not count.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the resident high-water mark.
        before = status_bytes("VmRSS")
        return lambda: max(0, status_bytes("VmHWM") - before)

    def settle(self):
        """Wait until the last contender's thread pool stops spinning on our cores."""
        for _ in range(100 * self.shares_cores):
            before = time.process_time()
            time.sleep(0.01)  # Other threads' time is only counted at each kernel tick.
            if time.process_time() - before < 0.001:
                return

    def time(self, call, count=1):
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        self.finish(call())
        return (time.perf_counter() - start) / count

    def once(self, call):
        """The result, the seconds and the peak bytes of one call."""
        peak, start = self.watch_memory(call), time.perf_counter()
        result = call()
        self.finish(result)
        return result, time.perf_counter() - start, self.known_memory(call) or peak()


def answered(builders, check, meter, found):
    """Build and run each contender once, and compare its answer with ours.

    `builders` maps names to functions that return a call. A contender that raises is left out,
    and without ours nothing is worth running.
    """
    calls, answers = {}, {}
    for name, build in builders.items():
        try:
            call = build()
            result = call()
            meter.finish(result)
            if name != FLOOR:
                answers[name] = check.digest(result)
            calls[name] = call
            del result
        except Exception as error:
            found.fail(name, error)
            if name == OURS:
                return {}
    found.problems += check.disagreements(answers)
    return calls


def race(builders, check, meter, budget):
    """Time the contenders in interleaved rounds, for about `budget` seconds in all."""
    found = Measurements()
    calls = answered(builders, check, meter, found)
    try:
        samples = _rounds(calls, meter, budget)
        found.seconds = {name: statistics.median(times) for name, times in samples.items()}
        # Last, because it hands the heap back, and the next call would pay for fresh pages.
        for name in (OURS, PLAIN):
            if name in calls:
                found.memory[name] = meter.known_memory(calls[name]) or meter.once(calls[name])[2]
    except Exception as error:
        found.fail("a repeated call", error)
    return found


def _rounds(calls, meter, budget):
    samples = {name: [] for name in calls}
    share = budget / max(1, len(calls))
    for _ in range(ROUNDS):
        for name, times in samples.items():
            # A slow contender stops early: after three rounds, or one if it is very slow.
            if times and sum(times) > (1 if len(times) >= 3 else 5) * share:
                continue
            if not times or times[0] > 2e-5:  # Shorter calls are in cells that use no threads.
                meter.settle()
            if not times:
                _grow_the_heap(calls[name], meter)
            times.append(_burst(calls[name], meter, share / ROUNDS))
    return samples


def _grow_the_heap(call, meter):
    """Freed memory is reused only after several calls, and whoever ran first would pay for that."""
    deadline = time.perf_counter() + (3 if "MALLOC_MMAP_MAX_" in os.environ else 0.25)
    for _ in range(8):
        if time.perf_counter() + meter.time(call) > deadline:
            return


def _burst(call, meter, seconds):
    """The time of a call in a run of about `seconds`, whose first quarter only warms up."""
    deadline = time.perf_counter() + seconds / 4
    fastest = meter.time(call)
    if fastest > SLOW:
        return fastest
    while time.perf_counter() < deadline:
        fastest = min(fastest, meter.time(call))
    return meter.time(call, math.ceil(0.75 * seconds / fastest))
