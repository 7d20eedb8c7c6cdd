"""The GGUF container: a header of metadata and tensor descriptions, then the tensors' bytes, each aligned."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from .disk import InputFile
from .metadata import MAX_HEADER_BYTES, Cursor, encode_entry, encode_string, is_nested
from .stored import MAX_AXES, Contents, InFile, Layout, Stored, lay_out
from .tensor_types import type_of_number

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 18  # of tensors, and of metadata keys; the largest models have under 100,000 tensors
MAX_ALIGNMENT = 1 << 21
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

_GGML_NAME_BYTES = 63
_GGML_AXES = 4


def _alignment(metadata: Mapping[str, Any]) -> int:
    given = metadata.get("general.alignment", 32)
    alignment = int(given) if hasattr(given, "__index__") else 0
    if not 0 < alignment <= MAX_ALIGNMENT or alignment & (alignment - 1):
        raise ValueError(f"general.alignment must be a power of two up to {MAX_ALIGNMENT}, not {given!r:.40}")
    return alignment


def _read_counts(cursor: Cursor) -> tuple[int, int]:
    _, version, tensors, keys = cursor.numbers("4sIQQ", "the header")
    if version and not version & 0xFFFF:
        raise ValueError("it is a big-endian GGUF; gguf-convert-endian, in the gguf package, converts those")
    if version not in (2, 3):
        raise ValueError(f"it is GGUF version {version}, and only versions 2 and 3 can be read")
    claim = f"a header of {tensors:,} tensors and {keys:,} metadata keys"
    cursor.expect(24 * tensors + 13 * keys, claim)  # their smallest sizes
    if max(tensors, keys) > MAX_ENTRIES:
        raise ValueError(f"{claim} is past the limit of {MAX_ENTRIES:,} each")
    return tensors, keys


def _read_description(cursor: Cursor) -> tuple[str, Layout, int]:
    name = cursor.string("a tensor's name")
    what = f"tensor {name[:200]!r}"
    (axes,) = cursor.numbers("I", what)
    if axes > MAX_AXES:
        raise ValueError(f"{what} claims {axes:,} axes")
    *lengths, number, offset = cursor.numbers(f"{axes}QIQ", what)
    return name, lay_out(name, type_of_number(number), tuple(lengths[::-1])), offset


def read(file: InputFile) -> Contents:
    cursor = Cursor(file)
    tensor_count, key_count = _read_counts(cursor)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string("a metadata key")
        what = f"metadata {key[:200]!r}"
        if not key or key in metadata:
            raise ValueError(f"it is corrupt: {what} is {'there twice' if key else 'an empty key'}")
        metadata[key] = cursor.value(cursor.numbers("I", what)[0], what)
    descriptions = [_read_description(cursor) for _ in range(tensor_count)]
    alignment = _alignment(metadata)
    base = cursor.at + -cursor.at % alignment

    # Each tensor must end before the next begins, and that is all we know of the size of an unknown type.
    starts = sorted(base + offset for _, layout, offset in descriptions if layout.size)
    ends = dict(zip(starts, [*starts[1:], file.size], strict=False))
    if len(ends) < len(starts):
        raise ValueError("it is corrupt: two tensors begin at the same byte")
    tensors: dict[str, Stored] = {}
    for name, layout, offset in descriptions:
        start = base + offset
        room = ends[start] - start if layout.size else 0
        if layout.size and not layout.type.block_size:
            layout = layout._replace(nbytes=max(room, 1))
        if name in tensors:
            raise ValueError(f"it is corrupt: tensor {name!r} is there twice")
        tensors[name] = InFile(name, layout, file, start)
        if layout.nbytes > room or offset % alignment:
            raise ValueError(f"it is corrupt: tensor {name!r} is misaligned, or overlaps the next")
    return Contents(tensors, metadata)


def arrange(
    layouts: Mapping[str, Layout], metadata: Mapping[str, Any], split: tuple[int, int, int] | None = None
) -> tuple[bytes, list[int], int]:
    """The header of a file with these tensors, where each tensor begins, and the file's size.

    For a shard, `split` has the values of SPLIT_KEYS.
    """
    alignment = _alignment(metadata)
    entries = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}
    if split:
        entries.update(
            zip(SPLIT_KEYS, (np.uint16(split[0]), np.uint16(split[1]), np.int32(split[2])), strict=True)
        )
    if "general.alignment" in entries:
        entries["general.alignment"] = alignment  # ggml takes it only as a uint32
    parts = [MAGIC, struct.pack("<IQQ", 3, len(layouts), len(entries))]
    parts += [encode_entry(key, value) for key, value in entries.items()]
    offsets, end = [], 0
    for name, (kind, shape, nbytes) in layouts.items():
        description = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind.ggml_type, end)
        parts += [encode_string(name), description]
        offsets.append(end)
        end += nbytes + -nbytes % alignment
    header = b"".join(parts)
    if len(header) > MAX_HEADER_BYTES or max(len(layouts), len(entries)) > MAX_ENTRIES:
        raise ValueError(f"a header is limited to {MAX_HEADER_BYTES >> 20} MiB and {MAX_ENTRIES:,} entries")
    base = len(header) + -len(header) % alignment
    return header, [base + offset for offset in offsets], base + end


def beyond_ggml(layouts: Mapping[str, Layout], metadata: Mapping[str, Any]) -> list[str]:
    """Why ggml would refuse a file of these tensors and metadata, which pyquant reads all the same."""
    faults = {
        f"tensors with names of {_GGML_NAME_BYTES + 1} bytes or more": [
            name for name in layouts if len(name.encode("utf-8", "surrogateescape")) > _GGML_NAME_BYTES
        ],
        f"tensors with more than {_GGML_AXES} axes": [
            name for name, layout in layouts.items() if len(layout.shape) > _GGML_AXES
        ],
        "metadata with lists of lists": [key for key, value in metadata.items() if is_nested(value)],
    }
    return [
        f"ggml and llama.cpp cannot load {fault}; this file has {len(names)}, as in {names[0]!r}"
        for fault, names in faults.items()
        if names
    ]
