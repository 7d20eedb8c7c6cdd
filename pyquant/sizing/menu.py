"""The types that each tensor may take, and the best of them for a size."""

import statistics
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.registry import FORMATS
from ..core.text import some
from ..files import Model
from ..files.stored import Stored, lay_out
from ..files.tensor_types import TYPES
from ..quantizing import Choice, Planner, Report, quantize_file
from ..quantizing.options import Importance
from . import knapsack
from .budgets import Budget
from .losses import formats_for
from .measurement import Measurement
from .requests import planning

_ALIGNMENT = 32  # of each tensor in a GGUF
_SLACK = 0.006  # of the size, that may go unused


class Selection(NamedTuple):
    options: dict[str, Any]  # for `quantize_file`, with no type
    report: Report  # of a dry run
    predicted_kl: float
    notes: list[str]


def stand_ins(choices: Mapping[str, Choice], names: Collection[str]) -> dict[str, Stored]:
    """For a dry run's `encoded`: those of `names` that will be quantized, without their bytes."""
    return {
        name: Stored(lay_out(name, TYPES[choice.type], choice.shape), lambda: np.empty(0))
        for name, choice in choices.items()
        if choice.method and name in names
    }


def _too_small(nbytes: int, least: int) -> ValueError:
    return ValueError(
        f"the model does not fit in {nbytes:,} bytes; the least that it can take is {least} bytes "
        f"({-(-least // 100_000) / 10:.1f} MB)"
    )


class Menu:
    """Needs no measurement to refuse a size, so that it can do so before the model is run."""

    def __init__(self, model: Model, options: Mapping[str, Any], calibrate: bool) -> None:
        self._model, self._options = model, dict(options)
        self._given = Importance(options)  # type: ignore[arg-type]
        # The first plan only shows which tensors no option has claimed.
        planner = Planner(model, "q8_0", **{**planning(options), "pure": False})
        self._layouts = {name: planner.stored[name].layout for name in planner.choices}
        self._sizes = {name: self._sizes_of(name) for name in planner.free}
        if not self._sizes:
            raise ValueError("these options leave no tensor's type to be chosen")
        self._weights = sum(layout.size for layout in self._layouts.values())
        self._fixed = sum(c.nbytes for name, c in planner.choices.items() if name not in self._sizes)
        self._quantized = [name for name, c in planner.choices.items() if c.method or name in self._sizes]
        self._smallest = {name: min(sizes, key=sizes.__getitem__) for name, sizes in self._sizes.items()}
        self._least_tensors = self._fixed + sum(min(sizes.values()) for sizes in self._sizes.values())
        self.least = self._try(self._smallest, {}, self._quantized if calibrate else ())[1].nbytes

    def _sizes_of(self, name: str) -> dict[str, int]:
        layout = self._layouts[name]
        kinds = [spec.name for spec in formats_for(layout.columns)]
        kinds += [
            layout.type.name if layout.type.name in ("bf16", *FORMATS) else "f16"
        ]  # which loses nothing
        return {kind: -(-TYPES[kind].nbytes(layout.shape) // _ALIGNMENT) * _ALIGNMENT for kind in kinds}

    def _try(
        self, assigned: dict[str, str], measurement: Measurement, calibrated: Collection[str]
    ) -> tuple[dict[str, Any], Report]:
        """The importance that the user gave comes first. A tensor with none gets equal importance."""
        imatrix: dict[str, Any] = {}
        for name in filter(self._given.is_wanted, self._quantized):
            shape = self._layouts[name].shape
            if name in self._given.names:
                imatrix[name] = self._given.all[name]
            else:
                imatrix[name] = measurement[name].importance if name in measurement else np.ones(shape[-1])
        options = {**self._options, "assigned": assigned, "imatrix": imatrix}
        choices = Planner(self._model, None, **planning(options)).choices
        encoded = stand_ins(choices, calibrated)
        return options, quantize_file(self._model, None, None, encoded=encoded, dry_run=True, **options)

    def check(self, budget: Budget) -> None:
        if budget.nbytes is not None and budget.nbytes < self.least:
            raise _too_small(budget.nbytes, self.least)
        least_bits = -(-8000 * self._least_tensors // self._weights) / 1000
        if budget.bits_per_weight is not None and budget.bits_per_weight < least_bits:
            raise ValueError(
                f"the model does not fit in {budget.bits_per_weight:g} bits per weight; the least that "
                f"it can take is {least_bits:g}"
            )

    def _losses(self, name: str, measurement: Measurement) -> Mapping[str, float]:
        """A tensor that never ran is taken to matter as much, for each weight, as the median one."""
        if name in measurement:
            return measurement[name].losses
        shares: dict[str, list[float]] = {}
        for other, sensitivity in measurement.items():
            for kind, loss in sensitivity.losses.items():
                shares.setdefault(kind, []).append(loss / self._model.stored[other].layout.size)
        return {kind: statistics.median(values) * self._layouts[name].size for kind, values in shares.items()}

    def _loss(self, name: str, kind: str, losses: Mapping[str, float]) -> float:
        return losses.get(kind, np.inf) if kind in FORMATS and kind != self._layouts[name].type.name else 0.0

    def choose(self, budget: Budget, measurement: Measurement, calibrated: Collection[str] = ()) -> Selection:
        losses = {name: self._losses(name, measurement) for name in self._quantized}
        groups: dict[str, list[str]] = {}
        for name in self._sizes:
            groups.setdefault(measurement[name].parameter if name in measurement else name, []).append(name)
        offers = [
            {
                kind: (
                    sum(self._sizes[name][kind] for name in names),
                    min(1e9, sum(self._loss(name, kind, losses[name]) for name in names)),
                )
                for kind in self._sizes[names[0]]
                if all(kind in self._sizes[name] for name in names)
            }
            for names in groups.values()
        ]

        if budget.nbytes is None:
            allowed = int((budget.bits_per_weight or 0) * self._weights / 8)
            capacity = allowed - self._fixed
        else:
            allowed = budget.nbytes
            capacity = allowed - (self.least - self._least_tensors) - self._fixed
        while True:  # The metadata lists the types in use, so the first plan may be a little too large.
            items = [list(offer.values()) for offer in offers]
            picks = knapsack.solve(items, capacity, int(_SLACK * allowed), _ALIGNMENT)
            kinds = [list(offer)[pick] for offer, pick in zip(offers, picks, strict=True)]
            assigned = {
                name: kind for names, kind in zip(groups.values(), kinds, strict=True) for name in names
            }
            is_least = capacity < self._least_tensors - self._fixed
            options, report = self._try(self._smallest if is_least else assigned, measurement, calibrated)
            if budget.nbytes is None or report.nbytes <= allowed:
                break
            if is_least:
                raise _too_small(allowed, report.nbytes)
            capacity = sum(item[pick][0] for item, pick in zip(items, picks, strict=True)) - (
                report.nbytes - allowed
            )
        kl = sum(self._loss(name, report.tensors[name].type, losses[name]) for name in self._quantized)
        notes = []
        if unmeasured := [name for name in self._sizes if name not in measurement]:
            notes.append(f"not run as a layer, so taken to be of typical sensitivity: {some(unmeasured)}")
        used = report.nbytes if budget.nbytes is not None else report.bits_per_weight * self._weights / 8
        if used < 0.99 * allowed:
            notes.append(f"no better choice of types comes within 1% of {budget.label}")
        return Selection(options, report, kl, [*notes, f"predicted KL divergence {kl:.4f}"])
