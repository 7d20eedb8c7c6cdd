"""Floats to blocks, and back."""

import functools
import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from .._native import ffi, lib
from .arrays import (
    BYTE_ARRAY,
    FLOAT32,
    UINT8,
    Array,
    address,
    as_floats,
    check_out,
    dtype_id,
    empty,
    float_dtype,
    from_buffer,
    read_floats,
)
from .methods import find_rule, prepare_importance
from .packing import unpack
from .registry import SCALAR, Format, FormatLike, find_format, find_isa
from .tensor import QTensor, Quantized, check_weights, wrap
from .threads import BETWEEN_SIGNALS, spells, thread_count

_DECODE_NS = 0.1  # per weight
SCALAR_SLOWDOWN = 40

_allocate, _quantize = np.empty, lib.pq_quantize


def _plan(
    format: FormatLike,
    isa_id: int,
    shape: tuple[int, ...],
    method: str | None,
    importance: bool,
    divisor: float | None,
    threshold: float | None,
) -> tuple[Format, Any, tuple[int, ...], int, float]:
    """What follows from the options alone: the format, the rule, the bytes' shape, the size and the work."""
    spec = find_format(format)
    rule = find_rule(spec.name, method, importance, divisor, threshold)
    size = math.prod(shape)
    return (
        spec,
        rule.c,
        spec.data_shape(shape),
        size,
        size * rule.cost * (SCALAR_SLOWDOWN if isa_id == SCALAR else 1),
    )


# For a small array, planning takes longer than quantizing.
_remembered_plan = functools.lru_cache(maxsize=256)(_plan)


def quantize(
    x: Any,
    format: FormatLike,
    *,
    method: str | None = None,
    importance: Any = None,
    divisor: float | None = None,
    threshold: float | None = None,
    hessian: Any = None,
    out: Array | QTensor | None = None,
    isa: str | None = None,
    threads: int | None = None,
) -> QTensor:
    """Quantizes `x` in blocks along its last axis.

    `method` chooses the scales (see `pyquant.methods`); `divisor` tunes "full_range" and `threshold`
    "tie_break". `importance` has one weight per column, or per expert and column. With `hessian`, the
    second moments of the layer's inputs, later columns make up for earlier ones' rounding. `out` takes the
    bytes.
    """
    source, kind, pointer = read_floats(x, "x")
    shape, isa_id = source.shape, find_isa(isa)
    is_named = type(format) is str and (method is None or type(method) is str)
    plan = _remembered_plan if is_named and divisor is threshold is None else _plan
    spec, rule, data_shape, size, work = plan(
        format, isa_id, shape, method, importance is not None, divisor, threshold
    )
    data = _allocate(data_shape, UINT8) if out is None else _check_target(out, spec, as_floats(x, "x"))
    if hessian is not None:
        from .feedback import quantize_with_feedback  # built on this function

        options = {"method": method, "divisor": divisor, "threshold": threshold}
        quantize_with_feedback(source, spec, hessian, importance, options, data, isa, threads)
        return wrap(data, spec, shape)

    count, target = thread_count(threads, work), from_buffer(BYTE_ARRAY, data)

    if importance is None and work < BETWEEN_SIGNALS:
        bad = _quantize(isa_id, spec.id, rule, pointer, kind, 1, size, target, count)
        if bad >= 0:
            _refuse(source, spec, bad)
        return wrap(data, spec, shape)

    # Only importance ties a block to its row.
    experts = [None] if importance is None else prepare_importance(importance, spec, shape)
    columns = spec.block_size if importance is None else shape[-1]
    blocks = columns // spec.block_size
    for expert, weights in enumerate(experts if size else ()):
        rows = size // columns // len(experts)
        kept = ffi.NULL if weights is None else ffi.from_buffer("float[]", weights)
        c_rule = ffi.new("pq_rule *", (rule.method, rule.parameter, kept))
        for first, length in spells(rows, work / len(experts) / count, 16 * count):
            block = (expert * rows + first) * blocks
            start = pointer + block * spec.block_size * source.itemsize
            end = target + block * spec.block_bytes
            bad = _quantize(isa_id, spec.id, c_rule, start, kind, length, columns, end, count)
            if bad >= 0:
                _refuse(source, spec, block + bad)
    return wrap(data, spec, shape)


def _check_target(out: Array | QTensor, spec: Format, x: Array) -> Array:
    if isinstance(out, QTensor):
        if (out.format, out.shape) != (spec.name, x.shape):
            raise ValueError(f"out must be {spec.name} of shape {x.shape}, not {out!r}")
        out = out._bytes
    # A view, so that the tensor's own array is not one that the caller can reshape.
    return check_out(out, spec.data_shape(x.shape), UINT8, x).view()


def _refuse(x: Array, spec: Format, block: int) -> NoReturn:
    """Names the value that made a block fail."""
    flat, start = x.reshape(-1), block * spec.block_size
    with np.errstate(invalid="ignore"):
        values = flat[start : start + spec.block_size].astype(np.float64)
        if np.abs(values).max() < 1e3:  # innocent: importance let a later value of its row spoil it
            values = flat[start : start - start % x.shape[-1] + x.shape[-1]].astype(np.float64)
    finite = np.isfinite(values)
    culprit = int(np.abs(values).argmax() if finite.all() else finite.argmin())
    where = ", ".join(map(str, np.unravel_index(start + culprit, x.shape)))
    fault = f"too large for a {spec.name} scale; rescale the weights, or keep them in floats"
    if not math.isfinite(values[culprit]):
        fault = "and only finite weights can be quantized"
    raise ValueError(f"x[{where}] is {values[culprit]:g}, {fault}")


def dequantize(
    q: Quantized,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    isa: str | None = None,
    threads: int | None = None,
) -> Array:
    """The weights that `q` stands for, as float32 or as the float type of `dtype` or `out`."""
    if type(q) is not QTensor:
        q = unpack(check_weights(q, "q"))
    isa_id, spec = find_isa(isa), q._spec
    wanted = (
        float_dtype(dtype) if dtype is not None else out.dtype if isinstance(out, np.ndarray) else FLOAT32
    )
    kind = dtype_id(wanted, "dtype" if out is None else "out")
    out = empty(q._shape, wanted) if out is None else check_out(out, q._shape, wanted, q._bytes)
    work = out.size * _DECODE_NS * (SCALAR_SLOWDOWN if isa_id == SCALAR else 1)
    count, blocks = thread_count(threads, work), out.size // spec.block_size
    source, target = address(q._bytes), address(out)
    if work < BETWEEN_SIGNALS:
        lib.pq_dequantize(isa_id, spec.id, source, blocks, target, kind, count)
        return out
    for first, length in spells(blocks, work):
        end = target + first * spec.block_size * wanted.itemsize
        lib.pq_dequantize(isa_id, spec.id, source + first * spec.block_bytes, length, end, kind, count)
    return out


def convert(x: Array, dtype: DTypeLike, *, isa: str | None = None, threads: int | None = None) -> Array:
    """`x` as another of the four float types, by way of float32: a vectorised `astype`."""
    source, kind, pointer = read_floats(x, "x")
    wanted = float_dtype(dtype)
    if source.dtype == wanted:
        return source
    out, count = empty(x.shape, wanted), thread_count(threads, x.size * _DECODE_NS)
    lib.pq_convert(find_isa(isa), pointer, kind, x.size, address(out), dtype_id(wanted, "dtype"), count)
    return out
