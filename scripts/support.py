"""Write the table of supported versions in docs/backends.md:  python scripts/support.py"""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "backends.md"
START, END = "<!-- support: written by scripts/support.py -->", "<!-- support: end -->"
TITLES = {
    "python": "Python",
    "numpy": "NumPy",
    "array-api-compat": "array-api-compat",
    "torch": "PyTorch",
    "jax": "JAX",
    "dask": "Dask",
    "matplotlib": "matplotlib",
    "safetensors": "safetensors",
    "ml_dtypes": "ml_dtypes",
}


def read(path):
    return tomllib.loads((ROOT / path).read_text(encoding="utf-8"))


def floors():
    """The oldest version of each that pyproject.toml allows."""
    project = read("pyproject.toml")["project"]
    requirements = ["python" + project["requires-python"], *project["dependencies"]]
    for extra in project["optional-dependencies"].values():
        requirements += extra
    found = dict(re.findall(r"^([\w-]+).*>=([\d.]+)", "\n".join(requirements), re.MULTILINE))
    return {name: found[name] for name in TITLES}


def tested(name):
    """The versions of one of them that the tests run on, oldest first."""
    data = read("tests/versions.toml")
    rows = [data["default"], data["wheel"], data["extras"], *data["versions"].values()]
    versions = {row[name] for row in rows if name in row}
    return sorted(versions, key=lambda text: ([*map(int, re.findall(r"\d+", text))], text))


def table():
    lines = ["| | Needs | The tests run on |", "|---|---|---|"]
    for name, floor in floors().items():
        versions = [v.replace("t", " free-threaded") for v in tested(name)]
        lines.append(f"| {TITLES[name]} | {floor} or later | {', '.join(versions)} |")
    return "\n".join(lines)


def updated(text):
    before, rest = text.split(START)
    return f"{before}{START}\n\n{table()}\n\n{END}{rest.split(END)[1]}"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
