"""The selection of cases keeps the promises that CONTRIBUTING.md makes for it."""

import itertools
from pathlib import Path

import pytest
from selection import Case, cover

pytestmark = pytest.mark.needs("numpy")  # once is enough


def grid(*sizes):
    return [Case(values) for values in itertools.product(*map(range, sizes))]


def seen(cases, factors):
    return {tuple(case.values[factor] for factor in factors) for case in cases}


@pytest.mark.pinned
@pytest.mark.parametrize("strength", [1, 2])
@pytest.mark.parametrize("sizes", [(2, 5), (4, 4, 4), (2, 13, 4, 3), (2,) * 6], ids=str)
@pytest.mark.parametrize("holes", [False, True])
def test_every_combination_that_exists_is_covered_and_no_case_is_spare(sizes, strength, holes):
    cases = [case for case in grid(*sizes) if not (holes and sum(case.values[:3]) % 3 == 0)]
    groups = list(itertools.combinations(range(len(sizes)), strength))

    def covers(chosen):
        return all(seen(chosen, group) == seen(cases, group) for group in groups)

    chosen = {cases[i] for i in cover(cases, strength)}
    assert covers(chosen)
    assert not any(covers(chosen - {case}) for case in chosen)


def test_the_cover_is_about_as_small_as_its_largest_factors():
    assert len(cover(grid(4, 13, 4, 3), 1)) == 13
    assert len(cover(grid(2, 13, 4, 3), 2)) <= 13 * 4 + 2


def test_a_test_with_fewer_factors_than_the_strength_runs_whole():
    assert cover(grid(), 2) == [0]
    assert cover(grid(3), 2) == [0, 1, 2]


def test_spare_cases_go_to_the_default_path():
    cases = [Case(case.values, portable=case.values[0] == 0) for case in grid(2, 9)]
    assert sum(cases[i].portable for i in cover(cases, 1)) == 1


SUITE = """
import pytest

@pytest.fixture(params="pq")
def shape(request):
    return request.param

@pytest.mark.parametrize(("x", "y"), [(1, 2), (3, 4), (5, 6)])
@pytest.mark.parametrize("z", ["a", "b", pytest.param("c", marks=pytest.mark.needs("grad"))])
def test_stacked(backend, shape, x, y, z): ...

@pytest.mark.pinned
@pytest.mark.parametrize("x", range(3))
@pytest.mark.parametrize("y", range(3))
def test_pinned(backend, x, y): ...

@pytest.mark.costly
@pytest.mark.parametrize("x", range(4))
def test_costly(backend, x): ...

@pytest.mark.parametrize("x", [pytest.param(0, marks=pytest.mark.skip), 1])
def test_skipping(backend, x): ...

def test_plain(): ...
"""
ANOTHER = """
import pytest

@pytest.mark.parametrize("x", range(7))
def test_another(backend, x): ...
"""


@pytest.fixture
def collect(pytester):
    """The parameters of each case that the suite's own conftest.py selects, by test."""
    pytester.makeconftest(Path(__file__).with_name("conftest.py").read_text(encoding="utf-8"))

    def run(source, *arguments):
        path, found = pytester.makepyfile(source), {}
        _, recorder = pytester.inline_genitems(path, "-p", "no:cacheprovider", *arguments)
        for item in recorder.getcall("pytest_collection_finish").session.items:
            given = item.callspec.params if hasattr(item, "callspec") else {}
            found.setdefault(item.originalname, []).append({k: str(v) for k, v in given.items()})
        return found

    return run


def test_pytest_runs_each_function_on_each_path_and_every_pinned_case(collect):
    found = collect(SUITE, "--cover=values")
    assert {name: len(cases) for name, cases in found.items()} == {
        "test_stacked": 3,
        "test_pinned": 18,
        "test_costly": 4,
        "test_skipping": 4,
        "test_plain": 1,
    }
    for name, values in {"backend": 2, "shape": 2, "x": 3, "z": 2}.items():
        assert len({case[name] for case in found["test_stacked"]}) == values


def test_a_costly_test_runs_every_value_unless_every_case_is_asked_for(collect):
    assert sorted(case["x"] for case in collect(SUITE)["test_costly"]) == list("0123")
    assert len(collect(SUITE, "--full")["test_costly"]) == 8


def test_pairs_are_the_default_and_one_parametrize_is_one_factor(collect):
    cases = collect(SUITE)["test_stacked"]
    sizes = {"backend": 2, "shape": 2, "x": 3, "z": 2}
    for a, b in itertools.combinations(sizes, 2):
        assert len({(case[a], case[b]) for case in cases}) == sizes[a] * sizes[b]
    assert len(cases) <= 7


@pytest.mark.parametrize("option", ["--full", "--cover=all"])
def test_every_case_that_applies_can_be_asked_for(collect, option):
    assert len(collect(SUITE, "--cover=values", option)["test_stacked"]) == 2 * 2 * 3 * 2


def test_a_new_test_changes_no_other(collect):
    before, after = collect(SUITE), collect(ANOTHER + SUITE)
    assert len(after.pop("test_another")) == 14
    assert after == before


def test_what_a_keyword_leaves_is_covered(collect):
    cases = collect(SUITE, "--cover=values", "-k", "portable")["test_stacked"]
    assert {(case["backend"], case["x"]) for case in cases} == {
        ("numpy-portable", x) for x in "135"
    }
