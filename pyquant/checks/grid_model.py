"""The formats that store codewords of a grid, decoded in NumPy. Only the grids themselves come from the C."""

import functools

import numpy as np

from .._native import ffi, lib
from ..core.arrays import Array, Bytes
from ..core.registry import FORMATS

# Each block's fields, written as in model.py. iq1_m's scale is in the top nibbles of its `subs`.
FIELDS = {
    "iq1_s": "d low:32 high:16",
    "iq1_m": "low:32 high:16 subs:8",
    "iq2_xxs": "d low:64",
    "iq2_xs": "d low:64 subs:8",
    "iq2_s": "d low:32 signs:32 high:8 subs:8",
    "iq3_xxs": "d low:64 signs:32",
    "iq3_s": "d low:64 high:8 signs:32 subs:4",
}
# What each level decodes to, in units of the block's scale times 2 * sub-scale + 1.
_VALUES = {
    "iq1": np.array([-1, 0, 1]),
    "iq2": np.array([8, 25, 43]) / 8,
    "iq3_xxs": np.array([4, 12, 20, 28, 36, 44, 52, 62]) / 4,
    "iq3_s": np.arange(1, 16, 2),
}


@functools.cache
def _grid(format: str) -> Array:
    levels = np.empty(16384, np.uint8)
    count = lib.pq_grid_levels(FORMATS[format].id, ffi.from_buffer("uint8_t[]", levels))
    values = _VALUES[format if format in _VALUES else format[:3]].astype(np.float32)
    return np.asarray(values[levels[:count]]).reshape(-1, 4 if format.startswith("iq3") else 8)


def _bits(field: Bytes, word_bytes: int, shifts: range | list[int], bits: int) -> Array:
    """Of each little-endian word, `bits` bits from each of the shifts."""
    words = np.ascontiguousarray(field).view(f"<u{word_bytes}").astype(np.int64)
    return np.asarray(words[..., None] >> np.array(shifts) & (1 << bits) - 1).reshape(len(field), -1)


def _with_parity(sevens: Array) -> Array:
    ones = np.unpackbits(sevens.astype(np.uint8)[..., None], axis=2).sum(axis=2, dtype=int)
    return np.asarray(sevens | ones % 2 << 7)


def _parts(format: str, b: Array) -> tuple[Array, Array, Array]:
    """The codewords' indices, their sign bytes or for iq1 their shifts' signs, and the sub-scales."""
    low = b["low"]
    match format:
        case "iq1_s":
            indices = low + 256 * _bits(b["high"], 2, range(0, 12, 3), 3)
            return indices, _bits(b["high"], 2, [15] * 4, 1), _bits(b["high"], 2, [12], 3)
        case "iq1_m":
            indices = low + 256 * _bits(b["high"], 1, [0, 4], 3)
            return indices, _bits(b["high"], 1, [3, 7], 1), _bits(b["subs"], 2, range(0, 12, 3), 3)
        case "iq2_xxs" | "iq3_xxs":
            if format == "iq2_xxs":
                pairs = low.reshape(len(b), -1, 2, 4)
                low, words = (pairs[:, :, k].reshape(len(b), -1) for k in (0, 1))
            else:
                words = b["signs"]
            return low, _with_parity(_bits(words, 4, range(0, 28, 7), 7)), _bits(words, 4, [28], 4)
        case "iq2_xs":
            return _bits(low, 2, [0], 9), _with_parity(_bits(low, 2, [9], 7)), _bits(b["subs"], 1, [0, 4], 4)
    width = 2 if format == "iq2_s" else 1
    indices = low + 256 * _bits(b["high"], 1, range(0, 8, width), width)
    return indices, b["signs"], _bits(b["subs"], 1, [0, 4], 4)


def values(format: str, b: Array) -> tuple[Array, Array, None]:
    """What multiplies the scale for each weight, the sub-scales' factors, and no offset."""
    indices, signs, subs = _parts(format, b)
    codewords = _grid(format)[indices].reshape(len(b), -1, 8)
    if format.startswith("iq1"):
        return codewords + np.where(signs, -0.125, 0.125)[..., None], 2 * subs + 1, None
    negative = np.unpackbits(signs.astype(np.uint8)[..., None], axis=2, bitorder="little")
    return np.where(negative, -codewords, codewords), 2 * subs + 1, None


def iq1_m_scales(b: Array) -> Array:
    halves = (_bits(b["subs"], 2, [12], 4) << np.arange(0, 16, 4)).sum(axis=1, keepdims=True)
    return np.asarray(halves.astype(np.uint16).view(np.float16))


def set_iq1_m_scales(b: Array, scales: Array) -> None:
    nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
    b["subs"][..., 1::2] = b["subs"][..., 1::2] & 15 | nibbles << 4
