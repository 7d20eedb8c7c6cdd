"""The Python API on each ISA, beside ggml, `gguf` and NumPy. Narrow it with -k, as -k "q4_0 and linear"."""

import tracemalloc
from functools import partial

import gguf
import numpy as np
import pytest

import pyquant
from bench import contests
from bench.goals import COMMON

pytestmark = [
    pytest.mark.benchmark(max_time=0.05, min_rounds=3),
    pytest.mark.parametrize("format", COMMON),
]
SHAPE = (128, 1024)


@pytest.fixture
def time(benchmark, request):
    """Times a side, in one table with the others that do the same work."""
    case = (str(value) for name, value in request.node.callspec.params.items() if name != "side")
    benchmark.group = " ".join([request.node.originalname.removeprefix("test_"), *case])
    return benchmark


def sides(*peers):
    return pytest.mark.parametrize("side", [*pyquant.isas(), *peers])


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


@sides("ggml", "gguf")
def test_quantize(time, request, format, side):
    x = contests.floats(*SHAPE)
    if side == "gguf":
        if format.endswith("_k"):
            pytest.skip("gguf cannot write K-quants")
        data = time(gguf.quants.quantize, x, gguf_type(format))
    elif side == "ggml":
        data = time(request.getfixturevalue("peer").quantizer(x, format))
    else:
        data = time(pyquant.quantize, x, format, isa=side, threads=1).data
    np.testing.assert_array_equal(data, contests.weights(format, SHAPE).data)


@sides("ggml", "gguf")
def test_dequantize(time, request, format, side):
    q = contests.weights(format, SHAPE)
    by_gguf = partial(gguf.quants.dequantize, q.data, gguf_type(format))
    if side == "ggml":
        run = request.getfixturevalue("peer").decoder(q)
    else:
        run = by_gguf if side == "gguf" else partial(pyquant.dequantize, q, isa=side, threads=1)
    np.testing.assert_array_equal(time(run), by_gguf())


@sides("numpy")
def test_vec_dot(time, format, side):
    a = contests.weights(format, (1, 4096))[0]
    decoded = pyquant.dequantize(a)
    b = pyquant.quantize(decoded, "q8_0")
    run = partial(np.dot, decoded, decoded) if side == "numpy" else partial(pyquant.vec_dot, a, b, isa=side)
    assert time(run) == pytest.approx(decoded @ decoded, rel=0.005)


@sides("ggml plain", "ggml repack", "numpy")
@pytest.mark.parametrize("batch", [1, 32])
def test_linear(time, request, format, batch, side):
    x, w = contests.floats(batch, SHAPE[1], seed=1), contests.weights(format, SHAPE)
    if side.startswith("ggml"):
        run = request.getfixturevalue("peer").graphs(x, w).get(side) or pytest.skip(f"no {side} for {format}")
    elif side == "numpy":
        run = partial(np.matmul, x, pyquant.dequantize(w).T)
    else:
        run = partial(pyquant.linear, x, pyquant.pack(w, isa=side), isa=side, threads=1)
    expected = contests.product(x, w)
    assert np.linalg.norm(time(run) - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_quantize_makes_no_array_but_its_output(format, dtype):
    x = contests.floats(1024, 1024).astype(dtype)
    pyquant.quantize(x[:1], format)
    tracemalloc.start()
    try:
        q = pyquant.quantize(x, format)
        assert q.nbytes <= tracemalloc.get_traced_memory()[1] < q.nbytes + 20_000
    finally:
        tracemalloc.stop()
