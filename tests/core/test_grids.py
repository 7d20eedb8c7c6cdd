"""The formats that store codewords of a grid, and the direct low-bit ones. test_ggml.py holds their bytes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyquant import dequantize, linear, methods, pack, quantize, vec_dot
from pyquant.core.fields import split
from pyquant.core.registry import FORMATS

GRIDS = [name for name, spec in FORMATS.items() if spec.has_grid]
NEED_IMPORTANCE = ["iq1_s", "iq2_xxs", "iq2_xs"]


def weighted_error(x, q, importance=1.0):
    return float(np.sum(importance * (dequantize(q, dtype=np.float64) - x) ** 2))


def test_which_formats_need_importance():
    assert [name for name, spec in FORMATS.items() if spec.needs_importance] == NEED_IMPORTANCE


@pytest.mark.parametrize("method", [None, "ggml"])
@pytest.mark.parametrize("format", NEED_IMPORTANCE)
def test_a_format_that_needs_importance_says_how_to_get_it(format, method, normal):
    with pytest.raises(ValueError, match=rf"{format} needs importance: pass importance=.*pyquant calibrate"):
        quantize(normal(256), format, method=method)


@pytest.mark.parametrize("format", NEED_IMPORTANCE)
def test_those_formats_multiply_as_they_decode(isa, format, normal):
    w, x = quantize(normal(37, 768), format, importance=np.ones(768)), normal(9, 768)
    expected = x @ dequantize(w, isa="scalar").T
    for weights in (w, pack(w, isa=isa)):
        for tokens in (1, 9):
            assert_allclose(
                linear(x[:tokens], weights, activations="float32", isa=isa), expected[:tokens], atol=1e-3
            )
            assert_allclose(
                linear(x[:tokens], weights, isa=isa), expected[:tokens], atol=0.05 * expected.std()
            )
    assert vec_dot(w[3], x[0], isa=isa) == pytest.approx(expected[0, 3], abs=1e-3)


@pytest.mark.parametrize("format", GRIDS)
def test_rmse_has_less_error_than_ggml(format, rng):
    assert methods(format) == methods(format, importance=True) == ["ggml", "rmse"]
    for x in (rng.standard_normal((32, 512)), rng.standard_t(3, (32, 512))):
        for importance in (np.ones(512), rng.lognormal(0, 1.5, 512)):
            ours, ggmls = (quantize(x, format, method=m, importance=importance) for m in ("rmse", "ggml"))
            assert weighted_error(x, ours, importance) < 0.99 * weighted_error(x, ggmls, importance)
    assert_array_equal(
        quantize(x, format, method="rmse").data,
        quantize(x, format, method="rmse", importance=np.ones(512)).data,
    )


@pytest.mark.parametrize("format", GRIDS)
def test_weights_between_two_levels_give_the_same_bytes_on_every_isa(isa, format, rng):
    """There the vector searches cannot use pruned lists of neighbours. Equal values try iq1's sort."""
    x = rng.integers(-30, 31, (24, 256)) / rng.choice([1, 3, 7], (24, 1))
    x[12:] = np.round(x[12:] / 8)
    for method in methods(format):
        ours, reference = (
            quantize(x, format, method=method, importance=np.ones(256), isa=on) for on in (isa, "scalar")
        )
        assert_array_equal(ours.data, reference.data)


def test_a_group_of_zeros_leaves_the_rest_of_an_iq3_s_block_alone(isa, normal):
    """ggml stores the later groups in the wrong place."""
    x = normal(8, 256)
    x[:, 32:64] = 0
    assert weighted_error(x, quantize(x, "iq3_s", isa=isa)) < 0.05 * np.sum(x**2)


@pytest.mark.parametrize("format", GRIDS)
def test_codes_and_scales_are_what_a_block_decodes_to(format, normal):
    q, spec = quantize(normal(3, 512), format, method="rmse"), FORMATS[format]
    codes, scales, _ = split(q)
    assert_array_equal(np.array(spec.values)[codes] * scales.repeat(spec.group_size, axis=1), dequantize(q))


def test_threads_that_meet_an_unbuilt_grid_together_agree(fresh_python):
    fresh_python("""
        import threading
        import numpy as np
        import pyquant

        x, start, results = np.random.default_rng(0).standard_normal((16, 256)), threading.Barrier(6), []

        def encode():
            start.wait()
            results.append(pyquant.quantize(x, "iq1_m", threads=1).data.tobytes())

        threads = [threading.Thread(target=encode) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert results == [pyquant.quantize(x, "iq1_m", isa="scalar").data.tobytes()] * 6
    """)


@pytest.mark.parametrize("format", ["tq1_0", "tq2_0"])
def test_ternary_weights_are_exact_and_halves_round_away_from_zero(isa, format, rng):
    x = rng.integers(-1, 2, (19, 512)) * 0.25
    assert_array_equal(dequantize(quantize(x, format, isa=isa), isa=isa), x)
    x = np.resize(np.array([1, 0.5, -0.5, 0.49999997, -0.49999997], np.float32), 256)
    assert_array_equal(dequantize(quantize(x, format, isa=isa)), np.resize([1, 1, -1, 0, 0], 256))


def test_q1_0_keeps_the_signs_and_the_mean_magnitude(isa):
    x = np.resize([3, -1, 0, -4], 128).astype(np.float32)
    assert_array_equal(dequantize(quantize(x, "q1_0", isa=isa), isa=isa), np.resize([2, -2], 128))


def test_nvfp4_refuses_weights_that_it_would_clip(isa):
    x = np.zeros(64, np.float32)
    x[20] = -2688
    assert_array_equal(dequantize(quantize(x, "nvfp4", isa=isa)), x)
    x[20] = -2784
    with pytest.raises(ValueError, match=r"x\[20\] is -2784.* too large"):
        quantize(x, "nvfp4", isa=isa)
