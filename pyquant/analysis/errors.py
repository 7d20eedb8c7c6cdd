"""pyquant.error_stats: how far quantized weights are from the originals."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._native import ffi, lib
from ..core.arrays import DTYPE_IDS, Array
from ..core.errors import worst_value
from ..core.registry import find_isa
from ..core.threads import thread_count
from .operands import CHUNK, Tensor, as_float64, as_operand, unravel
from .scan import SCAN_NS, NativeChunk, Totals, chunk_pairs, cosine, in_range, ratio

MEASURES = ("rmse", "mse", "max_error", "p95", "median", "relative_rmse", "cosine")

_BINS = 1 << (63 - lib.PQ_BIN_SHIFT)
_PER_OCTAVE = 1 << (52 - lib.PQ_BIN_SHIFT)


def _edge(bin: int) -> float:
    """The least error in a bin."""
    return float(struct.unpack("d", struct.pack("Q", bin << lib.PQ_BIN_SHIFT))[0])


@dataclass(frozen=True, eq=False, repr=False)
class ErrorStats:
    """Statistics of |x - q|. Adding two gives those of both tensors together."""

    count: int
    rmse: float
    max_error: float
    cosine: float
    _sizes: tuple[float, float]  # the root mean squares of x and q
    _first_bin: int
    _bins: Array  # errors of zero are in none

    @property
    def mse(self) -> float:
        return self.rmse * self.rmse

    @property
    def relative_rmse(self) -> float:
        return ratio(self.rmse, self._sizes[0])

    @property
    def median(self) -> float:
        return self.percentile(50)

    @property
    def p95(self) -> float:
        return self.percentile(95)

    def percentile(self, percent: float) -> float:
        """Within 0.8% of `np.percentile`: a bin is at most 1/64 wide, and its middle stands for it."""
        if not 0 <= percent <= 100:
            raise ValueError(f"percent must be from 0 to 100, not {percent}")
        if not self._bins.size:
            return 0.0
        ends, rank = self._bins.cumsum(), (self.count - 1) * percent / 100
        zeros = self.count - int(ends[-1])

        def error_at(rank: int) -> float:
            bin = self._first_bin + int(ends.searchsorted(rank - zeros, "right"))
            return 0.0 if rank < zeros else min(_edge(bin) / 2 + _edge(bin + 1) / 2, self.max_error)

        low, high = error_at(math.floor(rank)), error_at(math.ceil(rank))
        return low + (high - low) * (rank % 1)

    def histogram(self, per_octave: int = 1) -> tuple[Array, Array]:
        """Counts and edges, as `np.histogram` returns them. The first bin holds the errors of zero."""
        if per_octave not in (1, 2, 4, 8, 16, 32, 64):
            raise ValueError(f"per_octave must be a power of two up to {_PER_OCTAVE}, not {per_octave}")
        width = _PER_OCTAVE // per_octave
        before = self._first_bin % width
        counts = np.pad(self._bins, (before, -(before + self._bins.size) % width)).reshape(-1, width).sum(1)
        edges = [_edge(self._first_bin - before + width * step) for step in range(counts.size + 1)]
        return np.array([self.count - counts.sum(), *counts]), np.array([0.0, *edges])

    def __add__(self, other: ErrorStats) -> ErrorStats:
        parts = [part for part in (self, other) if part.count]
        if len(parts) < 2:
            return parts[0] if parts else self
        count = self.count + other.count
        shares = np.array([np.multiply((*p._sizes, p.rmse), math.sqrt(p.count / count)) for p in parts])
        x, q, rmse = (math.hypot(*column) for column in shares.T)
        along = sum(p.cosine * ratio(s[0], x) * ratio(s[1], q) for p, s in zip(parts, shares, strict=True))
        filled = [part for part in parts if part._bins.size]
        first = min((part._first_bin for part in filled), default=self._first_bin)
        bins = np.zeros(max((p._first_bin + p._bins.size for p in filled), default=first) - first, np.int64)
        for part in filled:
            bins[part._first_bin - first :][: part._bins.size] += part._bins
        max_error = max(self.max_error, other.max_error)
        return ErrorStats(
            count, rmse, max_error, min(float(along), 1.0) if rmse else 1.0, (x, q), first, bins
        )

    def to_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("count", *MEASURES)}

    def __repr__(self) -> str:
        return f"ErrorStats({', '.join(f'{name}={getattr(self, name):.6g}' for name in MEASURES)})"


NO_ERRORS = ErrorStats(0, 0.0, 0.0, 1.0, (0.0, 0.0), _PER_OCTAVE, np.zeros(0, np.int64))


def error_stats(x: Any, q: Any, *, threads: int | None = None) -> ErrorStats:
    """The error of `q`, a quantized tensor or floats, against `x`. One pass, and no decoded copy."""
    a, b = as_operand(x, "x"), as_operand(q, "q")
    if a.shape != b.shape:
        raise ValueError(f"x has shape {a.shape} and q has shape {b.shape}; they must be the same")
    count, isa = thread_count(threads, min(a.size, CHUNK) * SCAN_NS), find_isa(None)
    totals, histograms = Totals(), np.zeros((count, _BINS), np.int64)
    pointer = ffi.from_buffer("uint64_t[]", histograms)
    copied = any(
        isinstance(s, np.ndarray) and not (s.flags.c_contiguous and s.dtype in DTYPE_IDS) for s in (a, b)
    )
    for chunk in chunk_pairs(
        a, b, CHUNK if copied else 4 * CHUNK
    ):  # fewer chunks wake the threads less often
        first, second = map(NativeChunk, chunk)
        start = totals.size
        totals.add(lib.pq_count_errors(isa, first.c, second.c, chunk[0].size, pointer, count), chunk[0].size)
        if totals.count < totals.size:
            _refuse(chunk, start, a.shape)
    sides, differences = in_range(a, b, totals)
    sizes = sides.root_mean(lib.PQ_SUM_AA), sides.root_mean(lib.PQ_SUM_BB, 1)
    rmse = differences.root_mean(lib.PQ_SUM_DD)
    return ErrorStats(a.size, rmse, totals.max_diff, cosine(sides), sizes, *_gather(histograms, totals))


def _gather(histograms: Array, totals: Totals) -> tuple[int, Array]:
    """The threads' histograms as one, from its first bin in use to its last."""
    end = int(np.float64(totals.max_diff).view(np.int64) >> lib.PQ_BIN_SHIFT) + 1
    start = max(1, end - 64 * _PER_OCTAVE)  # nearly always enough, and the other pages stay untouched
    if histograms[:, start:end].sum() + histograms[:, 0].sum() < totals.count:
        start = 1
    bins = histograms[:, start:end].sum(axis=0)
    if not bins.any():
        return NO_ERRORS._first_bin, NO_ERRORS._bins
    unused = int((bins > 0).argmax())
    return start + unused, bins[unused:].copy()


def _refuse(chunk: tuple[Tensor, Tensor], start: int, shape: tuple[int, ...]) -> None:
    for name, side in zip("xq", chunk, strict=True):
        values = as_float64(side).reshape(-1)
        if not math.isfinite(value := values[at := worst_value(values)]):
            where = list(unravel(start + at, shape))
            raise ValueError(f"{name}{where} is {value}; pyquant.compare takes values that are not finite")
