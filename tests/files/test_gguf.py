"""Reading and writing GGUF, against the gguf package."""

import json
import os
import pickle
import struct
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

import pyquant
from pyquant.files import OpaqueTensor
from pyquant.files.tensor_types import TYPES

RESEARCH = ["q4_2", "q4_3", "q3_0"]


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text


def description(name, lengths, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(lengths)}QIQ", len(lengths), *lengths, kind, offset)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [16, 32, 64])
@pytest.mark.parametrize("mmap", [False, True])
def test_reads_exact_tensors(write_with_gguf, weights, version, alignment, mmap):
    blocks = gguf.quants.quantize(weights[:3, :32], Type.Q4_0)
    tensors = {"odd": weights[0, :3], "q": (blocks, Type.Q4_0), "half": weights.astype(np.float16)}
    path = write_with_gguf(tensors, lambda writer: writer.add_custom_alignment(alignment))
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    model = pyquant.load(path, mmap=mmap)
    assert list(model) == list(tensors) and "q" in model and "r" not in model
    assert (model["q"].format, model["q"].shape) == ("q4_0", (3, 32))
    np.testing.assert_array_equal(model["q"].data, blocks, strict=True)
    for name in ("odd", "half"):
        np.testing.assert_array_equal(model[name], tensors[name], strict=True)
        assert model[name].flags.writeable != mmap


def test_every_type_of_metadata_passes_through_unchanged(write_with_gguf, weights, target):
    def prepare(writer):
        writer.add_custom_alignment(64)
        for kind in set(Value) - {Value.ARRAY}:
            value = {Value.STRING: "naïve\0", Value.BOOL: True, Value.FLOAT64: 0.1}.get(kind, 7)
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}s", [value] * 3, Value.ARRAY, kind)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_array("vocabulary", [b"\xff\xfe", *(b"token%d" % n for n in range(30000))])

    path = write_with_gguf({"w": weights}, prepare)
    model = pyquant.load(path)
    assert model.metadata["INT16"] == 7 and model.metadata["STRINGs"] == ["naïve\0"] * 3
    assert json.loads(json.dumps(model.metadata)) == model.metadata
    with pytest.warns(UserWarning, match="cannot load metadata with lists of lists"):
        pyquant.save(target, dict(pickle.loads(pickle.dumps(model))), {**model.metadata})
    assert target.read_bytes() == path.read_bytes()


def test_plain_values_get_the_types_that_llama_cpp_expects(target):
    cases = [(1, "UINT32"), (-1, "INT32"), (2**40, "INT64"), (2**63, "UINT64"), (True, "BOOL")]
    cases += [(0.5, "FLOAT32"), (1e300, "FLOAT64"), (1e-60, "FLOAT64"), (np.int8(3), "INT8")]
    cases += [([1, 2], "INT32"), ([1, 0.5], "FLOAT32"), (["a"], "STRING"), (np.ones(2, np.uint8), "UINT8")]
    pyquant.save(target, {}, {f"k{index}": value for index, (value, _) in enumerate(cases)})
    fields = gguf.GGUFReader(target).fields
    for index, (value, kind) in enumerate(cases):
        assert fields[f"k{index}"].types[-1].name == kind
        np.testing.assert_array_equal(fields[f"k{index}"].contents(), value)


@pytest.mark.parametrize("value", [None, {"a": 1}, [1, "a"], b"x", 2**64, 1j])
def test_refuses_metadata_that_gguf_cannot_hold(target, value):
    with pytest.raises((TypeError, ValueError), match="metadata 'key'"):
        pyquant.save(target, {}, {"key": value})
    assert not target.exists()


def test_the_gguf_package_reads_every_format(target, weights):
    known = [name for name in pyquant.formats() if name.upper() in Type.__members__]
    tensors = {
        name: pyquant.quantize(weights.reshape(2, 3, 256), name, importance=np.ones(256)) for name in known
    }
    pyquant.save(target, {**tensors, "q4_0": pyquant.pack(tensors["q4_0"][0])})
    tensors["q4_0"] = tensors["q4_0"][0]
    for read, name in zip(gguf.GGUFReader(target).tensors, known, strict=True):
        assert (read.name, read.tensor_type.name.lower()) == (name, name)
        np.testing.assert_array_equal(read.data, tensors[name].data, strict=True)


def test_type_table_agrees_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind != Type.Q8_1:  # where the package disagrees with ggml itself
            assert TYPES[kind.name.lower()][1:4] == (kind.value, *sizes)


@pytest.mark.parametrize("dtype", [np.float32, ">f4", np.float16, ml_dtypes.bfloat16, np.float64, np.int8])
@pytest.mark.parametrize("shape", [(), (0,), (1, 32), (3, 0, 2), (2, 3, 32)])
def test_keeps_dtypes_and_shapes(target, dtype, shape):
    array = np.arange(np.prod(shape)).astype(dtype).reshape(shape[::-1]).T
    pyquant.save(target, {"before": np.ones(1), "x": array})
    for mmap in (False, True):
        read = pyquant.load(target, mmap=mmap)["x"]
        assert (read.dtype.name, read.shape) == (array.dtype.name, shape) and (read == array).all()


@pytest.mark.parametrize("format", RESEARCH)
def test_refuses_research_formats(target, weights, model, format):
    with pytest.raises(ValueError, match=f"'w' is {format}, a research format that GGUF has no type for"):
        pyquant.save(target, {"w": pyquant.quantize(weights, format)})
    with pytest.raises(ValueError, match="research format"):
        pyquant.quantize_file(model, target, format)
    assert not target.exists()


def test_refuses_dtypes_that_gguf_lacks(target):
    with pytest.raises(TypeError, match=r"'mask' is bool.*int8"):
        pyquant.save(target, {"mask": np.ones(2, bool)})


@pytest.mark.parametrize("number, name", [(Type.Q8_1, "q8_1"), (137, "type_137")])
def test_types_without_kernels_are_listed_and_copied(tmp_path, target, cli, number, name):
    data = bytes(range(36)) * 128
    start = header(2) + description(b"a.weight", (256, 16), number) + description(b"b", (1,), 0, len(data))
    (path := tmp_path / "in.gguf").write_bytes(start.ljust(128, b"\0") + data + struct.pack("<f", 5))
    assert name in cli("inspect", path).out
    assert "no kernels" in cli("quantize", path, target, "q4_0").out
    pyquant.save(target, dict(pyquant.load(target)))
    tensor = pyquant.load(target)["a.weight"]
    assert isinstance(tensor, OpaqueTensor) and pyquant.load(target)["b"] == 5
    assert (tensor.format, tensor.shape, tensor.data.tobytes()) == (name, (16, 256), data)
    with pytest.raises(TypeError, match="no kernels"):
        np.asarray(tensor)


def test_long_names_are_kept_with_a_warning(target, weights, cli):
    name = "é" * 32
    with pytest.warns(UserWarning, match="cannot load tensors with names of 64 bytes or more"):
        pyquant.save(target, {name: weights})
    assert list(pyquant.load(target)) == [name]
    assert "64 bytes" in cli("inspect", target).out
    assert "64 bytes" in cli("quantize", target, target.with_name("q.gguf"), "q4_0").err


def test_shards(write_with_gguf, weights, tmp_path, target):
    tensors = {f"w{index}": weights + index for index in range(5)}
    write_with_gguf(tensors, split_max_tensors=2)
    shards = sorted(tmp_path.glob("*-of-00003.gguf"))
    for path in (*shards, tmp_path):
        model = pyquant.load(path)
        np.testing.assert_equal(dict(model), tensors)
        assert model.metadata == {"general.architecture": "test"}
    with pytest.raises(ValueError, match="is the input"):
        pyquant.quantize_file(shards[0], shards[2], "q4_0")
    shards[1].rename(target)
    with pytest.raises(FileNotFoundError, match="theirs-00002-of-00003"):
        pyquant.load(shards[0])
    with pytest.raises(ValueError, match="one of 3 shards"):
        pyquant.load(target)


def test_refuses_big_endian(write_with_gguf, weights):
    with pytest.raises(ValueError, match="big-endian"):
        pyquant.load(write_with_gguf({"w": weights}, endianess=gguf.GGUFEndian.BIG))


def test_a_file_cut_anywhere_is_refused(target):
    pyquant.save(target, {"w": np.ones(8, np.float32)}, {"words": ["a", "bc"], "numbers": [1, 2]})
    for size in reversed(range(1, target.stat().st_size)):
        os.truncate(target, size)
        with pytest.raises(ValueError, match="cut short"):
            pyquant.load(target)


ARRAY = header(keys=1) + string(b"k") + struct.pack("<I", 9)
IMPOSSIBLE = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "not GGUF": b"<!DOCTYPE html>",
    "version 1": header(version=1),
    "4,611,686,018,427,387,904 tensors": header(tensors=2**62),
    "1,000,000 metadata keys is past the limit": header(keys=10**6),
    "a metadata key at byte 32 would end past its": header(keys=1) + struct.pack("<Q", 2**63),
    "past the limit, 128 MiB": header(keys=1) + struct.pack("<Q", 2**27),
    "an array of 1,099,511,627,776": ARRAY + struct.pack("<IQ", 0, 2**40),
    "limit of 8,388,608 values": ARRAY + struct.pack("<IQ", 8, 2**23 + 1),
    "'k' at byte 49 would end past": ARRAY + struct.pack("<IQQ", 8, 2, 2**64 - 1),
    "nests arrays": ARRAY + struct.pack("<IQ", 9, 1) * 5000,
    "unknown value type 13": ARRAY + struct.pack("<IQ", 13, 1),
    "power of two": header(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 0),
    "4,294,967,295 axes": header(1) + string(b"w") + b"\xff" * 4,
    "impossible shape": header(1) + description(b"w", (2**32, 2**32, 0)),
    "blocks do not divide": header(1) + description(b"w", (33,), Type.Q4_0),
    "cut short: tensor 'w'": header(1) + description(b"w", (2**40,)),
    "there twice": header(2) + description(b"w", (1,)) + description(b"w", (1,), 0, 32),
    "overlaps": header(2) + description(b"a", (9,)) + description(b"b", (1,), 0, 32),
}


@pytest.mark.parametrize("cause", IMPOSSIBLE)
def test_impossible_headers_are_refused_before_allocating(target, cause):
    target.write_bytes(IMPOSSIBLE[cause])
    os.truncate(target, 2**27 + 64)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            pyquant.load(target)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(os.name == "nt", reason="the file would not be sparse")
def test_a_tensor_past_4_gib(target, weights):
    rows, last = 2**24, pyquant.quantize(weights[0], "q8_0").data.tobytes()
    big = description(b"big", (256, rows), Type.Q8_0)
    with target.open("wb") as file:
        file.write(header(2) + big + description(b"after", (256,), 0, rows * 272))
        file.seek(128 + (rows - 1) * 272)
        file.write(last + weights[1].tobytes())
    model = pyquant.load(target)
    assert model["big"][-1].data.tobytes() == last
    np.testing.assert_array_equal(pyquant.load(target, mmap=False)["after"], weights[1])
