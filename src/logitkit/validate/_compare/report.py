"""The report that `compare` returns."""

from dataclasses import dataclass

from .._common.report import Report, table

_MEASURES = {
    "mean_tv": "mean total variation",
    "max_tv": "largest total variation",
    "mean_kl": "mean KL(a || b)",
    "max_kl": "largest KL(a || b)",
    "rms_centred": "RMS centred difference",
    "max_centred": "largest centred difference",
    "scale": "scale of b over a, less 1",
    "class_offset": "largest offset of a class",
    "flips": "rows with a top-1 flip",
    "nan_mismatches": "rows with a NaN mismatch",
    "mask_mismatches": "rows with a mask mismatch",
}


@dataclass(frozen=True)
class RowDifference:
    """How one row differs.

    Attributes:
        index: The row's place in the batch shape.
        tv: Total variation.
        centred: The largest centred difference.
        top_a: The top class in `a`.
        top_b: The top class in `b`.
        margin: How far `top_b` lies below `top_a` among `a`'s logits.
        mismatch: "NaN" or "mask" if only one side has it, else "".
    """

    index: tuple[int, ...]
    tv: float
    centred: float
    top_a: int
    top_b: int
    margin: float
    mismatch: str

    def _cells(self) -> list[str]:
        row = str(list(self.index))
        if self.mismatch == "NaN":
            return [row, "-", "-", "NaN mismatch"]
        remarks = ["mask mismatch"] if self.mismatch else []
        if self.top_a != self.top_b:
            remarks.append(f"top-1 {self.top_a} -> {self.top_b}, margin {self.margin:.2g}")
        return [row, f"{self.tv:.2g}", f"{self.centred:.2g}", "; ".join(remarks)]


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """How two arrays of logits differ. Distances leave out the rows that hold NaN.

    Attributes:
        rows: The number of rows that the mask keeps.
        classes: The length of a row.
        precision: The coarser of the dtypes that the logits were computed in.
        limits: The most that each judged measure may be, by attribute name.
        mean_tv: The mean over rows of the total variation, the probability mass that moved.
        max_tv: The largest total variation of a row.
        mean_kl: The mean over rows of KL(a || b).
        max_kl: The largest KL(a || b) of a row.
        rms_centred: The root mean square of `a - b` once each row's mean difference is removed.
        max_centred: The largest magnitude of that.
        scale: The `k` for which `b` is nearest to `(1 + k) a`.
        class_offset: The largest magnitude of a class's mean centred difference over the rows, or
            0 for fewer than eight rows.
        flips: The number of rows whose top class differs.
        nan_mismatches: The number of rows that hold NaN on one side only.
        mask_mismatches: The number of rows with an entry that is masked on one side only.
        nan_in_both: The number of rows that hold NaN on both sides.
        worst_rows: Up to five rows, mismatches first, then those furthest along to a limit.
        widest_flips: Up to five top-1 flips, the largest margin first.
        blank_in_both: The number of rows that say nothing on both sides: they are constant, hold
            `+inf`, or have fewer than two live entries. The means leave them out.
        masked_out: The number of rows that the mask leaves out.
        read_as_integers: Whether 16-bit integers were read as whole numbers.
        entrywise: Whether the logits were compared as they are, and so not centred.
        has_baseline: Whether the limits come from a baseline.
        unproven: Why the rows cannot show that the arrays agree, or "" if they can.
        hints: The options that may explain a difference.
    """

    rows: int
    classes: int
    precision: str
    limits: dict[str, float]
    mean_tv: float
    max_tv: float
    mean_kl: float
    max_kl: float
    rms_centred: float
    max_centred: float
    scale: float
    class_offset: float
    flips: int
    nan_mismatches: int
    mask_mismatches: int
    nan_in_both: int
    worst_rows: tuple[RowDifference, ...]
    widest_flips: tuple[RowDifference, ...]
    blank_in_both: int
    masked_out: int
    read_as_integers: bool
    entrywise: bool
    has_baseline: bool
    unproven: str
    hints: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the rows could be compared, and every measure is within its limit."""
        return not self.differs and not self.unproven

    @property
    def differs(self) -> bool:
        """Whether a measure is out of its limit."""
        return any(map(self._exceeds, self.limits))

    def _exceeds(self, measure: str) -> bool:
        return measure in self.limits and not abs(getattr(self, measure)) <= self.limits[measure]

    def _cells(self, measure: str) -> list[str]:
        value = getattr(self, measure)
        shown = f"{value:,}" if isinstance(value, int) else f"{value:.2g}"
        limit = f"{self.limits[measure]:,.10g}" if measure in self.limits else "-"
        remark = "FAIL" if self._exceeds(measure) else ""
        if measure == "flips" and self.flips:
            remark = f"largest margin {self.widest_flips[0].margin:.2g}"
        title = _MEASURES[measure].replace("centred ", "" if self.entrywise else "centred ")
        return [title, shown, limit, remark]

    def __str__(self) -> str:
        verdict = "AGREE" if self.ok else "DIFFER" if self.differs else "NOT COMPARED"
        parts = [
            f"{verdict}: {self.rows:,} x {self.classes:,} logits at {self.precision} precision"
            + (", against a baseline" if self.has_baseline else ""),
            table([["measure", "value", "limit", ""], *map(self._cells, _MEASURES)]),
        ]
        if self.worst_rows:
            header = [
                "worst rows",
                "total variation",
                "difference" if self.entrywise else "centred",
                "",
            ]
            parts.append(table([header, *(row._cells() for row in self.worst_rows)]))
        if self.masked_out:
            parts.append(f"The mask leaves out {self.masked_out:,} more of the rows.")
        if self.unproven and not self.differs:
            parts.append(f"Not compared: {self.unproven}.")
        elif self.blank_in_both:
            parts.append(
                f"Constant, infinite or masked on both sides: {self.blank_in_both:,} of the rows."
            )
        parts += self.hints
        if self.ok and self.precision in ("float16", "bfloat16"):
            parts.append(
                f"Rounding in {self.precision} can hide a subtle bug: only float32 can exclude one."
            )
        return "\n".join(parts)
