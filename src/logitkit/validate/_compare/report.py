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
    flips: int
    nan_mismatches: int
    mask_mismatches: int
    nan_in_both: int
    worst_rows: tuple[RowDifference, ...]
    widest_flips: tuple[RowDifference, ...]
    blank_in_both: int
    masked_out: int
    read_as_integers: bool

    @property
    def ok(self) -> bool:
        """Whether the rows could be compared, and every measure is within its limit."""
        return not self.differs and not self.unproven

    @property
    def differs(self) -> bool:
        """Whether a measure is out of its limit."""
        return any(map(self._exceeds, self.limits))

    @property
    def unproven(self) -> str:
        """Why the rows cannot show that the arrays agree, or "" if they can."""
        advice = f"of {self.rows:,} rows on both sides; leave padding out with a mask"
        if self.nan_in_both:
            return f"NaN is in {self.nan_in_both:,} {advice}"
        if 2 * self.blank_in_both > self.rows:
            return f"constant, infinite or masked logits fill {self.blank_in_both:,} {advice}"
        return ""

    def _exceeds(self, measure: str) -> bool:
        return measure in self.limits and not getattr(self, measure) <= self.limits[measure]

    def _cells(self, measure: str) -> list[str]:
        value = getattr(self, measure)
        shown = f"{value:,}" if isinstance(value, int) else f"{value:.2g}"
        limit = f"{self.limits[measure]:g}" if measure in self.limits else "-"
        remark = "FAIL" if self._exceeds(measure) else ""
        if measure == "flips" and self.flips:
            remark = f"largest margin {self.widest_flips[0].margin:.2g}"
        return [_MEASURES[measure], shown, limit, remark]

    def __str__(self) -> str:
        verdict = "AGREE" if self.ok else "DIFFER" if self.differs else "NOT COMPARED"
        parts = [
            f"{verdict}: {self.rows:,} x {self.classes:,} logits at {self.precision} precision",
            table([["measure", "value", "limit", ""], *map(self._cells, _MEASURES)]),
        ]
        if self.worst_rows:
            header = ["worst rows", "total variation", "centred", ""]
            parts.append(table([header, *(row._cells() for row in self.worst_rows)]))
        if self.masked_out:
            parts.append(f"The mask leaves out {self.masked_out:,} more of the rows.")
        if self.unproven:
            parts.append(f"Not compared: {self.unproven}.")
        elif self.blank_in_both:
            parts.append(
                f"Constant, infinite or masked on both sides: {self.blank_in_both:,} of the rows."
            )
        if self.differs and self.read_as_integers:
            parts.append("If the 16-bit integers are bfloat16's bits, set that as the precision.")
        if self.ok and self.precision in ("float16", "bfloat16"):
            parts.append(
                f"Rounding in {self.precision} can hide a subtle bug: only float32 can exclude one."
            )
        return "\n".join(parts)
