"""llama.cpp's importance matrices: for each weight tensor, the mean square of each of its inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array, Floats
from . import gguf
from .disk import InputFile, PathLike
from .loading import load, refuse_lfs_pointer
from .metadata import Cursor
from .writing import save

_SUMS, _COUNTS = ".in_sum2", ".counts"
_MAX_DAT_BYTES = 1 << 32  # those of the largest models are about 1 GB


class ImportanceMatrix(NamedTuple):
    importance: dict[str, Floats]  # (experts, columns); the older form has all its experts in one row
    metadata: dict[str, Any]


def _means(name: str, sums: Array, counts: Array) -> Floats:
    """An expert that no token reached counts as having 1 throughout."""
    if not sums.size or not counts.size or sums.size % counts.size:
        raise ValueError(f"entry {name!r} has {sums.size} sums for {counts.size} counts")
    with np.errstate(invalid="ignore"):
        if not all((np.isfinite(values) & (values >= 0)).all() for values in (sums, counts)):
            raise ValueError(f"entry {name!r} holds a value that is negative, infinite or NaN")
    whole = np.floor(counts.reshape(-1, 1).astype(np.float64) + 0.5).astype(np.float32)
    return np.where(whole > 0, sums.reshape(counts.size, -1) / np.maximum(whole, 1), np.float32(1))


def _from_gguf(tensors: Mapping[str, Any]) -> dict[str, Floats]:
    importance = {}
    for name in dict.fromkeys(key.rpartition(".")[0] for key in tensors if key.endswith((_SUMS, _COUNTS))):
        sums, counts = tensors.get(name + _SUMS), tensors.get(name + _COUNTS)
        if not all(isinstance(part, np.ndarray) and part.dtype == np.float32 for part in (sums, counts)):
            raise ValueError(f"entry {name!r} needs both {_SUMS} and {_COUNTS}, in float32")
        importance[name] = _means(name, np.asarray(sums), np.asarray(counts))
    return importance


def _from_dat(file: InputFile) -> ImportanceMatrix:
    refuse_lfs_pointer(file)
    cursor, importance, metadata = Cursor(file, _MAX_DAT_BYTES), {}, {}
    (entries,) = cursor.numbers("I", "the number of entries")
    if entries > gguf.MAX_ENTRIES:
        raise ValueError("it is neither a GGUF nor a .dat file")
    for _ in range(entries):
        name = cursor.string("an entry's name", "I")
        calls, length = cursor.numbers("iI", f"entry {name[:200]!r}")
        sums = np.frombuffer(cursor.take(4 * length, f"entry {name[:200]!r}"), "<f4")
        importance[name] = _means(name, sums, np.array(max(calls, 1)))
    if cursor.at < file.size:  # the oldest files end before these
        (metadata["imatrix.chunk_count"],) = cursor.numbers("I", "the number of chunks")
    if cursor.at < file.size:
        metadata["imatrix.datasets"] = [cursor.string("the text's name", "I")]
    return ImportanceMatrix(importance, metadata)


def read(path: PathLike) -> ImportanceMatrix:
    """Reads the GGUF form or the older .dat form, whatever the file's name."""
    file = InputFile(Path(path))
    model = load(path) if file.first_bytes().startswith(gguf.MAGIC) else None
    try:
        matrix = _from_dat(file) if model is None else ImportanceMatrix(_from_gguf(model), model.metadata)
        if not matrix.importance:
            raise ValueError("it has no entries")
    except ValueError as error:
        advice = "`pyquant calibrate` makes one from a model and a text"
        raise ValueError(f"cannot read {path} as an importance matrix: {error}. {advice}") from None
    return matrix


def write(
    path: PathLike,
    entries: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    datasets: Sequence[str] = (),
    chunk_count: int = 0,
    chunk_size: int = 0,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes the GGUF form. An entry is (each input's sum of squares, the token count), maybe per expert."""
    tensors: dict[str, Array] = {}
    for name in sorted(entries):
        sums, counts = (np.asarray(part, np.float32) for part in entries[name])
        tensors[name + _SUMS] = sums.reshape(_means(name, sums, counts).shape)
        tensors[name + _COUNTS] = counts.reshape(-1, 1)
    required = {
        "general.type": "imatrix",
        "imatrix.datasets": list(datasets),
        "imatrix.chunk_count": np.uint32(chunk_count),
        "imatrix.chunk_size": np.uint32(chunk_size),
    }
    save(path, tensors, {**required, **(metadata or {})})
