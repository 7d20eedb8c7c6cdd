"""Quantized tensors: ggml's bytes with a format and a shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from .arrays import UINT8, Array, Bytes, Floats
from .blocks import Blocks
from .decoding import dequantize
from .matmul import linear, weights_times
from .registry import Format, FormatLike, find_format

_blank = object.__new__


class Quantized(Blocks):
    """The operators that plain and packed tensors share. Neither is ever decoded behind one."""

    __slots__ = ()

    @property
    def T(self) -> Transposed:
        """For `x @ w.T`."""
        return Transposed(self)

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(format={self.format!r}, shape={self._shape}, nbytes={self.nbytes})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a quantized tensor cannot be decoded without a copy")
        return np.asarray(dequantize(self), dtype)

    def __matmul__(self, x: Any) -> Floats:
        if type(x) is ndarray and x.ndim == 1:
            return linear(x, self)
        return weights_times(self, x)

    def __rmatmul__(self, x: Any) -> Floats:
        if len(self._shape) != 1:
            raise TypeError("x @ w would sum across blocks; use x @ w.T, or quantize the transposed weights")
        return linear(x, self)


class Transposed:
    """`w.T`: good only as the right side of `@`."""

    __slots__ = ("T",)
    __array_ufunc__ = None

    def __init__(self, weights: Quantized) -> None:
        self.T = weights

    @property
    def format(self) -> str:
        return self.T.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self.T.shape[::-1]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return self.T.__array__(dtype, copy).T

    def __matmul__(self, x: Any) -> Floats:
        if self.T.ndim != 1:
            raise TypeError("w.T @ x would sum across blocks; quantize the transposed weights")
        return self.T.__matmul__(x)

    def __rmatmul__(self, x: Any) -> Floats:
        return linear(x, self.T)

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


class QTensor(Quantized):
    """Weights of `shape` in ggml's bytes. `data` is any buffer, and is not copied if it is contiguous."""

    __slots__ = ()

    def __init__(self, data: Any, format: FormatLike, shape: int | Sequence[int]) -> None:
        spec = find_format(format)
        shape = tuple(map(operator.index, shape if isinstance(shape, Sequence | np.ndarray) else (shape,)))
        if min(shape, default=0) < 0:
            raise ValueError(f"shape {shape} has a negative length")
        data_shape = spec.data_shape(shape)
        raw = as_bytes(data, "data")
        in_rows = isinstance(data, np.ndarray) and data.dtype == UINT8 and data.ndim == len(shape) > 1
        if in_rows and raw.size == math.prod(data_shape) and data.shape != data_shape:
            raise ValueError(
                f"{spec.name} of shape {shape} takes bytes of shape {data_shape}, not {data.shape}. "
                "GGUF lists the last axis first, so reverse its shapes; to reshape, pass data.ravel()"
            )
        if raw.size != math.prod(data_shape):
            raise ValueError(
                f"{spec.name} of shape {shape} takes {math.prod(data_shape)} bytes, not {raw.size}"
            )
        self._bytes, self._spec, self._shape = raw.reshape(data_shape), spec, shape
        self._lanes, self._matrix = 0, None

    @property
    def data(self) -> Bytes:
        """The bytes, of shape `shape[:-1] + (bytes per row,)`."""
        return self._bytes.view()

    def __getitem__(self, index: Any) -> QTensor:
        """Whole rows. A run of them is a view; a stepped slice or a list of indices is a copy."""
        if type(index) is int and len(self._shape) > 1:  # needs none of the checks below
            return wrap(self._bytes[index], self._spec, self._shape[1:])
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [np.asarray(part) for part in parts if not isinstance(part, int | slice)]
        axes = len(parts) + sum(array.ndim - 1 for array in arrays if array.dtype == np.bool_ and array.ndim)
        if axes >= len(self._shape) or any(part is Ellipsis or part is None for part in parts):
            raise IndexError("a QTensor is indexed by whole rows; dequantize it to reach into the last axis")
        rows = np.ascontiguousarray(self._bytes[index])
        return wrap(rows, self._spec, (*rows.shape[:-1], self._shape[-1]))

    def __iter__(self) -> Iterator[QTensor]:
        if len(self._shape) == 1:
            raise TypeError("a single quantized row has no rows to go through; dequantize it first")
        return (self[row] for row in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (self._bytes, self.format, self._shape)


def wrap(data: Bytes, spec: Format, shape: tuple[int, ...]) -> QTensor:
    """A QTensor over contiguous bytes that are known to fit."""
    tensor = _blank(QTensor)
    tensor._bytes = data
    tensor._spec = spec
    tensor._shape = shape
    tensor._lanes = 0
    tensor._matrix = None
    return tensor


def as_bytes(data: Any, what: str) -> Bytes:
    """A flat view of a buffer. While it lives, the buffer cannot be resized or closed."""
    if type(data) is bytes:
        return np.frombuffer(data, UINT8)
    if isinstance(data, ndarray):
        if data.dtype is UINT8 and type(data) is ndarray:
            return data.ravel()
        if data.dtype.kind not in "uiV" or data.dtype.hasobject or data.dtype.name == "bfloat16":
            raise TypeError(f"{what} must be raw block bytes, not {data.dtype}; pyquant.quantize makes them")
        return np.ascontiguousarray(data).reshape(-1).view(UINT8)
    try:
        if memoryview(data).format.lstrip("<>=@!") in ("e", "f", "d"):
            raise TypeError
        return np.frombuffer(data, UINT8)
    except TypeError:
        raise TypeError(f"{what} must be a buffer of block bytes, not {type(data).__name__}") from None
    except BufferError:
        raise ValueError(f"{what} must be a contiguous buffer") from None
