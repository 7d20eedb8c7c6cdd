"""pyquant.quantize_file"""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.arrays import UINT8, empty
from ..core.registry import FormatLike, find_isa
from ..core.threads import for_each, thread_count
from ..files import Model, gguf, load
from ..files.disk import PathLike
from ..files.stored import Piece, Stored, Tensor, from_bytes, in_memory
from ..files.writing import OutputFile, Progress, Writable, write_files
from . import converting, report
from .options import Options
from .planning import Choice, Planner
from .report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack


def open_source(source: PathLike | Model, keep_names: bool = False) -> Model:
    """The model to quantize. A checkpoint with a config.json comes as llama.cpp names and lays it out."""
    if isinstance(source, Model):
        return source
    if Path(source).suffix == ".gguf":
        return load(source)
    from .. import models  # which a GGUF is spared the time to import

    return models.load(source, keep_names=keep_names)


def plan(
    source: PathLike | Model,
    type: FormatLike | int | None,
    *,
    threads: int | None = None,
    **options: Unpack[Options],
) -> dict[str, Choice]:
    """What `quantize_file` would do with each tensor, given the same keywords, in the order of writing."""
    return Planner(open_source(source, options.get("keep_names", False)), type, **options).choices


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
        choices[name] = choice._replace(method=report.CALIBRATED, has_importance=False)
    return tensors


def _fit_in_buffers(threads: int, mebibytes: int | None) -> tuple[int, int]:
    """The threads, and the weights in the piece that each holds."""
    if mebibytes is None:
        return threads, converting.PIECE_WEIGHTS
    if operator.index(mebibytes) < 1:
        raise ValueError(f"the largest buffer must be 1 MiB or more, not {mebibytes}")
    weights = (mebibytes << 20) // converting.BYTES_PER_WEIGHT
    piece = min(converting.PIECE_WEIGHTS, 1 << weights.bit_length() - 1)
    return min(threads, weights // piece), piece


def _make_tensors(planner: Planner, encoded: Mapping[str, Any], piece_weights: int) -> dict[str, Writable]:
    tensors = _use_encoded(planner.choices, encoded)
    for name, choice in planner.choices.items():
        stored = planner.stored[name]
        if name not in tensors and choice.type != stored.layout.type.name:
            importance = partial(planner.importance, name, choice) if choice.has_importance else lambda: None
            tensors[name] = converting.Converted(name, stored, choice, importance, piece_weights)
        tensors.setdefault(name, stored)
    return tensors


def _arrange_files(
    target: str, planner: Planner, tensors: Mapping[str, Writable], metadata: Mapping[str, Any]
) -> list[OutputFile]:
    """The target, or with `keep_split` a shard for each of the source's. The first holds the metadata."""
    files, count = [], len(planner.shards)
    for index, names in enumerate(planner.shards):
        path = target
        if planner.options.get("keep_split"):
            path = f"{target.removesuffix('.gguf')}-{index + 1:05}-of-{count:05}.gguf"
        split = (index, count, len(tensors)) if count > 1 else None
        files.append(OutputFile(path, {n: tensors[n] for n in names}, {} if index else metadata, split))
    return files


def quantize_file(
    source: PathLike | Model,
    target: PathLike | None,
    type: FormatLike | int | None,
    *,
    encoded: Mapping[str, Any] | None = None,
    threads: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Report:
    """Quantizes a model file, a checkpoint or a hub model to a GGUF, which appears whole or not at all.

    `type` is a mix such as "q4_k_m", and docs/files.md lists the options. The QTensors in `encoded` are
    written in place of the source's. `progress(done, total)` is called on the caller's thread.
    """
    find_isa(None)  # a wrong PYQUANT_ISA shows here, and not as a fault of some tensor
    threads, piece_weights = _fit_in_buffers(thread_count(threads, 1e18), options.get("max_buffer_size"))
    if target is None and not dry_run:
        raise TypeError("target is None, which suits only a dry run")
    model = open_source(source, options.get("keep_names", False))
    if target is not None and not options.get("keep_split"):
        model.check_target(target, options.get("imatrix"))
    if model.raw_metadata.get("general.type") == "imatrix":
        raise ValueError(f"{model.path} is an importance matrix; give it as --imatrix, beside its model")
    planner = Planner(model, type, **options)
    tensors, metadata = _make_tensors(planner, encoded or {}, piece_weights), report.record(planner)
    files = _arrange_files("" if target is None else os.fspath(target), planner, tensors, metadata)
    for file in files if target is not None and options.get("keep_split") else ():
        model.check_target(file.path, options.get("imatrix"))

    layouts = {name: tensor.layout for name, tensor in tensors.items()}
    alarms, notes = gguf.beyond_ggml(layouts, metadata) + report.alarms(planner), report.notes(planner)
    if lack := report.why_importance_is_needed(planner):
        if not dry_run:
            raise ValueError(lack)
        notes.append(lack)
    for alarm in alarms:
        warnings.warn(alarm, stacklevel=2)
    if not dry_run:
        write_files(files, threads, progress)

    weights = sum(layout.size for layout in layouts.values())
    return Report(
        None if dry_run else os.fspath(files[0].path),
        planner.type,
        metadata.get("pyquant.method"),
        source_nbytes=sum(file.size for file in model.files),
        nbytes=sum(file.size for file in files),
        bits_per_weight=8 * sum(layout.nbytes for layout in layouts.values()) / max(weights, 1),
        tensors=planner.choices,
        notes=alarms + notes,
    )


def _gather(tensor: Writable, threads: int) -> Tensor:
    kind, shape, nbytes = tensor.layout
    data = empty((nbytes,), UINT8)

    def fill(piece: Piece) -> None:
        part = piece[1]()
        data[piece[0] : piece[0] + part.size] = part

    for_each(fill, tensor.pieces(), threads)
    return from_bytes(data, kind, shape)


def quantized(
    source: PathLike | Model,
    type: FormatLike | int | None,
    *,
    threads: int | None = None,
    **options: Unpack[Options],
) -> tuple[Model, Report]:
    """The model that `quantize_file` would write, and its report. Each look-up quantizes one tensor."""
    model = open_source(source, options.get("keep_names", False))
    planner, count = Planner(model, type, **options), thread_count(threads, 1e18)
    if lack := report.why_importance_is_needed(planner):
        raise ValueError(lack)
    stored = {
        name: tensor if isinstance(tensor, Stored) else Stored(tensor.layout, partial(_gather, tensor, count))
        for name, tensor in _make_tensors(planner, {}, converting.PIECE_WEIGHTS).items()
    }
    result = Model(model.path, stored, report.record(planner), files=model.files, container="gguf")
    return result, quantize_file(model, None, type, dry_run=True, **options)
