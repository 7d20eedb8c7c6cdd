"""safetensors files, and the index that lists a model's shards."""

import json
from pathlib import Path

from .disk import InputFile
from .stored import Contents, InFile, Stored, lay_out
from .tensor_types import TYPES


def read(file: InputFile) -> Contents:
    from safetensors import SafetensorError, safe_open

    # The library checks the header, but hands out only copies and no offsets.
    try:
        with safe_open(file.path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise ValueError(f"it is a safetensors file that is cut short or corrupt ({error})") from None
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    header = json.loads(file.read(8, length).tobytes())
    metadata = header.pop("__metadata__", None) or {}
    tensors: dict[str, Stored] = {}
    for name, entry in header.items():
        kind = TYPES.get(entry["dtype"].lower())
        if kind is None:
            raise ValueError(f"tensor {name!r} is {entry['dtype']}, a type that pyquant cannot read")
        layout = lay_out(name, kind, tuple(entry["shape"]))
        tensors[name] = InFile(name, layout, file, 8 + length + entry["data_offsets"][0])
    return Contents(tensors, metadata)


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
