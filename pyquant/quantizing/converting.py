"""A stored tensor in another type, made a piece at a time, so that memory does not grow with it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..core.arrays import DTYPE_IDS, Array, Bytes, Floats, computable
from ..core.decoding import convert
from ..core.encoding import quantize
from ..core.errors import BadValueError, worst_value
from ..files.stored import Layout, Piece, Reader, Stored, from_bytes, to_bytes, to_float32
from ..files.tensor_types import TYPES
from .planning import Choice

PIECE_WEIGHTS = 1 << 19  # a multiple of every block size
BYTES_PER_WEIGHT = 10  # that a piece may take at once: read, decoded and encoded
_LANES = 16  # searches run one row to a lane
_INFINITY_BITS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000}


class Converted:
    def __init__(
        self,
        name: str,
        source: Stored,
        choice: Choice,
        importance: Callable[[], Floats | None],
        piece_weights: int,
    ) -> None:
        self.layout = Layout(TYPES[choice.type], choice.shape, choice.nbytes)
        self._name, self._source, self._method, self._importance = name, source, choice.method, importance
        self._piece_weights = piece_weights

    def pieces(self) -> Iterator[Piece]:
        read, importance = self._source.reader(), self._importance()
        experts = [None] if importance is None else importance
        # Whole rows suit a source that is made by rows, but only importance needs them.
        row = self.layout.columns
        if importance is None and not 0 < _LANES * row <= self._piece_weights:
            row = 1
        share, step = (
            self.layout.size // len(experts),
            max(self._piece_weights // row // _LANES, 1) * _LANES * row,
        )
        for expert, weights in enumerate(experts):
            for first in range(expert * share, (expert + 1) * share, step):
                count = min(step, (expert + 1) * share - first)
                shape = (count,) if weights is None else (count // row, row)
                yield self.layout.type.nbytes((first,)), partial(self._make, read, first, shape, weights)

    def _make(self, read: Reader, first: int, shape: tuple[int, ...], importance: Floats | None) -> Bytes:
        old, new = self._source.layout.type, self.layout.type
        piece = from_bytes(read(old.nbytes((first,)), old.nbytes(shape)), old, shape, raw=True)
        if new.numpy_name and not new.is_float:
            return to_bytes(np.asarray(piece, new.dtype))
        values = piece if isinstance(piece, np.ndarray) and piece.dtype in DTYPE_IDS else to_float32(piece)
        if new.has_kernels:
            try:
                return to_bytes(
                    quantize(values, new.name, method=self._method, importance=importance, threads=1)
                )
            except BadValueError as error:
                raise self._refusal(
                    values, first + int(np.ravel_multi_index(error.index, shape)), first
                ) from None
        data = to_bytes(convert(values, new.raw_dtype, threads=1))
        # On the bits, as NumPy is slow with 16-bit floats: past the sign, NaN and infinity are the largest.
        if (data.view(f"u{new.block_bytes}") << 1).max() >= _INFINITY_BITS[new.name] << 1:
            raise self._refusal(values, first + worst_value(computable(values)), first)
        return data

    def _refusal(self, values: Array, culprit: int, first: int) -> ValueError:
        value = float(computable(values).flat[culprit - first])
        where = ", ".join(map(str, np.unravel_index(culprit, self.layout.shape)))
        fault = "and only finite weights can be converted"
        if np.isfinite(value):
            fault = f"too large for {self.layout.type.name}; give this tensor another type, such as f32"
        return ValueError(f"tensor {self._name!r} holds {value:g} at [{where}], {fault}")
