"""safetensors files, and the index that lists a model's shards."""

import json
from pathlib import Path
from typing import Any

from .disk import InputFile
from .stored import Contents, InFile, Stored, lay_out
from .tensor_types import TYPES, TensorType

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def _describe(name: str, entry: Any, file: InputFile, base: int) -> InFile:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
            all(type(length) is int for length in shape) and 0 <= start <= end
        ):
            # F4, F6 and whatever comes later have no NumPy type, and open as their bytes.
            kind = TYPES.get(dtype.lower())
            kind = kind if kind and kind.numpy_name else TensorType(dtype.lower(), None, 0, 0)
            layout = lay_out(name, kind, tuple(shape))
            if not kind.block_size or layout.nbytes == end - start:
                return InFile(name, layout._replace(nbytes=end - start), file, base + start)
    raise ValueError(f"it is corrupt: the type, shape and offsets of tensor {name[:200]!r} do not agree")


def read(file: InputFile) -> Contents:
    """The safetensors library gives no offsets, and refuses a whole file for one type newer than itself."""
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if length > min(file.size - 8, MAX_HEADER_BYTES):
        raise ValueError(f"it is cut short or corrupt: it claims a header of {length:,} bytes")
    try:
        header = json.loads(file.read(8, length).tobytes().decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is a safetensors file whose header is corrupt ({error})") from None
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("it is corrupt: its __metadata__ is not a map of strings")
    end = 8 + length
    tensors = {name: _describe(name, entry, file, end) for name, entry in header.items()}
    for start, nbytes in sorted((t.offset, t.layout.nbytes) for t in tensors.values() if t.layout.nbytes):
        if start != end:
            raise ValueError(f"it is corrupt: its tensors overlap or leave a gap at byte {min(start, end):,}")
        end += nbytes
    if end != file.size:
        raise ValueError(f"it is corrupt: its last {file.size - end:,} bytes belong to no tensor")
    return Contents(dict[str, Stored](tensors), metadata)


def read_index(path: Path) -> dict[str, Path]:
    """The shard that holds each tensor."""
    try:
        shards = {name: Path(shard) for name, shard in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path} is not a safetensors index: that is JSON with a weight_map") from None
    for shard in set(shards.values()):
        if shard.anchor or ".." in shard.parts:
            raise ValueError(f"{path} names a shard outside its folder, {shard}")
    return {name: path.parent / shard for name, shard in shards.items()}
