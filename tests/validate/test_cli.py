import json
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import logitkit as lk
from logitkit import _cli

A = (3 * np.random.default_rng(0).normal(size=(30, 40))).astype(np.float32)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in a folder that holds a.npy; give its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    np.save("a.npy", A)
    return lambda *arguments: (_cli.main(arguments), *capsys.readouterr())


@pytest.mark.parametrize(
    ("b", "options"),
    [
        (np.asfortranarray(A), []),
        (A.astype(">f4"), []),
        (A.astype(np.float16), []),
        (A.astype(ml_dtypes.bfloat16), ["--precision", "bfloat16"]),
        (np.asfortranarray(A.astype(ml_dtypes.bfloat16)), ["--precision", "bfloat16"]),
        (A + np.arange(40, dtype=np.float32), ["--axis", "0"]),
        (A * 1.01, ["--mean-tv", "0.1", "--max-tv", "0.1", "--max-centred", "1"]),
    ],
)
def test_files_that_agree(run, b, options):
    np.save("b.npy", b)
    status, out, _ = run("compare", "a.npy", "b.npy", *options)
    assert (status, out[:5]) == (0, "AGREE")


def test_files_that_differ_with_json(run):
    b = A.copy()
    b[17, 3] = -np.inf
    np.save("b.npy", b)
    status, out, _ = run("compare", "a.npy", "b.npy", "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (status, report["ok"], report["max_kl"]) == (1, False, "inf")
    assert report["worst_rows"][0]["index"] == [17]


def cut_at(length):
    return lambda path: path.write_bytes(Path("a.npy").read_bytes()[:length])


def write_npz(path):
    with path.open("wb") as file:
        np.savez(file, logits=A)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "b.npy: No such file"),
        (Path.mkdir, "b.npy: "),
        (cut_at(0), "b.npy is empty"),
        (cut_at(40), "truncated"),
        (cut_at(-1), "b.npy is truncated"),
        (write_npz, "b.npy is not a .npy file"),
        (lambda path: path.write_bytes(pickle.dumps(A)), "b.npy is not a .npy file"),
        (lambda path: np.save(path, {"logits": A}), "b.npy holds pickled"),
        (lambda path: np.save(path, A.T), "a is (30, 40) and b is (40, 30)"),
        (lambda path: np.save(path, A[:0]), "b is (0, 40)"),
        (lambda path: np.save(path, A.astype(str)), "real numbers"),
        (lambda path: np.save(path, np.zeros(A.shape, "u1,u1")), "real numbers"),
        (lambda path: np.save(path, A.astype(ml_dtypes.bfloat16)), "precision to bfloat16"),
    ],
)
def test_a_bad_file_gets_one_line(run, write, cause):
    write(Path("b.npy"))
    status, out, err = run("compare", "a.npy", "b.npy")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_long_work_shows_progress_on_stderr(run, monkeypatch):
    monkeypatch.setattr(_cli._Progress, "DELAY_SECONDS", 0)
    _, out, err = run("compare", "a.npy", "a.npy", "--json")
    assert json.loads(out)["ok"]
    assert err.endswith("100% done\n")


def test_check_audits_the_default_path_and_the_definitions(run):
    status, out, _ = run("check", "--backend", "numpy", "--backend", "torch:cuda:99", "--json")
    report = json.loads(out)
    paths = {
        path["path"]: path["in_use"] for path in report["paths"] if "float32" in path["dtypes"]
    }
    assert (status, paths) == (0, {"definitions": False, lk.code_path(A): True})
    assert report["not_run"] == {"torch:cuda:99": "no such device"}


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda p: p * 1.01, "smallest failing input"), (lambda p: p / p.sum(-1)[:, None], "no live")],
)
def test_check_fails_on_a_broken_install(run, monkeypatch, damage, words):
    softmax = lk.softmax
    monkeypatch.setattr(lk, "softmax", lambda x: damage(softmax(x)))
    status, out, _ = run("check", "--backend", "numpy")
    assert (status, out[:4]) == (1, "FAIL")
    assert words in out


def test_check_with_nothing_to_run(run):
    assert run("check", "--backend", "torch:cuda:99")[0] == 2


def test_the_module_runs_and_imports_no_framework(run):
    np.save("b.npy", -A)
    command = [sys.executable, "-X", "importtime", "-m", "logitkit", "compare", "a.npy", "b.npy"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout[:6]) == (1, "DIFFER")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "jax", "matplotlib"}


def test_the_port_example(capsys):
    script = Path(__file__).parents[2] / "examples/port_check.py"
    runpy.run_path(str(script), run_name="__main__")
    out = capsys.readouterr().out
    assert out.index("AGREE") < out.index("DIFFER")
