"""Quantized weights as the kernels see them. tensor.py adds the operators."""

import math
from typing import Any

from .._native import ffi, lib
from .arrays import BYTE_ARRAY, UINT8, Bytes, address, empty, from_buffer
from .registry import Format
from .threads import thread_count

_MATRIX = ffi.typeof("pq_matrix *")
PACK_NS_PER_BYTE = 0.1


class Blocks:
    """Bytes with a format, a shape and a layout."""

    __slots__ = ("__weakref__", "_bytes", "_isa", "_lanes", "_matrix", "_pointer", "_shape", "_spec")
    __array_ufunc__ = None

    _bytes: Bytes
    _lanes: int  # rows in a panel, or 0 for ggml's layout
    _isa: int  # that packed it, if _lanes is not 0
    _shape: tuple[int, ...]
    _spec: Format
    _matrix: Any  # the pq_matrix that C reads, or None until it is needed
    _pointer: Any  # keeps the bytes where _matrix says they are

    def _describe(self) -> Any:
        self._pointer = from_buffer(BYTE_ARRAY, self._bytes)
        rows, columns = math.prod(self._shape[:-1]), self._shape[-1]
        self._matrix = ffi.new(_MATRIX, (self._pointer, rows, columns, self._spec.id, self._lanes))
        return self._matrix

    @property
    def format(self) -> str:
        return self._spec.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._bytes.nbytes


def check_weights(w: object, what: str) -> Blocks:
    if not isinstance(w, Blocks):
        advice = "pass its .quantized" if hasattr(w, "quantized") else "pyquant.quantize makes one"
        raise TypeError(f"{what} must be a QTensor, not {type(w).__name__}; {advice}")
    return w


def matrices(data: Bytes) -> list[Bytes]:
    """Each matrix of a stack, such as each expert, as a view. One row counts as a matrix."""
    if data.ndim <= 2:
        return [data.reshape(1, -1) if data.ndim == 1 else data]
    return list(data.reshape(math.prod(data.shape[:-2]), *data.shape[-2:]))


def reorder(kernel: Any, isa: int, w: Blocks, threads: int | None) -> Bytes:
    """The bytes of `w` after pq_pack or pq_unpack. Each matrix of a stack has its own panels."""
    data = empty(w._bytes.shape, UINT8)
    for source, target in zip(matrices(w._bytes), matrices(data), strict=True):
        matrix = ffi.new(_MATRIX, (address(source), len(source), w._shape[-1], w._spec.id, w._lanes))
        kernel(isa, matrix, address(target), thread_count(threads, source.nbytes * PACK_NS_PER_BYTE))
    return data


def in_ggml_layout(w: Blocks) -> Blocks:
    """`w` itself, unless it is packed."""
    if not w._lanes:
        return w
    plain = Blocks()
    plain._bytes, plain._spec, plain._shape = reorder(lib.pq_unpack, w._isa, w, None), w._spec, w._shape
    plain._lanes, plain._matrix = 0, None
    return plain
