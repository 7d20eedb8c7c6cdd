"""QTensor: wrapping bytes, taking rows, pickling, and who keeps the memory alive."""

import contextlib
import copy
import io
import mmap
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyquant import PackedTensor, QTensor, dequantize, pack, quantize


@pytest.fixture
def q(normal):
    return quantize(normal(3, 4, 64), "Q4_0")


def test_what_it_says_of_itself(q):
    assert (q.format, q.shape, q.ndim, q.size, q.nbytes, len(q)) == ("q4_0", (3, 4, 64), 3, 768, 432, 3)
    assert (q.data.dtype, q.data.shape) == (np.uint8, (3, 4, 36))
    assert repr(q) == "QTensor(format='q4_0', shape=(3, 4, 64), nbytes=432)"


def test_it_is_decoded_only_on_request(q):
    assert_array_equal(np.asarray(q), dequantize(q), strict=True)
    assert np.asarray(q, np.float64).dtype == np.float64
    assert_array_equal(np.asarray(q[0].T), dequantize(q[0]).T)
    for call in (operator.add, operator.mul, np.multiply):
        with pytest.raises(TypeError):
            call(np.ones(64), q)


@pytest.mark.parametrize("buffer", [bytes, bytearray, memoryview, lambda b: np.frombuffer(b, np.uint8)])
def test_any_buffer_is_wrapped_without_a_copy(q, buffer):
    data = buffer(q.data.tobytes())
    wrapped = QTensor(data, "q4_0", q.shape)
    assert np.shares_memory(wrapped.data, np.frombuffer(data, np.uint8))
    assert_array_equal(dequantize(wrapped), dequantize(q))


@pytest.mark.parametrize(
    ("data", "shape", "error", "message"),
    [
        (bytes(35), (64,), ValueError, "takes 36 bytes, not 35"),
        (bytes(36), (-1, 32), ValueError, "negative"),
        (bytes(36), (4, 16), ValueError, "block size"),
        (bytes(18), (), ValueError, "at least one axis"),
        (bytes(18), (32.0,), TypeError, "integer"),
        (np.zeros(9, np.float16), (32,), TypeError, "raw block bytes"),
        ([0] * 18, (32,), TypeError, "buffer"),
        (memoryview(bytes(36))[::2], (32,), ValueError, "contiguous"),
    ],
)
def test_bytes_that_do_not_fit_are_refused(data, shape, error, message):
    with pytest.raises(error, match=message):
        QTensor(data, "q4_0", shape)


def test_a_shape_in_ggufs_reversed_order_is_refused(normal):
    """gguf.GGUFReader gives a tensor's bytes in rows, but its shape with the last axis first."""
    q = quantize(normal(32, 64), "q4_0")
    with pytest.raises(ValueError, match="shape"):
        QTensor(q.data, "q4_0", (64, 32))


@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        np.int64(2),
        np.s_[1:],
        np.s_[::-2],
        np.s_[2:1],
        (1, 2),
        np.s_[:, 1],
        [2, 0],
        np.eye(3, 4, dtype=bool),
    ],
    ids=repr,
)
def test_rows_are_indexed_as_in_numpy(q, index):
    assert_array_equal(dequantize(q[index]), dequantize(q)[index], strict=True)


def test_a_run_of_rows_is_a_view(q):
    assert all(np.shares_memory(rows.data, q.data) for rows in (q[1], q[1:], q[0, 1:3], *q))


@pytest.mark.parametrize(
    "index",
    [3, (0, 0, 0), np.s_[..., :32], np.s_[:, :, :32], 0.5, (np.eye(3, 4, dtype=bool).tolist(), 0)],
    ids=repr,
)
def test_indices_past_the_end_or_inside_a_row_are_refused(q, index):
    with pytest.raises(IndexError):
        q[index]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_pickling(format, protocol, normal):
    q = quantize(normal(3, 256), format)[1:]
    again = pickle.loads(pickle.dumps(q, protocol))
    assert (again.format, again.shape) == (q.format, q.shape)
    assert_array_equal(again.data, q.data)


def test_a_packed_tensor_pickles_in_ggmls_layout(isa, normal):
    q = quantize(normal(33, 64), "q4_0")
    stored = pickle.dumps(pack(q, isa=isa))
    assert q.data.tobytes() in stored
    again = pickle.loads(stored)
    assert type(again) is PackedTensor
    assert_array_equal(again.unpack().data, q.data)


def test_a_deep_copy_has_its_own_bytes(q):
    assert not np.shares_memory(copy.deepcopy(q).data, q.data)


def test_products_see_changes_to_the_bytes():
    q, x = quantize(np.ones((1, 32)), "q4_0"), np.full(32, 127.0)
    assert q @ x == 32 * 127
    q.data[...] = quantize(-np.ones((1, 32)), "q4_0").data
    assert q @ x == -32 * 127


def test_a_buffer_cannot_be_resized_under_it(q):
    data = bytearray(q.data.tobytes())
    row = QTensor(data, "q4_0", q.shape)[2]
    with pytest.raises(BufferError):
        data.clear()
    assert_array_equal(dequantize(row), dequantize(q[2]))


def test_a_view_cannot_be_released_under_it(q):
    data = bytearray(q.data.tobytes())
    view = memoryview(data)
    wrapped = QTensor(view, "q4_0", q.shape)
    with contextlib.suppress(BufferError):
        view.release()
    with pytest.raises(BufferError):
        data.clear()
    assert_array_equal(dequantize(wrapped), dequantize(q))


def test_a_mapped_file_cannot_be_closed_under_it(q, tmp_path):
    q.data.tofile(tmp_path / "blocks")
    with open(tmp_path / "blocks", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    wrapped = QTensor(mapped, "q4_0", q.shape)
    with pytest.raises(BufferError):
        mapped.close()
    assert_array_equal(wrapped[1] @ np.ones(64), q[1] @ np.ones(64))
    del wrapped
    mapped.close()


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: np.concatenate([a, b]),
        lambda a, b: np.concatenate((a, b), -1),
        lambda a, b: np.vstack([a[0], b[1][2]]),
        lambda a, b: np.hstack([a, b]),
        lambda a, b: np.stack([a, b], axis=1),
        lambda a, b: np.append(a, b, axis=0),
        lambda a, b: np.take(a, [3, 0], axis=1),
        lambda a, b: np.delete(a, 1, axis=0),
        lambda a, b: a[np.array([[2, -1], [0, 0]])],
    ],
)
def test_numpy_moves_blocks_without_decoding_them(q, normal, call):
    other = quantize(normal(3, 4, 64), "q4_0")
    result = call(q, other)
    assert type(result) is QTensor
    assert_array_equal(dequantize(result), call(dequantize(q), dequantize(other)), strict=True)


def test_packed_rows_can_be_appended_to(normal):
    q = quantize(normal(40, 64), "q4_0")
    assert_array_equal(np.vstack([pack(q[:33]), q[33:]]).data, q.data)
    assert (np.shape(q), np.ndim(pack(q)), np.size(q, 1), np.shape(q.T)) == ((40, 64), 2, 64, (64, 40))


@pytest.mark.parametrize(
    "call, error, advice",
    [
        (lambda q: np.save(io.BytesIO(), q), TypeError, "pyquant.save"),
        (lambda q: np.savez(io.BytesIO(), w=pack(q)), TypeError, "pyquant.save"),
        (lambda q: np.dot(np.ones(64), q.T), TypeError, "multiply with @"),
        (lambda q: np.mean(q), TypeError, "pyquant.dequantize"),
        (lambda q: np.vstack([q, np.ones(64)]), TypeError, "pyquant.quantize them"),
        (lambda q: np.vstack([q, q], dtype=np.float32), TypeError, "no dtype"),
        (lambda q: np.vstack([q, quantize(np.ones(64), "q8_0")]), ValueError, "q4_0 and q8_0"),
        (lambda q: np.vstack([q, quantize(np.ones(32), "q4_0")]), ValueError, r"\(4, 64\), \(32,\)"),
        (lambda q: np.stack([q, q], -1), ValueError, "whole rows"),
        (lambda q: np.take(q, [1]), ValueError, "whole rows"),
        (lambda q: np.append(q, q), ValueError, "axis"),
        (lambda q: q[0] @ q[1], TypeError, "pyquant.vec_dot"),
        (lambda q: np.linalg.norm(q), TypeError, "np.linalg.norm would"),
        (lambda q: pack(q)[[0, 2]], TypeError, "unpack"),
        (lambda q: q @ q.T, TypeError, "both sides"),
    ],
)
def test_what_numpy_cannot_do_without_decoding_is_refused(q, call, error, advice):
    with pytest.raises(error, match=advice):
        call(q[0])
