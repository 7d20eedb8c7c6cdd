"""Quantized tensors: ggml's bytes with a format and a shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from .arrays import UINT8, Array, Bytes, Floats
from .blocks import Blocks, in_ggml_layout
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

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        return _call_without_decoding(function, args, kwargs)

    def __matmul__(self, x: Any) -> Floats:
        if type(x) is ndarray and x.ndim == 1:
            return linear(x, self)
        if isinstance(x, Blocks | Transposed):
            raise TypeError(
                "both sides of @ are quantized; pyquant.vec_dot(a, b) multiplies two rows, and for matrices "
                "call pyquant.dequantize on one side"
            )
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

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        return _call_without_decoding(function, args, kwargs)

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
        spec = find_format(format, or_activations=True)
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
        if type(index) is ndarray and index.dtype.kind == "i" and len(self._shape) > 1:
            rows = self._bytes.take(index, axis=0)  # twice as fast as indexing
            return wrap(rows, self._spec, (*rows.shape[:-1], self._shape[-1]))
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


# ---- NumPy's functions. Those that only move whole blocks work on the bytes, and the rest are refused.


def _bytes_of(tensors: Sequence[object], function: Callable[..., Any]) -> tuple[list[Bytes], Format]:
    """The bytes of tensors that share a format, and that format."""
    blocks = [tensor for tensor in tensors if isinstance(tensor, Blocks)]
    if len(blocks) < len(tensors):
        raise TypeError(
            f"np.{function.__name__} cannot mix floats with a QTensor; pyquant.quantize them first"
        )
    if len(formats := dict.fromkeys(tensor.format for tensor in blocks)) > 1:
        raise ValueError(f"np.{function.__name__} needs tensors of one format, not {' and '.join(formats)}")
    return [in_ggml_layout(tensor)._bytes for tensor in blocks], blocks[0]._spec


def _from_bytes(data: Bytes, spec: Format) -> QTensor:
    columns = data.shape[-1] // spec.block_bytes * spec.block_size
    return wrap(np.ascontiguousarray(data), spec, (*data.shape[:-1], columns))


def _check_leading(axis: int | None, ndim: int, function: Callable[..., Any]) -> None:
    if axis is None or axis in (-1, ndim - 1):
        raise ValueError(
            f"np.{function.__name__} moves whole rows of a QTensor; give an axis before the last"
        )


def _join(function: Callable[..., Bytes], tensors: Sequence[Any], *axis: Any, **options: Any) -> QTensor:
    if refused := [name for name, value in options.items() if name != "axis" and value is not None] + [
        "out"
    ] * (len(axis) > 1):
        raise TypeError(f"np.{function.__name__} takes no {refused[0]} for a QTensor")
    tensors = list(tensors)
    parts, spec = _bytes_of(tensors, function)
    if function is np.stack:
        _check_leading(axis[0] if axis else options.get("axis", 0), parts[0].ndim + 1, function)
    try:
        return _from_bytes(function(parts, *axis, **options), spec)
    except ValueError:  # NumPy's message would count bytes
        shapes = ", ".join(map(str, list(dict.fromkeys(tensor.shape for tensor in tensors))[:4]))
        raise ValueError(f"np.{function.__name__} cannot join shapes {shapes} along that axis") from None


def _append(function: Callable[..., Bytes], arr: Any, values: Any, axis: int | None = None) -> QTensor:
    if axis is None:
        raise ValueError("np.append would flatten the rows; give axis=0, or use np.vstack")
    return _join(np.concatenate, (arr, values), axis)


def _pick(function: Callable[..., Bytes], tensor: Any, rows: Any, axis: int | None = None) -> QTensor:
    (data,), spec = _bytes_of([tensor], function)
    _check_leading(axis, data.ndim, function)
    return _from_bytes(function(data, rows, axis), spec)


def _describe(function: Callable[..., Any], a: Any, *args: Any, **options: Any) -> Any:
    return function(np.broadcast_to(False, a.shape), *args, **options)


_WITHOUT_DECODING: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys((np.concatenate, np.vstack, np.hstack, np.stack), _join),
    np.append: _append,
    **dict.fromkeys((np.take, np.delete), _pick),
    **dict.fromkeys((np.shape, np.ndim, np.size), _describe),
}


def _call_without_decoding(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    if function in _WITHOUT_DECODING:
        return _WITHOUT_DECODING[function](function, *args, **kwargs)
    advice = "call pyquant.dequantize on it first"
    if function.__name__.startswith("save"):
        advice = "store it with pyquant.save or pickle"
    elif function.__name__ in ("dot", "inner", "vdot", "tensordot", "einsum"):
        advice = "multiply with @ or pyquant.linear, or " + advice
    name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
    raise TypeError(f"{name} would decode the quantized tensor to floats; {advice}")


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
