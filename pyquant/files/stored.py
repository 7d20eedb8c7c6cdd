"""Tensors that have a type and a shape now, and bytes on request."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import UINT8, Array, Bytes, as_array, contiguous
from ..core.packing import PackedTensor
from ..core.tensor import QTensor
from .disk import InputFile
from .tensor_types import TYPES, TensorType, type_of_dtype

MAX_AXES = 32  # NumPy 1's limit
PIECE_BYTES = 1 << 20  # stays in a core's cache from reading to writing

Reader = Callable[[int, int], Bytes]  # (first byte, count)
Piece = tuple[int, Callable[[], Bytes]]  # where in the tensor, and what makes the bytes, on any thread


class OpaqueTensor:
    """The bytes of a GGUF type that pyquant has no kernels for. `pyquant.save` writes them back."""

    def __init__(self, data: Bytes, kind: TensorType, shape: tuple[int, ...]) -> None:
        self.data, self.type, self.shape = data, kind, shape
        self.format, self.nbytes = kind.name, data.nbytes

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError(f"pyquant has no kernels for {self.format}, so it can only copy this tensor")

    def __repr__(self) -> str:
        return f"OpaqueTensor(format={self.format!r}, shape={self.shape}, nbytes={self.nbytes})"


Tensor = QTensor | Array | OpaqueTensor


def from_bytes(data: Bytes, kind: TensorType, shape: tuple[int, ...]) -> Tensor:
    if kind.numpy_name:
        return np.ndarray(shape, kind.dtype, data.data)
    return QTensor(data, kind.name, shape) if kind.has_kernels else OpaqueTensor(data, kind, shape)


def to_bytes(tensor: Tensor) -> Bytes:
    data = contiguous(tensor) if isinstance(tensor, np.ndarray) else tensor.data
    return data.reshape(-1).view(UINT8)


class Layout(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def lay_out(name: str, kind: TensorType, shape: tuple[int, ...]) -> Layout:
    """The layout that a header claims, if it is possible."""
    if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 58:
        raise ValueError(f"tensor {name!r} claims the impossible shape {shape}")
    if kind.block_size > 1 and (not shape or shape[-1] % kind.block_size):
        raise ValueError(f"tensor {name!r} has shape {shape}, which {kind.name}'s blocks do not divide")
    return Layout(kind, shape, kind.nbytes(shape) if kind.block_size else 0)


class Stored:
    """A tensor that `fetch` produces whole."""

    def __init__(self, layout: Layout, fetch: Callable[[], Tensor]) -> None:
        self.layout, self.fetch = layout, fetch

    def reader(self) -> Reader:
        data = to_bytes(self.fetch())
        return lambda start, count: data[start : start + count]

    def pieces(self) -> Iterator[Piece]:
        read, total = self.reader(), self.layout.nbytes
        for start in range(0, total, PIECE_BYTES):
            yield start, partial(read, start, min(PIECE_BYTES, total - start))


class InFile(Stored):
    """A tensor whose bytes lie in a file as they do in memory, so that it can be mapped or read in parts."""

    def __init__(self, name: str, layout: Layout, file: InputFile, offset: int) -> None:
        if layout.nbytes and offset + layout.nbytes > file.size:
            end = offset + layout.nbytes
            raise ValueError(f"it is cut short: tensor {name!r} ends at byte {end:,} of {file.size:,}")
        offset = min(offset, file.size)  # an empty tensor may lie anywhere
        super().__init__(layout, lambda: from_bytes(file.read(offset, layout.nbytes), *layout[:2]))
        self.file, self.offset = file, offset

    def reader(self) -> Reader:
        return lambda start, count: self.file.read(self.offset + start, count)

    def mapped(self) -> Tensor:
        return from_bytes(self.file.view(self.offset, self.layout.nbytes), *self.layout[:2])


def in_memory(name: str, value: Any) -> Stored:
    """Whatever a user calls a tensor."""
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
