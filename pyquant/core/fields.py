"""Blocks taken apart by the scalar reference: a code per weight, a scale and an offset per group."""

from typing import NamedTuple

import numpy as np

from .._native import ffi, lib
from .arrays import Bytes, Floats, address
from .tensor import QTensor


class Fields(NamedTuple):
    """weight = scale * Format.values[code] + offset"""

    codes: Bytes  # of the tensor's shape
    scales: Floats  # shape[:-1] + (groups per row,)
    offsets: Floats


def split(q: QTensor) -> Fields:
    spec = q._spec
    groups = (*q.shape[:-1], q.shape[-1] // spec.group_size)
    fields = Fields(np.empty(q.shape, np.uint8), np.empty(groups, np.float32), np.empty(groups, np.float32))
    pointers = map(ffi.from_buffer, ("uint8_t[]", "float[]", "float[]"), fields)
    lib.pq_split_blocks(spec.id, address(q._bytes), q.size // spec.block_size, *pointers)
    return fields
