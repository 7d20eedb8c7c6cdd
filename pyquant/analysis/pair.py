"""Comparing one tensor with another."""

import math
import numbers
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from .._native import ffi, lib
from ..core.arrays import Array
from ..core.registry import FORMATS
from ..core.tensor import QTensor
from .distributions import Agreement, agreement
from .honest import Quantization, typical_error, underflow
from .marks import Mark, overview
from .operands import Operand, Tensor, as_float64, type_name, unravel, view
from .report import Verdict
from .rows import RowFinder, Rows
from .scan import Totals, add_up, chunk_pairs, correlation, cosine, in_range, judge, ratio
from .suspects import Suspects
from .tolerance import Tolerance, as_numpy, cancellation_noise, default_share, for_floats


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
    is_calibrated: bool = False  # from the metadata of either side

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
class PairReport(Verdict):
    """Places where either side is a NaN or an infinity are counted, and left out of the other measures."""

    expected: Side = field(default_factory=Side)
    actual: Side = field(default_factory=Side)
    comparable: bool = True
    faults: list[str] = field(default_factory=list)  # why it failed, or could not be compared
    marks: list[str] = field(default_factory=list)  # the kinds of fault that a block format showed
    tolerance: str = ""
    precision: float = 0.0  # the relative L2 error that these types explain
    error_ratio: float | None = None  # a block format's error, over that of honest quantizing
    correlated_error: bool = False  # far over the honest error, but in the way that GPTQ's is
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
        if self.correlated_error:
            lines.append(
                f"the error is {self.error_ratio:.3g} times that of plain rounding, and is correlated "
                "across columns, as GPTQ and calibration leave it"
            )
        return lines + ([str(self.agreement)] if self.agreement else [])


def compare_pair(a: Operand, b: Operand, criteria: Criteria) -> PairReport:
    report = PairReport(Side(type_name(a), a.shape), Side(type_name(b), b.shape))
    if a.shape != b.shape:
        cure = "transposing" if a.shape == b.shape[::-1] else "reshaping"
        hint = f"; one may need {cure}" if a.size == b.size else ""
        report.comparable, report.faults = False, [f"expected has shape {a.shape} and actual {b.shape}{hint}"]
        return report
    quantization = _as_quantization(a, b)
    tolerance = _find_tolerance((report.expected.type, report.actual.type), quantization, criteria)
    report.tolerance = tolerance.text
    with np.errstate(all="ignore"):  # NaNs and zeros are expected in the statistics of a broken tensor
        is_default = criteria.rtol is criteria.atol is criteria.min_correlation is None and not criteria.exact
        if quantization and is_default and a.size:
            totals, marks = _judge_quantization(a, b, quantization, tolerance, criteria, report)
        else:
            totals, marks = _judge_rows(a, b, tolerance, criteria, report), []
    _measure(a, b, totals, report)
    may_be_noise = report.failing_rows.count and not quantization
    if may_be_noise and totals.max_failing <= cancellation_noise(a, tolerance.of_mean):
        report.failing_rows = Rows()
    report.identical = report.expected.type == report.actual.type and not totals.bytes_differ
    report.marks = [mark.kind for mark in marks]
    report.faults = list(map(str, marks)) + _row_faults(report, criteria) or _inexact(report, criteria)
    if not quantization:
        report.precision = max(default_share(report.expected.type), default_share(report.actual.type))
    elif report.ok:
        report.precision = report.relative_l2
    if criteria.min_correlation is not None and report.correlation < criteria.min_correlation:
        report.faults.append(f"the correlation is {report.correlation:.6f}, under {criteria.min_correlation}")
    if criteria.logits or criteria.probabilities:
        report.agreement = agreement(a, b, criteria.logits)
    return report


def _as_quantization(a: Operand, b: Operand) -> Quantization | None:
    """The pair as a source and its quantized copy. Of two block formats, the finer is the source."""
    for source, quantized in ((a, b), (b, a)):
        spec, other = FORMATS.get(type_name(quantized)), type_name(source)
        if spec and (other not in FORMATS or typical_error(other) <= typical_error(spec.name)):
            return Quantization(source, quantized, spec)
    return None


def _find_tolerance(
    types: tuple[str, str], quantization: Quantization | None, criteria: Criteria
) -> Tolerance:
    rtol, atol = criteria.rtol, criteria.atol
    if criteria.exact:
        return Tolerance("exact")
    if atol is not None or rtol == 0:
        return as_numpy(rtol, atol)
    if rtol is None and criteria.min_correlation is not None:
        return Tolerance(f"min_correlation={criteria.min_correlation}", math.inf)
    if not quantization:
        return for_floats(types, rtol)
    if rtol is not None:
        return Tolerance(f"rtol={rtol:g}", 2 * underflow(quantization.spec), of_row=rtol)
    # This stops garbage alone. The rest is left to the marks.
    return Tolerance(f"what honest {quantization.spec.name} leaves", atol=1.0, of_row=100.0)


def _judge_quantization(
    a: Operand,
    b: Operand,
    quantization: Quantization,
    tolerance: Tolerance,
    criteria: Criteria,
    report: PairReport,
) -> tuple[Totals, list[Mark]]:
    whole = overview(quantization._replace(is_calibrated=criteria.is_calibrated))
    report.error_ratio, report.correlated_error = whole.error_ratio, whole.is_correlated
    suspects = None if whole.is_all_faulty else Suspects(whole, source_is_first=quantization.source is a)
    totals = _judge_rows(a, b, tolerance, criteria, report, suspects)
    return totals, whole.marks + (suspects.marks() if suspects else [])


def _judge_rows(
    a: Operand,
    b: Operand,
    tolerance: Tolerance,
    criteria: Criteria,
    report: PairReport,
    suspects: Suspects | None = None,
) -> Totals:
    limits = ffi.new("pq_tolerance *", (*tolerance[1:], bool(criteria.equal_nan or criteria.exact)))
    totals, columns = Totals(), a.shape[-1] if a.shape else 1
    failing, garbage = RowFinder(a.shape), RowFinder(a.shape)
    worst_error, worst_row, carried = 0.0, 0, 0.0
    for x, y in chunk_pairs(a, b):
        start, (first, into_row) = totals.size, divmod(totals.size, columns)
        group_sums = np.empty((3, x.size // suspects.group), np.float32) if suspects else None
        errors, verdicts = judge(x, y, limits, totals, criteria.threads, group_sums)
        errors[0] = carried = float(errors[0]) + (carried if into_row else 0.0)
        row = int(errors.argmax())
        if errors[row] > worst_error:
            worst_error, worst_row = errors[row], first + row
        wrong = np.zeros(0, int)
        if suspects and group_sums is not None:
            wrong = suspects.examine(x, y, start, group_sums)
        elif (unequal := _unequal_past_float64(x, y)).size:
            totals.bytes_differ = True
            wrong = wrong if any(tolerance[1:]) else unequal
        if wrong.size:
            verdicts[wrong] = np.maximum(verdicts[wrong], lib.PQ_PAST_TOLERANCE)
            totals.max_failing = math.inf
        if totals.max_failing:
            failing.add(first + np.flatnonzero(verdicts == lib.PQ_PAST_TOLERANCE))
            garbage.add(first + np.flatnonzero(verdicts == lib.PQ_GARBAGE))
    report.failing_rows, report.garbage_rows = failing.result(), garbage.result()
    if a.size:
        report.worst_row = unravel(worst_row, a.shape[:-1])
        worst = view(a, report.worst_row), view(b, report.worst_row)
        sums = (add_up(*worst) if a.size > columns else totals).sums
        report.expected.worst_row_sum, report.actual.worst_row_sum = sums[lib.PQ_SUM_A], sums[lib.PQ_SUM_B]
    return totals


def _unequal_past_float64(x: Tensor, y: Tensor) -> Array:
    """The rows in which 64-bit integers differ. C sees them as float64, which holds only 53 of their bits."""
    if isinstance(x, QTensor) or isinstance(y, QTensor) or "int64" not in type_name(x) + type_name(y):
        return np.zeros(0, int)
    # Where the float64 values are equal, so are the high bits. Elsewhere C has seen the difference.
    low_bits = [
        side.astype(np.uint64) & np.uint64(0xFFFF) if side.dtype.kind in "iub" else as_float64(side) % 0x10000
        for side in (x, y)
    ]
    return np.flatnonzero(np.atleast_1d(low_bits[0] != low_bits[1]).any(axis=-1))


def _measure(a: Operand, b: Operand, totals: Totals, report: PairReport) -> None:
    sides, differences = in_range(a, b, totals)
    for index, side in enumerate((report.expected, report.actual)):
        side.sum = sides.totals.sums[lib.PQ_SUM_A + index] / sides.scales[index]
        side.mean = sides.mean(lib.PQ_SUM_A + index, index)
        side.rms = sides.root_mean(lib.PQ_SUM_AA + index, index)
        side.nans, side.infinities = totals.nans[index], totals.infinities[index]
        side.at_max = totals.max_values[index]
    report.max_abs_diff, report.max_at = totals.max_diff, unravel(totals.max_at, a.shape) if a.size else ()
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
        if not (report.failing_rows.count or report.marks) and report.garbage_rows.count < total:
            faults.append(f"the other rows are within tolerance ({report.tolerance})")
        if a.nans and a.nans == b.nans and not (criteria.equal_nan or criteria.exact):
            faults.append("both sides hold NaN; equal_nan lets them pass where they agree")
    if report.failing_rows.count:
        what = "not bit-identical" if criteria.exact else f"past tolerance ({report.tolerance})"
        faults.append(what + which(report.failing_rows))
        if not report.max_abs_diff:
            faults.append("integers too large for float64 differ in their last digits")
        factor = math.copysign(ratio(b.rms, a.rms), report.cosine)
        unexplained = math.sqrt(1 - report.cosine**2)  # the share of actual that no factor accounts for
        if (
            not report.marks
            and abs(factor - 1) > 0.01
            and unexplained < min(0.45, abs(1 - ratio(1, factor)) / 3)
        ):
            faults.append(f"actual is about {factor:.3g} times expected")
    return faults


def _inexact(report: PairReport, criteria: Criteria) -> list[str]:
    if report.identical or not criteria.exact:
        return []
    a, b = report.expected.type, report.actual.type
    cause = "stored differently, as 0 and -0 are" if a == b else f"{a} became {b}"
    return [f"not bit-identical: the values are equal, but {cause}"]
