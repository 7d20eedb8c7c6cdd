"""Laying weights out for one ISA's matrix products, and back."""

from typing import Any, NoReturn

from .._native import lib
from .arrays import Bytes
from .blocks import Blocks, check_weights, in_ggml_layout, reorder
from .checking import checkable
from .registry import PACK_LANES, Format, find_isa
from .tensor import QTensor, Quantized, wrap


class PackedTensor(Quantized):
    """Weights laid out for this CPU's matrix products, from `pyquant.pack`."""

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("make a PackedTensor with pyquant.pack")

    def unpack(self) -> QTensor:
        """The same weights in ggml's layout, exactly."""
        return unpack(self)

    def __getitem__(self, index: NoReturn) -> NoReturn:
        raise TypeError("packing interleaves the rows; pick them from the QTensor, which unpack() gives back")

    def __reduce__(self) -> tuple[Any, ...]:
        # The layout is this CPU's own, so it is never stored.
        return pack, (self.unpack(),)


@checkable
def pack(w: QTensor | PackedTensor, *, isa: str | None = None, threads: int | None = None) -> PackedTensor:
    """The same weights, in as many bytes, laid out for `linear` and `@` on this CPU."""
    plain = in_ggml_layout(check_weights(w, "w"))
    data = reorder(lib.pq_pack, find_isa(isa), plain, threads)
    return wrap_packed(data, plain._spec, plain._shape, isa)


def wrap_packed(data: Bytes, spec: Format, shape: tuple[int, ...], isa: str | None = None) -> PackedTensor:
    """A PackedTensor over bytes that `pack` made for this ISA."""
    packed = object.__new__(PackedTensor)
    packed._bytes, packed._spec, packed._shape, packed._isa = data, spec, shape, find_isa(isa)
    packed._lanes, packed._matrix = PACK_LANES[packed._isa], None
    return packed


def unpack(w: Blocks) -> QTensor:
    """`w` in ggml's layout; itself if it already is."""
    if isinstance(w, QTensor):
        return w
    return wrap(in_ggml_layout(w)._bytes if w._lanes else w._bytes.copy(), w._spec, w._shape)
