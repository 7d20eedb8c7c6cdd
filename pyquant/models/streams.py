"""Tensors made from a checkpoint's a few rows at a time, so that memory does not grow with them."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from ..core.arrays import UINT8, Array, Bytes
from ..files.stored import Layout, Stored, Streamed, from_rows, to_float32
from ..files.tensor_types import TYPES, TensorType
from .links import Indices, Values


def _layout(kind: TensorType, shape: tuple[int, ...]) -> Layout:
    return Layout(kind, shape, kind.nbytes(shape))


def _spans(first: int, count: int, length: int) -> Iterator[tuple[int, int, int]]:
    """(part, start, stop) for each of the parts of one length that a range touches."""
    for part in range(first // length, -(-(first + count) // length)):
        yield part, max(first - part * length, 0), min(first + count - part * length, length)


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _items(source: Stored) -> Callable[[int, int], Array]:
    """Reads (first, count) rows as unsigned integers, which NumPy moves fastest."""
    read, kind = source.reader(), source.layout.type
    row = kind.nbytes(source.layout.shape[-1:])
    dtype = f"u{kind.block_bytes}" if kind.numpy_name else UINT8
    return lambda first, count: read(first * row, count * row).view(dtype).reshape(count, -1)


def reshaped(source: Stored, shape: tuple[int, ...]) -> Stored:
    return (
        source
        if source.layout.shape == shape
        else Streamed(_layout(source.layout.type, shape), source.reader())
    )


def stacked(parts: Sequence[Stored], shape: tuple[int, ...]) -> Stored:
    """Tensors of one size, one after another."""
    if len({part.layout.type for part in parts}) > 1:
        parts = [as_float32(part) for part in parts]
    readers, (kind, _, nbytes) = [part.reader() for part in parts], parts[0].layout

    def read(start: int, count: int) -> Bytes:
        return _joined([readers[part](low, high - low) for part, low, high in _spans(start, count, nbytes)])

    return Streamed(_layout(kind, shape), read)


class Transposer:
    """Any row of a transpose needs the whole matrix, so the last two matrices that were read are kept."""

    def __init__(self) -> None:
        # Two, since some threads may be at the end of one and others at the start of the next.
        self._matrix, self._reading = lru_cache(maxsize=2)(self._read_matrix), threading.Lock()

    @staticmethod
    def _read_matrix(source: Stored, index: int) -> Array:
        rows = source.layout.shape[-2]
        return _items(source)(index * rows, rows)

    def transposed(self, source: Stored) -> Stored:
        *outer, rows, columns = source.layout.shape

        def read_rows(first: int, count: int) -> Array:
            out, done = np.empty((count, rows), f"u{source.layout.type.block_bytes}"), 0
            for index, low, high in _spans(first, count, columns):
                with self._reading:
                    matrix = self._matrix(source, index)
                # In strips, copied first: the rows of a whole matrix would evict each other from the cache.
                for top in range(0, rows, 64):
                    strip = matrix[top : top + 64, low:high].copy()
                    out[done : done + high - low, top : top + 64] = strip.T
                done += high - low
            return out

        return from_rows(_layout(source.layout.type, (*outer, columns, rows)), read_rows)


def with_rows(source: Stored, rows: Indices) -> Stored:
    """`source[..., rows, :]`"""
    (*outer, length, columns), read = source.layout.shape, _items(source)

    def read_rows(first: int, count: int) -> Array:
        matrix, row = np.divmod(np.arange(first, first + count), len(rows))
        wanted = matrix * length + rows[row]
        ascending = np.sort(wanted)
        # Rows that lie close together are read together, those between them included.
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 2) + 1)
        held = np.concatenate([np.arange(run[0], run[-1] + 1) for run in runs])
        data = _joined([read(int(run[0]), int(run[-1] + 1 - run[0])) for run in runs])
        chosen: Array = data[np.searchsorted(held, wanted)]
        return chosen

    return from_rows(_layout(source.layout.type, (*outer, len(rows), columns)), read_rows)


def with_columns(source: Stored, columns: Indices) -> Stored:
    """`source[..., columns]`"""
    read, layout = _items(source), _layout(source.layout.type, (*source.layout.shape[:-1], len(columns)))
    return from_rows(layout, lambda first, count: read(first, count).take(columns, axis=1))


def as_float32(source: Stored, values: Values | None = None) -> Stored:
    if source.layout.type.name == "f32" and values is None:
        return source

    def read_rows(first: int, count: int) -> Array:
        rows = source.rows(first, count)
        if values is None:
            return to_float32(rows)
        # llama.cpp's converter computes in float16 on tensors of that type.
        with np.errstate(all="ignore"):
            return to_float32(values.forward(rows if rows.dtype == np.float16 else to_float32(rows)))

    return from_rows(_layout(TYPES["f32"], source.layout.shape), read_rows)


def from_mxfp4(blocks: Stored, scales: Stored) -> Stored:
    """ggml's MXFP4 from a checkpoint's, which pairs adjacent codes in a byte and keeps the scales apart."""
    *outer, count = scales.layout.shape
    read_codes, read_scales = _items(reshaped(blocks, (math.prod(outer), count * 16))), _items(scales)

    def read_rows(first: int, rows: int) -> Array:
        # Byte j of ggml's block holds codes j and j + 16. Each half of a block is moved as one word.
        halves = read_codes(first, rows).reshape(-1, 2, 8)
        early, late = (np.ascontiguousarray(halves[:, half].view(np.uint64)) for half in (0, 1))
        low = np.uint64(0x0F0F0F0F0F0F0F0F)
        out, four = np.empty((rows * count, 17), UINT8), np.uint64(4)
        out[:, 0] = read_scales(first, rows).reshape(-1)
        out[:, 1::2] = (early & low | (late & low) << four).view(UINT8)
        out[:, 2::2] = (early >> four & low | late & ~low).view(UINT8)
        return out

    return from_rows(_layout(TYPES["mxfp4"], (*outer, count * 32)), read_rows)
