"""The scales that GPTQ tries for each group. levels.h and codewords.h in csrc/gptq read the numbers."""

import functools

import numpy as np

from ..core.arrays import Array, Floats
from ..core.registry import Format

_GOLDEN_RATIO = (5**0.5 - 1) / 2

# For formats with few levels or coarse scales: the levels between which the absmax may fall, and the count.
_ABSMAX_LEVELS = {
    "q1_0": (1, 6, 24),
    "tq1_0": (1, 4.5, 24),
    "tq2_0": (1, 4.5, 24),
    "nvfp4": (7, 16, 16),
}
# For grids: the root mean square of a well fitted group's levels, and how many sub-scales to try around that.
_GRIDS = {
    "iq1_s": (5.8, 3),
    "iq1_m": (5.8, 3),
    "iq2_xxs": (22, 5),
    "iq2_xs": (22, 5),
    "iq2_s": (22, 5),
    "iq3_xxs": (27, 5),
    "iq3_s": (6.5, 5),
}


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
    if spec.name in _GRIDS:
        level, count = _GRIDS[spec.name]
        return np.array([(1 / level, step - count // 2) for step in range(count)], np.float32)
    if spec.name in _ABSMAX_LEVELS:
        return np.linspace(*_ABSMAX_LEVELS[spec.name], dtype=np.float32)[:, None].repeat(2, axis=1)
    low, high = min(spec.values), max(spec.values)
    return (_with_offset(low, high) if spec.has_offset else _without_offset(low, high, spec.bits)).astype(
        np.float32
    )
