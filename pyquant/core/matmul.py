"""Matrix products with quantized weights."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._native import ffi, lib
from .arrays import (
    BYTE_ARRAY,
    FLOAT32,
    Array,
    Floats,
    as_array,
    as_floats,
    check_out,
    empty,
    from_buffer,
    read_floats,
)
from .blocks import Blocks, check_weights, in_ggml_layout
from .calls import small_linear
from .checking import checkable
from .decoding import convert
from .methods import number
from .registry import PACK_LANES, SCALAR, find_isa
from .threads import BETWEEN_SIGNALS, WORTH_TWO_THREADS, chunks, thread_count

# Nanoseconds per weight, roughly: to read it, and to multiply it by one token.
_READ_NS = 0.008
_INT8_NS, _FLOAT_NS, _SCALAR_NS = 0.003, 0.015, 4
# Long calls are cut at multiples of every tile's tokens. The cuts must not depend on the threads, because a
# very short run of tokens sums in another order.
_TOKENS_TOGETHER = 12

_ACTIVATIONS = {
    "int8": lib.PQ_INT8_PER_BLOCK,
    "int8_per_32": lib.PQ_INT8_PER_32,
    "float32": lib.PQ_KEEP_FLOAT,
}


def _activation_mode(activations: str, activation_scale: float | None) -> tuple[int, float]:
    """The pq_activations and the static scale."""
    if not isinstance(activations, str) or activations not in _ACTIVATIONS:
        raise ValueError(
            f"activations must be one of {', '.join(map(repr, _ACTIVATIONS))}, not {activations!r}"
        )
    if activation_scale is None:
        return _ACTIVATIONS[activations], 0.0
    if activations != "int8":
        raise ValueError(
            f"activation_scale sets the one int8 scale, so it cannot go with activations={activations!r}"
        )
    return lib.PQ_INT8_STATIC, number("activation_scale", activation_scale, 1e-30, 1e30)


def _token_ns(is_scalar: bool, mode: int) -> float:
    return _SCALAR_NS if is_scalar else _FLOAT_NS if mode == lib.PQ_KEEP_FLOAT else _INT8_NS


# For each kind of activations: its pq_activations, and how many multiplications surely go on one thread.
_SMALL = {
    name: (mode, WORTH_TWO_THREADS / (_READ_NS + _token_ns(False, mode)))
    for name, mode in _ACTIVATIONS.items()
}


def _check_columns(x: tuple[int, ...], w: tuple[int, ...]) -> None:
    if x[-1:] != w[-1:]:
        advice = ""
        if x and x[-1:] == w[-2:-1]:
            advice = "; w must have a row for each output, so quantize the transposed weights"
        elif x[-2:-1] == w[-1:]:
            advice = "; x must have a row for each token, so transpose it, or use w @ x"
        raise ValueError(f"the last axis of x, shape {x}, must match that of w, shape {w}{advice}")


@functools.lru_cache(maxsize=1024)  # for a small layer, planning takes as long as multiplying
def _plan(
    x: tuple[int, ...], w: tuple[int, ...], isa_id: int, mode: int
) -> tuple[tuple[int, ...], int, float]:
    """The result's shape, the number of tokens and the work, given the operands' shapes."""
    if len(w) > 2:
        raise ValueError(f"w must be a matrix, not shape {w}; give experts=, or take one as w[i]")
    _check_columns(x, w)
    tokens = math.prod(x[:-1])
    return x[:-1] + w[:-1], tokens, math.prod(w) * (_READ_NS + tokens * _token_ns(isa_id == SCALAR, mode))


def _runnable_weights(x: object, w: object, isa_id: int) -> Blocks:
    """`w` in a layout that this ISA reads."""
    if isinstance(w, Blocks):
        return w if w._lanes == PACK_LANES[isa_id] else in_ggml_layout(w)
    if isinstance(x, Blocks):
        raise TypeError("the arguments are swapped: call linear(x, w), with the floats first, or use w @ x")
    if isinstance(transposed := getattr(w, "T", None), Blocks):
        raise TypeError(f"linear transposes w itself, so give w, of shape {transposed.shape}, and not w.T")
    return check_weights(w, "w")


def _bias_pointer(bias: Any, shape: tuple[int, ...], isa: str | None) -> tuple[Array | None, Any]:
    if bias is None:
        return None, ffi.NULL
    if type(bias) is not np.ndarray or bias.dtype is not FLOAT32 or not bias.flags.c_contiguous:
        bias = convert(as_floats(bias, "bias"), FLOAT32, isa=isa)
    if bias.shape != shape:
        raise ValueError(f"bias must have shape {shape}, one per row of w, not {bias.shape}")
    return bias, from_buffer(BYTE_ARRAY, bias)


def _check_done(done: int) -> None:
    if not done:
        raise MemoryError("no memory for the quantized activations")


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

    Activations are quantized to int8 as in ggml: with a scale for each 256 where the weights have sub-scales,
    and otherwise for each 32. `activations="int8_per_32"` has one for each 32 in every format, and "float32"
    keeps them as they are. `activation_scale` makes them `round(x * activation_scale)`, clipped to 127.

    With `experts`, whole numbers of shape (..., used), `w` has shape (experts, n, k) and the result has
    shape (..., used, n). `x` may then have a row for each of those, as (..., used, k).
    """
    isa_id = find_isa(isa)
    is_usual = (
        type(activations) is str and activation_scale is experts is out is None and isinstance(w, Blocks)
    )
    if is_usual and activations in _SMALL and (threads is None or (type(threads) is int and threads == 1)):
        mode, limit = _SMALL[activations]
        y: Floats | None = small_linear(isa_id, x, w._bytes, w._spec.id, w._lanes, bias, mode, limit)
        if y is not None:
            return y
    mode, scale = _activation_mode(activations, activation_scale)
    w = _runnable_weights(x, w, isa_id)
    source, kind, pointer = read_floats(x, "x")
    if experts is None:
        shape, tokens, work = _plan(source.shape, w._shape, isa_id, mode)
    else:
        ids = _expert_ids(experts, source.shape, w._shape)
        shape, tokens = (*ids.shape, w._shape[1]), math.prod(ids.shape[:-1])
        weights = w._shape[1] * w._shape[2]
        work = weights * (
            min(ids.size, len(w._bytes)) * _READ_NS + ids.size * _token_ns(isa_id == SCALAR, mode)
        )
    bias, start = _bias_pointer(bias, w._shape[:-1], isa)
    y = (
        empty(shape, FLOAT32)
        if out is None
        else check_out(out, shape, FLOAT32, as_floats(x, "x"), w._bytes, bias)
    )

    count = thread_count(threads, work)
    matrix, target = w._matrix or w._describe(), from_buffer(BYTE_ARRAY, y)
    if work < BETWEEN_SIGNALS and experts is None:
        _check_done(lib.pq_linear(isa_id, matrix, pointer, kind, tokens, mode, scale, start, target, count))
        return y if shape or out is not None else y[()]

    # Each cut reads the weights again, so a mixture of experts is cut less often.
    for first, length in chunks(tokens, work if experts is None else work / 4, _TOKENS_TOGETHER):
        x_at, y_at = pointer + first * (source.nbytes // tokens), target + first * (y.nbytes // tokens)
        rest = x_at, kind, length, mode, scale, start, y_at, count
        if experts is None:
            _check_done(lib.pq_linear(isa_id, matrix, *rest))
        else:
            slots, is_per_slot = ids.shape[-1], source.shape[:-1] == ids.shape
            routes = from_buffer("int32_t[]", ids)
            routing = ffi.new("pq_routing *", (len(w._bytes), slots, routes + first * slots, is_per_slot))
            _check_done(lib.pq_linear_experts(isa_id, matrix, routing, *rest))
    return y if shape or out is not None else y[()]


def _expert_ids(experts: Any, x: tuple[int, ...], w: tuple[int, ...]) -> Array:
    """The ids as C reads them: a copy, which no other thread can change once it is checked."""
    if len(w) != 3:
        raise ValueError(f"with experts=, w must have shape (experts, n, k), not {w}")
    _check_columns(x, w)
    ids = np.array(as_array(experts, "experts"), order="C")
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"experts must be whole numbers, not {ids.dtype}")
    if not ids.ndim or x[:-1] not in (ids.shape[:-1], ids.shape, (*ids.shape[:-1], 1)):
        raise ValueError(
            f"experts of shape {ids.shape} do not fit x of shape {x}: for experts of shape (..., used), "
            "x has shape (..., k) or (..., used, k)"
        )
    if ids.size and ids.astype(np.uint64).max() >= w[0]:  # which a negative one is too
        where = tuple(np.argwhere((ids < 0) | (ids >= w[0]))[0].tolist())
        raise ValueError(f"experts{list(where)} is {ids[where]}, but w has experts 0 to {w[0] - 1}")
    return ids.astype(np.int32, copy=False)


def linear_each(
    x: Any,
    weights: Sequence[Blocks],
    biases: Sequence[Any] | None = None,
    *,
    activations: str = "int8",
    activation_scale: float | None = None,
    isa: str | None = None,
    threads: int | None = None,
) -> list[Floats]:
    """`linear(x, w, bias)` for each matrix. Neighbours of one format and layout quantize `x` once."""
    isa_id, (mode, scale) = find_isa(isa), _activation_mode(activations, activation_scale)
    source, kind, pointer = read_floats(x, "x")
    runnable = [_runnable_weights(x, w, isa_id) for w in weights]
    layers = zip(runnable, biases or [None] * len(runnable), strict=True)
    results: list[Floats] = []
    for _, alike in itertools.groupby(layers, lambda layer: (layer[0]._spec, layer[0]._lanes)):
        described, total = [], 0.0
        for w, bias in alike:
            shape, tokens, work = _plan(source.shape, w._shape, isa_id, mode)
            results.append(empty(shape, FLOAT32))
            start = _bias_pointer(bias, w._shape[:-1], isa)[1]
            described.append((w._matrix or w._describe(), start, from_buffer(BYTE_ARRAY, results[-1])))
            total += work
        count = thread_count(threads, total)
        for first, length in chunks(tokens, total, _TOKENS_TOGETHER):
            shifted = [(matrix, start, y + first * (len(y) // tokens)) for matrix, start, y in described]
            x_at = pointer + first * (source.nbytes // tokens)
            c_layers = ffi.new("pq_layer[]", shifted)
            _check_done(
                lib.pq_linear_each(isa_id, c_layers, len(shifted), x_at, kind, length, mode, scale, count)
            )
    return results


def weights_times(w: Blocks, x: Any) -> Floats:
    """`w @ x`, with NumPy's meaning."""
    x = as_floats(x, "x")
    if x.ndim == 1:
        return linear(x, w)
    if x.ndim == 0 or x.shape[-2] != w._shape[-1]:
        advice = "; for rows of tokens, use x @ w.T" if x.shape[-1:] == w._shape[-1:] else ""
        raise ValueError(f"w of shape {w._shape} cannot multiply x of shape {x.shape}{advice}")
    y = linear(x.swapaxes(-1, -2), w)
    return y.swapaxes(-1, -2) if len(w._shape) == 2 else y
