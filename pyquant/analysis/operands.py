"""The tensors that are compared, and cutting them into chunks that bound the memory used."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array, as_array
from ..core.packing import PackedTensor
from ..core.tensor import QTensor, wrap

Operand = Array | QTensor
Index = tuple[Any, ...]

FLOATS = ("float32", "float16", "bfloat16", "float64")  # the types that C reads
CHUNK = 1 << 21  # values, give or take a factor of two; a multiple of every block size


def as_operand(x: object, what: str) -> Operand:
    """`x` with its own type and strides. A complex number becomes a last axis of two."""
    if isinstance(x, QTensor | PackedTensor):
        return x.unpack() if isinstance(x, PackedTensor) else x
    array = as_array(x, what)
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{what} must hold numbers, not {array.dtype if array.ndim else type(x).__name__}")
    return array


def type_name(x: Operand) -> str:
    return x.format if isinstance(x, QTensor) else _dtype_name(x.dtype)


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it


def place(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, shape))) if shape else ()


def cuts(shape: tuple[int, ...], limit: int = CHUNK) -> Iterator[Index]:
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


def take(x: Operand, index: Index) -> Operand:
    """A view of `x`. In a QTensor's last axis, `index` falls between blocks."""
    if not index:
        return x
    if not isinstance(x, QTensor) or len(index) < x.ndim:
        return x[index]
    spec, (*outer, run) = x._spec, index
    first, end = (at // spec.block_size * spec.block_bytes for at in (run.start, run.stop))
    return wrap(x.data[(*outer, slice(first, end))], spec, (run.stop - run.start,))
