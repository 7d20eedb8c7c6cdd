"""pyquant.quantize_file"""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..core.registry import FORMATS, FormatLike, find_isa
from ..core.threads import thread_count
from ..version import __version__
from . import gguf
from .converting import Converted
from .disk import PathLike, check_not_among
from .loading import Model, load
from .planning import NOT_A_WEIGHT, Choice, Planner, some
from .stored import in_memory
from .writing import Progress, Writable, write_gguf

CALIBRATED = "calibrated"  # the method on record for tensors that arrive encoded
_ABOUT_IMPORTANCE = "quantize.imatrix."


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


def check_not_input(target: PathLike, model: Model, *others: object) -> None:
    check_not_among(target, model.path, *(file.path for file in model.files), *others)


def _use_encoded(choices: dict[str, Choice], encoded: Mapping[str, Any]) -> dict[str, Writable]:
    tensors: dict[str, Writable] = {}
    for name, value in encoded.items():
        if name not in choices:
            raise ValueError(f"encoded has a tensor {name!r}, and the source does not")
        choice, tensors[name] = choices[name], in_memory(name, value)
        kind, shape, _ = tensors[name].layout
        if (kind.name, shape) != (choice.type, choice.shape):
            raise ValueError(
                f"encoded[{name!r}] must be {choice.type} {choice.shape}, not {kind.name} {shape}"
            )
        choices[name] = choice._replace(method=CALIBRATED, has_importance=False)
    return tensors


def _record(planner: Planner) -> dict[str, Any]:
    """The source's metadata, and how this file was made."""
    metadata = dict(planner.model.raw_metadata)
    metadata["general.quantization_version"] = 2
    metadata["general.file_type"] = planner.recipe.file_type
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
    if given := planner.matrix.importance:
        file, about = planner.options.imatrix, planner.matrix.metadata
        # Names alone: models get published, and whole paths would tell of the machine that made them.
        if isinstance(file, str | os.PathLike):
            metadata[_ABOUT_IMPORTANCE + "file"] = Path(file).name
        if isinstance(texts := about.get("imatrix.datasets"), list) and texts:
            metadata[_ABOUT_IMPORTANCE + "dataset"] = Path(str(texts[0])).name
        metadata[_ABOUT_IMPORTANCE + "entries_count"] = len(given)
        if chunks := about.get("imatrix.chunk_count"):
            metadata[_ABOUT_IMPORTANCE + "chunks_count"] = chunks
    return metadata


def _lacking_importance(planner: Planner) -> tuple[list[str], list[str]]:
    """Those that llama-imatrix leaves out by default, and the rest."""
    usual: list[str] = []
    unusual: list[str] = []
    for name, choice in planner.choices.items() if planner.matrix.importance else ():
        if choice.method not in (None, CALIBRATED) and not choice.has_importance:
            (usual if planner.anatomy.roles[name] in ("embedding", "output") else unusual).append(name)
    return usual, unusual


def _notes(planner: Planner) -> list[str]:
    choices, notes = planner.choices.items(), []
    if planner.method:
        rest = [c for _, c in choices if c.method not in (None, planner.method, CALIBRATED)]
        for kind in dict.fromkeys(c.type + " with importance" * c.has_importance for c in rest):
            notes.append(f"the method {planner.method} does not suit {kind}, which keeps its default")
    if names := [name for name, c in choices if c.source in FORMATS and not c.method and c.source == c.type]:
        notes.append(f"already quantized, and copied: {some(names)}")
    if names := [name for name, c in choices if c.reason == NOT_A_WEIGHT]:
        notes.append(f'matrices whose names do not end in "weight", and copied: {some(names)}')
    stored = planner.model.stored
    if names := [name for name, c in choices if stored[name].layout.type.is_opaque]:
        notes.append(f"of types that pyquant has no kernels for, and copied: {some(names)}")
    if planner.model.container != "gguf":
        notes.append(
            "tensors keep their names, for pyquant and similar loaders; llama.cpp needs its own converter "
            "first: run its convert_hf_to_gguf.py, then quantize that GGUF"
        )
    return notes


def quantize_file(
    source: PathLike | Model,
    target: PathLike | None,
    type: FormatLike,
    *,
    encoded: Mapping[str, Any] | None = None,
    threads: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Quantizes any model that `load` opens to one GGUF, which appears whole or not at all.

    `type` is a mix such as "q4_k_m". `options` are pure, embedding_type, output_type, leave_output_tensor,
    tensor_types, imatrix, method and allow_requantize. The QTensors in `encoded` are written in place of
    the source's tensors of those names. `progress(done, total)` is called on the caller's thread.
    """
    find_isa(None)  # a wrong PYQUANT_ISA shows here, and not as a fault of some tensor
    threads = thread_count(threads, 1e18)
    model = source if isinstance(source, Model) else load(source)
    if target is not None:
        check_not_input(target, model, options.get("imatrix"))
    elif not dry_run:
        raise TypeError("target is None, which suits only a dry run")
    planner = Planner(model, type, **options)
    choices, given = planner.choices, _use_encoded(planner.choices, encoded or {})
    tensors: dict[str, Writable] = {}
    for name, choice in choices.items():
        tensors[name] = given.get(name, model.stored[name])
        if name not in given and choice.type != choice.source:
            importance = partial(planner.importance, name, choice) if choice.has_importance else lambda: None
            tensors[name] = Converted(name, model.stored[name], choice, importance)
    layouts, metadata = {name: tensor.layout for name, tensor in tensors.items()}, _record(planner)

    usual, unusual = _lacking_importance(planner)
    alarms = gguf.beyond_ggml(layouts)
    alarms += [f"no tensor's name matches {pattern}" for pattern in planner.unmatched_patterns()]
    alarms += [f"the importance matrix has no entry for {some(unusual)}"] if unusual else []
    for alarm in alarms:
        warnings.warn(alarm, stacklevel=2)
    notes = (
        alarms
        + _notes(planner)
        + ([f"quantized without importance, as usual: {some(usual)}"] if usual else [])
    )

    if target is None or dry_run:
        written, size = None, gguf.arrange(layouts, metadata)[2]
    else:
        written, size = os.fspath(target), write_gguf(target, tensors, metadata, threads, progress)
    weights = sum(layout.size for layout in layouts.values())
    bits = 8 * sum(choice.nbytes for choice in choices.values()) / max(weights, 1)
    source_size = sum(file.size for file in model.files)
    return Report(
        written, planner.type, metadata.get("pyquant.method"), source_size, size, bits, choices, notes
    )
