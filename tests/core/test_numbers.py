"""Values that broke other quantization libraries."""

import contextlib
import ctypes
import math
import platform
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyquant
from pyquant import QTensor, dequantize, linear, quantize, vec_dot


def block(*values):
    return np.pad(np.array(values, np.float32), (0, 32 - len(values)))


def raw_q8_0(code, blocks=1):
    """Blocks with a scale of 1 and one code throughout."""
    return (np.float16(1).tobytes() + np.full(32, code, np.int8).tobytes()) * blocks


@pytest.mark.parametrize(
    ("format", "values", "decoded"),
    [
        ("q4_0", [-24, -22.5], [-24, -21]),  # a fused multiply-add gives -24, -24
        ("q4_0", [1, -1], [1, -0.875]),  # the first extreme sets the sign
        ("q4_0", [-1, 1], [-1, 0.875]),
        ("q8_0", [127, 0.5, 2.5, -2.5, 0.49999997], [127, 1, 3, -3, 0]),
        ("q8_0", [127 * 2**-20, 2**-20], [127 * 2**-20, 2**-20]),  # a subnormal float16 scale
    ],
)
@pytest.mark.parametrize("rows", [1, 37])
def test_known_answers(isa, format, values, decoded, rows):
    q = quantize(np.tile(block(*values), (rows, 1)), format, isa=isa)
    assert_array_equal(dequantize(q, isa=isa), np.tile(block(*decoded), (rows, 1)))


def test_the_first_extreme_sets_the_sign_wherever_the_two_are(isa):
    plus, minus = np.nonzero(~np.eye(32, dtype=bool))
    x = np.eye(32, dtype=np.float32)[plus] - np.eye(32, dtype=np.float32)[minus]
    decoded = dequantize(quantize(x, "q4_0", isa=isa))
    assert_array_equal(decoded.max(axis=1), np.where(plus < minus, 1, 0.875))


def test_q4_0_of_zeros_has_a_scale_of_negative_zero(isa):
    assert quantize(block(), "q4_0", isa=isa).data.tobytes() == b"\x00\x80" + b"\x88" * 16


@pytest.mark.parametrize(
    ("left", "right", "product"),
    [(-1, -128, 4096), (-128, -1, 4096), (127, 127, 516128), (-128, -128, 2**19)],
)
@pytest.mark.parametrize("blocks", [1, 32])
def test_q8_0_products_neither_wrap_nor_saturate(isa, left, right, product, blocks):
    assert pyquant.vec_dot_q8_0(raw_q8_0(left, blocks), raw_q8_0(right, blocks), isa=isa) == product * blocks


@pytest.mark.parametrize("tokens", [1, 40])
def test_linear_does_not_saturate(isa, tokens):
    w = QTensor(raw_q8_0(-128, 17), "q8_0", (17, 32))
    assert_array_equal(linear(np.full((tokens, 32), -127.0), w, isa=isa), 32 * 128 * 127)


def test_sums_of_activations_do_not_overflow_float16(isa):
    w, x = quantize(np.ones(32), "q4_1"), np.full(32, 2048.0)
    results = [linear(x, w, isa=isa), vec_dot(w, x, isa=isa), vec_dot(w, quantize(x, "q8_0"), isa=isa)]
    assert results == pytest.approx([65536] * 3, rel=1e-3)


@pytest.mark.parametrize("importance", [None, np.ones(256)], ids=["plain", "importance"])
def test_tiny_blocks_decode_to_almost_nothing(isa, format, importance):
    signs = [np.ones(256), -np.ones(256), np.linspace(-1, 1, 256)]
    x = np.array([size * row for size in (1e-11, 1e-20, 1e-38, 1e-45, -0.0) for row in signs], np.float32)
    for method in pyquant.methods(format, importance=importance is not None):
        q = quantize(x, format, method=method, importance=importance, isa=isa)
        assert np.abs(dequantize(q, isa=isa)).max() <= 1e-7
        assert_array_equal(
            q.data, quantize(x, format, method=method, importance=importance, isa="scalar").data
        )


@pytest.mark.parametrize(("format", "value"), [("q4_0", 6e5), ("q8_0", 1e7)])
def test_a_scale_past_float16_is_refused(isa, format, value):
    with pytest.raises(ValueError, match=rf"x\[0\] is .* too large for a {format} scale"):
        quantize(block(value), format, isa=isa)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e300])
def test_the_first_bad_weight_is_named(isa, format, value, normal):
    x = normal(3, 512).astype(np.float64)
    x[1, 300] = x[2, 7] = value
    for importance in (None, np.ones(512)):
        for method in pyquant.methods(format, importance=importance is not None):
            with pytest.raises(ValueError, match=r"x\[1, 300\] is (nan|inf|-inf|1e\+300),"):
                quantize(x, format, method=method, importance=importance, isa=isa)


def test_large_weights_are_quantized_well_or_refused(isa, format, normal):
    """Never an infinite scale, nor zeros from a search whose sums overflowed."""
    row = normal(256)
    for importance in (None, np.ones(256), np.full(256, 1e12)):
        for method in pyquant.methods(format, importance=importance is not None):
            for size in (1e3, 1e5, 1e7, 1e10, 1e20, 5e37):
                try:
                    q = quantize(row * size, format, method=method, importance=importance, isa=isa)
                except ValueError as error:
                    assert (size > 1e3 or format == "nvfp4") and "too large" in str(error)
                else:
                    error = dequantize(q, dtype=np.float64) / size - row
                    assert np.sqrt(np.mean(error**2)) < 0.9, (method, size)


@pytest.mark.parametrize("options", [{}, {"activations": "float32"}, {"activation_scale": 20}], ids=str)
def test_nan_among_the_activations_reaches_that_token_alone(isa, format, options, normal):
    w, x = quantize(normal(9, 256), format), normal(3, 256)
    x[1, 77] = np.nan
    assert np.isnan(linear(x, w, isa=isa, **options)).tolist() == [[False] * 9, [True] * 9, [False] * 9]
    assert math.isnan(vec_dot(w[0], x[1], isa=isa))


def test_mxfp4_just_under_a_power_of_two_has_the_exponent_of_a_rounded_log2(isa):
    powers = (2.0 ** np.arange(-120, 121, 3)).astype(np.float32)
    largest = (powers.view(np.int32)[:, None] - np.arange(60, dtype=np.int32)).view(np.float32).ravel()
    x = np.pad(largest[:, None], ((0, 0), (5, 26)))
    expected = np.floor(np.log2(largest.astype(np.float64)).astype(np.float32)) - 2 + 127
    assert_array_equal(quantize(x, "mxfp4", isa=isa).data[:, 0], expected)


def test_importance_of_zero_counts_as_one(isa, format, normal, rng):
    x, importance = normal(2, 2, 512), rng.uniform(0.1, 9, (2, 512))
    importance[0, 64:128] = importance[1] = 0
    q = quantize(x, format, importance=importance, isa=isa)
    assert_array_equal(q.data, quantize(x, format, importance=importance + (importance == 0), isa=isa).data)


# Where glibc's fenv_t keeps the control register, in 32-bit words, and its flush-to-zero bits.
FLUSH_BITS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}


def flushes():
    return sys.float_info.min / 2 == 0


@contextlib.contextmanager
def flush_to_zero():
    if platform.libc_ver()[0] != "glibc" or platform.machine() not in FLUSH_BITS:
        pytest.skip("no known way to set the floating-point mode here")
    libm, (word, bits) = ctypes.CDLL("libm.so.6"), FLUSH_BITS[platform.machine()]
    before = (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    during = type(before)(*before)
    during[word] |= bits
    libm.fesetenv(during)
    try:
        yield
        assert flushes(), "a call did not put the mode back"
    finally:
        libm.fesetenv(before)


def test_flush_to_zero_changes_no_result(isa, format, normal):
    x, activations = normal(3, 256) * np.float32([[1], [1e-5], [1e-38]]), normal(256)

    def results():
        q = quantize(x, format, isa=isa)
        dots = [vec_dot(q[1], other, isa=isa) for other in (activations, q[0])]
        return q.data.tobytes(), dequantize(q, isa=isa).tobytes(), dots

    expected = results()
    with flush_to_zero():
        assert results() == expected


def test_importing_pyquant_left_subnormals_alone():
    assert not flushes()
