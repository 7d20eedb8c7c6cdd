"""Measurements: their verdicts, and the JSON file that gathers them from any number of runs."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .contests import Case
from .goals import Target

_PER_SECOND = {"s": 1, "ms": 1e3, "ns": 1e9}


class Result(NamedTuple):
    unit: str
    work: float
    ours: float  # seconds, as are the next two
    peers: dict[str, float]
    limits: dict[str, float]

    @property
    def peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.peer] / self.ours

    @property
    def share(self) -> float:
        """Of the machine's limit; 0 where there is none."""
        return min(self.limits.values(), default=0) / self.ours

    def figure(self, seconds: float) -> float:
        """`seconds` in the result's unit."""
        return (
            seconds / self.work * _PER_SECOND[self.unit] if self.unit in _PER_SECOND else self.work / seconds
        )

    def misses_floor(self, target: Target) -> bool:
        return not self._reaches(target.floor or 0, target.floor_share)

    def meets_goal(self, target: Target) -> bool:
        return self._reaches(target.goal, target.goal_share)

    def _reaches(self, ratio: float | None, share: float | None) -> bool:
        return (ratio is not None and self.ratio >= ratio) or (share is not None and self.share >= share)


def mean_ratio(results: Iterable[Result]) -> float:
    return statistics.geometric_mean(result.ratio for result in results)


def digits(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    return "" if value is None else f"{float(f'{value:.3g}'):g}"


class Record:
    """A case measured again replaces its earlier result."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        saved = json.loads(path.read_text()) if path and path.exists() else {}
        self.machine: dict[str, Any] = saved.get("machine", {})
        self.results: dict[str, dict[Case, Result]] = {}  # by the target's title
        for title, (format, isa, build, shape, batch), result in saved.get("results", ()):
            self.results.setdefault(title, {})[Case(format, isa, build, tuple(shape), batch)] = Result(
                *result
            )

    def of(self, target: Target) -> dict[Case, Result]:
        found = self.results.get(target.title, {}).items()
        return {case: r for case, r in found if case.format in target.formats and case.build == target.build}

    def add(self, target: Target, case: Case, result: Result) -> None:
        """Saves at once, so that a run that is cut short loses nothing."""
        self.results.setdefault(target.title, {})[case] = result
        if self.path:
            rows = ((title, *pair) for title, found in self.results.items() for pair in found.items())
            lines = ",\n".join(map(json.dumps, rows))
            draft = self.path.with_suffix(".part")
            draft.write_text(f'{{"machine": {json.dumps(self.machine)}, "results": [\n{lines}\n]}}\n')
            draft.replace(self.path)
