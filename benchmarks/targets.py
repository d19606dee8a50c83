"""Targets and table columns: each reads `(found, ours)`, the measurements and our row's name."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.harness import FLOOR


@dataclass(frozen=True)
class Target:
    text: str
    is_met: Callable


def faster(factor, *peers):
    """At least `factor` times as fast as the fastest of `peers`."""

    def is_met(found, ours):
        return min(found.seconds[peer] for peer in peers) >= factor * found.seconds[ours]

    return Target(f"{factor:g}x {peers[0] if len(peers) == 1 else 'fastest'}", is_met)


def within(factor, peer):
    """At most `factor` times the time of `peer`."""
    return Target(
        f"time ≤ {factor:g}x {peer}",
        lambda found, ours: found.seconds[ours] <= factor * found.seconds[peer],
    )


def scratch_bytes(found, name):
    """Peak memory beyond the inputs and the outputs."""
    return max(0, found.memory[name] - found.output_bytes)


def scratch_at_most(share):
    return Target(
        f"scratch ≤ {share:.0%}",
        lambda found, ours: scratch_bytes(found, ours) <= share * found.logits_bytes,
    )


def figure(value):
    """Three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def duration(seconds):
    for unit, size in [("s", 1), ("ms", 1e-3)]:
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1e6)} µs"


def megabytes(count):
    return f"{figure(round(count / 1e6, 1))} MB"


def time_of(name=None):
    return lambda found, ours: duration(found.seconds[name or ours])


def memory_of(name=None):
    return lambda found, ours: megabytes(found.memory[name or ours])


def time_over(name):
    return lambda found, ours: f"{figure(found.seconds[ours] / found.seconds[name])}x"


def speedup_over(name):
    return lambda found, ours: f"{figure(found.seconds[name] / found.seconds[ours])}x"


def speedups(*peers):
    """The columns that most tables start with: our time, then our speed-up over each peer."""
    return {"Time": time_of()} | {f"vs {peer}": speedup_over(peer) for peer in peers}


FLOOR_AND_MEMORY = {"Time / floor": time_over(FLOOR), "Peak memory": memory_of()}
TENTH = "a tenth"
SCALING = {"Time": time_of(), "Time / a tenth's": time_over(TENTH), "Peak memory": memory_of()}
