"""The pass in C over two tensors, and the measures that follow from its sums."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._native import ffi, lib
from ..core.arrays import Array, address, contiguous, dtype_id
from ..core.registry import find_isa
from ..core.tensor import QTensor
from ..core.threads import thread_count
from .operands import CHUNK, FLOATS, Operand, Tensor, as_float64, chunks, type_name

SCAN_NS = 0.3  # per pair of values

_VALUES = ffi.typeof("pq_values *")
_RESCALE = 2.0**600  # brings a float64 whose square would overflow or underflow back into range


class Totals:
    """pq_totals, added up over chunks."""

    def __init__(self) -> None:
        self.sums = [0.0] * lib.PQ_MAX_D
        self.size = self.count = 0  # all places, and those where both sides are finite
        self.max_diff, self.max_at, self.max_values = 0.0, 0, (math.nan, math.nan)
        self.nans, self.infinities = [0, 0], [0, 0]
        self.max_failing, self.bytes_differ = 0.0, False

    def add(self, chunk: Any, size: int) -> None:
        *sums, max_diff = ffi.unpack(chunk.sums, lib.PQ_MAX_D + 1)
        self.sums = [total + part for total, part in zip(self.sums, sums, strict=True)]
        if max_diff > self.max_diff or not self.count:
            self.max_diff, self.max_at = max_diff, self.size + chunk.max_at
            self.max_values = chunk.max_values[0], chunk.max_values[1]
        for side in range(2 if chunk.left_out else 0):
            self.nans[side] += chunk.nans[side]
            self.infinities[side] += chunk.infinities[side]
        self.size += size
        self.count += size - chunk.left_out
        self.max_failing = max(self.max_failing, chunk.max_failing)
        self.bytes_differ |= bool(chunk.bytes_differ)


class NativeChunk:
    """A chunk as C reads it."""

    def __init__(self, x: Tensor) -> None:
        if isinstance(x, QTensor):
            self._pointer, kind = address(x._bytes), (x._spec.id, lib.PQ_FLOAT32)
        else:
            if type_name(x) not in FLOATS:
                x = x.astype(np.float32 if x.itemsize <= 2 else np.float64, order="C")
            x = contiguous(np.atleast_1d(x))
            self._pointer, kind = address(x), (-1, dtype_id(x.dtype, "a tensor"))
        self.c = ffi.new(_VALUES, (self._pointer, *kind))


def chunk_pairs(a: Operand, b: Operand, limit: int = CHUNK) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(chunks(a, limit), chunks(b, limit), strict=True)


def judge(
    a: Tensor,
    b: Tensor,
    tolerance: Any,
    totals: Totals,
    threads: int | None,
    group_sums: Array | None = None,
) -> tuple[Array, Array]:
    """Adds a chunk to `totals`. Returns each row's sum of differences and its pq_verdict.

    `group_sums`, of shape (3, groups), is filled with each group's sums of a * a, b * b and (a - b)**2.
    """
    columns = a.shape[-1] if a.shape else 1
    rows, pieces = a.size // columns, max(1, columns // lib.PQ_PIECE)
    errors, verdicts = np.empty(rows * pieces), np.empty(rows * pieces, np.uint8)
    outputs = ffi.from_buffer("double[]", errors), ffi.from_buffer("uint8_t[]", verdicts)
    x, y, count = NativeChunk(a), NativeChunk(b), thread_count(threads, a.size * SCAN_NS)
    groups = ffi.NULL
    if group_sums is not None:
        planes = [ffi.from_buffer("float[]", plane) for plane in group_sums]
        groups = ffi.new("pq_group_sums *", (a.size // group_sums.shape[1], *planes))
    found = lib.pq_compare(find_isa(None), x.c, y.c, rows, columns, tolerance, *outputs, groups, count)
    totals.add(found, a.size)
    if pieces == 1:
        return errors, verdicts
    with np.errstate(over="ignore"):
        return errors.reshape(rows, pieces).sum(axis=1), verdicts.reshape(rows, pieces).max(axis=1)


def add_up(a: Operand, b: Operand, change: Callable[[Array, int], Array] | None = None) -> Totals:
    """The sums alone: of the two sides, or of `change(values in float64, side)`."""
    totals, anything = Totals(), ffi.new("pq_tolerance *", {"atol": math.inf})
    for x, y in chunk_pairs(a, b):
        if change:
            with np.errstate(all="ignore"):
                x, y = (change(as_float64(z).reshape(-1), side) for side, z in enumerate((x, y)))
        judge(x, y, anything, totals, None)
    return totals


class Scaled(NamedTuple):
    """Sums of the two sides, each times a power of two."""

    totals: Totals
    scales: tuple[float, float]

    def root_mean(self, squares: int, side: int = 0) -> float:
        return math.sqrt(self.totals.sums[squares] / max(self.totals.count, 1)) / self.scales[side]

    def mean(self, values: int, side: int = 0) -> float:
        return float(self.totals.sums[values] / max(self.totals.count, 1) / self.scales[side])


def in_range(a: Operand, b: Operand, totals: Totals) -> tuple[Scaled, Scaled]:
    """Sums for the two sides, and sums for their difference, in which no square overflowed or vanished.

    Only float64 beyond 1e140 or so, either way, takes a second pass.
    """

    def scale(squares: int, *sides: Operand) -> float:
        if all(type_name(x) != "float64" for x in sides) or 1e-280 < totals.sums[squares] < 1e280:
            return 1.0
        return _RESCALE if totals.sums[squares] < 1 else 1 / _RESCALE

    def scaled(*scales: float) -> Scaled:
        again = totals if scales == (1, 1) else add_up(a, b, lambda x, side: x * scales[side])
        return Scaled(again, (scales[0], scales[1]))

    both = scale(lib.PQ_SUM_DD, a, b) if totals.max_diff else 1.0
    return scaled(scale(lib.PQ_SUM_AA, a), scale(lib.PQ_SUM_BB, b)), scaled(both, both)


def ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _cosine(ab: float, aa: float, bb: float) -> float:
    return max(-1.0, min(1.0, ab / math.sqrt(aa) / math.sqrt(bb))) if aa > 0 and bb > 0 else 0.0


def cosine(sides: Scaled) -> float:
    """1 for equal tensors, and 0 where only one is all zeros."""
    sums = sides.totals.sums
    if not sides.totals.max_diff:
        return 1.0
    return _cosine(sums[lib.PQ_SUM_AB], sums[lib.PQ_SUM_AA], sums[lib.PQ_SUM_BB])


def correlation(a: Operand, b: Operand, sides: Scaled) -> float:
    """Pearson's. 1 for equal tensors, and otherwise 0 where either is constant."""

    def centred(totals: Totals, least_share: float) -> tuple[float, float, float]:
        """Sums of products about the means. One that cancels to under that share of itself counts as 0."""
        s, n = totals.sums, totals.count
        x, y = s[lib.PQ_SUM_A], s[lib.PQ_SUM_B]
        aa, bb = s[lib.PQ_SUM_AA] - x / n * x, s[lib.PQ_SUM_BB] - y / n * y
        aa, bb = aa * (aa > least_share * s[lib.PQ_SUM_AA]), bb * (bb > least_share * s[lib.PQ_SUM_BB])
        return s[lib.PQ_SUM_AB] - x / n * y, aa, bb

    totals, scales = sides
    if not totals.max_diff:
        return 1.0
    moments = centred(totals, 1e-6)
    if not all(moments[1:]):  # a mean that dwarfs the spread has taken most of the digits
        means = [totals.sums[side] / totals.count for side in (lib.PQ_SUM_A, lib.PQ_SUM_B)]
        moments = centred(add_up(a, b, lambda x, side: x * scales[side] - means[side]), 1e-10)
    return _cosine(*moments)
