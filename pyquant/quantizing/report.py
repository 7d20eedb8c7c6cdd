"""What quantizing says of itself: to the user, and in the file's metadata."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ..core.registry import FORMATS
from ..core.text import some
from ..version import __version__
from .anatomy import NOT_A_WEIGHT
from .planning import Choice, Planner
from .recipes import COPY, RECIPES, recipe_like

CALIBRATED = "calibrated"  # the method on record for tensors that arrive encoded
_ABOUT_IMPORTANCE = "quantize.imatrix."
_GUESSED = 1024  # llama.cpp's mark on a file type that the source did not state


class Report(NamedTuple):
    """What `quantize_file` did, or in a dry run would do."""

    target: str | None  # None in a dry run
    type: str
    method: str | None  # as recorded in the metadata
    source_nbytes: int
    nbytes: int  # of the whole file
    bits_per_weight: float  # over every tensor, scales included
    tensors: dict[str, Choice]
    notes: list[str]

    @property
    def fallbacks(self) -> dict[str, Choice]:
        return {name: choice for name, choice in self.tensors.items() if choice.fallback_from}

    def __repr__(self) -> str:
        size = f"{self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits per weight"
        return f"<{self.type}: {len(self.tensors)} tensors, {size}, {len(self.fallbacks)} fallbacks>"


def _file_type(planner: Planner) -> Any:
    if planner.type != COPY:
        return planner.recipe.file_type
    kinds = Counter(choice.type for choice in planner.choices.values())
    guess = RECIPES[recipe_like(max(kinds, key=kinds.__getitem__, default="f32"))].file_type
    return planner.model.raw_metadata.get("general.file_type", guess | _GUESSED)


def _about_importance(planner: Planner) -> dict[str, Any]:
    """Files by name alone: models get published, and paths would tell of the machine that made them."""
    matrix, about = planner.matrix, dict[str, Any]()
    if isinstance(matrix.source, str | os.PathLike):
        about["file"] = Path(matrix.source).name
    if isinstance(texts := matrix.metadata.get("imatrix.datasets"), list) and texts:
        about["dataset"] = Path(str(texts[0])).name
    about["entries_count"] = len(matrix.names)
    if chunks := matrix.metadata.get("imatrix.chunk_count"):
        about["chunks_count"] = chunks
    return {_ABOUT_IMPORTANCE + key: value for key, value in about.items()}


def record(planner: Planner) -> dict[str, Any]:
    """The source's metadata, and how this file was made."""
    metadata = dict(planner.model.raw_metadata)
    metadata["general.quantization_version"] = 2
    metadata["general.file_type"] = _file_type(planner)
    metadata["pyquant.version"] = __version__
    used = Counter(choice.method for choice in planner.choices.values() if choice.method)
    if used:
        metadata = {key: value for key, value in metadata.items() if not key.startswith(_ABOUT_IMPORTANCE)}
        metadata["pyquant.method"] = next(
            m for m in (CALIBRATED, planner.method, *dict(used.most_common())) if m in used
        )
        pairs = {f"{c.type}={c.method}" for c in planner.choices.values() if c.method}
        metadata["pyquant.methods_by_type"] = sorted(pairs)
    elif not any(choice.type in FORMATS for choice in planner.choices.values()):
        metadata = {key: value for key, value in metadata.items() if not key.startswith("pyquant.method")}
    if planner.matrix.names:
        metadata |= _about_importance(planner)
    return {**metadata, **(planner.options.get("override_kv") or {}), **planner.changes}


def _without_importance(planner: Planner) -> list[str]:
    choices = planner.choices.items()
    return [name for name, c in choices if c.method not in (None, CALIBRATED) and not c.has_importance]


def _missing_entries(planner: Planner, *, usual: bool) -> list[str]:
    """With `usual`, those that llama-imatrix leaves out by default; without, the rest."""
    return [
        name
        for name in (_without_importance(planner) if planner.matrix.names else ())
        if planner.matrix.is_wanted(planner.source_names[name]) and planner.is_unobserved(name) == usual
    ]


def why_importance_is_needed(planner: Planner) -> str | None:
    if not (names := list(filter(planner.needs_importance, _without_importance(planner)))):
        return None
    kinds = " and ".join(dict.fromkeys(planner.choices[name].type for name in names))
    advice = "measure it with `pyquant calibrate SOURCE --text TEXT -o FILE`, and pass --imatrix FILE"
    if planner.matrix.source is not None:
        advice = "the importance matrix has none, so give them another type with --tensor-type"
    return f"{kinds} needs importance for {some(names)}; {advice}"


def alarms(planner: Planner) -> list[str]:
    """Signs that the options do not do what the user meant."""
    found = [f"no tensor's name matches {pattern}" for pattern in planner.unmatched_patterns()]
    found += [f"no name in the importance matrix contains {part}" for part in planner.matrix.unmatched()]
    if names := _missing_entries(planner, usual=False):
        found.append(f"the importance matrix has no entry for {some(names)}")
    return found


def notes(planner: Planner) -> list[str]:
    choices, found = planner.choices.items(), list(planner.model.notes)
    if planner.method:
        rest = [c for _, c in choices if c.method not in (None, planner.method, CALIBRATED)]
        for kind in dict.fromkeys(c.type + " with importance" * c.has_importance for c in rest):
            found.append(f"the method {planner.method} does not suit {kind}, which keeps its default")
    if names := [name for name, c in choices if c.source in FORMATS and not c.method and c.source == c.type]:
        found.append(f"already quantized, and copied: {some(names)}")
    if names := [name for name, c in choices if c.reason == NOT_A_WEIGHT]:
        found.append(f'matrices whose names do not end in "weight", and copied: {some(names)}')
    if names := [name for name, stored in planner.stored.items() if stored.layout.type.is_opaque]:
        found.append(f"of types that pyquant has no kernels for, and copied: {some(names)}")
    if names := sorted(planner.model.keys() - planner.source_names.values()):
        found.append(f"pruned: {some(names)}")
    if planner.model.container != "gguf":
        found.append(
            "tensors keep their names, which suits pyquant.load but not llama.cpp; for llama.cpp, quantize a "
            "checkpoint that has a config.json, without --keep-names"
        )
    if names := _missing_entries(planner, usual=True):
        found.append(f"quantized without importance, as usual: {some(names)}")
    return found
