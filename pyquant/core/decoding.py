"""Blocks to floats, and one float type to another."""

import numpy as np
from numpy.typing import DTypeLike

from .._native import lib
from .arrays import FLOAT32, Array, address, check_out, dtype_id, empty, float_dtype, read_floats
from .blocks import Blocks, check_weights, in_ggml_layout
from .checking import checkable
from .registry import SCALAR, SCALAR_SLOWDOWN, find_isa
from .threads import BETWEEN_SIGNALS, chunks, thread_count

_DECODE_NS = 0.1  # per weight


@checkable
def dequantize(
    q: Blocks,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    isa: str | None = None,
    threads: int | None = None,
) -> Array:
    """The weights that `q` stands for, as float32 or as the float type of `dtype` or `out`."""
    q = in_ggml_layout(check_weights(q, "q"))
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
    for first, length in chunks(blocks, work):
        end = target + first * spec.block_size * wanted.itemsize
        lib.pq_dequantize(isa_id, spec.id, source + first * spec.block_bytes, length, end, kind, count)
    return out


@checkable
def convert(x: Array, dtype: DTypeLike, *, isa: str | None = None, threads: int | None = None) -> Array:
    """`x` as another of the four float types, by way of float32: a vectorised `astype`."""
    source, kind, pointer = read_floats(x, "x")
    wanted = float_dtype(dtype)
    if source.dtype == wanted:
        return source
    out, count = empty(x.shape, wanted), thread_count(threads, x.size * _DECODE_NS)
    lib.pq_convert(find_isa(isa), pointer, kind, x.size, address(out), dtype_id(wanted, "dtype"), count)
    return out
