"""Print the calibration table of docs/validation.md, and exit with 1 if a limit is misplaced.

It needs transformers, scikit-learn and safetensors, and downloads the models.
"""

import argparse
import copy
import sys
from pathlib import Path

import porting
import torch
from models import MODELS
from safetensors.torch import load_file, save_file

from logitkit.validate import compare

PRECISIONS = ("float32", "float16", "bfloat16")
MEASURES = ("mean_tv", "max_tv", "rms_centred", "max_centred")


def logits_of(make, folder):
    """Give each variant's logits in each dtype. They take minutes, so the folder keeps them."""
    files = {
        name: folder / f"{make.__name__}-{name}.safetensors" for name in ("float64", *PRECISIONS)
    }
    if not all(map(Path.exists, files.values())):
        torch.manual_seed(0)
        model, inputs = make()
        for name, file in files.items():
            bugs = porting.BUGS if name in PRECISIONS else ()
            found = porting.variants(copy.deepcopy(model), inputs, getattr(torch, name), bugs)
            save_file({variant: logits.contiguous() for variant, logits in found}, file)
    return {name: load_file(file) for name, file in files.items()}


def share_of_limit(report):
    return max(getattr(report, name) / report.limits[name] for name in MEASURES)


def calibrate(exact, variants):
    """Give one cell of the table, the faults found, and the verdict on each large bug."""
    reference, port = variants.pop("PyTorch"), variants.pop("port")
    own = compare(exact, reference)
    correct = [own, compare(reference, port), compare(exact, port)]
    faults = [f"a correct port fails:\n{report}" for report in correct if not report.ok]
    caught = []
    for bug, logits in variants.items():
        report = compare(reference, logits)
        if max(getattr(report, name) / getattr(own, name) for name in MEASURES) >= 10:
            caught.append(not report.ok)
            faults += [f"the bug {bug!r} passes:\n{report}"] if report.ok else []
    limit = own.limits["rms_centred"] / own.rms_centred
    faults += [f"the limit is {limit:.1f} times the rounding"] if limit >= 10 else []
    return f"{max(map(share_of_limit, correct)):.0%}, {limit:.1f}x", faults, caught


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the logits are kept between runs")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    print(f"| Model | Logits | float64 | {' | '.join(PRECISIONS)} |\n{'|---' * 6}|")
    faults, caught = [], []
    for model, make in MODELS.items():
        logits = logits_of(make, folder)
        exact = logits["float64"]["PyTorch"]
        wide = compare(exact, logits["float64"]["port"])
        faults += [] if wide.ok else [f"{model} in float64: a correct port fails:\n{wide}"]
        cells = [model, f"{wide.rows:,} x {wide.classes:,}", f"{share_of_limit(wide):.0%}"]
        for precision in PRECISIONS:
            cell, found, verdicts = calibrate(exact, logits[precision])
            cells.append(cell)
            faults += [f"{model} in {precision}: {fault}" for fault in found]
            caught += verdicts
        print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"\n{sum(caught)} of {len(caught)} bugs of ten times the rounding fail.", *faults, sep="\n"
    )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
