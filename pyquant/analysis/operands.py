"""The tensors that are compared, and reading them in parts that bound the memory used."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import RAW_BFLOAT16, Array, as_array, computable
from ..core.packing import PackedTensor
from ..core.registry import FORMATS
from ..core.tensor import QTensor, wrap

Tensor = Array | QTensor
Index = tuple[Any, ...]

FLOATS = ("float32", "float16", "bfloat16", "float64")  # the types that C reads
CHUNK = 1 << 21  # values, give or take a factor of two; a multiple of every block size


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is still in its file. `read(first, count)` gives those of its values, flattened."""

    type: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Operand = Tensor | LazyTensor


def as_operand(x: object, what: str) -> Operand:
    """`x` with its own type and strides. A complex number becomes a last axis of two."""
    if isinstance(x, LazyTensor):
        if x.size >= 2 * CHUNK:
            return x
        whole = x.read(0, x.size)  # once, as samples of it cost less that way
        if type_name(whole) == x.type:
            return reshape(whole, x.shape)
        return LazyTensor(
            x.type, x.shape, lambda first, count: load(view(whole, (slice(first, first + count),)))
        )
    if (blocks := getattr(x, "same_in_blocks", None)) is not None:  # a quantized weight of torch's
        x = blocks
    if isinstance(x, QTensor | PackedTensor):
        return x.unpack() if isinstance(x, PackedTensor) else x
    array = as_array(x, what)
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{what} must hold numbers, not {array.dtype if array.ndim else type(x).__name__}")
    return array


def type_name(x: Operand) -> str:
    if isinstance(x, LazyTensor):
        return x.type
    return x.format if isinstance(x, QTensor) else _dtype_name(x.dtype)


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == RAW_BFLOAT16 else dtype.name  # NumPy takes microseconds to spell it


def as_float64(x: Tensor) -> Array:
    return np.asarray(x if isinstance(x, QTensor) else computable(x), np.float64)


def unravel(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, shape))) if shape else ()


def chunk_indices(shape: tuple[int, ...], limit: int = CHUNK) -> Iterator[Index]:
    """Indices that cover a tensor in order. Each takes whole rows, or part of a row longer than `limit`."""
    if math.prod(shape) < 2 * limit:
        yield from [()] if all(shape) else []
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[axis + 1 :])
    last = max(shape[axis] // step - 1, 0) * step  # takes the remainder, so that no chunk is tiny
    for outer in np.ndindex(*shape[:axis]):
        for first in range(0, last + 1, step):
            yield (*outer, slice(first, first + step if first < last else shape[axis]))


def view(x: Operand, index: Index) -> Operand:
    """`x[index]` for integers and then at most one slice, which in a block format falls between blocks."""
    if not index:
        return x
    if isinstance(x, np.ndarray) or (isinstance(x, QTensor) and len(index) < x.ndim):
        return x[index]
    *outer, last = index
    if isinstance(x, QTensor):
        first, end = (at // x._spec.block_size * x._spec.block_bytes for at in (last.start, last.stop))
        return wrap(x.data[(*outer, slice(first, end))], x._spec, (last.stop - last.start,))
    first, kept = (last.start, (last.stop - last.start,)) if isinstance(last, slice) else (last, ())
    start = int(np.ravel_multi_index((*outer, first), x.shape[: len(index)])) * math.prod(
        x.shape[len(index) :]
    )
    read = x.read
    return LazyTensor(x.type, kept + x.shape[len(index) :], lambda at, count: read(start + at, count))


def load(x: Operand) -> Tensor:
    return reshape(x.read(0, x.size), x.shape) if isinstance(x, LazyTensor) else x


def reshape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if isinstance(x, QTensor):
        return wrap(x.data.reshape(x._spec.data_shape(shape)), x._spec, shape)
    return x.reshape(shape)


def chunks(x: Operand, limit: int = CHUNK) -> Iterator[Tensor]:
    return (load(view(x, index)) for index in chunk_indices(x.shape, limit))


def gather(x: Operand, starts: Array, width: int, block: int) -> Tensor:
    """A row of `width` values from each flat index in `starts`. Each lies in one row of `x`.

    All of these numbers are multiples of `block`, which is a multiple of the block size of `x`.
    """
    spec = FORMATS.get(type_name(x))
    if isinstance(x, LazyTensor):
        parts = [x.read(start, width) for start in starts.tolist()]
        data = np.stack([part.data if isinstance(part, QTensor) else part for part in parts])
    else:
        data = x.data if isinstance(x, QTensor) else x
        blocks = data.reshape(*x.shape[:-1], x.shape[-1] // block, -1)  # splitting an axis never copies
        index = np.unravel_index(starts[:, None] // block + np.arange(width // block), blocks.shape[:-1])
        data = blocks[index].reshape(len(starts), -1)
    return wrap(data, spec, (len(starts), width)) if spec else data
