"""Samples of a quantized tensor, beside what honest quantizing of the same weights gives."""

from __future__ import annotations

import math
import random
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from .._native import ffi, lib
from ..core.arrays import FLOAT32, Array
from ..core.decoding import convert, dequantize
from ..core.encoding import quantize
from ..core.errors import BadValueError
from ..core.registry import FORMATS, Format
from ..core.tensor import QTensor
from .operands import FLOATS, Operand, gather, reshape, type_name
from .tolerance import float_limits

SIGMAS = 5  # standard errors that a statistic may stray by chance
_MEDIAN_SIGMAS = SIGMAS * math.sqrt(math.pi / 2)  # a median strays further than a mean
_COARSE = 0.3  # a relative error; the gains of formats that are coarser still stray no further
UNRELATED = 0.2  # a gain under which decoded weights have nothing to do with their source
_ANY_FORMAT_HOLDS = 2000
_MAX_SLACK = 0.35  # of a gain, however noisy the weights


def quantize_plainly(
    x: Array, spec: Format, method: str | None = None, threads: int | None = 1, weighted: bool = False
) -> QTensor:
    """With no importance. If `weighted`, or if the format needs importance, all columns have the same."""
    importance = np.ones(x.shape[-1], np.float32) if weighted or spec.needs_importance else None
    return quantize(x, spec.name, method=method, importance=importance, threads=threads)


@cache
def typical_error(kind: str) -> float:
    """The relative L2 error of rounding Gaussian weights to a block format or a NumPy type."""
    if kind not in FORMATS:
        return 0.21 * float_limits(kind).eps
    generator = random.Random(0)  # numpy.random takes longer to import than a small model takes to compare
    x = np.array([generator.gauss(0, 0.25) for _ in range(4096)])
    return float(np.linalg.norm(dequantize(quantize_plainly(x, FORMATS[kind])) - x) / np.linalg.norm(x))


def dot(a: Array, b: Array) -> Array:
    """Along the last axis."""
    products: Array = np.einsum("...i,...i->...", a, b)
    return products


def quantile(values: Array, share: float) -> Array:
    """Along the last axis of a matrix, leaving NaNs out. np.nanquantile takes ten times as long."""
    ordered = np.sort(values)
    found: Array = ordered[np.arange(len(values)), ((ordered == ordered).sum(axis=1) * share).astype(int)]
    return found


def median(values: Array) -> Array:
    return quantile(values, 0.5)


class Quantization(NamedTuple):
    """A quantized tensor, the finer one that it should stand for, and the method to hold it against."""

    source: Operand
    quantized: Operand
    spec: Format
    method: str | None = None
    weighted: bool = False
    is_calibrated: bool = False  # its file says so

    @property
    def block(self) -> int:
        """The fewest values that are whole blocks on both sides."""
        other = FORMATS.get(type_name(self.source), self.spec)
        return math.lcm(self.spec.block_size, other.block_size)

    @property
    def group(self) -> int:
        """The values that are measured together: those that share a scale, if there are enough of them."""
        return max(self.spec.group_size, 16)

    def sample(self, starts: Array, width: int, regions: int, kept: Array | None = None) -> Sample:
        """`width` values from each flat index in `starts`, shared out in order among `regions`.

        `kept` picks one group from each of those runs.
        """
        x, q = (gather(side, starts, width, self.block) for side in (self.source, self.quantized))
        assert isinstance(q, QTensor)
        shape = regions, x.size // regions
        if isinstance(x, np.ndarray) and type_name(x) not in FLOATS:
            x = x.astype(np.float32)
        weights = dequantize(x, threads=1) if isinstance(x, QTensor) else convert(x, FLOAT32, threads=1)
        return Sample(weights.reshape(shape), reshape(q, shape), self, kept)  # type: ignore[arg-type]


class Groups(NamedTuple):
    """Sums of squares and gains, by region and group."""

    energy: Array
    held_energy: Array  # NaN where honest quantizing loses nearly all of it
    error: Array
    honest_error: Array  # what to expect, which is never less than the format's usual error by much
    gain: Array
    honest_gain: Array


class Regions(NamedTuple):
    """Medians over each region's groups, since an importance matrix can give up a few of them.

    They are NaN, and so pass every test, if the region has nothing that the format could hold.
    """

    gain: Array
    honest_gain: Array  # under 1 for coarse formats, whose least-squares scales shrink the weights
    error_ratio: Array  # the error over the honest error
    relative_error: Array
    noise: Array  # the relative error less what the groups' gains explain, and at least the honest one
    honest_noise: Array


class Sample:
    """Some regions of a tensor, such as rows: the weights `x`, as `y` decodes them, and as `honest` would.

    Those have the axes (region, group, place in the group).
    """

    def __init__(self, weights: Array, q: QTensor, of: Quantization, kept: Array | None) -> None:
        self.q, self.spec, self._of, self._weights, self._kept = q, of.spec, of, weights, kept
        self._source_share = typical_error(type_name(of.source)) ** 2
        try:
            self.honest_q = quantize_plainly(weights, of.spec, of.method, weighted=of.weighted)
        except BadValueError:  # the pass in C reports values that the format cannot hold
            self._weights = np.where(np.abs(weights) < _ANY_FORMAT_HOLDS, weights, 0)
            self.honest_q = quantize_plainly(self._weights, of.spec, of.method, weighted=of.weighted)

    @property
    def is_honest(self) -> bool:
        """Byte for byte. Then nothing else need be measured."""
        return self.q.data.tobytes() == self.honest_q.data.tobytes()

    def _in_groups(self, values: Array) -> Array:
        if self._kept is not None:
            values = values.reshape(len(self._kept), -1, self._of.group)[
                np.arange(len(self._kept)), self._kept
            ]
        return values.reshape(len(self._weights), -1, self._of.group)

    @cached_property
    def x(self) -> Array:
        return np.ascontiguousarray(self._in_groups(self._weights))

    @cached_property
    def y(self) -> Array:
        decoded = self._in_groups(dequantize(self.q, threads=1))
        return (
            decoded if math.isfinite(decoded.sum()) else np.where(np.isfinite(decoded), decoded, self.honest)
        )

    @cached_property
    def honest(self) -> Array:
        return self._in_groups(dequantize(self.honest_q, threads=1))

    @cached_property
    def groups(self) -> Groups:
        *shape, size = self.x.shape
        products = np.empty((lib.PQ_GROUP_PRODUCTS, *shape))
        values = (ffi.from_buffer("float[]", side) for side in (self.x, self.y, self.honest))
        lib.pq_group_products(*values, self.x.size // size, size, ffi.from_buffer("double[]", products))
        energy, error, honest_error = products[:3]
        # Weights that happen to fit one method exactly need not fit another, and a source that was rounded
        # too may have been rounded apart from `q`.
        expected = np.maximum(honest_error, typical_error(self.spec.name) ** 2 / 2 * energy)
        expected += self._source_share * energy + size * underflow(self.spec) ** 2
        held = np.where(expected < 0.9 * energy, energy, np.nan)
        gain, honest_gain = 1 + products[3:] / held
        return Groups(energy, held, error, expected, gain, honest_gain)

    @cached_property
    def regions(self) -> Regions:
        energy, held, error, expected, gain, honest_gain = self.groups
        ratios = np.where(energy + error > 0, error / expected, np.nan)
        noise = np.maximum(error - (gain - 1) ** 2 * energy, expected)
        measures = np.concatenate([gain, honest_gain, ratios, error / held, noise / held, expected / held])
        medians = median(measures).reshape(6, -1)
        return Regions(*medians[:2], *np.sqrt(medians[2:]))

    def has_wrong_gain(self, slack: float, after_gptq: bool, given_up: float = 0.0) -> Array:
        """By region. Honest gains stray by about `slack` times the noise, besides chance.

        `given_up` allows a gain to be that much lower still.
        GPTQ adds much error, but none that follows the weights, so the gain tells it from a fault.
        """
        gain, honest_gain, error_ratio, _, noise, honest_noise = self.regions
        groups = np.maximum((self.groups.held_energy > 0).sum(axis=1), 1)
        chance = noise * _MEDIAN_SIGMAS / np.sqrt(groups * self.x.shape[2])
        usual = slack * (np.minimum(honest_noise, _COARSE) + noise - honest_noise)
        # Importance can fit a scale to one weight, and so halve the gain of a group.
        margin = np.minimum(usual, _MAX_SLACK) + chance + 0.6 / groups + self._source_share
        # Plain rounding to two or three levels loses much of the gain, and GPTQ can win it back.
        has_few_levels = len(self.spec.values) <= 4 and typical_error(self.spec.name) > 0.5
        highest = np.maximum(honest_gain, 1) if after_gptq and has_few_levels else honest_gain
        # In coarse formats GPTQ pushes many weights past the outermost codes, which clips them.
        clipped = np.minimum(noise**2, 2 * honest_noise**2) * (error_ratio > 1.08)
        lowest = honest_gain - margin - given_up
        lowest = np.maximum(lowest - clipped * after_gptq, np.minimum(lowest, UNRELATED))
        wrong: Array = (gain > highest + margin) | (gain < lowest)
        return wrong

    @cached_property
    def honest_steps(self) -> Array:
        """The distance between neighbouring codes in each group, judging by the honest error."""
        steps: Array = np.sqrt(12 / self.x.shape[2] * self.groups.honest_error)
        return steps

    @cached_property
    def disorder(self) -> Array:
        """How far a weight decodes below a smaller one of its group, in steps. Nearest codes give 0."""
        gaps = np.empty(self.x.shape[:2], np.float32)
        x, y, found = (ffi.from_buffer("float[]", array) for array in (self.x, self.y, gaps))
        lib.pq_group_disorder(x, y, gaps.size, self.x.shape[2], found)
        steps: Array = gaps / self.honest_steps
        return steps

    @cached_property
    def share_as_honest(self) -> float:
        """The share of groups with just the honest gain. Exact and lost groups show nothing."""
        groups = self.groups
        telling = (groups.held_energy > 0) & (groups.error > 0)
        is_same = (groups.gain == groups.honest_gain)[telling]
        return float(is_same.mean()) if is_same.size else 0.0


@cache
def underflow(spec: Format) -> float:
    """What a subnormal float16 scale costs a weight: it is up to 2**-25 off, and the codes multiply that."""
    return max(map(abs, spec.values)) * (32 if spec.has_sub_scales else 1) * 2.0**-25
