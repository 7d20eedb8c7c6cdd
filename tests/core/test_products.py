"""vec_dot, linear, `@` and pack, against float64 NumPy on the decoded weights."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyquant
from pyquant import dequantize, linear, pack, quantize, vec_dot, vec_dot_q4_0
from pyquant.core.matmul import linear_each
from pyquant.core.registry import FORMATS


def assert_product(actual, x, w, bias=0):
    """`actual` is x @ w.T + bias, within float32's rounding of the sum of absolute terms."""
    x, w = np.asarray(x, np.float64), np.asarray(w, np.float64)
    expected = x @ w.T + bias
    assert np.shape(actual) == expected.shape
    assert (abs(actual - expected) <= 2e-6 * (abs(x) @ abs(w).T + abs(bias))).all()


def exact_in_int8(rng, tokens, columns, block):
    """Activations that quantizing keeps as they are: each block is a power of two times codes up to 127."""
    codes = rng.integers(-127, 128, (tokens, columns))
    codes[:, 3::block] = -127
    scales = 2.0 ** rng.integers(-9, -4, (tokens, columns // block + 1))
    return (codes * scales.repeat(block, axis=1)[:, :columns]).astype(np.float32)


@pytest.mark.parametrize("blocks", [1, 3, 5, 18])
def test_vec_dot(isa, format, blocks, normal):
    x, y = normal(2, blocks * FORMATS[format].block_size)
    a, named = quantize(x, format), getattr(pyquant, f"vec_dot_{format}")
    for b in [y, quantize(y, format)] + ([] if len(y) % 32 else [quantize(y, "q8_0")]):
        result = vec_dot(a, b, isa=isa)
        assert type(result) is float
        assert_product(result, b, a)
        assert named(a, b, isa=isa) == result
        assert named(a.data.tobytes(), b if b is y else b.data, isa=isa) == result


@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8", ">f2", ">f4", ">f8"])
def test_vec_dot_reads_each_kind_of_array_as_numpy_does(isa, format, dtype, normal):
    x, y = normal(2, 2304)
    a, b = quantize(x, format), y.astype(dtype)
    odd_address = np.frombuffer(b"." + b.tobytes(), dtype, offset=1)
    lefts = [a, a.data, a.data[None], a.data.tobytes(), a.data.repeat(2)[::2]]
    rights = [b, b[None, None], b.repeat(2)[::2], b[::-1].copy()[::-1], odd_address]
    for left, right in itertools.product(lefts, rights):
        assert_product(getattr(pyquant, f"vec_dot_{format}")(left, right, isa=isa), b, dequantize(a))


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (32,), (65,), (96,), (2, 64), (0, 64), (2, 32), (64, 1)])
def test_vec_dot_refuses_floats_of_another_shape(shape, raw, normal):
    a = quantize(normal(64), "q4_0")
    assert vec_dot_q4_0(a, np.zeros(64, np.float32)) == 0  # from here on, calls go straight to C
    with pytest.raises(ValueError, match=r"one row|a has 64 weights"):
        vec_dot_q4_0(a.data if raw else a, np.ones(shape, np.float32))


def test_a_long_dot_of_one_sign_does_not_drift(isa):
    x = np.full(2**21, 1.3, np.float32)
    w = quantize(x, "q4_0")
    weight = float(dequantize(quantize(x[:32], "q4_0"))[0])
    assert vec_dot(w, x, isa=isa) == pytest.approx(x.size * weight * 1.3, rel=1e-4)


def test_vec_dot_takes_a_matrix_of_one_row_and_an_empty_row(normal):
    a, b = quantize(normal(1, 64), "q4_0"), normal(1, 64)
    assert vec_dot(a, b) == vec_dot(a[0], b[0]) == vec_dot(a, b[0].tolist())
    assert vec_dot_q4_0(b"", []) == vec_dot_q4_0(b"", b"") == 0


@pytest.mark.parametrize(
    ("rows", "blocks", "tokens"), [(1, 1, 1), (9, 3, 3), (17, 5, 17), (17, 18, 1), (67, 1, 41)]
)
def test_linear(isa, format, rows, blocks, tokens, normal, rng):
    columns = blocks * FORMATS[format].block_size
    w, bias = quantize(normal(rows, columns), format), normal(rows)
    block = 256 if FORMATS[format].has_sub_scales and FORMATS[format].block_size == 256 else 32
    exact, floats = exact_in_int8(rng, tokens, columns, block), normal(tokens, columns)
    finer = exact_in_int8(rng, tokens, columns, 32)
    for weights in (w, pack(w, isa=isa)):
        room = np.full((3, tokens, rows), np.nan, np.float32)
        linear(exact, weights, bias, out=room[1], isa=isa)
        assert_product(room[1], exact, w, bias)
        assert np.isnan(room[::2]).all()
        assert_product(linear(finer, weights, activations="int8_per_32", isa=isa), finer, w)
        assert_product(linear(floats, weights, activations="float32", isa=isa), floats, w)


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_activations_of_any_size_are_rounded_per_32(isa, size, normal):
    x = normal(3, 4, 32) * np.float32([[1], [1e-3], [1e3], [0]]) * np.float32(size)
    identity = quantize(np.eye(128), "q4_0")
    rounded = linear(x.reshape(3, 128), identity, isa=isa).reshape(x.shape)
    assert (abs(rounded - x) <= 0.501 * abs(x).max(axis=2, keepdims=True) / 127).all()


def test_a_static_scale_rounds_and_clips(isa, normal):
    x, w = normal(5, 96), quantize(normal(9, 96), "q5_1")
    rounded = np.clip(np.rint(x * 64), -127, 127) / 64
    assert abs(x * 64).max() > 128
    assert_product(linear(x, w, activation_scale=64, isa=isa), rounded, w)


@pytest.mark.parametrize("activations", ["int8", "int8_per_32", "float32"])
def test_a_token_gives_the_same_bits_in_any_batch_once_packed(isa, format, activations, normal):
    x, w = normal(41, 256), quantize(normal(19, 256), format)
    options = {"activations": activations, "isa": isa}
    whole = linear(x, w, **options)
    for tokens in (1, 6):
        assert_array_equal(linear(x[:tokens], pack(w, isa=isa), **options), whole[:tokens])


@pytest.mark.parametrize(("rows", "columns", "tokens"), [(0, 32, 2), (3, 32, 0), (3, 0, 2)])
def test_empty_products(isa, rows, columns, tokens, normal):
    w, bias = quantize(np.zeros((rows, columns)), "q4_0"), normal(rows)
    for weights in (w, pack(w, isa=isa)):
        y = linear(np.zeros((tokens, columns)), weights, bias, isa=isa)
        assert_array_equal(y, np.tile(bias, (tokens, 1)), strict=True)


@pytest.mark.parametrize("shape", [(64,), (5, 64)])
@pytest.mark.parametrize("prepare", [lambda w: w, pack], ids=["plain", "packed"])
def test_the_operator_has_numpys_meanings(shape, prepare, normal):
    w = prepare(quantize(normal(*shape), "q8_0"))
    decoded = np.asarray(w)
    pairs = [(w @ x, decoded @ x) for x in (normal(64), normal(64, 3), normal(64, 64), normal(2, 64, 3))]
    pairs += [(x @ w.T, x @ decoded.T) for x in (normal(64), normal(3, 64), normal(2, 3, 64))]
    for actual, expected in pairs:
        assert (type(actual), actual.dtype, actual.shape) == (type(expected), np.float32, expected.shape)
        assert_allclose(actual, expected, atol=0.3)


@pytest.mark.parametrize("rows", [1, 17, 64])
def test_pack_converts_back_exactly(isa, format, rows, normal):
    w = quantize(normal(rows, 3 * FORMATS[format].block_size), format)
    packed = pack(w, isa=isa)
    assert (packed.format, packed.shape) == (w.format, w.shape) and packed.nbytes == w.nbytes
    assert_array_equal(packed.unpack().data, w.data)
    assert_array_equal(dequantize(packed), dequantize(w))


def test_weights_packed_for_one_isa_work_on_any_other(isa, normal):
    x, w = normal(3, 96), quantize(normal(33, 96), "q5_0")
    for other in pyquant.isas():
        assert_array_equal(linear(x, pack(w, isa=other), isa=isa), linear(x, w, isa=isa))


X = np.ones(64, np.float32)
W = quantize(np.ones((4, 64)), "q4_0")
EXPERTS = quantize(np.ones((2, 4, 64)), "q4_0")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vec_dot(W, X), ValueError, "a must be one row"),
        (lambda: vec_dot(W[0], np.ones((2, 32))), ValueError, "b must be one row"),
        (lambda: vec_dot(W[0], X[:32]), ValueError, "64 weights but b has 32"),
        (lambda: vec_dot(W[0], quantize(X, "q5_0")), ValueError, "q8_1, q8_k or q4_0, not q5_0"),
        (lambda: vec_dot(W, np.ones(W.shape, np.float32)), ValueError, "a must be one row"),
        (lambda: vec_dot(W, W), ValueError, "a must be one row"),
        (lambda: vec_dot(W[0], W), ValueError, "b must be one row"),
        (lambda: vec_dot(W[0], quantize(X[:32], "q8_0")), ValueError, "64 weights but b has 32"),
        (lambda: vec_dot(X, W[0]), TypeError, "a must be a QTensor"),
        (lambda: vec_dot(W[0], np.ones(64, np.int8)), TypeError, "not int8"),
        (lambda: vec_dot_q4_0(quantize(X, "iq4_nl"), X), ValueError, "a is iq4_nl, not q4_0"),
        (lambda: vec_dot_q4_0(X, X), TypeError, "raw block bytes"),
        (lambda: vec_dot_q4_0(memoryview(X[:9]), X), TypeError, "block bytes"),
        (lambda: vec_dot_q4_0(bytes(35), X), ValueError, "35 bytes"),
        (lambda: vec_dot_q4_0(bytes(36), bytes(67)), ValueError, "67 bytes"),
        (lambda: vec_dot_q4_0(W.data, np.ones(256)), ValueError, "one row"),
        (lambda: linear(X[:32], W), ValueError, "last axis"),
        (lambda: linear(W, X), TypeError, "swapped"),
        (lambda: linear(X, X), TypeError, "w must be a QTensor"),
        (lambda: linear(X, W.T), TypeError, "not w.T"),
        (lambda: linear(X[:4], W), ValueError, "transposed weights"),
        (lambda: linear(W, W), TypeError, "already quantized"),
        (lambda: linear(X, EXPERTS), ValueError, "give experts="),
        (lambda: linear(X, W, X), ValueError, r"bias must have shape \(4,\)"),
        (lambda: linear(X, W, activations="int4"), ValueError, "'int8', 'int8_per_32', 'float32'"),
        (lambda: linear(X, W, activation_scale=0), ValueError, "activation_scale"),
        (lambda: linear(X, W, activation_scale=np.nan), ValueError, "activation_scale"),
        (lambda: linear(X, W, activation_scale=1, activations="float32"), ValueError, "cannot go with"),
        (lambda: W @ np.ones((3, 64)), ValueError, r"shape \(3, 64\)"),
        (lambda: W @ 2.0, ValueError, "cannot multiply"),
        (lambda: np.ones(4) @ W, TypeError, r"x @ w\.T"),
        (lambda: W.T @ np.ones(4), TypeError, "across blocks"),
        (lambda: W @ W.T, TypeError, "quantized"),
        (lambda: pack(X), TypeError, "must be a QTensor"),
    ],
)
def test_wrong_operands_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("activations", ["int8", "float32"])
@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q8_0"])
@pytest.mark.parametrize(("tokens", "rows"), [(1, 64), (5, 37), (150, 80), (3, 2)])
def test_experts_give_what_each_expert_gives_alone(isa, format, activations, tokens, rows):
    rng = np.random.default_rng(tokens)
    w = pyquant.quantize(rng.standard_normal((5, rows, 256), np.float32), format)
    bias = rng.standard_normal((5, rows), np.float32)
    ids = rng.integers(4, size=(tokens, 3))  # expert 4 is never used
    options = {"activations": activations, "isa": isa}
    for x in (
        rng.standard_normal((tokens, 256), np.float32),
        rng.standard_normal((tokens, 3, 256), np.float32),
    ):
        inputs = np.broadcast_to(x.reshape(tokens, -1, 256), (tokens, 3, 256))
        expected = np.empty((tokens, 3, rows), np.float32)
        for e in range(5):
            expected[ids == e] = linear(inputs[ids == e], pack(w[e], isa=isa), bias[e], **options)
        assert np.array_equal(linear(x, pack(w, isa=isa), bias, experts=ids, threads=2, **options), expected)
        assert np.allclose(linear(x, w, bias, experts=ids, **options), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([0, 2], ValueError, r"experts\[1\] is 2, but w has experts 0 to 1"),
        ([-1], ValueError, "is -1"),
        ([2**32], ValueError, "is 4294967296"),
        ([0.0], TypeError, "whole numbers"),
        ([[0], [1]], ValueError, "do not fit"),
        (0, ValueError, "do not fit"),
    ],
)
def test_wrong_experts_are_refused(ids, error, message):
    with pytest.raises(error, match=message):
        linear(X, EXPERTS, experts=ids)


@pytest.mark.parametrize("tokens", [0, 1, 7, 90])
def test_layers_that_share_an_input_give_what_each_gives_alone(isa, tokens):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, 512), np.float32)
    layers = [("q4_k", 64), ("q4_k", 19), ("q4_k", 48), ("q6_k", 33)]
    weights = [pack(pyquant.quantize(rng.standard_normal((n, 512)), f), isa=isa) for f, n in layers]
    biases = [None, rng.standard_normal(19), None, rng.standard_normal(33)]
    for y, w, bias in zip(linear_each(x, weights, biases, isa=isa, threads=2), weights, biases, strict=True):
        assert np.array_equal(y, linear(x, w, bias, isa=isa))
