"""Causal attention in float32, for scoring whole chunks of text."""

from typing import Any

import numpy as np

from .._native import ffi, lib
from .arrays import FLOAT32, Floats
from .registry import find_isa
from .threads import thread_count

_PRODUCT_NS = 0.01


def _heads(x: Floats) -> Any:
    steps = [stride // x.itemsize for stride in x.strides]
    return ffi.new("pq_heads *", (ffi.cast("float *", x.ctypes.data), len(x), steps[0], steps[1], x.shape[2]))


def causal_attention(
    queries: Floats,
    keys: Floats,
    values: Floats,
    scale: float,
    *,
    isa: str | None = None,
    threads: int | None = None,
) -> Floats:
    """Each array is (heads, tokens, size). Consecutive heads of `queries` may share one of the others.

    The result lies in memory token by token, as the next layer reads it.
    """
    shapes = queries.shape, keys.shape, values.shape
    if any(len(shape) != 3 or 0 in shape for shape in shapes) or not (
        queries.shape[1:] == keys.shape[1:]
        and keys.shape[:2] == values.shape[:2]
        and not len(queries) % len(keys)
    ):
        raise ValueError(f"queries, keys and values of shapes {shapes} do not fit each other")
    heads, tokens, size = queries.shape
    # Each key and value is read many times, and far-apart tokens would fall in the same few cache sets.
    keys, values = (np.require(each, FLOAT32, ["C", "A"]) for each in (keys, values))
    has_rows = queries.strides[2] == queries.itemsize and min(queries.strides) >= 0
    queries = np.require(queries, FLOAT32, ["A"] if has_rows and queries.dtype == FLOAT32 else ["C", "A"])
    out = np.empty((tokens, heads, values.shape[2]), FLOAT32).swapaxes(0, 1)
    count = thread_count(threads, _PRODUCT_NS * heads * tokens**2 * size)
    if not lib.pq_attention(find_isa(isa), *map(_heads, (queries, keys, values, out)), tokens, scale, count):
        raise MemoryError("no memory for attention's scratch")
    return out
