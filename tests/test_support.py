"""What the manual and the package promise is what the tests run on."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.needs("numpy")  # once is enough

support = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scripts/support.py")))


def test_the_manuals_table_is_current():
    text = support.PAGE.read_text(encoding="utf-8")
    assert text == support.updated(text), "run python scripts/support.py"


def test_the_oldest_versions_allowed_are_the_oldest_tested():
    assert support.floors() == {name: support.tested(name)[0] for name in support.TITLES}


def test_the_classifiers_name_the_pythons_tested():
    classifiers = support.read("pyproject.toml")["project"]["classifiers"]
    named = {line.rpartition(" ")[2] for line in classifiers if ":: Python :: 3." in line}
    assert named == {version.removesuffix("t") for version in support.tested("python")}
