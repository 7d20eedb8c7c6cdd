"""Seeded inputs: values like real weights, values that have broken quantizers, and arbitrary blocks."""

import numpy as np
from numpy.random import Generator

from ..core.arrays import Array, Bytes, Floats
from ..core.registry import Format
from .grid_model import set_iq1_m_scales
from .model import block_dtype

_END_CODES = (1, 2, 3, 4, 7, 8, 12, 15, 16, 31, 32, 127)
_TINY = (1e-5, 2.0**-20, 1e-8, 1e-11, 1e-15, 1e-20, 1e-38, 1e-45)
_EXTREME_BYTES = (0x00, 0xFF, 0x80, 0x7F, 0x81, 0x88, 0x77)


def _kinds_of_values(rng: Generator, count: int, size: int) -> Array:
    """`count` blocks of each kind, all within 10,000 so that no format refuses them."""
    shape, each = (count, size), (count, 1)
    normal, signs = rng.standard_normal(shape), rng.choice([-1.0, 1.0], shape)
    scale, power = 10 ** rng.uniform(-3, 1, each), 2.0 ** rng.integers(-12, 6, each)
    # Whole and half codes. Every 16 hold the end code, so that it sets their scale.
    end = rng.choice(_END_CODES, each)
    grid = rng.integers(-2 * end, 2 * end + 1, shape) / 2
    grid[:, rng.integers(16) :: 16] = end * signs[:, :1]
    ulps = 1 + rng.integers(-2, 3, shape) * 2.0**-24 * (np.abs(grid) < end)
    mirrored = normal.clip(-1, 1) * scale
    kinds = (
        normal * 0.02,
        normal * scale,
        rng.standard_t(2, shape) * scale,
        (normal + rng.uniform(-8, 8, each)) * scale,
        normal * np.repeat(10 ** rng.uniform(-4, 0, (count, size // 16)), 16, axis=1),
        normal * scale * (rng.random(shape) < 0.1),
        grid * power,
        grid * power * ulps,
        grid * power * rng.choice([3, 5, 7, 0.1], each),  # ties that a fused multiply-add breaks
        np.abs(grid) * power * (rng.random(shape) < 0.8),
        mirrored,
        np.where(rng.random(each) < 0.5, signs, signs[:, :1]) * scale,
        normal.clip(-1, 1) * power * (1 - rng.integers(0, 12, each) * 2.0**-24),  # just under a power of two
        normal * rng.choice(_TINY, each),
        np.where(rng.random(each) < 0.5, signs, signs[:, :1]) * 0.0,
        normal * 3000,
    )
    return np.concatenate(kinds).clip(-1e4, 1e4)


def weights(rng: Generator, spec: Format, blocks: int) -> Array:
    """Blocks of float64 of every kind. Where blocks have groups, some mix the kinds."""
    values = _kinds_of_values(rng, -(-blocks // 16), spec.block_size)
    if spec.name == "nvfp4":  # whose scales are 8-bit floats
        values = values.clip(-2700, 2700)
    rng.shuffle(values)
    groups = values.reshape(-1, spec.group_size)
    rng.shuffle(groups[: len(groups) // 4])
    return rng.permutation(values)[:blocks]


def long_lengths(rng: Generator, unit: int, period: int = 512) -> list[int]:
    """Lengths of a few thousand, in whole `unit`s, that leave each possible tail after steps of `period`."""
    tails = rng.permutation(np.arange(0, period, unit))
    return [int(tail + period * rng.integers(2048 // period + 1, 6144 // period)) for tail in tails]


def importance(rng: Generator, columns: int) -> Floats:
    values = rng.lognormal(0, rng.choice([0, 0.5, 3]), columns) * 10 ** rng.uniform(-4, 4)
    return (values * (rng.random(columns) > 0.05)).astype(np.float32)


def activations(rng: Generator, tokens: int, columns: int) -> Array:
    """Each token is of one kind and one size, so that no column's error hides behind another's value."""
    return rng.permutation(_kinds_of_values(rng, -(-tokens // 16), columns))[:tokens]


def random_blocks(rng: Generator, spec: Format, rows: int, blocks: int) -> Bytes:
    """Random bytes: some scales are subnormal, infinite or NaN."""
    return rng.integers(0, 256, (rows, blocks * spec.block_bytes), np.uint8)


def finite_blocks(rng: Generator, spec: Format, rows: int, blocks: int, fill: int | None = None) -> Bytes:
    """Arbitrary codes, or bytes of `fill`, under scales that are alike along a row, so that all count."""
    data = random_blocks(rng, spec, rows, blocks)
    if fill is not None:
        data[:] = fill
    fields = data.view(block_dtype(spec.name))
    size = rng.integers(-20, 12, (rows, 1, 1))

    def scales(shape: tuple[int, ...]) -> Array:
        return np.asarray(rng.uniform(1, 4, shape) * rng.choice([-1, 1], shape) * 2.0**size)

    for name in fields.dtype.names or ():
        shape = fields[name].shape
        if name == "exponent":
            fields[name] = 127 + size + rng.integers(0, 2, shape)
        elif name == "float32":
            fields[name] = scales((rows, blocks, 1)).astype("<f4").view(np.uint8)
        elif name == "ue4m3":
            fields[name] = 8 * ((size + 20) % 14) + rng.integers(1, 16, shape)
        elif fields[name].dtype.kind == "f":
            fields[name] = scales(shape)
    if spec.name == "iq1_m":
        set_iq1_m_scales(fields, scales((rows, blocks, 1)))
    return data


def with_true_sums(spec: Format, data: Bytes) -> Bytes:
    """The same blocks, but that q8_k's sums are those of its codes, as the dots require."""
    if spec.name == "q8_k":
        fields = data.view(block_dtype(spec.name))
        codes = fields["low"].view(np.int8).reshape(*fields.shape, 16, 16)
        fields["sums"] = codes.sum(axis=-1, dtype="<i2").view(np.uint8)
    return data


def extreme_blocks(rng: Generator, spec: Format, blocks: int) -> Bytes:
    """Rows whose codes are all at one end, where a narrow sum would saturate."""
    return np.concatenate([finite_blocks(rng, spec, 1, blocks, fill) for fill in _EXTREME_BYTES])


def float_patterns(rng: Generator, float_type: str) -> Array:
    """Every 16-bit pattern. For the wider types, what lies on and beside the ties between those."""
    every = rng.permutation(1 << 16).astype(np.uint16)
    if float_type in ("float16", "bfloat16"):
        return every.view(np.float16) if float_type == "float16" else every
    halves, low = every[:8192].view(np.float16), every[:8192].astype(np.uint32)
    above = np.nextafter(halves, np.float16(np.inf))
    ties = np.concatenate([(halves.astype(np.float32) + above) / 2, (low << 16 | 0x8000).view(np.float32)])
    beside = (ties.view(np.int32) + rng.choice([-1, 1], len(ties)).astype(np.int32)).view(np.float32)
    edges = np.array([0, np.inf, np.nan, 65504, 65519.996, 65520, 2.0**-25, 3.4e38, 1e-45], np.float32)
    arbitrary = rng.integers(0, 1 << 32, 8192, np.uint32).view(np.float32)
    values = rng.permutation(np.concatenate([ties, beside, edges, -edges, arbitrary]))
    if float_type == "float32":
        return values
    return np.asarray(values * rng.choice([1, 1 + 2.0**-24, 1 + 2.0**-30, 1e30], len(values)))
