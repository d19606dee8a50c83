"""Why a comparison proves nothing, and which option may explain one that fails."""

import numpy as np

from .._common.host import FORMATS, INTEGERS_16, dtype_name
from .._common.tiles import blocks, read, slices, stretches
from .pair import Pair
from .rounding import MOST_OF_SPREAD
from .tally import Tally

_MOST_TV_ON_A_GUESS = 0.1
_BASELINE = (
    "a baseline (--baseline): the logits of a run that is known to be right, such as a's model at"
    " another precision"
)


def why_unproven(tally: Tally, baseline: Tally | None, guessed: bool) -> str:
    """Why the rows cannot show that the arrays agree, or "". `guessed`: max_tv is the default."""
    counts, max_tv = tally.counts, tally.measures()["max_tv"]
    advice = f"of {counts['rows']:,} rows on both sides; leave padding out with a mask"
    if counts["nan_in_both"]:
        return f"NaN is in {counts['nan_in_both']:,} {advice}"
    if 2 * counts["blank_in_both"] > counts["rows"]:
        return f"constant, infinite or masked logits fill {counts['blank_in_both']:,} {advice}"
    if baseline:
        noise, spread = baseline.measures()["rms_centred"], baseline.unmasked[0].spread.value
        if noise > MOST_OF_SPREAD * spread:
            return (
                f"the baseline is {noise:.2g} from a, whose logits spread by only {spread:.2g},"
                " so its limits would pass unrelated logits"
            )
    elif guessed and max_tv > _MOST_TV_ON_A_GUESS:
        return (
            f"a row moved {max_tv:.0%} of its mass; to tell a bug from rounding, pass {_BASELINE}"
        )
    return ""


def hints(tally: Tally, baseline: Tally | None, guessed: bool) -> list[str]:
    """The options that may apply to arrays that differ."""
    pair, found = tally.pair, []
    if holds_16_bit_integers(pair):
        found.append("If the 16-bit integers are bfloat16's bits, set that as the precision.")
    elif guessed and (upcast := _upcast(pair)):
        side, precision = upcast
        found.append(
            f"The values of {side} fit {precision}. If they were computed in it, pass"
            f" precision={precision!r} (--precision {precision})."
        )
    if pair.axis == len(pair.batch) >= 2 and not pair.entrywise:
        found.append(
            "The classes were read from the last axis. If they are not, set axis (--axis)."
        )
    if baseline and not baseline.peaks.any():
        found.append("The baseline equals a, so it allows no rounding at all.")
    elif guessed:
        found.append(f"The limits guess at the rounding. To measure it, pass {_BASELINE}.")
    return found


def holds_16_bit_integers(pair: Pair) -> bool:
    return not pair.bits and any(dtype_name(x.dtype) in INTEGERS_16 for x in pair.arrays)


def _upcast(pair: Pair) -> tuple[str, str] | None:
    """A side whose first tile fits a coarser dtype than was assumed, and that dtype."""
    block = next(b for b in blocks(pair.batch, pair.classes) if pair.mask[slices(b)].any())
    for name, x in zip(pair.names, pair.arrays, strict=True):
        tile = read(x, pair.axis, block, stretches(pair.classes)[0], pair.bits)
        tile = tile[np.ravel(pair.mask[slices(block)])]
        fractions = np.frexp(tile[np.isfinite(tile)])[0]
        for precision in "bfloat16", "float16", "float32":
            eps = FORMATS[precision].eps
            # Round numbers, which have few distinct fractions, fit anything.
            fits = not (fractions % (eps / 2)).any() and (fractions % (4 * eps)).any()
            if fits and eps > FORMATS[pair.precision].eps:
                return name, precision
    return None
