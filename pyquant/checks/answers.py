"""Known answers for the reference's quantizers."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..core.arrays import Array, Floats
from ..core.methods import methods
from ..core.registry import Format
from . import model

Audit = Callable[[Array], str | None]

# The start of one block, which zeros fill, and what it decodes to after ggml's rule.
_BY_HAND: dict[str, list[tuple[list[float], list[float]]]] = {
    "q4_0": [([-24, -22.5], [-24, -21]), ([1, -1], [1, -0.875]), ([-1, 1], [-1, 0.875])],
    "q4_1": [([15, 7.5, 1.25], [15, 8, 1])],
    "q5_0": [([-16, 16, 2.5], [-16, 15, 3])],
    "q8_0": [
        ([127, 0.5, 2.5, -2.5, 0.49999997], [127, 1, 3, -3, 0]),
        ([127 * 2**-20, 2**-20], [127 * 2**-20, 2**-20]),
    ],
}

# The CRC-32 of what ggml 0.25.3's ggml_quantize_chunk writes for `sample()`, without and with importance.
_GGML_CRCS: dict[str, tuple[int, int]] = {
    "q4_0": (0xF3FDD585, 0xDBD2A9C7),
    "q4_1": (0x41CF4265, 0xB4E1631E),
    "q5_0": (0x5AC0DE08, 0x72FF3C9B),
    "q5_1": (0x88786BC4, 0x52C13043),
    "q8_0": (0x6DAE8F8C, 0x6DAE8F8C),
    "q2_k": (0x5E6267B3, 0xAB050805),
    "q3_k": (0xA72A29B4, 0x29AD7DC0),
    "q4_k": (0xAF1EFF9F, 0x54B891F2),
    "q5_k": (0x3BE52FEA, 0x4CFBB010),
    "q6_k": (0xD7336161, 0x27B0BEA9),
    "iq4_nl": (0x8EA33A36, 0x388BB625),
    "iq4_xs": (0xD621130B, 0xD1D33293),
    "mxfp4": (0x54326332, 0x54326332),
    "q2_0": (0x3DA2AA60, 0x3DA2AA60),
}


def sample() -> tuple[Floats, Floats]:
    """Bell-shaped weights and their importance. Whole-number arithmetic makes them the same everywhere."""
    counter = np.arange(1, 4 * 4 * 512 + 1, dtype=np.int64)
    uniform = (counter**3 % 65521 * counter % 4093).reshape(4, 4, 512)
    return (uniform.sum(axis=0) - 8184).astype(np.float32) / 65536, uniform[0, 0].astype(np.float32) / 256 + 1


def _decodes_to(spec: Format, expected: list[float], data: Array) -> str | None:
    got = model.decode(spec.name, data)[: len(expected)].tolist()
    return None if got == expected else f"block 0, decoded: expected {expected}, got {got}"


def _has_crc(expected: int, data: Array) -> str | None:
    got = zlib.crc32(data.tobytes())
    return None if got == expected else f"CRC-32 of ggml's bytes: expected {expected:#x}, got {got:#x}"


def _is_near(spec: Format, x: Floats, data: Array) -> str | None:
    """Codes that span 3 deviations each way leave an error of 2**(1 - bits) of one; twice that is wrong."""
    error, limit = np.std(model.decode(spec.name, data) - x.ravel()) / np.std(x), 2.0 ** (2 - spec.bits)
    return None if error < limit else f"relative error: expected under {limit:g}, got {error:g}"


def for_quantize(spec: Format) -> Iterator[tuple[str, Array, Floats | None, Audit]]:
    """A method, weights, importance, and the audit of the bytes that they give."""
    for start, decoded in _BY_HAND.get(spec.name, ()):
        block = np.pad(start, (0, spec.block_size - len(start)))
        yield "ggml", block[None], None, partial(_decodes_to, spec, decoded)
    x, weights = sample()
    for importance, crc in zip((None, weights), _GGML_CRCS.get(spec.name, ()), strict=False):
        yield "ggml", x, importance, partial(_has_crc, crc)
    for method in methods(spec.name):
        yield method, x, None, partial(_is_near, spec, x)
