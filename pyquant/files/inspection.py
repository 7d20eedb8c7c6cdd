"""Looking through a quantized tensor's blocks for what its type and shape do not tell."""

from typing import NamedTuple

import numpy as np

from ..core.decoding import dequantize
from ..core.fields import split
from ..core.tensor import QTensor
from .stored import Stored

_PIECE_WEIGHTS = 1 << 17  # whose floats stay in a core's cache
# Under a full-range rule nearly every block uses -8, so a few blocks with none are no accident.
_ENOUGH_BLOCKS = 4


class Findings(NamedTuple):
    bad_blocks: int  # whose scale or offset is NaN or infinite
    first_bad_block: int | None
    never_uses_minus_8: bool  # q4_0 by the older, symmetric rule


def examine(stored: Stored) -> Findings:
    kind, size, read = stored.layout.type, stored.layout.size, stored.reader()
    bad_blocks, first_bad, live_blocks, unused = 0, None, 0, kind.name == "q4_0"
    floats = np.empty((min(size, _PIECE_WEIGHTS) // kind.block_size, kind.block_size), np.float32)
    for first in range(0, size, _PIECE_WEIGHTS):
        values = floats[: (size - first) // kind.block_size]
        blocks = QTensor(read(kind.nbytes((first,)), kind.nbytes(values.shape)), kind.name, values.shape)
        # Every format's bad scale shows in its weights, even times a code of 0, and decoding is vectorised.
        finite = np.isfinite(dequantize(blocks, out=values, threads=1))
        if not finite.all():
            bad = np.flatnonzero(~finite.all(axis=1))
            first_bad = first // kind.block_size + int(bad[0]) if first_bad is None else first_bad
            bad_blocks += bad.size
        if unused:
            fields = split(blocks)
            codes = fields.codes[fields.scales[:, 0] != 0]
            live_blocks, unused = live_blocks + len(codes), bool(codes.all())
    return Findings(bad_blocks, first_bad, unused and live_blocks >= _ENOUGH_BLOCKS)
