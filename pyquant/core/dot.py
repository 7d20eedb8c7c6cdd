"""The dot product of one quantized row."""

import math
from typing import Any, Protocol

from numpy import ndarray

from .._native import lib
from .arrays import BYTE_ARRAY, FLOAT32, UINT8, as_floats, from_buffer
from .blocks import Blocks
from .calls import NO_FORMAT, usual_dot
from .checking import checkable
from .decoding import convert
from .registry import ACTIVATION_FORMATS, FORMATS, ISA_IDS, Format, find_isa
from .tensor import QTensor, as_bytes, wrap

_SECOND_ROWS = (FORMATS["q8_0"], *ACTIVATION_FORMATS.values())  # besides a's own format


class Dot(Protocol):
    def __call__(self, a: Any, b: Any, *, isa: str | None = None) -> float: ...


def _is_raw(value: object) -> bool:
    if isinstance(value, ndarray):
        return bool(value.dtype == UINT8)
    return isinstance(value, (bytes, bytearray)) or (isinstance(value, memoryview) and value.itemsize == 1)


def _first_row(a: object, spec: Format | None) -> QTensor:
    if isinstance(a, QTensor):
        if spec is not None and a._spec is not spec:
            raise ValueError(f"a is {a.format}, not {spec.name}; use vec_dot or vec_dot_{a.format}")
        return a
    if isinstance(a, Blocks):
        raise TypeError("a is packed, so it has no rows to take; multiply with @, or call its unpack()")
    if spec is None and isinstance(a, ndarray) and a.dtype.kind == "f":
        raise TypeError("a must be a QTensor, not floats; give the quantized row first")
    if spec is None:
        raise TypeError(f"a must be a QTensor, not {type(a).__name__}; vec_dot_<format> takes raw bytes")
    raw = as_bytes(a, "a")
    if isinstance(a, ndarray) and a.ndim and a.shape[-1] != a.size:
        raise ValueError(f"a must be one row, not bytes of shape {a.shape}; use linear for a matrix")
    if raw.size % spec.block_bytes:
        raise ValueError(f"a has {raw.size} bytes, not a whole number of {spec.block_bytes}-byte blocks")
    return wrap(raw, spec, (raw.size // spec.block_bytes * spec.block_size,))


def _choices(a: QTensor) -> str:
    *others, last = dict.fromkeys(spec.name for spec in (*_SECOND_ROWS, a._spec))
    return f"{', '.join(others)} or {last}"


def _raw_second_row(b: object, a: QTensor) -> QTensor:
    """The number of raw bytes says which format they are in."""
    raw, columns = as_bytes(b, "b"), a.shape[-1]
    for spec in (a._spec, *_SECOND_ROWS):
        if raw.size * spec.block_size == columns * spec.block_bytes and columns % spec.block_size == 0:
            return wrap(raw, spec, (columns,))
    raise ValueError(f"b has {raw.size} bytes, which is not {columns} weights of {_choices(a)}")


def _length(shape: tuple[int, ...], what: str) -> int:
    if len(shape) != 1 and (not shape or math.prod(shape) != shape[-1]):
        raise ValueError(f"{what} must be one row, not shape {shape}; use linear for a matrix")
    return shape[-1]


def _checked_dot(a: Any, b: Any, spec: Format | None, isa: str | None) -> float:
    isa_id = find_isa(isa)
    a = _first_row(a, spec)
    if _is_raw(b):
        b = _raw_second_row(b, a)
    elif not isinstance(b, QTensor):
        b = as_floats(b, "b")
    lengths = _length(a._shape, "a"), _length(b.shape, "b")
    if lengths[0] != lengths[1]:
        raise ValueError("a has {} weights but b has {}".format(*lengths))
    if not isinstance(b, QTensor):
        floats = from_buffer(BYTE_ARRAY, convert(b, FLOAT32, isa=isa))
        return float(lib.pq_dot_float(isa_id, a._matrix or a._describe(), floats))
    if b._spec not in (*_SECOND_ROWS, a._spec):
        raise ValueError(f"b must be floats, {_choices(a)}, not {b.format}")
    return float(lib.pq_dot(isa_id, a._matrix or a._describe(), b._matrix or b._describe()))


def _dot_for(spec: Format | None) -> Dot:
    format = spec.id if spec else NO_FORMAT

    def dot(a: Any, b: Any, *, isa: str | None = None) -> Any:
        # Checking in Python costs more than the sum, so C checks the usual calls, and leaves the rest.
        left: object
        try:
            if type(a) is QTensor and (a._spec is spec or spec is None):
                a_format, left = format if spec else a._spec.id, a._bytes
            else:
                a_format, left = format, a if spec else None
            if type(b) is QTensor:
                result = usual_dot(ISA_IDS[isa], a_format, left, b._spec.id, b._bytes)
            else:
                result = usual_dot(ISA_IDS[isa], a_format, left, NO_FORMAT, b)
        except (KeyError, TypeError):
            result = None
        return _checked_dot(a, b, spec, isa) if result is None else result

    dot.__name__ = dot.__qualname__ = f"vec_dot_{spec.name}" if spec else "vec_dot"
    first = f"one {spec.name} row, as a QTensor or raw bytes" if spec else "a one-row QTensor"
    dot.__doc__ = f"The dot product of `a`, {first}, and `b`: floats, or q8_0, q8_1, q8_k or a's format."
    return checkable(dot)


vec_dot = _dot_for(None)

_BY_FORMAT = {f"vec_dot_{name}": _dot_for(spec) for name, spec in FORMATS.items()}
globals().update(_BY_FORMAT)

__all__ = ["vec_dot"]
__all__ += list(_BY_FORMAT)
