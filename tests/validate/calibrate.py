"""Check `compare`'s limits on real models, and exit with 1 if one is misplaced.

    python tests/validate/calibrate.py FOLDER

It needs transformers, scikit-learn, safetensors and the program espeak-ng, downloads the models
of models.py, and takes about seven minutes on one core. FOLDER keeps the logits for later runs.

Each model runs in PyTorch in four dtypes. The *correct* runs have its layers ported to JAX, or
use eager attention in place of SDPA. The *bugs* are planted in the port (porting.py), or scale
its logits. A model's *own rounding* is the distance between its PyTorch run and its float64 one.

- With a baseline, either of those two runs is `a` and the other is the baseline. Every correct run
  must pass, and every bug that is four times the own rounding, by any measure, must fail. float64
  has no finer run, so its baseline is eager attention.
- Without one, no bug of ten times the own rounding may pass. A correct run may be refused, since
  the limits are a guess.

Without a baseline, with m the root mean square of the median row and s its standard deviation, the
error e that rounding may give a logit is, in epsilons of the precision:

    float64            min(20 m, 7 m + 80 s)
    float32            min(11 m, 3.5 m + 44 s)
    float16, bfloat16  min(3 m, 0.5 m + 12 s)

and at most s / 4. Then `rms_centred` may be e, `max_centred` 10 e, `mean_tv` e / 2 and `max_tv`
1.5 e. Those constants were fitted to the first ten models.

A cell of the table gives how close the correct runs come to their nearest limit: with a baseline,
then without.
"""

import argparse
import copy
import functools
import sys
from collections import defaultdict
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
    limits = {name: limit for name, limit in report.limits.items() if limit}
    return max(abs(getattr(report, name)) / limit for name, limit in limits.items())


def verdicts(exact, variants, precision):
    """Yield each check's kind, its subject, its report, and whether that is as it should be."""
    reference, entrywise = variants["PyTorch"], exact.shape[-1] == 1
    judge = functools.partial(compare, entrywise=entrywise)
    correct = {name: variants[name] for name in ("port", "eager attention") if name in variants}
    # wav2vec2's attention scores overflow float16, except in SDPA.
    correct = {name: logits for name, logits in correct.items() if logits.isfinite().all()}
    if precision == "float64":
        yield "guess", "port", (report := judge(exact, correct["port"])), report.ok
        if "eager attention" in correct:
            report = judge(exact, correct["port"], baseline=correct["eager attention"])
            yield "baseline", "port", report, report.ok
        return
    yield "guess", "PyTorch", (own := judge(exact, reference)), own.ok

    def distance(report):
        return max(getattr(report, m) / getattr(own, m) for m in MEASURES if m in report.limits)

    furthest = 0
    for name, logits in correct.items():
        for a, baseline in (exact, reference), (reference, exact):
            yield "guess", name, (report := judge(a, logits)), report.ok
            yield "baseline", name, (report := judge(a, logits, baseline=baseline)), report.ok
            furthest = max(furthest, distance(report))
    bugs = {name: variants[name] for name in porting.BUGS if name in variants}
    for name, logits in (bugs | {f"x {k}": k * reference for k in (1.05, 1.1)}).items():
        report = judge(reference, logits, baseline=exact)
        if (times := distance(report)) >= 4:
            # No limit can fail a bug and pass a correct run that is further away.
            kind = "4x bug" if times > furthest else "4x bug, nearer than a correct run"
            yield kind, name, report, report.differs
        if times >= 10:
            yield "10x bug", name, (report := judge(reference, logits)), not report.ok


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the logits are kept between runs")
    parser.add_argument("--model", action="append", choices=MODELS, help="only this; repeatable")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(f"| Model | Logits | float64 | {' | '.join(PRECISIONS)} |\n{'|---' * 6}|")
    right, misses = defaultdict(list), []
    for model in arguments.model or MODELS:
        logits, cells = logits_of(MODELS[model], arguments.folder), []
        for precision, variants in logits.items():
            shares = defaultdict(list)
            for kind, name, report, good in verdicts(
                logits["float64"]["PyTorch"], variants, precision
            ):
                right[kind].append(good)
                shares[kind].append(share := share_of_limit(report))
                verdict = str(report).partition(":")[0]
                if not good:
                    misses.append(f"{kind}: {model}, {precision}, {name}: {verdict} at {share:.0%}")
            nearest = [shares["baseline"], shares["guess"]]
            cells.append(", ".join(f"{max(each):.0%}" if each else "-" for each in nearest))
        size = f"{report.rows:,} x {report.classes:,}"
        print(f"| {' | '.join([model, size, *cells])} |", flush=True)
    for kind, found in right.items():
        print(f"{kind}: {sum(found)} of {len(found)} are judged rightly")
    print(*misses, sep="\n")
    return not all(right["baseline"] + right["4x bug"] + right["10x bug"])


if __name__ == "__main__":
    sys.exit(main())
