"""Which rows of a tensor are wrong, in few words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array

_KEPT = 1 << 20  # rows whose numbers are remembered while looking for a pattern
_LISTED = 100
_RUNS_SHOWN = 6


@dataclass(frozen=True)
class Rows:
    count: int = 0
    where: str = ""  # such as "[0:8, 60:64]", in NumPy's notation
    first: Sequence[tuple[int, ...]] = ()  # the indices of up to 100


class RowFinder:
    """Collects row numbers, which come in order."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._count, self._last = shape[:-1] or (1,), 0, -1
        self._found: list[Array] = []

    def add(self, rows: Array) -> None:
        rows = rows[rows > self._last]  # a long row comes once for each of its chunks
        if rows.size:
            if self._count < _KEPT:
                self._found.append(rows[: _KEPT - self._count].copy())
            self._count, self._last = self._count + rows.size, int(rows[-1])

    def result(self) -> Rows:
        if not self._count:
            return Rows()
        rows = np.concatenate(self._found)
        first = np.transpose(np.unravel_index(rows[:_LISTED], self._shape)).tolist()
        return Rows(self._count, self._describe(rows), [tuple(index) for index in first])

    def _describe(self, rows: Array) -> str:
        indices = np.unravel_index(rows, self._shape)
        used = [np.flatnonzero(np.bincount(axis - axis.min())) + axis.min() for axis in indices]
        if math.prod(map(len, used)) == self._count:  # the same rows of each head, say
            runs = [_runs(axis, np.diff(axis) > 1) for axis in used]
            return f"[{', '.join(_list_runs(axis, *run) for axis, run in zip(used, runs, strict=True))}]"
        starts, ends, more = _runs(rows, (np.diff(rows) > 1) | (indices[-1][1:] == 0))
        places = [
            ", ".join([*(str(axis[start]) for axis in indices[:-1]), _span(indices[-1], start, end)])
            for start, end in zip(starts, ends, strict=True)
        ]
        return ", ".join(f"[{place}]" for place in places) + (" and more" * (more or rows.size < self._count))


def _runs(values: Array, breaks: Array) -> tuple[list[int], list[int], bool]:
    """Where the first few runs start and end, and whether there are others."""
    ends = [*np.flatnonzero(breaks)[:_RUNS_SHOWN].tolist(), values.size - 1][:_RUNS_SHOWN]
    return [0, *(end + 1 for end in ends[:-1])], ends, ends[-1] < values.size - 1


def _span(values: Array, start: int, end: int) -> str:
    return f"{values[start]}" if start == end else f"{values[start]}:{values[end] + 1}"


def _list_runs(values: Array, starts: list[int], ends: list[int], more: bool) -> str:
    spans = [_span(values, start, end) for start, end in zip(starts, ends, strict=True)] + ["..."] * more
    return spans[0] if len(spans) == 1 else f"({', '.join(spans)})"
