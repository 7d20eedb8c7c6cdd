"""The scales that GPTQ tries for each group. `propose` in csrc/gptq/levels.h says what the numbers mean."""

import functools

import numpy as np

from ..core.arrays import Floats
from ..core.registry import Format

COUNT = 64


@functools.cache
def trials_for(spec: Format) -> Floats:
    if spec.name == "mxfp4":  # Powers of two are too far apart to gain.
        return np.empty((0, 2), np.float32)
    levels = spec.levels or (-spec.zero, (1 << spec.bits) - 1 - spec.zero)
    low, high = min(levels), max(levels)
    if spec.has_offset:
        below, above = np.meshgrid(*[np.linspace(-0.6, 0.8, 8)] * 2)
        return np.stack([low - below.ravel(), high + above.ravel()], axis=1).astype(np.float32)
    beyond = np.linspace(-2, 2, COUNT, endpoint=False) * (high - low) / ((1 << spec.bits) - 1)
    ends = np.where(np.arange(COUNT) % 2, low - beyond, high + beyond)
    return np.stack([ends, ends], axis=1).astype(np.float32)
