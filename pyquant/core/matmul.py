"""Matrix products with quantized weights."""

import functools
import math
from typing import Any

import numpy as np

from .._native import ffi, lib
from .arrays import (
    BYTE_ARRAY,
    FLOAT32,
    Array,
    Floats,
    as_floats,
    check_out,
    empty,
    from_buffer,
    read_floats,
)
from .blocks import Blocks, check_weights, in_ggml_layout, matrices
from .checking import checkable
from .decoding import convert
from .methods import number
from .registry import PACK_LANES, SCALAR, find_isa
from .threads import BETWEEN_SIGNALS, spells, thread_count

# Nanoseconds per weight, roughly: to read it, and to multiply it by one token.
_READ_NS = 0.008
_TOKEN_NS = {lib.PQ_INT8_PER_BLOCK: 0.003, lib.PQ_INT8_STATIC: 0.003, lib.PQ_KEEP_FLOAT: 0.015}
_SCALAR_NS = 4

# Looked up once, for small calls' sake.
_PER_BLOCK, _KEEP_FLOAT = lib.PQ_INT8_PER_BLOCK, lib.PQ_KEEP_FLOAT
_allocate, _linear, _NO_BIAS = np.empty, lib.pq_linear, ffi.NULL


def _rounding(activations: str, activation_scale: float | None) -> tuple[int, float]:
    if activations not in ("int8", "float32"):
        raise ValueError(f"activations must be 'int8' or 'float32', not {activations!r}")
    if activation_scale is None:
        return _PER_BLOCK if activations == "int8" else _KEEP_FLOAT, 0.0
    if activations != "int8":
        raise ValueError("activation_scale rounds to int8, so it cannot go with activations='float32'")
    return lib.PQ_INT8_STATIC, number("activation_scale", activation_scale, 1e-30, 1e30)


@functools.lru_cache(maxsize=1024)  # for a small layer, planning takes as long as multiplying
def _plan(
    x: tuple[int, ...], w: tuple[int, ...], isa_id: int, rounding: int
) -> tuple[tuple[int, ...], int, float]:
    """The result's shape, the number of tokens and the work, given the operands' shapes."""
    if len(w) > 2:
        raise ValueError(f"w must be a matrix, not shape {w}; give experts=, or take one as w[i]")
    if x[-1:] != w[-1:]:
        raise ValueError(f"the last axis of x, shape {x}, must match that of w, shape {w}")
    tokens = math.prod(x[:-1])
    work = math.prod(w) * (_READ_NS + tokens * (_SCALAR_NS if isa_id == SCALAR else _TOKEN_NS[rounding]))
    return x[:-1] + w[:-1], tokens, work


def _float32_bias(bias: Any, shape: tuple[int, ...], isa: str | None) -> Array:
    if type(bias) is not np.ndarray or bias.dtype is not FLOAT32 or not bias.flags.c_contiguous:
        bias = convert(as_floats(bias, "bias"), FLOAT32, isa=isa)
    if bias.shape != shape:
        raise ValueError(f"bias must have shape {shape}, one per row of w, not {bias.shape}")
    return np.asarray(bias)


@checkable
def linear(
    x: Any,
    w: Blocks,
    bias: Any = None,
    *,
    experts: Any = None,
    activations: str = "int8",
    activation_scale: float | None = None,
    out: Array | None = None,
    isa: str | None = None,
    threads: int | None = None,
) -> Floats:
    """`x @ w.T + bias` in float32, for `x` of shape (..., k) and `w` of shape (n, k).

    Activations are rounded to int8 with a scale per 32 of them, or as `round(x * activation_scale)` clipped
    to 127. `activations="float32"` keeps them as they are.
    """
    isa_id = find_isa(isa)
    is_usual = activations == "int8" and activation_scale is None
    rounding, scale = (_PER_BLOCK, 0.0) if is_usual else _rounding(activations, activation_scale)
    if not isinstance(w, Blocks):
        check_weights(w, "w")
    if w._lanes and w._lanes != PACK_LANES[isa_id]:
        w = in_ggml_layout(w)
    source, kind, pointer = read_floats(x, "x")
    if experts is not None:
        ids = np.asarray(experts)
        inputs = np.broadcast_to(
            source if source.ndim > ids.ndim else source[..., None, :], (*ids.shape, source.shape[-1])
        )
        result = np.empty((*ids.shape, w._shape[-2]), FLOAT32)
        for index in np.unique(ids):
            one = Blocks()
            one._bytes, one._spec, one._shape = matrices(w._bytes)[index], w._spec, w._shape[1:]
            one._lanes, one._matrix = w._lanes, None
            result[ids == index] = linear(
                inputs[ids == index],
                one,
                None if bias is None else bias[index],
                activations=activations,
                activation_scale=activation_scale,
                isa=isa,
                threads=threads,
            )
        return result
    shape, tokens, work = _plan(source.shape, w._shape, isa_id, rounding)
    start = _NO_BIAS
    if bias is not None:
        bias = _float32_bias(bias, w._shape[:-1], isa)
        start = from_buffer(BYTE_ARRAY, bias)
    if out is not None:
        y = check_out(out, shape, FLOAT32, as_floats(x, "x"), w._bytes, bias)
    else:
        y = _allocate(shape, FLOAT32) if tokens < 16 else empty(shape, FLOAT32)

    count = thread_count(threads, work)
    matrix, target = w._matrix or w._describe(), from_buffer(BYTE_ARRAY, y)
    if work < BETWEEN_SIGNALS:
        done = _linear(isa_id, matrix, pointer, kind, tokens, rounding, scale, start, target, count)
    else:
        done = True
        # The cuts must not depend on the threads: a very short run of tokens sums in another order.
        for first, length in spells(tokens, work, 12):
            x_at, y_at = pointer + first * (source.nbytes // tokens), target + first * (y.nbytes // tokens)
            done &= _linear(isa_id, matrix, x_at, kind, length, rounding, scale, start, y_at, count)
    if not done:
        raise MemoryError("no memory for the rounded activations")
    return y if shape or out is not None else y[()]


def weights_times(w: Blocks, x: Any) -> Floats:
    """`w @ x`, with NumPy's meaning."""
    x = as_floats(x, "x")
    if x.ndim == 1:
        return linear(x, w)
    if x.ndim == 0 or x.shape[-2] != w._shape[-1]:
        raise ValueError(f"w of shape {w._shape} cannot multiply x of shape {x.shape}")
    y = linear(x.swapaxes(-1, -2), w)
    return y.swapaxes(-1, -2) if len(w._shape) == 2 else y
