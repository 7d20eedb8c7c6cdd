"""Floats to blocks."""

import functools
import math
from typing import Any, NoReturn

import numpy as np

from .._native import ffi, lib
from .arrays import (
    BYTE_ARRAY,
    UINT8,
    Array,
    as_floats,
    check_out,
    computable,
    from_buffer,
    read_floats,
)
from .checking import checkable
from .errors import BadValueError, worst_value
from .methods import find_rule, prepare_importance
from .registry import SCALAR, SCALAR_SLOWDOWN, Format, FormatLike, find_format, find_isa
from .tensor import QTensor, wrap
from .threads import BETWEEN_SIGNALS, chunks, thread_count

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
    """What follows from the options alone: the format, the pq_rule, the bytes' shape, size and work."""
    spec = find_format(format, or_activations=True)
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


@checkable
def quantize(
    x: Any,
    format: FormatLike,
    *,
    method: str | None = None,
    importance: Any = None,
    divisor: float | None = None,
    threshold: float | None = None,
    out: Array | QTensor | None = None,
    isa: str | None = None,
    threads: int | None = None,
) -> QTensor:
    """`pyquant.quantize` without a Hessian."""
    source, kind, pointer = read_floats(x, "x")
    shape, isa_id = source.shape, find_isa(isa)
    is_named = type(format) is str and (method is None or type(method) is str)
    plan = _remembered_plan if is_named and divisor is threshold is None else _plan
    spec, rule, data_shape, size, work = plan(
        format, isa_id, shape, method, importance is not None, divisor, threshold
    )
    if out is None:
        data = _allocate(data_shape, UINT8)
    else:
        data = _check_target(out, spec, data_shape, source if source is x else as_floats(x, "x"))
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
        for first, length in chunks(rows, work / len(experts) / count, 16 * count):
            block = (expert * rows + first) * blocks
            start = pointer + block * spec.block_size * source.itemsize
            end = target + block * spec.block_bytes
            bad = _quantize(isa_id, spec.id, c_rule, start, kind, length, columns, end, count)
            if bad >= 0:
                _refuse(source, spec, block + bad)
    return wrap(data, spec, shape)


def _check_target(out: Array | QTensor, spec: Format, data_shape: tuple[int, ...], x: Array) -> Array:
    if isinstance(out, QTensor):
        if (out.format, out.shape) != (spec.name, x.shape):
            raise ValueError(f"out must be {spec.name} of shape {x.shape}, not {out!r}")
        out = out._bytes
    # A view, so that the tensor's own array is not one that the caller can reshape.
    return check_out(out, data_shape, UINT8, x).view()


def _refuse(x: Array, spec: Format, block: int) -> NoReturn:
    """Names the value that made a block fail."""
    flat, start = computable(x).reshape(-1), block * spec.block_size
    culprit = start + worst_value(flat[start : start + spec.block_size])
    if abs(float(flat[culprit])) < 1e3:  # The block is fine, but importance ties it to the rest of its row.
        culprit = start + worst_value(flat[start : start - start % x.shape[-1] + x.shape[-1]])
    raise BadValueError(tuple(map(int, np.unravel_index(culprit, x.shape))), float(flat[culprit]), spec.name)
