"""pyquant.save, and the loop that writes every GGUF: threads each make a piece and write it in its place."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from ..core.threads import for_each
from . import gguf
from .disk import Draft, PathLike, atomic_output
from .model import Model
from .stored import Layout, Piece, in_memory
from .tensor_types import check_in_gguf

Progress = Callable[[float, float], None]  # (done, total)

_MAX_THREADS = 48  # each holds up to 5 MB, and the memory used must not follow the machine's size


class Writable(Protocol):
    layout: Layout

    def pieces(self) -> Iterator[Piece]: ...


class OutputFile:
    """A GGUF, or one shard of it, laid out and ready to be written."""

    def __init__(
        self,
        path: PathLike,
        tensors: Mapping[str, Writable],
        metadata: Mapping[str, Any],
        split: tuple[int, int, int] | None = None,
    ) -> None:
        if Path(path).suffix.lower() in (".safetensors", ".npy", ".npz", ".json"):
            raise ValueError(f"pyquant writes only GGUF, so {path} would be misnamed; end it in .gguf")
        self.path, self.tensors = path, tensors
        layouts = {name: tensor.layout for name, tensor in tensors.items()}
        self.header, self._starts, self.size = gguf.arrange(layouts, metadata, split)

    def pieces(self) -> Iterator[Piece]:
        for start, tensor in zip(self._starts, self.tensors.values(), strict=True):
            yield from ((start + offset, make) for offset, make in tensor.pieces())


def write_files(files: Sequence[OutputFile], threads: int = 1, progress: Progress | None = None) -> None:
    """No file appears until all are whole. One thread's reading and writing overlap the others' work."""
    total = sum(tensor.layout.nbytes for file in files for tensor in file.tensors.values())

    def write(job: tuple[Draft, Piece]) -> None:
        draft, (offset, make) = job
        draft.write(offset, make().data)

    def report() -> None:
        if progress:
            progress(sum(draft.written for draft in drafts), total)

    with ExitStack() as outputs:
        drafts = {outputs.enter_context(atomic_output(file.path, file.size)): file for file in files}
        jobs = ((draft, piece) for draft, file in drafts.items() for piece in file.pieces())
        for_each(write, jobs, min(threads, _MAX_THREADS), report)
        report()
        for draft, file in drafts.items():
            draft.write(0, file.header)  # last, so that what a crash leaves behind cannot pass for a model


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
        stored, metadata = tensors.stored, tensors.raw_metadata if metadata is None else metadata
    else:
        stored = {name: in_memory(name, value) for name, value in tensors.items()}
    layouts = {name: tensor.layout for name, tensor in stored.items()}
    for name, layout in layouts.items():
        check_in_gguf(layout.type, f"tensor {name!r}")
    file = OutputFile(path, stored, metadata or {})
    for note in gguf.beyond_ggml(layouts, metadata or {}):
        warnings.warn(note, stacklevel=2)
    write_files([file])
