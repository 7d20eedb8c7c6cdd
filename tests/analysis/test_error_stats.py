"""error_stats against the same statistics in NumPy, on weights that the gguf package decodes."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import pyquant
from pyquant.analysis.honest import quantize_plainly
from pyquant.core.registry import FORMATS


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(stats, x, y, scale=1.0):
    x, y = (np.asarray(side, np.float64).ravel() / scale for side in (x, y))
    errors = np.abs(x - y)
    assert stats.rmse / scale == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-10)
    assert stats.max_error / scale == pytest.approx(errors.max(), rel=1e-10)
    assert stats.relative_rmse == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(x), rel=1e-10)
    assert stats.cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), rel=1e-10)
    assert stats.median / scale == pytest.approx(np.median(errors), rel=0.008, abs=0)
    assert stats.p95 / scale == pytest.approx(np.percentile(errors, 95), rel=0.008, abs=0)


@pytest.mark.parametrize("format", pyquant.formats())
def test_every_format(format):
    x = weights(9, 768)
    q = quantize_plainly(x, FORMATS[format])
    check(pyquant.error_stats(x, q), x, q)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ">f4"])
def test_against_the_gguf_package(dtype):
    x = np.random.default_rng(1).standard_t(3, (96, 66)).astype(dtype).T[::2]
    data = gguf.quants.quantize(x.astype(np.float32), gguf.GGMLQuantizationType.Q4_0)
    stats = pyquant.error_stats(x, pyquant.QTensor(data, "q4_0", x.shape))
    check(stats, x, gguf.quants.dequantize(data, gguf.GGMLQuantizationType.Q4_0))
    assert stats.mse == pytest.approx(stats.rmse**2)


@pytest.mark.parametrize("power", [-900, -600, -140, -60, 0, 120, 600, 1000])
def test_any_scale(power):
    dtype = np.float32 if abs(power) < 150 else np.float64
    x = weights(5000).astype(np.float64)
    x, y = ((side * 2.0**power).astype(dtype) for side in (x, x + 0.1 * weights(5000, seed=1)))
    check(pyquant.error_stats(x, y), x, y, 2.0**power)


@pytest.mark.parametrize("size", [1, 2, 7, 1023, 1025, 2049])
def test_percentiles_interpolate_and_span_any_range(size):
    x = np.exp(40 * weights(size).astype(np.float64))
    y = np.where(np.arange(size) % 3 == 1, x, x / 2)
    check(pyquant.error_stats(x, y), x, y)


def test_no_error():
    for x in (weights(3, 32), np.zeros((3, 32), np.float32), np.zeros((0, 32), np.float32)):
        stats = pyquant.error_stats(x, x)
        assert (stats.rmse, stats.max_error, stats.median, stats.p95, stats.relative_rmse) == (0, 0, 0, 0, 0)
        assert stats.cosine == 1


def test_adding_is_concatenating():
    x = np.concatenate([weights(40, 64), 100 * weights(3, 64, seed=1)])
    q = pyquant.quantize(x, "q4_1")
    total = pyquant.error_stats(x[:40], q[:40]) + pyquant.error_stats(x[40:], q[40:])
    check(total, x, q)
    counts, edges = total.histogram(4)
    assert np.array_equal(counts, np.histogram(np.abs(x.astype(np.float64) - np.asarray(q)), edges)[0])


def test_chunks_and_threads_change_nothing():
    x = np.tile(weights(4096), 1100).astype(">f4")
    q = pyquant.QTensor(np.tile(pyquant.quantize(x[:4096], "q8_0").data, 1100), "q8_0", x.shape)
    one, three = (pyquant.error_stats(x, q, threads=threads) for threads in (1, 3))
    assert one.to_dict() == three.to_dict()
    check(one, x, q)


def test_bad_input():
    x = weights(4, 32)
    q = pyquant.quantize(x, "q4_0")
    with pytest.raises(ValueError, match=r"\(32, 4\)"):
        pyquant.error_stats(x.T, q)
    with pytest.raises(TypeError, match="must hold numbers"):
        pyquant.error_stats(x, "q4_0")
    x[2, 5] = np.nan
    with pytest.raises(ValueError, match=r"x\[2, 5\] is nan"):
        pyquant.error_stats(x, q)
