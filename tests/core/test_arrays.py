"""What quantize and dequantize take and give: shapes, strides, float types and `out=`."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyquant
from pyquant import QTensor, dequantize, linear, quantize, vec_dot
from pyquant.core.registry import FORMATS


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return np.dtype(
        pytest.importorskip("ml_dtypes").bfloat16 if request.param == "bfloat16" else request.param
    )


def at_odd_address(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "every other row": lambda a: a[::2],
    "reversed": lambda a: a[:, ::-1],
    "transposed": lambda a: a.T,
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "big-endian": lambda a: a.astype(">f4"),
    "big-endian float16": lambda a: a.astype(">f2"),
    "odd address": at_odd_address,
    "list": lambda a: a.tolist(),
    "memoryview": memoryview,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_as_good_as_a_contiguous_copy(isa, layout, normal):
    x, w = LAYOUTS[layout](normal(64, 64)), quantize(normal(5, 64), "q4_0")
    copy = np.array(x, np.float32, order="C")
    assert_array_equal(quantize(x, "q4_0", isa=isa).data, quantize(copy, "q4_0", isa=isa).data)
    assert_array_equal(linear(x, w, isa=isa), linear(copy, w, isa=isa))
    assert vec_dot(w[0], np.asarray(x)[1], isa=isa) == vec_dot(w[0], copy[1], isa=isa)


def test_blocks_may_be_at_an_odd_address(isa, format, normal):
    q, x = quantize(normal(17, 256), format), normal(256)
    moved = QTensor(at_odd_address(q.data), format, q.shape)
    assert_array_equal(dequantize(moved, isa=isa), dequantize(q, isa=isa))
    assert_array_equal(linear(x, moved, isa=isa), linear(x, q, isa=isa))
    assert vec_dot(moved[1], x, isa=isa) == vec_dot(q[1], x, isa=isa)


def test_every_float_type_in_and_out(isa, format, dtype, normal):
    x = (normal(5, 512).astype(np.float64) * 1.1).astype(dtype)
    q = quantize(x, format, isa=isa)
    assert_array_equal(q.data, quantize(x.astype(np.float32), format, isa=isa).data)
    decoded = dequantize(q, dtype=dtype, isa=isa)
    assert decoded.dtype == dtype
    assert decoded.tobytes() == dequantize(q).astype(dtype).tobytes()


@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (9, 3), (17, 5), (1, 18)])
def test_out_is_filled_and_nothing_around_it(isa, format, rows, blocks, normal):
    x = normal(rows, blocks * FORMATS[format].block_size)
    q = quantize(x, format, isa="scalar")
    for expected, call in [
        (q.data, lambda out: quantize(x, format, out=out, isa=isa).data),
        (dequantize(q, isa="scalar"), lambda out: dequantize(q, out=out, isa=isa)),
    ]:
        room = np.full((3, *expected.shape), 0xA5, expected.dtype)
        assert np.shares_memory(call(room[1]), room)
        assert_array_equal(room[1], expected)
        assert_array_equal(room[::2], 0xA5)


def test_out_may_be_rows_of_a_tensor(normal):
    x, q = normal(4, 64), quantize(np.zeros((4, 64)), "q5_0")
    quantize(x[:3], "q5_0", out=q[:3])
    quantize(x[3], "q5_0", out=q[3])
    assert_array_equal(q.data, quantize(x, "q5_0").data)
    with pytest.raises(ValueError, match="out must be q4_0 of shape"):
        quantize(x, "q4_0", out=q)


@pytest.mark.parametrize("call", ["quantize", "dequantize", "linear"])
def test_a_wrong_out_is_refused(call):
    memory = np.zeros(4096, np.uint8)
    x, w = memory[:1024].view(np.float32).reshape(4, 64), QTensor(memory[:144], "q4_0", (4, 64))
    good, run = {
        "quantize": (np.empty((4, 36), np.uint8), lambda out: quantize(x, "q4_0", out=out)),
        "dequantize": (np.empty((4, 64), np.float32), lambda out: dequantize(w, out=out)),
        "linear": (np.empty((4, 4), np.float32), lambda out: linear(x, w, out=out)),
    }[call]
    run(good)
    for out, error, message in [
        (good[:3], ValueError, "shape"),
        (good.astype(np.int32), TypeError, "out must be .*not int32"),
        (good.tolist(), TypeError, "NumPy array"),
        (np.broadcast_to(good, good.shape), ValueError, "read-only"),
        (np.asfortranarray(good), ValueError, "contiguous"),
        (memory[128 : 128 + good.nbytes].view(good.dtype).reshape(good.shape), ValueError, "overlaps"),
    ]:
        with pytest.raises(error, match=message):
            run(out)
    assert not memory.any()


@pytest.mark.parametrize(("shape", "format", "size"), [((2, 48), "q4_0", 32), ((8, 288), "q4_k", 256)])
def test_the_last_axis_must_be_whole_blocks(shape, format, size):
    with pytest.raises(ValueError, match=rf"last axis .* is {shape[-1]}, .* block size, {size}"):
        quantize(np.zeros(shape), format)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,), (0, 2, 32), (2, 0, 64)])
def test_empty_arrays_give_empty_results(isa, shape):
    for importance in (None, np.ones(shape[-1])):
        q = quantize(np.zeros(shape), "q4_0", importance=importance, isa=isa)
        assert (q.shape, q.nbytes, dequantize(q, isa=isa).shape) == (shape, 0, shape)


def test_lists_of_integers_are_numbers():
    assert dequantize(quantize([-8, 7] * 16, "q4_0")).tolist() == [-8, 7] * 16


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (1.0, ValueError, "at least one axis"),
        (None, TypeError, "x must be float32"),
        ("weights.npy", TypeError, "quantize_file take files"),
        (np.zeros(32, np.uint8), TypeError, "not uint8"),
        (np.zeros(32, np.complex64), TypeError, "not complex64"),
        (np.ma.zeros(32), TypeError, "masked"),
        (quantize(np.zeros(32), "q8_0"), TypeError, "already quantized"),
    ],
)
def test_what_is_not_weights_is_refused(x, error, message):
    with pytest.raises(error, match=message):
        quantize(x, "q4_0")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_torch_tensors(dtype, normal):
    torch = pytest.importorskip("torch")
    x = torch.nn.Parameter(torch.from_numpy(normal(64, 32)).to(getattr(torch, dtype)))
    for view in (x, x.T):
        copy = view.detach().float().numpy()
        w = quantize(view, "q4_0")
        assert_array_equal(w.data, quantize(copy, "q4_0").data)
        assert_array_equal(view @ w.T, copy @ w.T)
    with pytest.raises(TypeError, match=r"\.cpu\(\)"):
        quantize(x.to("meta"), "q4_0")
    with pytest.raises(TypeError, match="out must be a NumPy array"):
        dequantize(w, out=torch.empty(w.shape))


# Zero pages that are only read take no memory.
@pytest.mark.skipif(sys.platform != "linux" or pyquant.isas()[0] == "scalar", reason="too costly here")
class TestMoreThanTwoToThe31Elements:
    def test_quantize(self, normal):
        x = np.zeros((2**19 + 1, 4096), np.float16)
        x[-1] = normal(4096)
        q = quantize(x, "q2_0", method="ggml")
        assert_array_equal(q[-1].data, quantize(x[-1], "q2_0", method="ggml").data)

    def test_products_past_4_gib(self, normal):
        x, shape = normal(4096), (2**20 + 1, 4096)
        w = QTensor(np.zeros((shape[0], 4096 // 32 * 34), np.uint8), "q8_0", shape)
        last = quantize(normal(4096), "q8_0", out=w[-1])
        y = w @ x
        assert not y[:-1].any() and y[-1] == pytest.approx(last @ x, rel=1e-4)
        assert pyquant.vec_dot_q8_0(w.data.ravel(), w.data.ravel()) == pytest.approx(vec_dot(last, last))
