"""Laying weights out for one ISA's matrix products, and back."""

from typing import Any

from .._native import lib
from .blocks import Blocks, check_weights, in_ggml_layout, reorder
from .checking import checkable
from .registry import PACK_LANES, find_isa
from .tensor import QTensor, Quantized, wrap


class PackedTensor(Quantized):
    """Weights laid out for this CPU's matrix products, from `pyquant.pack`."""

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("make a PackedTensor with pyquant.pack")

    def unpack(self) -> QTensor:
        """The same weights in ggml's layout, exactly."""
        return unpack(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The layout is this CPU's own, so it is never stored.
        return pack, (self.unpack(),)


@checkable
def pack(w: QTensor | PackedTensor, *, isa: str | None = None, threads: int | None = None) -> PackedTensor:
    """The same weights, in as many bytes, laid out for `linear` and `@` on this CPU."""
    plain = in_ggml_layout(check_weights(w, "w"))
    packed = object.__new__(PackedTensor)
    packed._isa = find_isa(isa)
    packed._bytes = reorder(lib.pq_pack, packed._isa, plain, threads)
    packed._spec, packed._shape = plain._spec, plain._shape
    packed._lanes, packed._matrix = PACK_LANES[packed._isa], None
    return packed


def unpack(w: Blocks) -> QTensor:
    """`w` in ggml's layout; itself if it already is."""
    if isinstance(w, QTensor):
        return w
    return wrap(in_ggml_layout(w)._bytes if w._lanes else w._bytes.copy(), w._spec, w._shape)
