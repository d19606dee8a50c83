"""The examples in the README, the manual and the docstrings run as written."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import logitkit as lk

ROOT = Path(__file__).parent.parent
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if ">>>" in p.read_text("utf-8")]
PARTS = [
    m for p in (lk.validate, lk.plot) for m in pkgutil.iter_modules(p.__path__, p.__name__ + ".")
]
MODULES = {getattr(lk, name).__module__ for name in lk.__all__} | {m.name for m in PARTS}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page(page):
    text = page.read_text("utf-8").replace("\n```\n", "\n\n")
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=FLAGS).run(examples).failed == 0


@pytest.mark.parametrize("name", sorted(MODULES | {"logitkit.plot"}))
def test_docstrings(name):
    module = importlib.import_module(name)
    assert doctest.testmod(module, extraglobs={"lk": lk, "np": np}, optionflags=FLAGS).failed == 0
