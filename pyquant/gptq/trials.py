"""The scales that GPTQ tries for each group. `propose` in csrc/gptq/levels.h says what the numbers mean."""

import functools

import numpy as np

from ..core.arrays import Array, Floats
from ..core.registry import Format

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def _with_offset(low: int, high: int) -> Array:
    """A Fibonacci lattice of how far the least and the greatest target lie beyond the outermost levels."""
    steps = np.arange(64)
    below, above = (1.8 * share - 0.8 for share in ((steps + 0.5) / 64, (steps * _GOLDEN_RATIO + 0.5) % 1))
    return np.stack([low - below, high + above], axis=1)


def _without_offset(low: int, high: int, bits: int) -> Array:
    """With many levels, giving a few up costs little, and each scale is a new chance of a close fit."""
    inside, outside, count = (-8, 1, 64) if bits > 5 else (-2, 1.5, 32) if bits > 2 else (-0.5, 2, 32)
    beyond = np.linspace(inside, outside, count) * (high - low) / ((1 << bits) - 1)
    ends = np.where(np.arange(count) % 2, low - beyond, high + beyond)
    return np.stack([ends, ends], axis=1)


@functools.cache
def trials_for(spec: Format) -> Floats:
    """Twice as many would lower the loss by about 1%."""
    if spec.name == "mxfp4":  # Powers of two are too far apart to gain.
        return np.empty((0, 2), np.float32)
    levels = spec.levels or (-spec.zero, (1 << spec.bits) - 1 - spec.zero)
    low, high = min(levels), max(levels)
    return (_with_offset(low, high) if spec.has_offset else _without_offset(low, high, spec.bits)).astype(
        np.float32
    )
