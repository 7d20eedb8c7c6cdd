"""The cases for attention, the float32 kernel under `perplexity` and `calibrate`."""

from typing import Any

import numpy as np
from numpy.random import Generator

from .._native import ffi, lib
from ..core.arrays import Array
from .case import Case, Cases, against
from .memory import Buffers

_TOKENS = (1, 2, 3, 11, 13, 25, 47, 48, 49, 64, 65, 130)  # around each ISA's tile, and a block of keys
_ERROR = 2e-6  # of a result, for each unit of the largest score


def attend(queries: Array, keys: Array, values: Array, scale: float) -> Array:
    """Causal attention by its definition, in float64."""
    keys, values = (np.repeat(x, len(queries) // len(x), axis=0).astype(np.float64) for x in (keys, values))
    scores = np.where(np.tri(queries.shape[1], dtype=bool), scale * (queries @ keys.swapaxes(1, 2)), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ values)


def _case(queries: Array, keys: Array, values: Array, scale: float) -> Case:
    heads, tokens, size = queries.shape
    allowed = _ERROR * (1 + scale * size**0.5)

    def described(pointer: Any, count: int, width: int) -> Any:
        return ffi.new("pq_heads *", (ffi.cast("float *", pointer), count, tokens * width, width, width))

    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        given = [described(buffers.put(x, x.itemsize), len(x), x.shape[2]) for x in (queries, keys, values)]
        out = buffers.output(heads * tokens * values.shape[2], np.float32)
        lib.pq_attention(isa, *given, described(out, heads, values.shape[2]), tokens, scale, threads)
        return buffers.result()

    def judge(expected: Array, actual: Array) -> str | None:
        for index in np.flatnonzero(~(np.abs(expected - actual) <= allowed)):
            return f"value {index}: expected {expected[index]}, got {actual[index]}"
        return None

    label = f"{heads} heads of {size} and {values.shape[2]} on {tokens} tokens, scaled by {scale}"
    audit = against(judge, lambda: attend(queries, keys, values, scale).ravel())
    return Case(label, call, judge, audit, threaded=tokens == _TOKENS[-1])


def attention(rng: Generator, _: Any) -> Cases:
    for tokens in _TOKENS:
        for scale in (0.25, 16.0):  # the second leaves most weights below the smallest float
            key_size, value_size = rng.integers(1, 20, 2)
            shapes = (4, tokens, key_size), (2, tokens, key_size), (2, tokens, value_size)
            queries, keys, values = (rng.standard_normal(shape, np.float32) for shape in shapes)
            yield _case(queries, keys, values, scale)
