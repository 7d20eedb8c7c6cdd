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
_GGML_CRCS: dict[str, tuple[int | None, int]] = {
    "q4_0": (0xEB13E221, 0xBFF9AF1F),
    "q4_1": (0x2D84645B, 0xDF251DE5),
    "q5_0": (0xE55828C8, 0x328A2462),
    "q5_1": (0xA809EA29, 0x6A2BCB7E),
    "q8_0": (0x042805C1, 0x042805C1),
    "q2_k": (0x933B305B, 0x9A56BB59),
    "q3_k": (0x9B7A163F, 0x32C8A086),
    "q4_k": (0x5CB647F7, 0x6B495383),
    "q5_k": (0x0A89F7F9, 0xC4522057),
    "q6_k": (0xA70124A4, 0x8FC56CD1),
    "iq4_nl": (0xC5629A95, 0x65363147),
    "iq4_xs": (0x13D5BDDF, 0x63A8392F),
    "mxfp4": (0x6F1D3873, 0x6F1D3873),
    "q2_0": (0xC8A09CA8, 0xC8A09CA8),
    "iq1_s": (None, 0x0B339D75),
    "iq1_m": (0x2E6193C6, 0xDA671D8B),
    "iq2_xxs": (None, 0x803771DD),
    "iq2_xs": (None, 0x231D3A65),
    "iq2_s": (0xAC9897DD, 0x82173B77),
    "iq3_xxs": (0x65A1378A, 0xBB8FBB4F),
    "iq3_s": (0x548F113E, 0xEB0D455E),
    "tq1_0": (0x741FB125, 0x741FB125),
    "tq2_0": (0x6F478BF7, 0x6F478BF7),
    "q1_0": (0x0D77ED0A, 0x0D77ED0A),
    "nvfp4": (0x9636CB72, 0x9636CB72),
}


def sample() -> tuple[Floats, Floats]:
    """Bell-shaped, heavy-tailed and flat rows, and importance. Integers make them the same anywhere."""
    counter = np.arange(1, 4 * 16 * 512 + 1, dtype=np.int64)
    flat = (counter**3 % 65521 * counter % 4093 - 2046).reshape(4, 16, 512)
    bell = flat.sum(axis=0)
    rows = np.concatenate([bell, bell * np.abs(bell) // 2048, flat[0]])
    return (rows / 65536).astype(np.float32), np.abs(flat[1, 0]).astype(np.float32) / 256 + 1


def _decodes_to(spec: Format, expected: list[float], data: Array) -> str | None:
    got = model.decode(spec.name, data)[: len(expected)].tolist()
    return None if got == expected else f"block 0, decoded: expected {expected}, got {got}"


def _has_crc(expected: int, data: Array) -> str | None:
    got = zlib.crc32(data.tobytes())
    return None if got == expected else f"CRC-32 of ggml's bytes: expected {expected:#x}, got {got:#x}"


def _is_near(spec: Format, x: Floats, data: Array) -> str | None:
    """Codes that span 3 deviations each way leave an error of 2**(1 - bits) of one; twice that is wrong."""
    error, limit = (
        np.std(model.decode(spec.name, data) - x.ravel()) / np.std(x),
        min(1, 2.0 ** (2 - spec.bits)),
    )
    return None if error < limit else f"relative error: expected under {limit:g}, got {error:g}"


def for_quantize(spec: Format) -> Iterator[tuple[str, Array, Floats | None, Audit]]:
    """A method, weights, importance, and the audit of the bytes that they give."""
    for start, decoded in _BY_HAND.get(spec.name, ()):
        block = np.pad(start, (0, spec.block_size - len(start)))
        yield "ggml", block[None], None, partial(_decodes_to, spec, decoded)
    x, weights = sample()
    for importance, crc in zip((None, weights), _GGML_CRCS.get(spec.name, ()), strict=False):
        if crc is not None:
            yield "ggml", x, importance, partial(_has_crc, crc)
    for method in methods(spec.name):
        yield (
            method,
            x[:4],
            np.ones_like(weights) if spec.needs_importance else None,
            partial(_is_near, spec, x[:4]),
        )
