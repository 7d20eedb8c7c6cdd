"""The searches for a scale: exact where the weights allow it, and short enough for Ctrl-C."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyquant import dequantize, methods, quantize
from pyquant.core import encoding
from pyquant.core.registry import FORMATS

LEAST_ERROR = ("rmse", "mad", "weighted")
# Format -> the values of its lowest and highest codes.
CENTRED = {
    "q2_0": (-1, 2),
    "q3_0": (-4, 3),
    "q4_0": (-8, 7),
    "q4_2": (-8, 7),
    "q5_0": (-16, 15),
    "q8_0": (-128, 127),
}
TOPS = {"q4_1": 15, "q4_3": 15, "q5_1": 31}


def float16_scales(rng, count):
    """A column of them, of either sign, from subnormal ones up."""
    scales = rng.choice([-1, 1], count) * 2 ** rng.uniform(-20, 4, count)
    return scales.astype(np.float16).astype(np.float32)[:, None]


def codes_between(rng, low, high, size):
    """A block for each `low` and `high`, which uses both."""
    codes = rng.integers(low[:, None], high[:, None], (len(low), size), endpoint=True)
    codes[:, 0], codes[:, 1] = low, high
    return rng.permuted(codes, axis=1).astype(np.float32)


def multiples(rng, format):
    """Blocks of multiples of one scale, with every largest multiple that the format holds."""
    lowest, highest = CENTRED[format]
    largest = np.resize(np.arange(1, max(-lowest, highest) + 1), 256)
    low, high = np.maximum(-largest, lowest), np.minimum(largest, highest)
    return codes_between(rng, low, high, FORMATS[format].block_size) * float16_scales(rng, len(largest))


@pytest.mark.parametrize("method", LEAST_ERROR)
@pytest.mark.parametrize("format", CENTRED)
def test_multiples_of_one_scale_are_exact(format, method, isa, rng):
    x = multiples(rng, format)
    for importance in (None, rng.uniform(0.1, 10, x.shape[1])):
        assert_array_equal(dequantize(quantize(x, format, method=method, importance=importance, isa=isa)), x)


@pytest.mark.parametrize("method", ["rmse", "weighted"])
@pytest.mark.parametrize("format", TOPS)
def test_multiples_of_one_scale_above_an_offset_are_exact(format, method, isa, rng):
    low = rng.integers(0, TOPS[format], 256)
    codes = codes_between(rng, low, rng.integers(low + 1, TOPS[format] + 1), FORMATS[format].block_size)
    scales = np.abs(float16_scales(rng, len(codes)))
    offsets = (scales * rng.uniform(-30, 3, scales.shape)).astype(np.float16)
    x = codes * scales + offsets
    assert_array_equal(dequantize(quantize(x, format, method=method, isa=isa)), x)


@pytest.mark.parametrize("format", ["q3_0", "q4_0", "q5_0"])
def test_multiples_that_were_stored_as_bfloat16_lose_no_more_than_that_did(format, isa, rng):
    exact = multiples(rng, format)
    x = ((exact.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    error = np.linalg.norm(dequantize(quantize(x, format, method="rmse", isa=isa)) - x, axis=1)
    assert (error <= 1.1 * np.linalg.norm(exact - x, axis=1)).all()


def fewest_passes(spec, method, importance):
    """How many times a method must at least go over each weight, as csrc/search_constants.h has it."""
    if spec.has_grid:
        return 60
    if method in LEAST_ERROR:
        return 2 * (130 if spec.has_offset else 58)
    if spec.has_offset and (importance or spec.has_sub_scales):
        return 38 if importance else 17
    return 10 if spec.has_sub_scales else 0


@pytest.mark.parametrize("importance", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_search_returns_to_python_often_enough_for_ctrl_c(format, importance, isa, monkeypatch):
    """A pass takes 0.2 to 0.6 ns a weight with AVX2, and 12 times that in scalar C: under 0.2 s a call."""
    spec, x = FORMATS[format], np.zeros((2**13, 4096), np.float16)

    def press_ctrl_c(isa, format, rule, x, dtype, rows, columns, out, threads):
        raise KeyboardInterrupt(rows * columns)

    monkeypatch.setattr(encoding, "_quantize", press_ctrl_c)
    for method in methods(format, importance=importance):
        if method == "ggml" and spec.needs_importance and not importance:
            continue
        with pytest.raises(KeyboardInterrupt) as first_call:
            quantize(
                x, format, method=method, importance=np.ones(4096) if importance else None, isa=isa, threads=1
            )
        passes = first_call.value.args[0] * fewest_passes(spec, method, importance)
        assert passes <= (3e7 if isa == "scalar" else 3e8), method
