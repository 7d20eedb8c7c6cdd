"""Faults to plant in a quantized tensor. Each takes `Blocks`, and changes it in place."""

from typing import NamedTuple

import numpy as np

import pyquant
from pyquant.core.registry import FORMATS


class Layout(NamedTuple):
    scales: tuple[int, ...]  # where the float16 scale lies, and then the offset
    codes: slice
    bits: int  # of a code that lie there


LAYOUTS = {
    "q4_0": Layout((0,), slice(2, 18), 4),
    "q4_1": Layout((0, 2), slice(4, 20), 4),
    "q5_0": Layout((0,), slice(6, 22), 4),
    "q5_1": Layout((0, 2), slice(8, 24), 4),
    "q8_0": Layout((0,), slice(2, 34), 8),
    "q2_0": Layout((0,), slice(2, 18), 2),
    "q2_k": Layout((80, 82), slice(16, 80), 2),
    "q3_k": Layout((108,), slice(32, 96), 2),
    "q4_k": Layout((0, 2), slice(16, 144), 4),
    "q5_k": Layout((0, 2), slice(48, 176), 4),
    "q6_k": Layout((208,), slice(0, 128), 4),
    "iq4_nl": Layout((0,), slice(2, 18), 4),
    "iq4_xs": Layout((0,), slice(8, 136), 4),
    "mxfp4": Layout((), slice(1, 17), 4),  # the bytes before the codes are 8-bit scales
    "nvfp4": Layout((), slice(4, 36), 4),
    "tq2_0": Layout((64,), slice(0, 64), 2),
    "q1_0": Layout((0,), slice(2, 18), 1),
    # In the grid formats, these are the indices of codewords.
    "iq1_s": Layout((0,), slice(2, 34), 8),
    "iq2_xs": Layout((0,), slice(2, 66), 8),
    "iq2_s": Layout((0,), slice(2, 34), 8),
    "iq3_xxs": Layout((0,), slice(2, 66), 8),
    "iq3_s": Layout((0,), slice(2, 66), 8),
}


class Blocks:
    """A copy of a quantized matrix, as bytes with the axes (row, block, byte)."""

    def __init__(self, q):
        self.q, self.layout, self.rng = q, LAYOUTS[q.format], np.random.default_rng(0)
        self.bytes = q.data.reshape(len(q), -1, FORMATS[q.format].block_bytes).copy()
        self.codes = self.bytes[..., self.layout.codes]
        self.small_scales = self.bytes[..., : self.layout.codes.start]
        self.low_bits = np.uint8(255 // (2**self.layout.bits - 1))
        self.scales = [self.bytes[..., at : at + 2].view(np.float16) for at in self.layout.scales]

    def multiply(self, factor, where=...):
        for scale in self.scales:
            scale[where] *= np.float16(factor)
        if not self.scales:
            doubling = 8 if self.q.format == "nvfp4" else 1
            self.small_scales[where] += np.uint8(doubling if factor > 1 else 256 - doubling)

    def tensor(self):
        return pyquant.QTensor(self.bytes.ravel(), self.q.format, self.q.shape)


DAMAGES = {}


def leaves(*marks):
    """Registers a damage, with the marks of which the report must give one."""
    return lambda damage: DAMAGES.setdefault(damage.__name__, (damage, set(marks)))


def damaged(q, name):
    blocks = Blocks(q)
    DAMAGES[name][0](blocks)
    return blocks.tensor()


@leaves("dead codes")
def low_bit_lost(b):
    b.codes &= ~b.low_bits


@leaves("dead codes")
def low_bit_stuck(b):
    b.codes |= b.low_bits


@leaves("dead codes")
def high_bit_lost(b):
    b.codes &= ~(b.low_bits << np.uint8(b.layout.bits - 1))


@leaves("shifted mean", "wrong gain", "wrong offsets", "faulty blocks", "dead codes")
def codes_off_by_one(b):
    """Signed codes wrap round, which leaves other marks than a shift."""
    top = np.uint8(2**b.layout.bits - 1)
    for shift in np.arange(0, 8, b.layout.bits, np.uint8):
        b.codes += ((b.codes >> shift) & top != top).astype(np.uint8) << shift


@leaves("wrong gain", "too much error")  # some formats keep their high bits elsewhere
def codes_out_of_order(b):
    b.codes[...] = np.roll(b.codes, 1, axis=2)


@leaves("wrong gain")
def scales_too_large(b):
    b.multiply(1.25)


@leaves("wrong gain")
def scales_too_small(b):
    b.multiply(0.8)


@leaves("wrong scales", "wrong offsets", "wrong gain", "too much error", "faulty blocks", "faulty rows")
def scales_of_the_next_row(b):
    for scale in b.scales or [b.small_scales]:
        scale[...] = np.roll(scale, 1, axis=0)
    b.multiply(2, np.s_[::7, ::3])  # neighbouring rows may have much the same scales


@leaves("wrong gain")
def blocks_shifted_by_one(b):
    b.bytes[...] = np.roll(b.bytes, 1, axis=(0, 1))


@leaves("faulty blocks", "faulty rows")
def last_block_of_every_row_zero(b):
    b.bytes[:, -1] = 0


@leaves("faulty blocks", "faulty rows", "faulty columns")
def first_block_of_every_row_too_large(b):
    b.multiply(1.5, np.s_[:, 0])


@leaves("faulty blocks", "faulty rows", "faulty columns", "wrong gain")
def two_blocks_of_every_row_swapped(b):
    b.bytes[:, [0, 1]] = b.bytes[:, [1, 0]]


@leaves("faulty blocks", "faulty rows")
def one_block_zero(b):
    b.bytes[5, 1] = 0


@leaves("faulty blocks", "faulty rows")
def one_scale_far_too_large(b):
    for _ in range(4):
        b.multiply(2, (9, 0))


@leaves("faulty rows")
def last_row_zero(b):
    b.bytes[-1] = 0


@leaves("faulty rows")
def two_rows_swapped(b):
    b.bytes[[3, 20]] = b.bytes[[20, 3]]


@leaves("faulty rows")
def some_rows_too_large(b):
    b.multiply(1.5, np.s_[10:14])


@leaves("faulty blocks", "faulty rows", "faulty columns", "too much error", "wrong gain")
def scattered_blocks_of_noise(b):
    chosen = b.rng.random(b.codes.shape[:2]) < 0.05
    b.codes[chosen] = b.rng.integers(0, 256, b.codes[chosen].shape)


@leaves("faulty blocks", "too much error", "wrong gain")
def flipped_bits(b):
    flips = (b.rng.random(b.codes.shape) < 0.2) << b.rng.integers(0, 8, b.codes.shape)
    b.codes ^= flips.astype(np.uint8)
