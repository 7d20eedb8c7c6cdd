"""Comparing one tensor with another."""

import math
import numbers
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from .._native import ffi, lib
from .distributions import Agreement, agreement
from .operands import Operand, place, take, type_name
from .report import Report
from .rows import RowFinder, Rows
from .scan import Totals, add_up, chunks, correlation, cosine, in_range, judge, ratio
from .tolerance import Tolerance, coarser, find_tolerance, noise


@dataclass(frozen=True)
class Criteria:
    """What a pair is held to. The fields are `compare`'s options."""

    rtol: float | None = None
    atol: float | None = None
    min_correlation: float | None = None
    equal_nan: bool = False
    exact: bool = False
    logits: bool = False
    probabilities: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        check_number("rtol", self.rtol, 0, 1e100)
        check_number("atol", self.atol, 0, math.inf)
        check_number("min_correlation", self.min_correlation, -1, 1)
        if self.logits and self.probabilities:
            raise ValueError("a tensor holds logits or probabilities, not both")


def check_number(name: str, value: object, low: float, high: float) -> None:
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if value is not None and not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")


@dataclass
class Side:
    type: str = ""
    shape: tuple[int, ...] = ()
    sum: float = math.nan
    mean: float = math.nan
    rms: float = math.nan
    nans: int = 0
    infinities: int = 0
    at_max: float = math.nan  # its value where the difference is greatest
    worst_row_sum: float = math.nan


@dataclass(repr=False)
class PairReport(Report):
    """Places where either side is a NaN or an infinity are counted, and left out of the other measures."""

    expected: Side = field(default_factory=Side)
    actual: Side = field(default_factory=Side)
    comparable: bool = True
    faults: list[str] = field(default_factory=list)  # why it failed, or could not be compared
    tolerance: str = ""
    precision: float = 0.0  # the default tolerance for these types, whether or not it was used
    identical: bool = False
    max_abs_diff: float = math.nan
    max_at: tuple[int, ...] = ()
    mean_abs_diff: float = math.nan
    relative_l2: float = math.nan
    cosine: float = math.nan
    correlation: float = math.nan
    worst_row: tuple[int, ...] = ()  # the one with the greatest mean difference
    failing_rows: Rows = field(default_factory=Rows)  # past tolerance, garbage apart
    garbage_rows: Rows = field(default_factory=Rows)
    agreement: Agreement | None = None

    @property
    def ok(self) -> bool:
        return not self.faults

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def lines(self) -> list[str]:
        if not self.comparable:
            return [f"Could not be compared: {self.faults[0]}"]
        passed = "bit-identical" if self.identical else f"within tolerance ({self.tolerance})"
        verdict = f"OK: {passed}" if self.ok else f"FAILED: {self.faults[0]}"
        return [verdict, *(f"  {line}" for line in self.faults[1:] + self.details())]

    def details(self) -> list[str]:
        a, b = self.expected, self.actual
        lines = [
            f"{label} {side.type} {side.shape}, sum {side.sum:.8g}, mean {side.mean:.6g}, "
            f"{side.nans:,} NaN, {side.infinities:,} infinite"
            for label, side in (("expected:", a), ("actual:  ", b))
        ]
        if self.max_abs_diff > 0:
            lines.append(
                f"difference: mean {self.mean_abs_diff:.3g}, max {self.max_abs_diff:.3g} at "
                f"{list(self.max_at)}, where expected is {a.at_max:.8g} and actual {b.at_max:.8g}"
            )
            if self.worst_row:
                sums = f"sums to {a.worst_row_sum:.8g} in expected and {b.worst_row_sum:.8g} in actual"
                lines.append(f"worst row: {list(self.worst_row)}, which {sums}")
            lines.append(
                f"relative L2 error {self.relative_l2:.3g}, cosine {self.cosine:.6f}, "
                f"correlation {self.correlation:.6f}"
            )
        return lines + ([str(self.agreement)] if self.agreement else [])


def compare_pair(a: Operand, b: Operand, criteria: Criteria) -> PairReport:
    report = PairReport(Side(type_name(a), a.shape), Side(type_name(b), b.shape))
    if a.shape != b.shape:
        cure = "transposing" if a.shape == b.shape[::-1] else "reshaping"
        hint = f"; one may need {cure}" if a.size == b.size else ""
        report.comparable, report.faults = False, [f"expected has shape {a.shape} and actual {b.shape}{hint}"]
        return report
    coarse = coarser(a, b)
    tolerance = find_tolerance(coarse, criteria.rtol, criteria.atol)
    if criteria.exact:
        tolerance = Tolerance("exact")
    elif criteria.min_correlation is not None and criteria.rtol is None and criteria.atol is None:
        tolerance = Tolerance(f"min_correlation={criteria.min_correlation}", math.inf)
    report.tolerance, report.precision = tolerance.text, coarse.share

    totals = _judge_rows(a, b, tolerance, criteria, report)
    _measure(a, b, totals, report)
    share = tolerance.of_mean or tolerance.of_row
    if report.failing_rows.count and totals.max_failing <= noise(a, share):
        report.failing_rows = Rows()
    report.identical = report.expected.type == report.actual.type and not totals.bytes_differ
    report.faults = _row_faults(report, criteria) or _other_faults(report, criteria, tolerance)
    if criteria.min_correlation is not None and report.correlation < criteria.min_correlation:
        report.faults.append(f"the correlation is {report.correlation:.6f}, under {criteria.min_correlation}")
    if criteria.logits or criteria.probabilities:
        report.agreement = agreement(a, b, criteria.logits)
    return report


def _judge_rows(
    a: Operand, b: Operand, tolerance: Tolerance, criteria: Criteria, report: PairReport
) -> Totals:
    limits = ffi.new("pq_tolerance *", (*tolerance[1:5], bool(criteria.equal_nan or criteria.exact)))
    totals, columns = Totals(), a.shape[-1] if a.shape else 1
    failing, garbage = RowFinder(a.shape), RowFinder(a.shape)
    worst_error, worst_row, carried = 0.0, 0, 0.0
    for x, y in chunks(a, b):
        first, into_row = divmod(totals.size, columns)
        errors, verdicts = judge(x, y, limits, totals, criteria.threads)
        errors[0] = carried = float(errors[0]) + (carried if into_row else 0.0)
        row = int(errors.argmax())
        if errors[row] > worst_error:
            worst_error, worst_row = errors[row], first + row
        if totals.max_failing:
            failing.add(first + np.flatnonzero(verdicts == lib.PQ_PAST_TOLERANCE))
            garbage.add(first + np.flatnonzero(verdicts == lib.PQ_GARBAGE))
    totals.bytes_differ = totals.bytes_differ or _differ_past_float64(a, b)
    report.failing_rows, report.garbage_rows = failing.result(), garbage.result()
    if a.size:
        report.worst_row = place(worst_row, a.shape[:-1])
        worst = take(a, report.worst_row), take(b, report.worst_row)
        sums = (add_up(*worst) if a.size > columns else totals).sums
        report.expected.worst_row_sum, report.actual.worst_row_sum = sums[lib.PQ_SUM_A], sums[lib.PQ_SUM_B]
    return totals


def _differ_past_float64(a: Operand, b: Operand) -> bool:
    """C sees 64-bit integers as float64, which holds only 53 of their bits."""
    wide = all(isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.itemsize == 8 for x in (a, b))
    return wide and not all(np.array_equal(x, y) for x, y in chunks(a, b))


def _measure(a: Operand, b: Operand, totals: Totals, report: PairReport) -> None:
    sides, differences = in_range(a, b, totals)
    for index, side in enumerate((report.expected, report.actual)):
        side.sum = sides.totals.sums[lib.PQ_SUM_A + index] / sides.scales[index]
        side.mean = sides.mean(lib.PQ_SUM_A + index, index)
        side.rms = sides.root_mean(lib.PQ_SUM_AA + index, index)
        side.nans, side.infinities = totals.nans[index], totals.infinities[index]
        side.at_max = totals.max_values[index]
    report.max_abs_diff, report.max_at = totals.max_diff, place(totals.max_at, a.shape) if a.size else ()
    report.mean_abs_diff = differences.mean(lib.PQ_SUM_D)
    report.relative_l2 = ratio(differences.root_mean(lib.PQ_SUM_DD), report.expected.rms)
    report.cosine, report.correlation = cosine(sides), correlation(a, b, sides)


def _row_faults(report: PairReport, criteria: Criteria) -> list[str]:
    a, b, faults = report.expected, report.actual, []
    total = math.prod(a.shape[:-1])

    def which(rows: Rows) -> str:
        if rows.count == total:
            return f" in all {total:,} rows" if total > 1 else ""
        return f" in {rows.count:,} of {total:,} rows: {rows.where}"

    if report.garbage_rows.count:
        largest = max(abs(a.at_max), abs(b.at_max))
        kinds = {"NaN": a.nans + b.nans, "infinity": a.infinities + b.infinities}
        kinds[f"values as large as {largest:.3g}"] = report.max_abs_diff > 1e3
        faults.append(f"garbage ({', '.join(filter(kinds.get, kinds))}){which(report.garbage_rows)}")
        if not report.failing_rows.count and report.garbage_rows.count < total:
            faults.append(f"the other rows are within tolerance ({report.tolerance})")
        if a.nans and a.nans == b.nans and not (criteria.equal_nan or criteria.exact):
            faults.append("both sides hold NaN; equal_nan lets them pass where they agree")
    if report.failing_rows.count:
        what = "not bit-identical" if criteria.exact else f"past tolerance ({report.tolerance})"
        faults.append(what + which(report.failing_rows))
        factor = math.copysign(ratio(b.rms, a.rms), report.cosine)
        unexplained = math.sqrt(1 - report.cosine**2)  # the share of actual that no factor accounts for
        if abs(factor - 1) > 0.01 and unexplained < min(0.45, abs(1 - ratio(1, factor)) / 3):
            faults.append(f"actual is about {factor:.3g} times expected")
    return faults


def _other_faults(report: PairReport, criteria: Criteria, tolerance: Tolerance) -> list[str]:
    """What can be wrong though every row passes."""
    a, b, limit = report.expected, report.actual, tolerance.of_tensor
    if limit is not None and a.rms and report.relative_l2 > limit + tolerance.atol / a.rms:
        return [f"past tolerance as a whole: the relative L2 error is over {limit:g}"]
    if report.identical:
        return []
    if "int64" in a.type and a.type == b.type and not (tolerance.atol or tolerance.rtol):
        return ["integers too large for float64 differ in their last digits"]
    if criteria.exact:
        cause = "stored differently, as 0 and -0 are" if a.type == b.type else f"{a.type} became {b.type}"
        return [f"not bit-identical: the values are equal, but {cause}"]
    return []
