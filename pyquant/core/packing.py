"""Laying weights out for one ISA's matrix products, and back."""

from .._native import lib
from .arrays import UINT8, address, empty
from .registry import PACK_LANES, find_isa
from .tensor import PackedTensor, QTensor, Quantized, check_weights, wrap
from .threads import thread_count

_NS_PER_BYTE = 0.1


def pack(w: QTensor | PackedTensor, *, isa: str | None = None, threads: int | None = None) -> PackedTensor:
    """The same weights, in as many bytes, laid out for `linear` and `@` on this CPU."""
    plain = unpack(check_weights(w, "w"))
    if plain.ndim > 2:
        raise ValueError(f"pack takes a matrix, not shape {plain.shape}; pack each expert, as pack(w[i])")
    packed = object.__new__(PackedTensor)
    packed._isa = find_isa(isa)
    packed._bytes = empty(plain._bytes.shape, UINT8)
    packed._spec, packed._shape = plain._spec, plain._shape
    packed._lanes, packed._matrix = PACK_LANES[packed._isa], None
    count = thread_count(threads, plain.nbytes * _NS_PER_BYTE)
    lib.pq_pack(packed._isa, plain._matrix or plain._describe(), address(packed._bytes), count)
    return packed


def unpack(w: Quantized) -> QTensor:
    """`w` in ggml's layout; itself if it already is."""
    if isinstance(w, QTensor):
        return w
    assert isinstance(w, PackedTensor)
    data = empty(w._bytes.shape, UINT8)
    lib.pq_unpack(
        w._isa, w._matrix or w._describe(), address(data), thread_count(None, w.nbytes * _NS_PER_BYTE)
    )
    return wrap(data, w._spec, w._shape)
