"""Whether a kernel's result agrees with the reference's. Each judge returns the first difference, or None."""

from typing import NamedTuple

import numpy as np

from ..core.arrays import Array, Bytes
from ..core.fields import split
from ..core.registry import Format
from ..core.tensor import QTensor
from . import model


def _both(expected: object, actual: object) -> str:
    return f"expected {expected!s}, got {actual!s}"


def same_blocks(spec: Format, expected: Bytes, actual: Bytes) -> str | None:
    if np.array_equal(expected, actual):
        return None
    block, byte = divmod(int((expected != actual).argmax()), spec.block_bytes)
    pair = [data.reshape(-1, spec.block_bytes)[block] for data in (expected, actual)]
    want, got = (split(QTensor(data, spec.name, spec.block_size)) for data in pair)
    for name, a, b in (
        ("scale of group", want.scales, got.scales),
        ("offset of group", want.offsets, got.offsets),
        ("code", want.codes, got.codes),
    ):
        if (differ := a.view(np.uint8) != b.view(np.uint8)).any():
            index = int(differ.argmax()) // a.itemsize
            return f"block {block}, {name} {index}: {_both(a[index], b[index])}"
    return f"block {block}, byte {byte}: {_both(pair[0][byte], pair[1][byte])}"


def same_floats(spec: Format | None, expected: Array, actual: Array) -> str | None:
    """The same bits, but that any NaN stands for any other."""
    if expected.tobytes() == actual.tobytes():
        return None
    bits = f"u{expected.itemsize}"
    want, got = (model.widen(a.ravel()) if a.itemsize == 2 else a.ravel() for a in (expected, actual))
    differ = (expected.ravel().view(bits) != actual.ravel().view(bits)) & ~(np.isnan(want) & np.isnan(got))
    if not differ.any():
        return None
    at = int(differ.argmax())
    where = f"block {at // spec.block_size}, weight {at % spec.block_size}" if spec else f"element {at}"
    return f"{where}: {_both(want[at], got[at])}"


def term_sizes(q: QTensor) -> Array:
    """|scale * level| + |offset| for each weight, as rows: kernels may sum the two parts apart."""
    spec, (codes, scales, offsets) = q._spec, split(q)
    levels = np.abs(np.array(spec.codebook or np.arange(1 << spec.bits) - spec.zero_point, np.float64))
    groups = levels[codes].reshape(*scales.shape, spec.group_size)
    sizes: Array = groups * np.abs(scales)[..., None] + np.abs(offsets)[..., None]
    return sizes.reshape(-1, q.shape[-1])


def dot_term_sizes(a: QTensor, b: QTensor) -> tuple[Array, Array]:
    """`term_sizes` of two rows, with the terms that the sums in an activation format bring."""
    a_sizes, b_sizes = term_sizes(a), term_sizes(b)
    if b.format == "q8_k":  # they take a's zero point off its unsigned codes
        zero_point = 1 - min(a._spec.values)
        a_sizes += zero_point * np.abs(split(a).scales).repeat(a._spec.group_size)
    elif b.format == "q8_1":  # they stand for b's values beside a's offsets
        b_sizes += np.abs(model.q8_1_sums(b.data)).repeat(32) / 32
    return a_sizes, b_sizes


def sum_of_terms(x_sizes: Array, w_sizes: Array) -> Array:
    """Each output's sum of absolute terms, as tokens by rows.

    A factor of 2**114 may overflow in a sum of 32 codes before the other scale brings it back, so it is made
    large enough to overflow whatever it is multiplied by.
    """
    return model.product(*(np.where(s < 2.0**114, 1, 2.0**300) * s for s in (x_sizes, w_sizes)))


class Bound(NamedTuple):
    """How far float32 sums may be from the reference's float64 ones, as tokens by rows."""

    allowed: Array  # NaN where an input is not finite, and infinite where a sum may overflow

    @classmethod
    def of(cls, total: Array, columns: int, floats: bool) -> "Bound":
        """From each output's sum of absolute terms. Integer products round at most twice in 16 columns."""
        roundings = (columns if floats else columns // 8) + 16
        allowed = np.where(total < 2.0**126, roundings * (total * 2.0**-24 + 2.0**-120), np.inf)
        return cls(np.where(np.isfinite(total), allowed, np.nan))

    def judge(self, expected: Array, actual: Array) -> str | None:
        close = np.abs(expected - actual) <= self.allowed
        if close.all():
            return None
        overflowed = np.isinf(self.allowed) | ~np.isfinite(expected)
        fine = np.where(np.isnan(self.allowed), ~np.isfinite(actual), close | overflowed)
        if fine.all():
            return None
        at = token, row = np.unravel_index(fine.argmin(), fine.shape)
        limit = "NaN or infinity will do" if np.isnan(self.allowed[at]) else f"bound {self.allowed[at]:.3g}"
        where = f"token {token}, row {row}" if fine.size > 1 else "sum"
        return f"{where}: {_both(expected[at], actual[at])} ({limit})"
