"""Faults in a few rows, columns or blocks of a quantized tensor, which a sample would miss.

The pass in C sums each group of weights. The sums point to suspects, and only those are quantized again.
"""

import math
from collections.abc import Callable

import numpy as np

from ..core.arrays import Array
from ..core.methods import methods
from .honest import SIGMAS, Quantization, quantile, underflow
from .marks import MAX_DISORDER, Mark, Overview, Rounding, describe_gain
from .operands import Tensor, unravel

_FIRST_BATCH, _LARGEST_BATCH = 1 << 12, 1 << 17  # values that are examined together
_LONGEST_ROW = 1 << 16  # in longer rows, only blocks are looked at
_COLUMN_SAMPLE = 128  # rows

_ROW_SLACK, _COLUMN_SLACK = 0.4, 1.0
# Where groups share a scale, importance can take this much from the gain of some to serve the others.
_GIVEN_UP, _GIVEN_UP_IN_GRIDS = 0.25, 0.4
# A block is lost if a group has this many times the squared error that is usual in its row and its column.
_LOST, _LOST_IF_CALIBRATED, _LOST_IN_GRIDS = 30, 100, 300
# A group is suspect if it scores this many times the honest squared error, which is twice a typical score.
_SUSPECT = {Rounding.PLAIN: 4, Rounding.NEAREST: 8, Rounding.OTHER: math.inf}
_LOST_SCORE = 0.3  # a typical group scores 0.5 if it is zeroed


class Suspects:
    """Give `examine` each chunk in order, and then ask for `marks`."""

    def __init__(self, overview: Overview, *, source_is_first: bool) -> None:
        self._source_is_first = source_is_first
        self._overview, self._whole = overview, overview.quantization
        self._shape, self.group = self._whole.source.shape, self._whole.group
        spec, self._given_up = self._whole.spec, 0.0
        if spec.has_sub_scales and overview.rounding is not Rounding.PLAIN:
            self._given_up = _GIVEN_UP_IN_GRIDS if spec.has_grid else _GIVEN_UP
        self._after_gptq = overview.rounding is Rounding.OTHER
        self._lost = _LOST_IN_GRIDS if spec.has_grid else _LOST
        if self._whole.is_calibrated:
            self._lost = max(self._lost, _LOST_IF_CALIBRATED)
        regions = overview.sample.regions
        self._gain = (regions.honest_gain if overview.rounding is Rounding.PLAIN else regions.gain)[0]
        self._noise, honest_noise = regions.noise[0], float(np.fmax(regions.honest_noise[0], 0))
        self._least_score = min(_SUSPECT[overview.rounding] * max(honest_noise, 1e-3) ** 2, _LOST_SCORE)
        self._column_sums: Array | float = 0.0
        self._found: dict[str, tuple[int, str]] = {}  # how many of each kind, and a word on the first

    def examine(self, a: Tensor, b: Tensor, start: int, sums: Array) -> Array:
        """The chunk's rows that hold a fault. It begins at flat index `start`; `judge` gave `sums`."""
        source, quantized, sums = (a, b, sums) if self._source_is_first else (b, a, sums[[1, 0, 2]])
        chunk = self._whole._replace(source=source, quantized=quantized)
        columns = source.shape[-1]
        sums = sums.reshape(3, -1, columns // self.group)
        row_sums, rows = np.einsum("kij->ki", sums), np.zeros(0, int)
        if self._shape[-1] <= _LONGEST_ROW:
            self._column_sums = self._column_sums + np.einsum("kij->kj", sums)
            rows = self._faulty_rows(chunk, start, row_sums)
        groups = self._faulty_groups(chunk, start, sums, row_sums, rows)
        return np.concatenate([rows, groups // sums.shape[2]])

    def marks(self) -> list[Mark]:
        if not self._found and isinstance(self._column_sums, np.ndarray):
            self._examine_columns(self._column_sums)
        return [
            Mark(f"faulty {kind}", f"{count:,} found; {first}")
            for kind, (count, first) in self._found.items()
        ]

    def _note(self, kind: str, count: int, first: str) -> None:
        before, first = self._found.get(kind, (0, first))
        self._found[kind] = before + count, first

    def _gain_scores(self, sums: Array, size: int) -> Array:
        """How far each gain is from the tensor's, over the least that could be a fault."""
        energy, decoded_energy, error = sums
        gains = (energy + decoded_energy - error) / (2 * energy)
        scores: Array = np.abs(gains - self._gain) / min(
            self._noise * (_ROW_SLACK + SIGMAS / math.sqrt(size)), 0.3
        )
        return scores

    def _faulty_rows(self, chunk: Quantization, start: int, row_sums: Array) -> Array:
        columns = self._shape[-1]
        details: dict[int, str] = {}

        def test(rows: Array) -> Array:
            sample = chunk.sample(rows * columns, columns, len(rows))
            if sample.is_honest:
                return np.zeros(len(rows), bool)
            wrong = sample.has_wrong_gain(_ROW_SLACK, self._after_gptq, self._given_up / 2)
            details.update({rows[at]: describe_gain(sample, at) for at in np.flatnonzero(wrong)})
            return wrong

        rows = _confirm(self._gain_scores(row_sums, columns), 1, columns, test)
        if rows.size:
            where = list(unravel(start // columns + rows[0], self._shape[:-1]))
            self._note("rows", rows.size, f"in row {where}, {details[rows[0]]}")
        return rows

    def _examine_columns(self, column_sums: Array) -> None:
        rows, columns, block = math.prod(self._shape[:-1]), self._shape[-1], self._whole.block
        count = min(rows, _COLUMN_SAMPLE)
        details: dict[int, str] = {}

        def test(groups: Array) -> Array:
            starts = (groups[:, None] * self.group + np.arange(count) * rows // count * columns).ravel()
            runs = starts // block * block, block, len(groups)
            checks = []
            if self._given_up:
                checks.append((self._whole.sample(*runs), _ROW_SLACK))
            if self._given_up < _GIVEN_UP_IN_GRIDS:  # a grid format can give up one group entirely
                checks.append((self._whole.sample(*runs, starts % block // self.group), _COLUMN_SLACK))
            for sample, slack in checks:
                wrong = np.flatnonzero(sample.has_wrong_gain(slack, self._after_gptq, self._given_up))
                details.update({groups[at]: describe_gain(sample, at) for at in wrong})
            return np.isin(groups, list(details))

        scores = self._gain_scores(column_sums, rows * self.group)
        groups = _confirm(scores, 1, count * block, test)
        if groups.size:
            first = groups[0] * self.group
            where = f"{first}:{first + self.group}"
            self._note("columns", groups.size * self.group, f"in columns {where}, {details[groups[0]]}")

    def _faulty_groups(
        self, chunk: Quantization, start: int, sums: Array, row_sums: Array, faulty_rows: Array
    ) -> Array:
        size, details = self.group, dict[int, str]()

        def test(groups: Array) -> Array:
            details.update(self._test_groups(chunk, groups, sums[2]))
            return np.array([group in details for group in groups.tolist()])

        scores = self._group_scores(sums, row_sums)
        scores[faulty_rows] = 0
        groups = _confirm(scores.ravel(), self._least_score, chunk.block, test)
        if groups.size:
            *row, column = unravel(start + groups[0] * size, self._shape)
            where = ", ".join([*map(str, row), f"{column}:{column + size}"])
            count = np.unique(groups * size // chunk.spec.block_size).size
            self._note("blocks", count, f"[{where}] {details[groups[0]]}")
        return groups

    def _group_scores(self, sums: Array, row_sums: Array) -> Array:
        """Each group's squared error over its energy plus its row's mean. Blocks of zeros come first."""
        energy, decoded_energy, error = sums
        spec = self._whole.spec
        scores: Array = error / (energy + (row_sums[0] / energy.shape[1] + np.float32(1e-36))[:, None])
        if not decoded_energy.all():
            by_block = -1, spec.block_size // self.group
            is_zero = ~decoded_energy.reshape(by_block).any(axis=1, keepdims=True)
            is_held = energy.reshape(by_block) > 4 * self.group * underflow(spec) ** 2
            scores.reshape(by_block)[is_zero & is_held] += 1e6
        if not np.isfinite(row_sums[2].sum()):
            scores[~np.isfinite(error)] = np.inf
        return scores

    def _test_groups(self, chunk: Quantization, groups: Array, all_errors: Array) -> dict[int, str]:
        """Those of these groups that are faulty, and how."""
        per_block, rounding = chunk.block // self.group, self._overview.rounding
        blocks = groups // per_block * chunk.block, chunk.block, len(groups)
        sample, own = chunk.sample(*blocks), (np.arange(len(groups)), groups % per_block)
        if sample.is_honest:
            return {}
        errors, honest, energy = (
            sample.groups.error[own],
            sample.groups.honest_error[own],
            sample.groups.energy[own],
        )
        if rounding is Rounding.PLAIN:
            wrong = errors > honest + np.minimum(honest, energy / 4)
        else:
            # Importance can give up a block's small groups, or a few large ones, but not both.
            lost = sample.groups.error - 0.95 * sample.groups.energy
            wrong = ((lost > 0).mean(axis=1) > 0.5) & (lost.sum(axis=1) > 0)
            wrong &= errors > _LOST * honest
            if wrong.any():
                wrong[wrong] = errors[wrong] > self._lost * _usual_error(all_errors, groups[wrong], per_block)
            if rounding is Rounding.NEAREST:
                wrong |= sample.disorder[own] > MAX_DISORDER
        for method in methods(chunk.spec.name) if wrong.any() else ():  # some choose a rule for each block
            other = chunk._replace(method=method).sample(*blocks)
            wrong &= (other.honest != other.y)[own].any(axis=1)
        is_zero = ~sample.y.any(axis=(1, 2)) & (honest < 0.95 * energy)
        ratios = np.sqrt(errors / honest)
        return {
            groups[at]: "is all zeros" if is_zero[at] else f"has {ratios[at]:.3g} times the honest error"
            for at in np.flatnonzero(wrong | is_zero)
        }


def _usual_error(error: Array, groups: Array, per_block: int) -> Array:
    """A squared error that is high but usual for the row and the column of each of these groups."""
    rows, columns = np.divmod(groups, error.shape[1])
    some_rows, some_columns = (
        np.arange(0, length, max(1, length // _COLUMN_SAMPLE)) for length in error.shape
    )
    elsewhere = some_columns // per_block != columns[:, None] // per_block
    in_row = quantile(np.where(elsewhere, error[np.ix_(rows, some_columns)], np.nan), 0.75)
    elsewhere = some_rows != rows[:, None]
    in_column = quantile(np.where(elsewhere, error[np.ix_(some_rows, columns)].T, np.nan), 0.9)
    overall = np.median(error[np.ix_(some_rows, some_columns)])
    usual: Array = np.fmax(np.fmax(in_row, in_column), in_row * in_column / overall)
    return usual


def _confirm(scores: Array, least: float, size: int, test: Callable[[Array], Array]) -> Array:
    """The suspects that fail `test`, in order. Each has `size` values, and a score over `least`.

    They are tested from the highest score down, until a whole batch passes.
    """
    waiting, batch, found = np.flatnonzero(scores > least), _FIRST_BATCH, []
    while waiting.size:
        count = max(batch // size, 4)
        if count < waiting.size:
            waiting = waiting[np.argpartition(-scores[waiting], count)]
        found.append(waiting[:count][test(waiting[:count])])
        waiting, batch = waiting[count if found[-1].size else waiting.size :], min(4 * batch, _LARGEST_BATCH)
    return np.sort(np.concatenate(found)) if found else waiting
