"""What the scalar reference should do, told again in NumPy. It shares no code with the C."""

import functools
from typing import Any

import numpy as np

from ..core.arrays import Array, Bytes, Floats
from ..core.registry import Format
from . import grid_model

# NumPy has no bfloat16, so here its bits are held as uint16.
FLOAT_TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16, "float64": np.float64}

# Each block's fields in order, with their bytes. `d` and `m` are the float16 scale and offset.
_FIELDS = {
    "q4_0": "d low:16",
    "q4_1": "d m low:16",
    "q5_0": "d high:4 low:16",
    "q5_1": "d m high:4 low:16",
    "q8_0": "d low:32",
    "q2_k": "subs:16 low:64 d m",
    "q3_k": "high:32 low:64 subs:8 subs_high:4 d",
    "q4_k": "d m subs:12 low:128",
    "q5_k": "d m subs:12 high:32 low:128",
    "q6_k": "low:128 high:64 subs:16 d",
    "iq4_nl": "d low:16",
    "iq4_xs": "d subs_high:2 subs:4 low:128",
    "mxfp4": "exponent:1 low:16",
    "q2_0": "d low:16",
    "q4_2": "d low:8",
    "q4_3": "d m low:8",
    "q3_0": "d low:8 high:4",
    "tq1_0": "low:52 d",
    "tq2_0": "low:64 d",
    "q1_0": "d low:16",
    "nvfp4": "ue4m3:4 low:32",
    "q8_1": "d sum low:32",
    "q8_k": "float32:4 low:256 sums:32",
    **grid_model.FIELDS,
}
_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


@functools.cache
def block_dtype(format: str) -> np.dtype[Any]:
    if format not in _FIELDS:
        raise NotImplementedError(f"{format} has no NumPy decoding; add one to {__name__}")
    fields = (field.partition(":") for field in _FIELDS[format].split())
    return np.dtype([(name, "u1" if size else "<f2", (int(size or 1),)) for name, _, size in fields])


def _numbers(field: Bytes, bits: int, run: int) -> Array:
    """Of each `run` bytes, the lowest `bits` of all of them, then the next lowest, and so on."""
    runs = field.reshape(len(field), -1, 1, run).astype(np.int32)
    return (runs >> np.arange(0, 8, bits)[:, None] & (1 << bits) - 1).reshape(len(field), -1)


def _six_bit_subs(field: Bytes) -> tuple[Array, Array]:
    scales, offsets, nibbles = np.split(field, 3, axis=1)
    return (
        np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4]),
        np.hstack([offsets & 63, nibbles >> 4 | offsets >> 6 << 4]),
    )


def _trits(field: Bytes, digits: int) -> Array:
    """The first digit in base 3 of each byte's fraction of 256, then the second of each, and so on."""
    return (field[:, None].astype(np.int32) * 3 ** np.arange(1, digits + 1)[:, None] // 256 % 3).reshape(
        len(field), -1
    )


def _scales(format: str, b: Array) -> Array:
    match format:
        case "mxfp4":
            return np.asarray(np.exp2(b["exponent"] - 128.0))
        case "nvfp4":
            exponent, mantissa = b["ue4m3"] >> 3 & 15, b["ue4m3"] & 7
            value = np.where(exponent, (1 + mantissa / 8) * np.exp2(exponent - 7.0), mantissa / 512)
            return np.where(b["ue4m3"] == 0x7F, 0, value / 2)
        case "q8_k":
            return b["float32"].view("<f4")
        case "iq1_m":
            return grid_model.iq1_m_scales(b)
    return b["d"]


def _integers(format: str, b: Array) -> tuple[Array, Any, Any]:
    """What multiplies the scale for each weight, and the scale and the offset for each group."""
    if format in grid_model.FIELDS:
        return grid_model.values(format, b)
    low = b["low"]
    match format:
        case "q4_0" | "q4_2":
            return _numbers(low, 4, low.shape[1]) - 8, 1, None
        case "q4_1" | "q4_3":
            return _numbers(low, 4, low.shape[1]), 1, 1
        case "q5_0":
            return _numbers(low, 4, 16) + 16 * _numbers(b["high"], 1, 1) - 16, 1, None
        case "q5_1":
            return _numbers(low, 4, 16) + 16 * _numbers(b["high"], 1, 1), 1, 1
        case "q8_0" | "q8_1" | "q8_k":
            return low.astype(np.int8), 1, None
        case "q2_0":
            return _numbers(low, 2, 1) - 1, 1, None
        case "q3_0":
            return _numbers(low, 2, 8) + 4 * _numbers(b["high"], 1, 4) - 4, 1, None
        case "iq4_nl":
            return _IQ4[_numbers(low, 4, 16)], 1, None
        case "mxfp4":
            return _FP4[_numbers(low, 4, 16)], 1, None
        case "nvfp4":
            return _FP4[_numbers(low, 4, 8)], 1, None
        case "q1_0":
            return 2 * _numbers(low, 1, 1) - 1, 1, None
        case "tq2_0":
            return _numbers(low, 2, 32) - 1, 1, None
        case "tq1_0":
            return (
                np.hstack([_trits(low[:, :32], 5), _trits(low[:, 32:48], 5), _trits(low[:, 48:], 4)]) - 1,
                1,
                None,
            )
        case "q2_k":
            return _numbers(low, 2, 32), b["subs"] & 15, b["subs"] >> 4
        case "q3_k":
            subs = _numbers(b["subs"], 4, 8) + 16 * _numbers(b["subs_high"], 2, 4) - 32
            return _numbers(low, 2, 32) + 4 * _numbers(b["high"], 1, 32) - 4, subs, None
        case "q4_k":
            return _numbers(low, 4, 32), *_six_bit_subs(b["subs"])
        case "q5_k":
            return _numbers(low, 4, 32) + 16 * _numbers(b["high"], 1, 32), *_six_bit_subs(b["subs"])
        case "q6_k":
            codes = _numbers(low, 4, 64) + 16 * _numbers(b["high"], 2, 32) - 32
            return codes, b["subs"].astype(np.int8), None
        case "iq4_xs":
            subs = _numbers(b["subs"], 4, 1) + 16 * _numbers(b["subs_high"], 2, 1) - 32
            return _IQ4[_numbers(low, 4, 16)], subs, None
    raise NotImplementedError(f"{format} has no NumPy decoding; add one to {__name__}")


def decode(format: str, data: Bytes) -> Floats:
    """Rows of block bytes as rows of weights."""
    b = data.reshape(-1).view(block_dtype(format))
    levels, sub_scales, sub_offsets = _integers(format, b)
    scales = _scales(format, b).astype(np.float32) * np.float32(sub_scales)
    weights: Floats = scales[..., None] * levels.astype(np.float32).reshape(*scales.shape, -1)
    if sub_offsets is not None:
        offsets = b["m"].astype(np.float32) * np.float32(sub_offsets)
        weights += (-offsets if np.ndim(sub_offsets) else offsets)[..., None]
    return weights.reshape(*data.shape[:-1], -1)


def q8_1_sums(data: Bytes) -> Array:
    return data.reshape(-1).view(block_dtype("q8_1"))["sum"].astype(np.float64).ravel()


def q8_1_correction(format: str, a: Bytes, b: Bytes) -> float:
    """What a dot gains where q4_1's or q5_1's offsets multiply the stored sums, and not the exact ones."""
    offsets = a.reshape(-1).view(block_dtype(format))["m"].astype(np.float64).ravel()
    exact = decode("q8_1", b).reshape(-1, 32).sum(axis=1, dtype=np.float64)
    return float((offsets * (q8_1_sums(b) - exact)).sum())


def widen(x: Array) -> Floats:
    return (x.astype(np.uint32) << 16).view(np.float32) if x.dtype == np.uint16 else x.astype(np.float32)


def narrow(x: Array, float_type: str) -> Array:
    if float_type != "bfloat16":
        return x.astype(FLOAT_TYPES[float_type])
    bits = np.where(np.isnan(x), np.nan, x).astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def quantize_activations(x: Floats, spec: Format, per_32: bool, static_scale: float | None) -> Floats:
    """What the int8 codes of rows of activations stand for, beside weights of this format."""
    tokens, columns = x.shape
    block = 256 if spec.has_sub_scales and spec.block_size == 256 and not per_32 else 32
    groups = np.pad(x, ((0, 0), (0, -columns % block))).reshape(tokens, -1, block)
    largest = np.maximum(np.abs(groups).max(axis=2, keepdims=True), np.float32(2.0**-119))
    if static_scale:
        multiplier = np.full_like(largest, static_scale)
        scale = 1 / multiplier
    else:
        multiplier, scale = 127 / largest, largest / 127
    scale[~np.isfinite(largest)] = np.nan
    quantized: Floats = scale * np.rint(groups * multiplier).clip(-127, 127)
    return quantized.reshape(tokens, -1)[:, :columns]


def product(x: Array, w: Array) -> Array:
    """x @ w.T in float64. Not through BLAS, whose threads and instructions are no part of the check."""
    return np.asarray(np.einsum("tk,rk->tr", x.astype(np.float64), w.astype(np.float64)))
