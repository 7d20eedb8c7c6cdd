"""pyquant.save, and the loop that writes every GGUF: threads each make a piece and write it in its place."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from . import gguf
from .disk import Draft, PathLike, atomic_output
from .loading import Model
from .stored import Layout, Piece, in_memory
from .tensor_types import check_in_gguf

Progress = Callable[[float, float], None]  # (done, total)

_MAX_THREADS = 48  # each holds up to 5 MB, and the memory used must not follow the machine's size


class Writable(Protocol):
    layout: Layout

    def pieces(self) -> Iterator[Piece]: ...


def _fill(draft: Draft, pieces: Iterator[Piece], threads: int, report: Callable[[int], None]) -> None:
    """One thread's reading and writing overlap the others' quantizing. Only the caller's thread reports."""
    taking = threading.Lock()
    errors: list[BaseException] = []

    def work(report: Callable[[int], None] | None = None) -> None:
        try:
            while not errors:
                with taking:
                    piece = next(pieces, None)
                if piece is None:
                    return
                offset, make = piece
                draft.write(offset, make().data)
                if report:
                    report(draft.written)
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=work) for _ in range(min(threads, _MAX_THREADS) - 1)]
    try:
        for helper in helpers:
            helper.start()
        work(report)
    except BaseException as error:
        errors.append(error)
    for helper in helpers:
        if helper.is_alive():
            helper.join()
    if errors:
        raise errors[0]
    report(draft.written)


def write_gguf(
    path: PathLike,
    tensors: Mapping[str, Writable],
    metadata: Mapping[str, Any],
    threads: int = 1,
    progress: Progress | None = None,
) -> int:
    """Returns the file's size."""
    if Path(path).suffix.lower() in (".safetensors", ".npy", ".npz"):
        raise ValueError(f"pyquant writes only GGUF, so {path} would be misnamed; end it in .gguf")
    layouts = {name: tensor.layout for name, tensor in tensors.items()}
    header, starts, size = gguf.arrange(layouts, metadata)
    total = sum(layout.nbytes for layout in layouts.values())
    pieces = (
        (start + offset, make)
        for start, tensor in zip(starts, tensors.values(), strict=True)
        for offset, make in tensor.pieces()
    )
    with atomic_output(path, size) as draft:
        _fill(draft, pieces, threads, lambda done: progress(done, total) if progress else None)
        # Last, so that what a crash leaves behind cannot pass for a model.
        draft.write(0, header)
    return size


def save(path: PathLike, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
    """Writes arrays and quantized tensors as one GGUF, which appears whole or not at all.

    If `tensors` is a model from `pyquant.load`, `metadata` defaults to its own.
    """
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise TypeError("tensors and metadata must be mappings, such as {'name': array}")
    for name in tensors:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a string, not {name!r}")
    if isinstance(tensors, Model):
        stored, metadata = tensors.stored, tensors.metadata if metadata is None else metadata
    else:
        stored = {name: in_memory(name, value) for name, value in tensors.items()}
    layouts = {name: tensor.layout for name, tensor in stored.items()}
    for name, layout in layouts.items():
        check_in_gguf(layout.type, f"tensor {name!r}")
    for note in gguf.beyond_ggml(layouts):
        warnings.warn(note, stacklevel=2)
    write_gguf(path, stored, metadata or {})
