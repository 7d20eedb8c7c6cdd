"""The same bytes as ggml: against the gguf package, and against digests of ggml_quantize_chunk's output.

To record the digests again:  python tests/core/test_ggml.py path/to/libggml-base.so
"""

import ctypes
import functools
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyquant import QTensor, dequantize, quantize
from pyquant.core.registry import FORMATS

DIGESTS = Path(__file__).with_name("ggml_digests.json")
GGML_FORMATS = [name for name, spec in FORMATS.items() if spec.ggml_type is not None]
SHAPE = (9, 512)
ROWS = 131  # of random bytes: enough to meet every codeword of the largest grid


def uniform(seed, shape=SHAPE):
    """In (0, 1). A hash and plain arithmetic give the same numbers with any NumPy, on any CPU."""
    words = np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * int(np.prod(shape))), "<u4")
    return (words.reshape(shape) + 0.5) / 2**32


@functools.cache
def inputs():
    bell = uniform("a") + uniform("b") - uniform("c") - uniform("d")
    sizes = np.ldexp(1.0, (uniform("size", (9, 32)) * 24).astype(np.int32) - 20).repeat(16, axis=1)
    kinds = {
        "bell": bell * 0.03,
        "heavy tails": bell / (uniform("tail") + 0.01),
        "one sign": (np.abs(bell) + 1) * np.resize([1, -1], (9, 1)),
        "ties": np.floor(uniform("tie") * 17) / 2 - 4,
        "sparse": np.where(uniform("keep") < 0.05, bell, 0),
        "mixed sizes": bell * sizes,
        "constant groups": bell[:, :16].repeat(32, axis=1),
    }
    return {kind: x.astype(np.float32) for kind, x in kinds.items()}


def digests(format, encode):
    """Of what `encode(x, importance)` gives for each kind of input that ggml encodes rightly."""
    importance = (uniform("importance", 512) / (uniform("outliers", 512) + 0.001)).astype(np.float32)
    return {
        kind + suffix: hashlib.sha256(encode(x, weights)).hexdigest()[:16]
        for kind, x in inputs().items()
        for suffix, weights in (("", None), (", importance", importance))
        if (suffix or not FORMATS[format].needs_importance) and (format, kind) != ("iq3_s", "sparse")
    }


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_quantize_matches_ggml(isa, format):
    ours = digests(
        format, lambda x, weights: quantize(x, format, method="ggml", importance=weights, isa=isa).data
    )
    assert ours == json.loads(DIGESTS.read_text())[format]


@pytest.mark.parametrize(("format", "digest"), [("q8_1", "64a6299ffd6e50a1"), ("q8_k", "033f6544290a18f1")])
def test_activation_formats_match_ggml(isa, format, digest):
    """The digests are of what quantize_row_q8_1_ref and quantize_row_q8_K_ref write."""
    ours = quantize(np.concatenate(list(inputs().values())), format, isa=isa)
    assert hashlib.sha256(ours.data).hexdigest()[:16] == digest


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "tq1_0", "tq2_0"])
def test_quantize_matches_the_gguf_package(isa, format, gguf, rng):
    kind, x = gguf.GGMLQuantizationType[format.upper()], rng.standard_t(3, (2, 9, 256)).astype(np.float32)
    q = quantize(x, kind, isa=isa)
    assert q.format == format
    assert_array_equal(q.data, gguf.quants.quantize(x, kind), strict=True)


@pytest.mark.parametrize(
    "format", [name for name in GGML_FORMATS if name not in ("q1_0", "q2_0")]
)  # new to gguf
def test_any_bytes_decode_as_in_the_gguf_package(isa, format, gguf, rng):
    kind = gguf.GGMLQuantizationType[format.upper()]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = rng.integers(0, 256, (ROWS, 7 * block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(data, kind)
    assert FORMATS[format].ggml_type == kind
    assert_array_equal(dequantize(QTensor(data, kind, (ROWS, 7 * size)), isa=isa), expected, strict=True)


def ggml_quantize(library, spec, x, importance):
    out = np.zeros(spec.data_shape(x.shape), np.uint8)
    start_and_shape = map(ctypes.c_int64, (0, *x.shape))
    weights = None if importance is None else importance.ctypes
    library.ggml_quantize_chunk(spec.ggml_type, x.ctypes, out.ctypes, *start_and_shape, weights)
    return out


if __name__ == "__main__":
    ggml = ctypes.CDLL(sys.argv[1])
    table = {
        name: digests(name, functools.partial(ggml_quantize, ggml, FORMATS[name])) for name in GGML_FORMATS
    }
    DIGESTS.write_text(json.dumps(table, indent=1) + "\n")
