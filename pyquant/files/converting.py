"""A stored tensor in another type, made a piece at a time, so that memory does not grow with it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import numpy as np

from ..core.arrays import Array, Bytes, Floats
from ..core.decoding import convert, dequantize
from ..core.encoding import quantize
from ..core.tensor import QTensor
from .planning import Choice
from .stored import Layout, Piece, Reader, Stored, from_bytes, to_bytes
from .tensor_types import TYPES, WIDER

PIECE_WEIGHTS = 1 << 19  # a multiple of every block size


class Converted:
    def __init__(
        self, name: str, source: Stored, choice: Choice, importance: Callable[[], Floats | None]
    ) -> None:
        self.layout = Layout(TYPES[choice.type], choice.shape, choice.nbytes)
        self._name, self._source, self._method, self._importance = name, source, choice.method, importance

    def pieces(self) -> Iterator[Piece]:
        read, importance = self._source.reader(), self._importance()
        # Only importance ties a piece to whole rows, and to one expert.
        experts = [None] if importance is None else importance
        row = 1 if importance is None else self.layout.shape[-1]
        share, step = self.layout.size // len(experts), max(PIECE_WEIGHTS // row // 16, 1) * 16 * row
        for expert, weights in enumerate(experts):
            for first in range(expert * share, (expert + 1) * share, step):
                count = min(step, (expert + 1) * share - first)
                shape = (count,) if weights is None else (count // row, row)
                yield self.layout.type.nbytes((first,)), partial(self._make, read, first, shape, weights)

    def _make(self, read: Reader, first: int, shape: tuple[int, ...], importance: Floats | None) -> Bytes:
        old, new = self._source.layout.type, self.layout.type
        piece = from_bytes(read(old.nbytes((first,)), old.nbytes(shape)), old, shape)
        values = dequantize(piece, threads=1) if isinstance(piece, QTensor) else np.asarray(piece)
        if old.name in WIDER:
            values = values.astype(TYPES[WIDER[old.name]].dtype)
        if WIDER.get(old.name) == new.name:
            return to_bytes(values)
        if new.has_kernels:
            try:
                return to_bytes(
                    quantize(values, new.name, method=self._method, importance=importance, threads=1)
                )
            except ValueError:
                self._refuse(values, first)
        data = to_bytes(convert(values, new.dtype, threads=1))
        # On the bits, as NumPy is slow with 16-bit floats: past the sign, NaN and infinity are the largest.
        bits = f"u{new.block_bytes}"
        if (data.view(bits) << 1).max() >= np.array([np.inf], new.dtype).view(bits)[0] << 1:
            self._refuse(values, first)
        return data

    def _refuse(self, values: Array, first: int) -> NoReturn:
        with np.errstate(invalid="ignore"):
            flat = values.reshape(-1).astype(np.float64)
            culprit = int(np.abs(flat).argmax())  # which is the first NaN, if there is one
        where = ", ".join(map(str, np.unravel_index(first + culprit, self.layout.shape)))
        fault = "and only finite weights can be converted"
        if np.isfinite(flat[culprit]):
            fault = f"too large for {self.layout.type.name}; give this tensor another type, such as f32"
        raise ValueError(f"tensor {self._name!r} holds {flat[culprit]:g} at [{where}], {fault}") from None
