"""Matrix products with quantized weights."""

import numbers
from typing import Any

import numpy as np

from .._native import ffi, lib
from .arrays import (
    DTYPE_IDS,
    FLOAT32,
    Array,
    Floats,
    address,
    as_floats,
    check_out,
    contiguous,
    dtype_id,
    empty,
)
from .codec import convert
from .packing import unpack
from .registry import SCALAR, find_isa
from .tensor import Quantized, check_weights
from .threads import BETWEEN_SIGNALS, spells, thread_count

# Nanoseconds per weight, roughly: to read it, and to multiply it by one token.
_READ_NS = 0.008
_TOKEN_NS = {lib.PQ_INT8_PER_BLOCK: 0.003, lib.PQ_INT8_STATIC: 0.003, lib.PQ_KEEP_FLOAT: 0.015}
_SCALAR_NS = 4


def _rounding(activations: str, activation_scale: float | None) -> tuple[int, float]:
    if activations not in ("int8", "float32"):
        raise ValueError(f"activations must be 'int8' or 'float32', not {activations!r}")
    if activation_scale is None:
        return lib.PQ_INT8_PER_BLOCK if activations == "int8" else lib.PQ_KEEP_FLOAT, 0
    if activations != "int8":
        raise ValueError("activation_scale rounds to int8, so it cannot go with activations='float32'")
    if not isinstance(activation_scale, numbers.Real):
        raise TypeError(f"activation_scale must be a number, not {type(activation_scale).__name__}")
    if not 1e-30 <= activation_scale <= 1e30:
        raise ValueError(f"activation_scale must be from 1e-30 to 1e30, not {activation_scale}")
    return lib.PQ_INT8_STATIC, float(activation_scale)


def linear(
    x: Any,
    w: Quantized,
    bias: Any = None,
    *,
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
    rounding, scale = _rounding(activations, activation_scale)
    w = check_weights(w, "w")
    if w._lanes and w._lanes != lib.pq_pack_lanes(isa_id):
        w = unpack(w)
    if type(x) is not np.ndarray or x.dtype not in DTYPE_IDS:
        x = as_floats(x, "x")
    if len(w._shape) > 2:
        raise ValueError(f"w must be a matrix, not shape {w._shape}; take one expert, as w[i]")
    outputs, columns = w._shape[:-1], w._shape[-1]
    if not x.shape or x.shape[-1] != columns:
        raise ValueError(f"the last axis of x, shape {x.shape}, must match that of w, shape {w._shape}")
    if bias is not None:
        bias = convert(as_floats(bias, "bias"), FLOAT32, isa=isa)
        if bias.shape != outputs:
            raise ValueError(f"bias must have shape {outputs}, one per row of w, not {bias.shape}")
    shape = x.shape[:-1] + outputs
    y = empty(shape, FLOAT32) if out is None else check_out(out, shape, FLOAT32, x, w._bytes, bias)

    rows = outputs[0] if outputs else 1
    tokens = y.size // rows if rows else 0
    token_ns = _SCALAR_NS if isa_id == SCALAR else _TOKEN_NS[rounding]
    work = rows * columns * (_READ_NS + tokens * token_ns)
    count = thread_count(threads, work)
    x = contiguous(x)
    matrix, source, kind, target = w._matrix or w._describe(), address(x), dtype_id(x.dtype, "x"), address(y)
    start = ffi.NULL if bias is None else address(bias)
    # A token's result does not depend on its neighbours, so the cuts change no bits.
    for first, length in ((0, tokens),) if work < BETWEEN_SIGNALS else spells(tokens, work / count, 12):
        x_at = source + first * columns * x.itemsize if first else source
        y_at = target + first * rows * 4 if first else target
        if not lib.pq_linear(isa_id, matrix, x_at, kind, length, rounding, scale, start, y_at, count):
            raise MemoryError("no memory for the rounded activations")
    return y if shape or out is not None else y[()]


def weights_times(w: Quantized, x: Any) -> Floats:
    """`w @ x`, with NumPy's meaning."""
    if type(x) is not np.ndarray:
        x = as_floats(x, "x")
    if x.ndim == 1:
        return linear(x, w)
    if x.ndim == 0 or x.shape[-2] != w._shape[-1]:
        raise ValueError(f"w of shape {w._shape} cannot multiply x of shape {x.shape}")
    y = linear(x.swapaxes(-1, -2), w)
    return y.swapaxes(-1, -2) if len(w._shape) == 2 else y
