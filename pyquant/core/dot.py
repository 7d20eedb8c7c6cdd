"""The dot product of one quantized row."""

from typing import Any, Protocol

import numpy as np
from numpy import nan, ndarray

from .._native import lib
from .arrays import BYTE_ARRAY, FLOAT32, as_floats, from_buffer
from .codec import convert
from .registry import FORMATS, ISA_IDS, Format, find_isa
from .tensor import QTensor, as_bytes, wrap

_Q8_0 = FORMATS["q8_0"]
_dot, _dot_float = lib.pq_dot, lib.pq_dot_float


class Dot(Protocol):
    def __call__(self, a: Any, b: Any, *, isa: str | None = None) -> float: ...


def _is_raw(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype == np.uint8)
    return isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and value.itemsize == 1)


def _first_row(a: object, spec: Format | None) -> QTensor:
    if isinstance(a, QTensor):
        if spec is not None and a._spec is not spec:
            raise ValueError(f"a is {a.format}, not {spec.name}; use vec_dot or vec_dot_{a.format}")
        return a
    if spec is None:
        raise TypeError(f"a must be a QTensor, not {type(a).__name__}; vec_dot_<format> takes raw bytes")
    raw = as_bytes(a, "a")
    if isinstance(a, np.ndarray) and a.ndim and a.shape[-1] != a.size:
        raise ValueError(f"a must be one row, not bytes of shape {a.shape}; use linear for a matrix")
    if raw.size % spec.block_bytes:
        raise ValueError(f"a has {raw.size} bytes, not a whole number of {spec.block_bytes}-byte blocks")
    return wrap(raw, spec, (raw.size // spec.block_bytes * spec.block_size,))


def _raw_second_row(b: object, a: QTensor) -> QTensor:
    """Raw bytes are q8_0 or a's own format; their number says which."""
    raw, columns = as_bytes(b, "b"), a.shape[-1]
    for spec in (a._spec, _Q8_0):
        if raw.size * spec.block_size == columns * spec.block_bytes and columns % spec.block_size == 0:
            return wrap(raw, spec, (columns,))
    raise ValueError(f"b has {raw.size} bytes, which is not {columns} weights of q8_0 or of {a.format}")


def _checked_dot(a: Any, b: Any, spec: Format | None, isa: str | None) -> float:
    isa_id = find_isa(isa)
    a = _first_row(a, spec)
    if _is_raw(b):
        b = _raw_second_row(b, a)
    elif not isinstance(b, QTensor):
        b = as_floats(b, "b")
    for name, row in (("a", a), ("b", b)):
        if not row.shape or row.size != row.shape[-1]:
            raise ValueError(f"{name} must be one row, not shape {row.shape}; use linear for a matrix")
    if a.size != b.size:
        raise ValueError(f"a has {a.size} weights but b has {b.size}")
    if not isinstance(b, QTensor):
        floats = from_buffer(BYTE_ARRAY, convert(b, FLOAT32, isa=isa))
        return float(_dot_float(isa_id, a._matrix or a._describe(), floats))
    if b._spec is not _Q8_0 and b._spec is not a._spec:
        raise ValueError(f"b must be floats, q8_0 or {a.format}, not {b.format}")
    return float(_dot(isa_id, a._matrix or a._describe(), b._matrix or b._describe()))


def _dot_for(spec: Format | None) -> Dot:
    def dot(a: Any, b: Any, *, isa: str | None = None) -> Any:
        # The checks cost more than the sum, so the usual calls skip them. Anything amiss ends up below.
        if type(a) is QTensor and (a._spec is spec or spec is None):
            try:
                if type(b) is QTensor:
                    result = _dot(ISA_IDS[isa], a._matrix or a._describe(), b._matrix or b._describe())
                elif type(b) is ndarray and b.dtype is FLOAT32 and b.shape == a._shape:
                    result = _dot_float(ISA_IDS[isa], a._matrix or a._describe(), from_buffer(BYTE_ARRAY, b))
                else:
                    result = nan
                if result == result:
                    return result
            except (KeyError, TypeError, ValueError):
                pass
        return _checked_dot(a, b, spec, isa)

    dot.__name__ = dot.__qualname__ = f"vec_dot_{spec.name}" if spec else "vec_dot"
    first = f"one {spec.name} row, as a QTensor or raw bytes" if spec else "a one-row QTensor"
    dot.__doc__ = f"The dot product of `a`, {first}, and `b`: floats, a q8_0 row, or a row of a's format."
    return dot


vec_dot = _dot_for(None)
vec_dot_q4_0: Dot
_BY_FORMAT = {f"vec_dot_{name}": _dot_for(spec) for name, spec in FORMATS.items()}
globals().update(_BY_FORMAT)

__all__ = ["vec_dot", "vec_dot_q4_0"]
__all__ += [name for name in _BY_FORMAT if name not in __all__]
