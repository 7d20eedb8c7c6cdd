"""Looking through a quantized tensor's blocks for what its type and shape do not tell."""

from typing import NamedTuple

import numpy as np

from ..core.fields import split
from ..core.tensor import QTensor
from .stored import Stored

_PIECE_WEIGHTS = 1 << 19
# Under a full-range rule nearly every block uses -8, so a few blocks with none are no accident.
_ENOUGH_BLOCKS = 4


class Findings(NamedTuple):
    bad_blocks: int  # whose scale or offset is NaN or infinite
    first_bad_block: int | None
    never_uses_minus_8: bool  # q4_0 by the older, symmetric rule


def examine(stored: Stored) -> Findings:
    kind, size, read = stored.layout.type, stored.layout.size, stored.reader()
    bad_blocks, first_bad, live_blocks, unused = 0, None, 0, kind.name == "q4_0"
    for first in range(0, size, _PIECE_WEIGHTS):
        shape = (min(_PIECE_WEIGHTS, size - first) // kind.block_size, kind.block_size)
        fields = split(QTensor(read(kind.nbytes((first,)), kind.nbytes(shape)), kind.name, shape))
        bad = np.flatnonzero(~(np.isfinite(fields.scales) & np.isfinite(fields.offsets)).all(axis=1))
        if bad.size and first_bad is None:
            first_bad = first // kind.block_size + int(bad[0])
        bad_blocks += bad.size
        if unused:
            codes = fields.codes[fields.scales[:, 0] != 0]
            live_blocks, unused = live_blocks + len(codes), bool(codes.all())
    return Findings(bad_blocks, first_bad, unused and live_blocks >= _ENOUGH_BLOCKS)
