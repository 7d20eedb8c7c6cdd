"""The report on two sets of tensors, as numbers and as one screen of text."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..core.tables import table_lines
from ..plotting import PlotPath
from .distributions import Agreement
from .metadata import MetadataDifference
from .order import JUMP, Divergence, Position
from .pair import PairReport
from .plots import plot_comparison
from .report import Verdict

_NAMES_SHOWN = 3
_KINDS_SHOWN = 12


@dataclass(frozen=True)
class Summary:
    compared: int
    passed: int
    failed: int
    incomparable: int
    identical: int
    least: float  # these four are of the pairs' maximum differences
    median: float
    mean: float
    greatest: float
    threshold: float
    over_threshold: int
    max_relative_l2: float
    first_failure: str | None
    agreement: Agreement | None


@dataclass(repr=False)
class SetReport(Verdict):
    pairs: dict[str, PairReport]  # in execution order
    positions: dict[str, Position]
    expected_count: int
    actual_count: int
    missing: list[str]
    unexpected: list[str]
    dropped: list[str]
    ignored: list[str]
    divergence: Divergence | None
    threshold: float
    metadata: list[MetadataDifference] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # files of tensors in the folders that were not compared

    @property
    def ok(self) -> bool:
        """Comparing nothing is no success."""
        faults = self.missing or self.unexpected or any(difference.fails for difference in self.metadata)
        return bool(self.pairs) and all(self.pairs.values()) and not faults

    @property
    def first_divergence(self) -> str | None:
        return self.divergence.name if self.divergence else None

    @property
    def incomparable(self) -> dict[str, str]:
        return {name: pair.faults[0] for name, pair in self.pairs.items() if not pair.comparable}

    @property
    def shape_mismatches(self) -> list[str]:
        return [name for name, pair in self.pairs.items() if pair.expected.shape != pair.actual.shape]

    @property
    def type_mismatches(self) -> list[str]:
        return [name for name, pair in self.pairs.items() if pair.expected.type != pair.actual.type]

    @property
    def summary(self) -> Summary:
        return self._summarise(list(self.pairs))

    @property
    def kinds(self) -> dict[str, Summary]:
        groups = defaultdict(list)
        for name, pair in self.pairs.items():
            if pair.comparable:
                groups[self.positions[name].kind].append(name)
        return {kind: self._summarise(names) for kind, names in groups.items()}

    def _summarise(self, names: Sequence[str]) -> Summary:
        pairs = {name: self.pairs[name] for name in names if self.pairs[name].comparable}
        failed = [name for name, pair in pairs.items() if not pair.ok]
        maxima = [pair.max_abs_diff for pair in pairs.values()] or [math.nan]
        agreements = [pair.agreement for pair in pairs.values() if pair.agreement]
        return Summary(
            compared=len(pairs),
            passed=len(pairs) - len(failed),
            failed=len(failed),
            incomparable=len(names) - len(pairs),
            identical=sum(pair.identical for pair in pairs.values()),
            least=min(maxima),
            median=statistics.median(maxima),
            mean=sum(value / len(maxima) for value in maxima),
            greatest=max(maxima),
            threshold=self.threshold,
            over_threshold=sum(value > self.threshold for value in maxima),
            max_relative_l2=max((pair.relative_l2 for pair in pairs.values()), default=math.nan),
            first_failure=failed[0] if failed else None,
            agreement=sum(agreements, Agreement()) if agreements else None,
        )

    def to_dict(self) -> dict[str, Any]:
        listed = (
            "missing",
            "unexpected",
            "dropped",
            "ignored",
            "unread",
            "shape_mismatches",
            "type_mismatches",
        )
        counts = {"expected": self.expected_count, "actual": self.actual_count}
        return {
            "ok": self.ok,
            "first_divergence": self.first_divergence,
            "jumped": bool(self.divergence and self.divergence.jumped),
            "summary": asdict(self.summary),
            "inventory": {**counts, **{name: getattr(self, name) for name in listed}},
            "incomparable": self.incomparable,
            "metadata": [asdict(difference) for difference in self.metadata],
            "kinds": {kind: asdict(summary) for kind, summary in self.kinds.items()},
            "pairs": {name: pair.to_dict() for name, pair in self.pairs.items()},
        }

    def plot(self, path: PlotPath) -> None:
        """Saves heat maps of layer by step, and every pair's difference in execution order."""
        plot_comparison(self, path)

    def lines(self) -> list[str]:
        s = self.summary
        lines = self._divergence_lines(s.first_failure)
        if changes := [f"  {difference}" for difference in self.metadata if difference.fails]:
            lines += [f"Metadata that changes the model ({len(changes):,}):", *changes[:_KINDS_SHOWN]]
        lines.append(
            f"{'OK' if self.ok else 'FAILED'}: {s.compared:,} compared, {s.passed:,} passed, "
            f"{s.failed:,} failed, {s.incomparable:,} could not be compared; {s.identical:,} bit-identical"
        )
        lines += self._inventory_lines()
        if s.compared:
            lines.append(
                f"Maximum differences: least {s.least:.3g}, median {s.median:.3g}, mean {s.mean:.3g}, "
                f"greatest {s.greatest:.3g}; {s.over_threshold:,} over {s.threshold:g}"
            )
        if marks := Counter(mark for pair in self.pairs.values() for mark in pair.marks):
            lines.append(
                f"Marks seen: {', '.join(f'{mark} in {count:,}' for mark, count in marks.most_common())}"
            )
        if ratios := [
            pair.error_ratio or 1 for pair in self.pairs.values() if pair.ok and pair.correlated_error
        ]:
            lines.append(
                f"Passed as GPTQ or calibration: {len(ratios):,}, with up to {max(ratios):.3g} times the "
                "error of plain rounding"
            )
        if s.agreement:
            lines.append(f"Probabilities: {s.agreement}")
        return lines + (self._kind_lines() if s.compared > 1 else [])

    def _divergence_lines(self, first_failure: str | None) -> list[str]:
        if not self.divergence or first_failure is None:
            return []
        name, pair = self.divergence.name, self.pairs[self.divergence.name]
        reasons = pair.faults + pair.details()
        if self.divergence.before is not None and not pair.garbage_rows.count:
            before = self.pairs[self.divergence.before]
            jump = (
                f"jumps from {before.max_abs_diff:.3g} in {self.divergence.before} to {pair.max_abs_diff:.3g}"
            )
            reasons.insert(0, f"the maximum difference {jump}")
        elif not self.divergence.jumped and len(self.pairs) > 1:
            reasons.append(f"it is the first to fail; no error jumps {JUMP}-fold")
        return [
            f"First divergence: {name}",
            *(f"  {reason}" for reason in reasons),
            f"First past tolerance: {first_failure} (maximum difference "
            f"{self.pairs[first_failure].max_abs_diff:.3g}; tolerance {self.pairs[first_failure].tolerance})",
        ]

    def _inventory_lines(self) -> list[str]:
        counts = [f"{self.expected_count:,} expected", f"{self.actual_count:,} actual"]
        notes = {
            "dropped on purpose": self.dropped,
            "ignored": self.ignored,
            "changed type": self.type_mismatches,
        }
        counts += [f"{len(names):,} {label}" for label, names in notes.items() if names]
        lines = [f"Tensors: {', '.join(counts)}"]
        for label, names in (("Missing", self.missing), ("Unexpected", self.unexpected)):
            if names:
                more = ", ..." * (len(names) > _NAMES_SHOWN)
                lines.append(f"{label} ({len(names):,}): {', '.join(names[:_NAMES_SHOWN])}{more}")
        if self.unread:
            lines.append(f"Not compared: {', '.join(self.unread)}")
        if keys := [difference.key for difference in self.metadata if not difference.fails]:
            lines.append(f"Other metadata that differs: {', '.join(keys)}")
        if not self.pairs:
            lines.append("No name is on both sides, so nothing was compared; `rename` can pair them")
        if reasons := [f"  {name}: {reason}" for name, reason in self.incomparable.items()]:
            lines += [f"Could not be compared ({len(reasons):,}):", *reasons[:_NAMES_SHOWN]]
        return lines

    def _kind_lines(self) -> list[str]:
        kinds = sorted(
            self.kinds.items(), key=lambda item: -math.inf if item[1].failed else -item[1].max_relative_l2
        )
        shown = kinds[:_KINDS_SHOWN]
        rows = [
            (
                kind,
                s.compared,
                s.failed,
                s.identical,
                f"{s.greatest:.3g}",
                f"{s.max_relative_l2:.3g}",
                s.first_failure or "",
            )
            for kind, s in shown
        ]
        header = "kind", "pairs", "failed", "identical", "max diff", "relative L2", "first failure"
        lines = ["", *table_lines(header, rows)]
        return lines + [f"and {len(kinds) - len(shown):,} more kinds"] * (len(kinds) > len(shown))
