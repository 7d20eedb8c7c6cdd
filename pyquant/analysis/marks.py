"""The marks that a fault leaves all over a quantized tensor. They are read from a sample of it.

Honest error comes in three kinds. Plain rounding can be repeated exactly. An importance matrix changes the
scales, but still rounds each weight to its nearest code. GPTQ and calibration leave many times more error,
all along directions that the layer's inputs ignore, so that it is correlated from column to column. None
of them changes the gain, shifts the mean or leaves codes unused.
"""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.fields import split
from ..core.methods import methods
from .honest import SIGMAS, UNRELATED, Quantization, Sample, dot, median, typical_error

# Rows, and values from each. The large sample is taken only if the small one shows more error than usual.
_SMALL_SAMPLE = 16, 512
_LARGE_SAMPLE = 48, 2048

# Limits on the error, over the honest error.
_USUAL = 1.15
_WITH_IMPORTANCE = 2.0
_UNCORRELATED, _UNCORRELATED_GRID = 1.5, 1.25
_LOCALLY_CORRELATED = 4.0

MAX_DISORDER = 2.5  # in steps between codes, where weights were rounded to nearest
_GAIN_SLACK = 0.2
_MAX_SHIFT = 0.12  # in steps between codes; rounding down instead of to nearest gives 0.5
_MAX_DEAD_SHARE = 0.05
_MAX_SCATTER = 3.0  # of the groups' gains or offsets, over what noise alone would give


class Mark(NamedTuple):
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Rounding(Enum):
    PLAIN = auto()  # in large part, the bytes that pyquant would write
    NEAREST = auto()  # other scales, as an importance matrix gives
    OTHER = auto()  # GPTQ, or a codebook


class Overview:
    """What a sample says about a tensor as a whole, against one method of quantizing it."""

    def __init__(self, quantization: Quantization) -> None:
        self.quantization, self.is_correlated = quantization, False
        shape = quantization.source.shape
        self._starts, width = _spread(shape, quantization.block, *_SMALL_SAMPLE)
        self.sample = sample = quantization.sample(self._starts, width, 1)
        self.rounding, self.marks = Rounding.PLAIN, list[Mark]()
        self.error_ratio = 1.0
        if not sample.is_honest:
            self.rounding, self.error_ratio = _rounding(sample), float(sample.regions.error_ratio[0])
            self.marks = list(self._find_marks())

    @property
    def is_all_faulty(self) -> bool:
        """Then there is no honest part to hold the rest against."""
        return bool(self.marks) and (self.error_ratio > _USUAL or self.marks[0].kind == "wrong gain")

    def _find_marks(self) -> Iterator[Mark]:
        sample = self.sample
        if sample.has_wrong_gain(_GAIN_SLACK, self.rounding is Rounding.OTHER)[0] or _is_rescaled(sample):
            yield Mark("wrong gain", describe_gain(sample))
        if sample.spec.has_grid:
            yield from _stuck_bits(sample)
        ratios = sample.groups.error / sample.groups.honest_error
        ratio = self.error_ratio
        if not max(ratio, math.sqrt(ratios.mean()) * (self.rounding is Rounding.OTHER)) > _USUAL:
            return
        rows = self._large_sample(int(ratios.reshape(len(self._starts), -1).mean(axis=1).argmax()))
        if ratio > _USUAL:
            yield from _dead_codes(sample)
            yield from _shifts(rows)
        yield from self._excess_error(rows)

    def _excess_error(self, rows: Sample) -> Iterator[Mark]:
        sample, ratio = self.sample, self.error_ratio
        if self.rounding is not Rounding.OTHER:
            # Coarse formats leave importance less room, since their error is mostly that of rounding.
            limit = 1 + (_WITH_IMPORTANCE - 1) * min(1, 0.15 / typical_error(sample.spec.name))
        else:
            # A few columns or rows can take most of GPTQ's error.
            ratios = rows.groups.error / rows.groups.honest_error
            ratio = math.sqrt(min(median(ratios.mean(axis=axis)[None])[0] for axis in (0, 1)))
            limit = _UNCORRELATED_GRID if sample.spec.has_grid else _UNCORRELATED
            if _share_equal(sample, "scales") > 0.9:  # so no importance was used
                limit = _USUAL
            limit = limit if len(rows.x) >= 32 else _WITH_IMPORTANCE  # few rows can hide a correlation
        if not ratio > limit:
            return
        if self.rounding is Rounding.OTHER:
            across_groups, within_groups = _correlations(rows)
            if not sample.regions.relative_error[0] <= 1:  # worse than zeros, however it is correlated
                across_groups = within_groups = 0
            if across_groups > 1:
                self.is_correlated = True
                return
            # A fault in decoding can tie the errors of one group together too, so that excuses only so much.
            if within_groups > 1 or self.quantization.is_calibrated:
                limit = max(_LOCALLY_CORRELATED, 2 * within_groups)
                self.is_correlated = ratio <= limit
        yield from _scatter(rows)
        if ratio > limit:
            yield Mark("too much error", f"{ratio:.3g} times that of honest {sample.spec.name}")

    def _large_sample(self, worst: int) -> Sample:
        """The same columns of many rows, from the matrix that holds this row of the small sample."""
        shape, start = self.quantization.source.shape, int(self._starts[worst])
        rows, columns = (1, *shape)[-2:]
        count, width = min(rows, _LARGE_SAMPLE[0]), min(columns, _LARGE_SAMPLE[1])
        first = start - start % (rows * columns) + min(start % columns, columns - width)
        return self.quantization.sample(first + np.arange(count) * rows // count * columns, width, count)


def overview(quantization: Quantization) -> Overview:
    """Against the format's default method, unless another one explains the tensor."""
    usual = Overview(quantization)
    if not usual.marks:
        return usual
    # A search with importance leaves little more error than the default, and never just the same codes.
    may_be_searched = usual.error_ratio < _USUAL and _share_equal(usual.sample, "codes") < 0.99
    others = [quantization._replace(method=method) for method in methods(quantization.spec.name)[1:]]
    if quantization.spec.has_grid:  # ggml searches a grid differently when it is given any importance
        others.append(quantization._replace(weighted=True))
    for other in map(Overview, others):
        if not other.marks and (may_be_searched or _share_equal(other.sample, "scales") > 0.75):
            return other
    return usual


def _share_equal(sample: Sample, field: str) -> float:
    return float(np.mean(getattr(split(sample.q), field) == getattr(split(sample.honest_q), field)))


def _rounding(sample: Sample) -> Rounding:
    if sample.share_as_honest > 0.4:
        return Rounding.PLAIN
    if sample.spec.has_grid:
        return Rounding.OTHER
    # Even mild GPTQ puts some neighbouring weights one step out of order. A fault is rarely so gentle.
    disorder = sample.disorder
    is_nearest = np.mean(disorder > 0) < 0.2 and not ((disorder > 0) & (disorder < MAX_DISORDER)).any()
    return Rounding.NEAREST if is_nearest else Rounding.OTHER


def _spread(shape: tuple[int, ...], block: int, count: int, width: int) -> tuple[Array, int]:
    """The starts and the width of runs that hold up to `count * width` values, from all over a tensor."""
    rows, blocks = math.prod(shape[:-1]), shape[-1] // block
    length = min(blocks, width // block)
    runs = min(count * width // (length * block), rows * (blocks // length))
    turns = np.arange(runs)
    columns = turns * 0.618034 % 1 * (blocks - length + 1)  # the golden ratio spreads them evenly
    return ((2 * turns + 1) * rows // (2 * runs) * blocks + columns.astype(int)) * block, length * block


def describe_gain(sample: Sample, region: int | np.integer[Any] = 0) -> str:
    gain = sample.regions.gain[region] / sample.regions.honest_gain[region]
    if abs(gain) < UNRELATED and sample.regions.noise[region] > 0.5:
        return "the weights are unrelated to their source, as when they are out of order"
    return f"the weights are about {gain:.3g} times their source"


def _is_rescaled(sample: Sample) -> bool:
    """Where the codes are the honest ones, the scales can differ only as a least-squares fit makes them."""
    gap = abs(sample.regions.gain[0] / sample.regions.honest_gain[0] - 1)
    is_far = gap > min(2 * typical_error(sample.spec.name) ** 2, 0.05) + 0.005
    return bool(is_far) and _share_equal(sample, "codes") > 0.99


def _stuck_bits(sample: Sample) -> Iterator[Mark]:
    """A grid has too many codewords to count, but each bit of their indices should vary."""
    blocks = [q.data.reshape(-1, sample.spec.block_bytes) for q in (sample.q, sample.honest_q)]
    shares, honest = (np.unpackbits(data, axis=1).mean(axis=0) for data in blocks)
    stuck = np.count_nonzero((shares % 1 == 0) & (np.abs(honest - 0.5) < 0.2))
    if stuck >= 12 and len(blocks[0]) >= 24:
        yield Mark("dead codes", f"{stuck} bits of a block never change, so many codewords go unused")


def _dead_codes(sample: Sample) -> Iterator[Mark]:
    used, honest = (np.bincount(split(q).codes.ravel(), minlength=256) for q in (sample.q, sample.honest_q))
    dead = np.flatnonzero((used == 0) & (honest >= 12))  # a rarer code may be absent by chance
    share = honest[dead].sum() / honest.sum()
    if share > _MAX_DEAD_SHARE or dead.size > 2:  # some methods leave the outermost codes unused
        listed = ", ".join(map(str, dead[:8])) + ", ..." * (dead.size > 8)
        yield Mark("dead codes", f"{listed} should hold {share:.0%} of the weights, and hold none")


def _errors(rows: Sample) -> Array:
    errors: Array = rows.y.astype(np.float64) - rows.x
    return errors


def _shifts(rows: Sample) -> Iterator[Mark]:
    """Where scales have either sign, codes that are all too low move half of the groups up."""
    shifts = _errors(rows).mean(axis=2) / rows.honest_steps
    honest = (rows.honest - rows.x).mean(axis=2) / rows.honest_steps
    limit = _MAX_SHIFT * max(1, math.sqrt(12) * np.median(_errors(rows).std(axis=2) / rows.honest_steps))
    signs = (
        np.sign(split(q).scales[:, :: rows.x.shape[2] // rows.spec.group_size])
        for q in (rows.q, rows.honest_q)
    )
    for what, moved in (("weights", shifts - honest), ("codes", shifts * next(signs) - honest * next(signs))):
        # The groups of a row may move together, so only rows count as independent.
        parts = median(moved) if len(moved) >= 8 else moved.ravel()
        shift = parts.mean()
        if parts.size >= 8 and abs(shift) > limit + SIGMAS * parts.std(ddof=1) / math.sqrt(parts.size):
            way = "low" if shift < 0 else "high"
            yield Mark("shifted mean", f"the {what} are about {abs(shift):.2g} steps too {way}")
            return


def _fit(rows: Sample) -> tuple[Array, Array, Array]:
    """The errors in steps, in parts: what each group's offset explains, what its gain does, the rest."""
    errors = _errors(rows) / rows.honest_steps[..., None]
    offsets = errors.mean(axis=2, keepdims=True)
    x = rows.x - rows.x.mean(axis=2, keepdims=True, dtype=np.float64)
    gains = x * (dot(errors, x) / np.maximum(dot(x, x), 1e-300))[..., None]
    return np.broadcast_to(offsets, errors.shape), gains, errors - offsets - gains


def _scatter(rows: Sample) -> Iterator[Mark]:
    """Noise would put one part in `group` of the error into each group's offset, and one into its gain."""
    offsets, gains, rest = (dot(part, part)[rows.groups.energy > 0] for part in _fit(rows))
    by_chance = 0.455 * np.maximum(rest / (rows.x.shape[2] - 2), 1 / 12)  # the median of a squared normal
    for what, part in (("scales", gains), ("offsets", offsets)):
        if part.size >= 32 and np.median(part / by_chance) > _MAX_SCATTER**2:
            yield Mark(f"wrong {what}", f"the codes fit the weights, but the groups' {what} do not")


def _correlations(rows: Sample) -> tuple[float, float]:
    """How far the rows' errors share directions across groups, and within them. Chance gives under 1.

    The product of two rows' errors is a sum of terms. If those are independent, its mean square is the sum
    of theirs. Shared directions raise it.
    """
    errors = _errors(rows) / rows.honest_steps[..., None]
    errors /= np.maximum(np.sqrt(dot(errors, errors).sum(axis=1)), 1e-300)[:, None, None]
    first, second = np.triu_indices(len(errors), 1)
    terms = (errors.transpose(1, 0, 2) @ errors.transpose(1, 2, 0))[:, first, second]  # by group and pair
    terms = terms[:, np.abs(terms.sum(axis=0)) < 0.999]  # equal rows have equal errors
    if not terms.any():
        return 0.0, 0.0
    by_chance = 1 + 4 * math.sqrt(2 / terms.shape[1])
    within = np.mean(terms.sum(axis=0) ** 2) * errors[0].size
    terms /= np.maximum(np.sqrt(dot(terms, terms)), 1e-300)[:, None]  # so that no group drowns the others
    across = np.sum(terms.sum(axis=0) ** 2) / np.sum(terms**2)
    return float(across / (by_chance + 0.05)), float(within / by_chance)
