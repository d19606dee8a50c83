import json
import os
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import logitkit as lk
from logitkit import _cli
from logitkit._kernels import cpu
from logitkit.validate import _check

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
        (A.astype(ml_dtypes.bfloat16).view("i2").astype(">i2"), ["--precision", "bfloat16"]),
        (np.pad(A, [(0, 0), (0, 8)])[None], ["--classes", "40"]),
        (lk.softmax(A), ["--probabilities", "b"]),
        (A + A[::-1] / 1000, ["--baseline", "b.npy"]),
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


def test_entrywise_files(run):
    np.save("b.npy", A + 5)
    assert [run("compare", "a.npy", "b.npy", *flag)[0] for flag in ([], ["--entrywise"])] == [0, 1]


@pytest.mark.parametrize("limit", ["--max-kl=0.5", "--min-top1=0.5"])
def test_a_quantised_models_limits(run, limit):
    np.save("b.npy", np.round(A))
    np.save("c.npy", A[::-1])
    assert [run("compare", "a.npy", file, limit)[0] for file in ("b.npy", "c.npy")] == [0, 1]


def test_an_error_is_json_too(run, capsys):
    status, out, err = run("compare", "a.npy", "b.npy", "--json")
    assert (status, json.loads(out)) == (2, {"ok": False, "error": err[len("logitkit: ") : -1]})
    with pytest.raises(SystemExit, match="2"):
        run("compare", "a.npy", "--json")
    assert "required" in json.loads(capsys.readouterr().out)["error"]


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
        (lambda path: np.save(path, A.astype(ml_dtypes.float8_e4m3fn)), "FP8"),
        (lambda path: np.save(path, A.astype(ml_dtypes.float8_e5m2)), "FP8"),
    ],
)
def test_a_bad_file_gets_one_line(run, write, cause):
    write(Path("b.npy"))
    status, out, err = run("compare", "a.npy", "b.npy")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.fixture
def archives(run):
    mask = np.arange(30) < 20
    padded = np.where(mask[:, None], A, np.float32("nan"))
    np.savez_compressed("one.npz", A)
    np.savez("two.npz", **{"out:0": padded, "mask": mask})
    np.savez("none.npz")
    np.savez("objects.npz", logits={"a": 1})
    safetensors.numpy.save_file({"logits": A.astype(ml_dtypes.bfloat16)}, "one.safetensors")
    safetensors.numpy.save_file({"good": A, "bad": -A}, "two.safetensors")
    header = b'{"x":{"dtype":"F8_E4M3","shape":[2],"data_offsets":[0,2]}}'
    Path("fp8.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"00")
    for name in "npz", "safetensors":
        Path(f"cut.{name}").write_bytes(Path(f"two.{name}").read_bytes()[:-9])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("one.npz", 0, "at float32"),
        ("two.npz:out:0 --mask two.npz:mask", 0, "AGREE: 20 x 40"),
        ("one.safetensors", 0, "at bfloat16"),
        ("two.safetensors:good", 0, "AGREE"),
        ("two.safetensors:bad", 1, "DIFFER"),
        ("two.npz", 2, "two.npz:KEY, from 'out:0', 'mask'"),
        ("two.safetensors:x", 2, "no array 'x'; it holds 'bad', 'good'"),
        ("none.npz", 2, "holds no array"),
        ("objects.npz", 2, "never loaded"),
        ("cut.npz", 2, "cut.npz is truncated"),
        ("cut.safetensors", 2, "cut.safetensors cannot be read"),
        ("fp8.safetensors", 2, "holds FP8"),
        ("absent.safetensors", 2, "No such file"),
        ("b.pt", 2, "convert it with numpy.save"),
    ],
)
@pytest.mark.usefixtures("archives")
def test_archives(run, arguments, status, words):
    got, out, err = run("compare", "a.npy", *arguments.split())
    assert (got, err.count("\n")) == (status, status == 2)
    assert words in out + err


@pytest.mark.usefixtures("archives")
def test_nan_on_both_sides_could_not_be_compared(run):
    status, out, err = run("compare", "two.npz:out:0", "two.npz:out:0")
    assert (status, out[:12]) == (2, "NOT COMPARED")
    assert "NaN is in 10 of 30 rows" in err


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "logitkit[safetensors]" in run("compare", "a.npy", "b.safetensors")[2]


def test_version(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--version")
    assert capsys.readouterr().out == f"logitkit {lk.__version__}\n"


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def full_disk():
    if not Path("/dev/full").exists():
        pytest.skip("this system has no /dev/full")
    return open("/dev/full", "w")


@pytest.mark.parametrize("sink", [closed_pipe, full_disk])
def test_output_that_cannot_be_written_is_not_a_difference(run, sink):
    command = [sys.executable, "-m", "logitkit", "compare", "a.npy", "a.npy"]
    with sink() as output:
        assert subprocess.run(command, stdout=output, stderr=output).returncode == 2


def test_long_work_shows_progress_on_stderr(run, monkeypatch):
    monkeypatch.setattr(_cli.Progress, "DELAY_SECONDS", 0)
    _, out, err = run("compare", "a.npy", "a.npy", "--json")
    assert json.loads(out)["ok"]
    assert err.endswith("100% done\n")


@pytest.fixture
def one_dtype(monkeypatch):
    monkeypatch.setattr(_check, "FORMATS", ["float32"])


@pytest.mark.usefixtures("one_dtype")
@pytest.mark.parametrize(("platform", "cure"), [("linux", "C++ compiler"), ("win32", "WSL")])
def test_check_says_when_there_are_no_kernels(run, monkeypatch, platform, cure):
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform=platform))
    with lk.portable():
        status, out, _ = run("check", "--backend", "numpy")
    assert status == 0
    assert "without its C++ kernels" in out
    assert [word for word in ("C++ compiler", "WSL") if word in out] == [cure]


@pytest.mark.usefixtures("one_dtype")
def test_check_does_not_run_a_library_that_is_too_old(run, monkeypatch):
    def code_path(x):
        if not isinstance(x, np.ndarray):
            raise ImportError("logitkit needs torch 2.7 or newer")
        return lk.code_path(x)

    monkeypatch.setattr(_check, "code_path", code_path)
    with lk.portable():
        status, out, _ = run("check", "--backend", "torch:cpu", "--backend", "numpy")
    assert (status, out[:4]) == (0, "PASS")
    assert "not run: torch:cpu (logitkit needs torch 2.7 or newer)" in out
    status, _, err = run("check", "--backend", "torch:cpu")
    assert (status, "needs torch 2.7" in err) == (2, True)


@pytest.mark.usefixtures("one_dtype")
def test_check_audits_the_default_path_and_the_definitions(run):
    status, out, _ = run("check", "--backend", "numpy", "--backend", "torch:cuda:99", "--json")
    report = json.loads(out)
    paths = {
        path["path"]: path["in_use"] for path in report["paths"] if "float32" in path["dtypes"]
    }
    assert (status, paths) == (0, {"definitions": False, lk.code_path(A): True})
    assert report["cpu_kernels"] == lk.code_path(A).startswith("cpu-")
    assert report["not_run"] == {"torch:cuda:99": "no such device"}


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda p: p * 1.01, "smallest failing input"), (lambda p: p / p.sum(-1)[:, None], "no live")],
)
@pytest.mark.usefixtures("one_dtype")
def test_check_fails_on_a_broken_install(run, monkeypatch, damage, words):
    monkeypatch.setattr(_check, "softmax", lambda x: damage(lk.softmax(x)))
    with lk.portable():
        status, out, _ = run("check", "--backend", "numpy")
    assert (status, out[:4]) == (1, "FAIL")
    assert words in out


@pytest.mark.parametrize("path", ["triton", "cpu-avx2"])
@pytest.mark.parametrize("full", [[], ["--full"]])
def test_check_on_a_gpu_leaves_most_compiling_to_full(run, monkeypatch, path, full):
    asked = set()

    def audit(fn, op, backend, dtypes, gradients, sweep):
        asked.add((lk.code_path(A) != "definitions", *dtypes, gradients, sweep))
        return lk.validate.AuditReport(op, backend, True, {"float32": 0}, ())

    monkeypatch.setattr(_check, "audit", audit)
    monkeypatch.setattr(_check, "code_path", lambda x: re.sub("cpu-.*", path, lk.code_path(x)))
    assert run("check", "--backend", "torch:cpu", *full)[0] == 0
    if full or path != "triton":
        assert {(True, "bfloat16", True, "full"), (False, "float64", True, "none")} <= asked
    else:
        halves = {(True, dtype, False, "none") for dtype in ("float16", "bfloat16")}
        assert asked == {
            (True, "float32", True, "large"),
            (False, "float32", False, "none"),
            *halves,
        }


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
