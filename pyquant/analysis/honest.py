"""Samples of a quantized tensor, beside what honest quantizing of the same weights gives."""

from __future__ import annotations

import math
import random
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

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


class Sample:
    """Some regions of a tensor, such as rows. Values have the axes (region, group, place in the group).

    A region's statistics are medians over its groups, since an importance matrix can give up a few of them.
    They are NaN, and so pass every test, if the region has nothing that the format could hold.
    """

    def __init__(self, weights: Array, q: QTensor, of: Quantization, kept: Array | None) -> None:
        self.q, self.spec = q, of.spec
        decoded = dequantize(q, threads=1)
        if not np.isfinite(weights.sum() + decoded.sum()):  # the pass in C reports those places
            finite = np.isfinite(weights) & np.isfinite(decoded)
            weights, decoded = np.where(finite, weights, 0), np.where(finite, decoded, 0)
        try:
            self.honest_q = quantize_plainly(weights, of.spec, of.method, weighted=of.weighted)
            honest = dequantize(self.honest_q, threads=1)
        except BadValueError:  # too large for the format, so whatever `q` holds is far from them
            self.honest_q, honest = q, weights
        values = np.array([weights, decoded, honest], np.float64)
        if kept is not None:
            values = values.reshape(3, len(kept), -1, of.group)[:, np.arange(len(kept)), kept]
        self.x, self.y, self.honest = values.reshape(3, len(weights), -1, of.group)
        self.errors, self.honest_errors = self.y - self.x, self.honest - self.x
        self.energy, self.error_energy = dot(self.x, self.x), dot(self.errors, self.errors)

        # The squared error to expect. Weights that happen to fit one method exactly need not fit another,
        # and a source that was rounded too may have been rounded apart from `q`.
        own = np.maximum(
            dot(self.honest_errors, self.honest_errors), self.energy * typical_error(of.spec.name) ** 2 / 2
        )
        self._source_share = typical_error(type_name(of.source)) ** 2
        self.honest_energy = own + self._source_share * self.energy + of.group * underflow(of.spec) ** 2
        self._energy_held = np.where(self.honest_energy < 0.9 * self.energy, self.energy, np.nan)

    @cached_property
    def error_ratio(self) -> Array:
        """Each region's error over the honest error."""
        return np.sqrt(
            median(
                np.where(self.energy + self.error_energy > 0, self.error_energy / self.honest_energy, np.nan)
            )
        )

    @cached_property
    def squared_error(self) -> Array:
        """Each region's relative squared error."""
        return median(self.error_energy / self._energy_held)

    @cached_property
    def group_gains(self) -> Array:
        gains: Array = dot(self.x, self.y) / self._energy_held
        return gains

    @cached_property
    def gain(self) -> Array:
        return median(self.group_gains)

    @cached_property
    def honest_gain(self) -> Array:
        """Under 1 for coarse formats, whose least-squares scales shrink the weights."""
        return median(dot(self.x, self.honest) / self._energy_held)

    @cached_property
    def noise(self) -> Array:
        """Each region's relative error, less what its groups' gains explain; at least the honest error."""
        left = self.error_energy - (self.group_gains - 1) ** 2 * self.energy
        return np.sqrt(median(np.maximum(left, self.honest_energy) / self._energy_held))

    @cached_property
    def honest_noise(self) -> Array:
        return np.sqrt(median(self.honest_energy / self._energy_held))

    def has_wrong_gain(self, slack: float, after_gptq: bool, given_up: float = 0.0) -> Array:
        """By region. Honest gains stray by about `slack` times the noise, besides chance.

        `given_up` allows a gain to be that much lower still.
        GPTQ adds much error, but none that follows the weights, so the gain tells it from a fault.
        """
        groups = np.maximum((self._energy_held > 0).sum(axis=1), 1)
        chance = self.noise * _MEDIAN_SIGMAS / np.sqrt(groups * self.x.shape[2])
        usual = slack * (np.minimum(self.honest_noise, _COARSE) + self.noise - self.honest_noise)
        # Importance can fit a scale to one weight, and so halve the gain of a group.
        margin = np.minimum(usual, _MAX_SLACK) + chance + 0.6 / groups + self._source_share
        # Plain rounding to two or three levels loses much of the gain, and GPTQ can win it back.
        has_few_levels = len(self.spec.values) <= 4 and typical_error(self.spec.name) > 0.5
        highest = np.maximum(self.honest_gain, 1) if after_gptq and has_few_levels else self.honest_gain
        # In coarse formats GPTQ pushes many weights past the outermost codes, which clips them.
        clipped = np.minimum(self.noise**2, 2 * self.honest_noise**2) * (self.error_ratio > 1.08)
        lowest = self.honest_gain - margin - given_up
        lowest = np.maximum(lowest - clipped * after_gptq, np.minimum(lowest, UNRELATED))
        wrong: Array = (self.gain > highest + margin) | (self.gain < lowest)
        return wrong

    @cached_property
    def honest_steps(self) -> Array:
        """The distance between neighbouring codes in each group, judging by the honest error."""
        steps: Array = np.sqrt(12 * self.honest_energy / self.x.shape[2])
        return steps

    @cached_property
    def disorder(self) -> Array:
        """How far a weight decodes below a smaller one of its group, in steps. Nearest codes give 0."""
        ordered = np.take_along_axis(self.y, np.argsort(self.x + 1e-9 * self.y), axis=2)
        gaps: Array = (np.maximum.accumulate(ordered, axis=2) - ordered).max(axis=2) / self.honest_steps
        return gaps

    @cached_property
    def share_as_honest(self) -> float:
        """The share of groups that decode exactly as the honest ones. Exact and lost groups show nothing."""
        telling = (self._energy_held > 0) & (self.error_energy > 0)
        return float(((self.y == self.honest).all(axis=2) & telling).sum() / max(telling.sum(), 1))


def underflow(spec: Format) -> float:
    """What a subnormal float16 scale costs a weight: it is up to 2**-25 off, and the codes multiply that."""
    return max(map(abs, spec.values)) * (32 if spec.has_sub_scales else 1) * 2.0**-25
