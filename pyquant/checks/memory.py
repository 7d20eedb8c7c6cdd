"""Buffers with a page on each side that faults when it is touched."""

import functools
import mmap
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._native import lib
from ..core.arrays import Array, Bytes, address

_ROOM = 4 << 20
_MARGIN = 256  # bytes beside an output that must stay as they were


class Placement(Enum):
    END = "each buffer ending at a guard page"
    START = "each buffer starting at a guard page"
    MISALIGNED = "misaligned buffers"


class StrayWrite(Exception):
    """A kernel wrote beside its output."""


@functools.cache
def _slot(number: int) -> tuple[Bytes, Any]:
    """The room between two guard pages, as an array and as a pointer."""
    page = mmap.PAGESIZE
    mapping = mmap.mmap(-1, _ROOM + 2 * page, access=mmap.ACCESS_COPY)  # forks must not share it
    memory = np.frombuffer(mapping, np.uint8)
    start = address(memory) + page
    if not (lib.pq_forbid_pages(start - page, page) and lib.pq_forbid_pages(start + _ROOM, page)):
        raise OSError("the system refused to set guard pages")
    return memory[page:-page], start


class Buffers:
    """The arguments of one call. All instances share their memory, so a new one spoils the last."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._used = placement, 0
        # 0xff makes an unwritten float a NaN. A kernel that writes 0xff by mistake shows against the other.
        self._filler = b"\xff" if placement is Placement.END else b"\x5a"

    def _take(self, size: int, alignment: int) -> tuple[Bytes, int, Any]:
        room, start = _slot(self._used)
        self._used += 1
        if self._placement is Placement.MISALIGNED:
            at = _MARGIN + alignment * (2 * self._used - 1)
        else:
            at = _ROOM - size if self._placement is Placement.END else 0
        return room, at, start + at

    def put(self, array: Array, alignment: int = 1) -> Any:
        """A pointer to a copy of `array`."""
        room, at, pointer = self._take(array.nbytes, alignment)
        np.ndarray(array.shape, array.dtype, room, at)[...] = array
        return pointer

    def output(self, count: int, dtype: DTypeLike) -> Any:
        """A pointer to room for `count` items, full of rubbish."""
        self._dtype = np.dtype(dtype)
        size = count * self._dtype.itemsize
        room, at, pointer = self._take(size, self._dtype.itemsize)
        self._before = min(at, _MARGIN)
        self._area, self._size = room[at - self._before : at + size + _MARGIN], size
        self._area.fill(self._filler[0])
        return pointer

    def result(self) -> Array:
        """A copy of what the last output holds now."""
        written, end = self._area.tobytes(), self._before + self._size
        for side, margin in (("before", written[: self._before]), ("after", written[end:])):
            if margin.strip(self._filler):
                raise StrayWrite(f"it wrote {side} its output")
        return np.frombuffer(written[self._before : end], self._dtype)
