"""Statistics of a layer's inputs, and the static int8 scale and the importance that follow from them."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._native import ffi, lib
from ..core.arrays import FLOAT32, Array, Floats, as_floats
from ..core.decoding import convert

STATISTICS = ("max_abs", "mean", "std", "mean_abs", "std_abs")
DEVIATIONS = 1.1

# Magnitudes are counted by their float32 exponent and top 7 mantissa bits: bins under 0.8% wide.
_DROPPED_BITS = 16
_BINS = 1 << (31 - _DROPPED_BITS)


def check_deviations(deviations: float) -> float:
    if not 0 <= deviations < math.inf:
        raise ValueError(f"deviations must be 0 or more, and finite, not {deviations}")
    return deviations


class BatchSums(NamedTuple):
    """What one batch adds to the statistics. Any thread can measure it, and layers can share it."""

    rows: int
    statistics: tuple[float, ...]
    square_sums: Array
    counts: Array


def measure_batch(batch: Any) -> BatchSums:
    x = np.require(convert(as_floats(batch, "batch"), FLOAT32), requirements=["C", "A"])
    if not x.ndim or not x.size:
        raise ValueError(f"a batch needs at least one row of values, not shape {x.shape}")
    if x.size >> 32:
        raise ValueError(f"a batch must have fewer than 2**32 values, not {x.size:,}; give it in parts")
    rows, columns = x.size // x.shape[-1], x.shape[-1]
    sums, counts = np.zeros((3, columns)), np.zeros(_BINS, np.uint32)
    outputs = ffi.from_buffer("double[]", sums), ffi.from_buffer("uint32_t[]", counts)
    largest = lib.pq_observe(ffi.from_buffer("float[]", x), rows, columns, *outputs)
    if not math.isfinite(largest):
        raise ValueError("the batch holds a NaN or an infinity")
    mean, mean_abs, power = (sums.sum(axis=1) / x.size).tolist()
    std, std_abs = (math.sqrt(max(power - each**2, 0)) for each in (mean, mean_abs))
    return BatchSums(rows, (largest, mean, std, mean_abs, std_abs), sums[2], counts)


class ActivationStats:
    """Collects what one layer is given. Call `update` with each batch, of shape (..., columns)."""

    def __init__(self) -> None:
        self.rows = 0
        self.square_sums: Array = np.zeros(0)  # per column
        self._batches: list[tuple[float, ...]] = []
        self._counts = np.zeros(_BINS, np.int64)

    def update(self, batch: Any) -> None:
        self.add(measure_batch(batch))

    def add(self, batch: BatchSums) -> None:
        columns = len(batch.square_sums)
        if self.rows and columns != len(self.square_sums):
            raise ValueError(f"this batch has {columns} columns; earlier ones had {len(self.square_sums)}")
        self._batches.append(batch.statistics)
        self._counts += batch.counts
        self.square_sums = batch.square_sums + (self.square_sums if self.rows else 0)
        self.rows += batch.rows

    def _require_batches(self) -> None:
        if not self.rows:
            raise ValueError("there are no statistics yet; call update with a batch first")

    @property
    def batches(self) -> dict[str, Array]:
        """Each statistic's value in each batch."""
        self._require_batches()
        return dict(zip(STATISTICS, np.array(self._batches).T, strict=True))

    def summary(self) -> dict[str, dict[str, float]]:
        """Each statistic's mean and standard deviation across the batches."""
        return {name: {"mean": float(v.mean()), "std": float(v.std())} for name, v in self.batches.items()}

    @property
    def importance(self) -> Floats:
        """Each column's mean square, for `quantize(importance=)`."""
        self._require_batches()
        return (self.square_sums / self.rows).astype(np.float32)

    def scale(self, deviations: float = DEVIATIONS) -> float:
        """For `linear(activation_scale=)`: 127 / (the batches' mean maximum + so many deviations of it)."""
        maxima = self.batches["max_abs"]
        limit = float(maxima.mean() + check_deviations(deviations) * maxima.std())
        return 127 / limit if limit else 1.0  # any scale suits inputs that are all zero

    def clipped(self, deviations: float = DEVIATIONS) -> float:
        """The share of the values seen that this scale would round past 127."""
        edge = int(np.float32(127.5 / self.scale(deviations)).view(np.int32))
        last, rest = divmod(edge, 1 << _DROPPED_BITS)
        if edge > np.float32(self.batches["max_abs"].max()).view(np.int32):
            return 0.0
        beyond = self._counts[last:].sum() - self._counts[last] * rest / (1 << _DROPPED_BITS)
        return float(beyond / self._counts.sum())
