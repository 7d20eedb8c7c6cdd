"""Tensors that have a type and a shape now, and bytes on request."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import FLOAT32, UINT8, Array, Bytes, Floats, as_array, contiguous, empty
from ..core.decoding import convert, dequantize
from ..core.packing import PackedTensor
from ..core.tensor import QTensor
from .disk import InputFile
from .tensor_types import TYPES, TensorType, type_of_dtype

MAX_AXES = 32  # NumPy 1's limit
PIECE_BYTES = 1 << 20  # stays in a core's cache from reading to writing
_STRIP = 1 << 15

Reader = Callable[[int, int], Bytes]  # (first byte, count)
Piece = tuple[int, Callable[[], Bytes]]  # where in the tensor, and what makes the bytes, on any thread


class OpaqueTensor:
    """The bytes of a type that pyquant has no kernels for. `pyquant.save` writes them back."""

    def __init__(self, data: Bytes, kind: TensorType, shape: tuple[int, ...]) -> None:
        self.data, self.type, self.shape = data, kind, shape
        self.format, self.nbytes = kind.name, data.nbytes

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError(f"pyquant has no kernels for {self.format}, so it can only copy this tensor")

    def __repr__(self) -> str:
        return f"OpaqueTensor(format={self.format!r}, shape={self.shape}, nbytes={self.nbytes})"


Tensor = QTensor | Array | OpaqueTensor


def from_bytes(data: Bytes, kind: TensorType, shape: tuple[int, ...], *, raw: bool = False) -> Tensor:
    """With `raw`, bf16 comes as RAW_BFLOAT16."""
    if kind.numpy_name:
        return np.ndarray(shape, kind.raw_dtype if raw else kind.dtype, data.data)
    return QTensor(data, kind.name, shape) if kind.has_kernels else OpaqueTensor(data, kind, shape)


def to_bytes(tensor: Tensor) -> Bytes:
    data = contiguous(tensor) if isinstance(tensor, np.ndarray) else tensor.data
    return data.reshape(-1).view(UINT8)


@cache
def _values_by_byte(dtype: np.dtype[Any]) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=UINT8).view(dtype).astype(FLOAT32)


def _from_float8(array: Array) -> Floats:
    """In strips, as NumPy first widens each index to eight bytes."""
    table, codes, out = _values_by_byte(array.dtype), to_bytes(array), empty((array.size,), FLOAT32)
    for start in range(0, codes.size, _STRIP):
        table.take(codes[start : start + _STRIP], out=out[start : start + _STRIP], mode="clip")
    return out.reshape(array.shape)


def to_float32(tensor: Tensor) -> Floats:
    """The values of a tensor of any type, decoded on the caller's thread."""
    if isinstance(tensor, QTensor):
        return dequantize(tensor, threads=1)
    array = np.asarray(tensor)
    if array.dtype.name.startswith("float8"):
        return _from_float8(array)
    return (
        convert(array, FLOAT32, threads=1) if type_of_dtype(array.dtype).is_float else array.astype(FLOAT32)
    )


class Layout(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1


def lay_out(name: str, kind: TensorType, shape: tuple[int, ...]) -> Layout:
    """The layout that a header claims, if it is possible."""
    if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 58:
        raise ValueError(f"tensor {name!r} claims the impossible shape {shape}")
    if kind.block_size > 1 and (not shape or shape[-1] % kind.block_size):
        raise ValueError(f"tensor {name!r} has shape {shape}, which {kind.name}'s blocks do not divide")
    return Layout(kind, shape, kind.nbytes(shape) if kind.block_size else 0)


class Stored:
    """A tensor that `fetch` produces whole."""

    keep = False  # its maker quantized it, so a mix leaves it as it is

    def __init__(self, layout: Layout, fetch: Callable[[], Tensor]) -> None:
        self.layout, self.fetch = layout, fetch

    def reader(self) -> Reader:
        data = to_bytes(self.fetch())
        return lambda start, count: data[start : start + count]

    def row_reader(self) -> Callable[[int, int], Any]:
        """Reads (first, count) rows of the tensor, taken as one matrix. bf16 comes as RAW_BFLOAT16."""
        read, kind, columns = self.reader(), self.layout.type, self.layout.columns
        row = kind.nbytes((columns,))
        return lambda first, count: from_bytes(
            read(first * row, count * row), kind, (count, columns), raw=True
        )

    def rows(self, first: int, count: int) -> Any:
        """One call of `row_reader`, which for a tensor that is not Streamed fetches all of it."""
        return self.row_reader()(first, count)

    def float32(self) -> Floats:
        kind, shape, nbytes = self.layout
        return to_float32(from_bytes(self.reader()(0, nbytes), kind, shape, raw=True))

    def pieces(self) -> Iterator[Piece]:
        read, total = self.reader(), self.layout.nbytes
        for start in range(0, total, PIECE_BYTES):
            yield start, partial(read, start, min(PIECE_BYTES, total - start))


class Streamed(Stored):
    """A tensor of which any part can be read, by any thread, without the rest."""

    def __init__(self, layout: Layout, read: Reader) -> None:
        super().__init__(layout, lambda: from_bytes(read(0, layout.nbytes), *layout[:2]))
        self._read = read

    def reader(self) -> Reader:
        return self._read


def from_rows(layout: Layout, read_rows: Callable[[int, int], Tensor]) -> Streamed:
    """The tensor whose (first, count) rows, taken as one matrix, are the bytes that `read_rows` returns."""
    row = layout.type.nbytes((layout.columns,))

    def read(start: int, count: int) -> Bytes:
        if not count:
            return np.empty(0, UINT8)
        first, skip = divmod(start, row)
        return to_bytes(read_rows(first, -(-(skip + count) // row)))[skip : skip + count]

    return Streamed(layout, read)


class InFile(Streamed):
    """A tensor whose bytes lie in a file as they do in memory, so that it can be mapped."""

    def __init__(self, name: str, layout: Layout, file: InputFile, offset: int) -> None:
        if layout.nbytes and offset + layout.nbytes > file.size:
            end = offset + layout.nbytes
            raise ValueError(f"it is cut short: tensor {name!r} ends at byte {end:,} of {file.size:,}")
        offset = min(offset, file.size)  # an empty tensor may lie anywhere
        super().__init__(layout, lambda start, count: file.read(offset + start, count))
        self.file, self.offset = file, offset

    def mapped(self) -> Tensor:
        return from_bytes(self.file.view(self.offset, self.layout.nbytes), *self.layout[:2])


def in_memory(name: str, value: Any) -> Stored:
    """Whatever a user calls a tensor."""
    if isinstance(value, Stored):
        return value
    if isinstance(value, OpaqueTensor):
        return Stored(Layout(value.type, value.shape, value.nbytes), lambda: value)
    if isinstance(value, QTensor | PackedTensor):
        layout = Layout(TYPES[value.format], value.shape, value.nbytes)
        return Stored(layout, value.unpack if isinstance(value, PackedTensor) else lambda: value)
    array = as_array(value, f"tensor {name!r}")
    return Stored(Layout(type_of_dtype(array.dtype), array.shape, array.nbytes), lambda: array)


class Contents(NamedTuple):
    """What one file holds."""

    tensors: dict[str, Stored]
    metadata: dict[str, Any]
