"""Which cases of a test function run: a fixed covering array, built for each function alone."""

import collections
import itertools
from typing import NamedTuple

# How many factors must meet in every combination of their values.
STRENGTHS = {"values": 1, "pairs": 2}


class Case(NamedTuple):
    """One value for each factor. A factor is one `parametrize`, or one fixture's `params`."""

    values: tuple
    portable: bool = False


def combinations(case, strength):
    factors = list(enumerate(case.values))
    return set(itertools.combinations(factors, min(strength, len(factors))))


def cover(cases, strength):
    """The positions of a few cases that hold every combination that any of the cases holds."""
    holds = [combinations(case, strength) for case in cases]
    holders = collections.Counter(itertools.chain.from_iterable(holds))
    missing, chosen, used = set(holders), [], collections.Counter()

    def merit(i):
        new = holds[i] & missing
        # What few cases hold goes first, while it can still share a case with the rest. Ties go
        # to the path that users run, and then to the values used least.
        scarcity = -sum(holders[combination] for combination in new)
        wear = sum(used[factor] for factor in enumerate(cases[i].values))
        return len(new), scarcity, not cases[i].portable, -wear

    while missing:
        best = max(range(len(cases)), key=merit)
        chosen.append(best)
        missing -= holds[best]
        used.update(enumerate(cases[best].values))

    # Later picks can make an early one needless.
    times = collections.Counter(itertools.chain.from_iterable(holds[i] for i in chosen))
    for i in list(chosen):
        if all(times[combination] > 1 for combination in holds[i]):
            times.subtract(holds[i])
            chosen.remove(i)
    return sorted(chosen)


def case_of(item):
    if not hasattr(item, "callspec"):
        return Case(())
    # Only this private list has one entry for each `parametrize`; test_selection.py guards it.
    values = tuple(item.callspec._idlist)
    return Case(values, getattr(item.callspec.params.get("backend"), "path", None) == "portable")


def stands_alone(item):
    """A pinned case always runs. So does one that may skip or fail, as it can replace no other."""
    own = {mark.name for mark in item.callspec.marks} if hasattr(item, "callspec") else set()
    return bool(item.get_closest_marker("pinned") or own & {"skip", "skipif", "xfail"})


def select(items, strength):
    """The set of pytest items that run."""
    kept, by_function = set(), collections.defaultdict(list)
    for item in items:
        if stands_alone(item):
            kept.add(item)
        else:
            by_function[item.nodeid.partition("[")[0]].append(item)
    for group in by_function.values():
        own = STRENGTHS["values"] if group[0].get_closest_marker("costly") else strength
        kept.update(group[i] for i in cover([case_of(item) for item in group], own))
    return kept
