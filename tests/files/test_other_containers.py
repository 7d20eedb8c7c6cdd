"""safetensors, .npy and .npz."""

import json
import os
import pickle
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import pyquant


@pytest.mark.parametrize("mmap", [False, True])
def test_safetensors_dtypes_and_shapes(tmp_path, weights, mmap):
    dtypes = (np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.int64, np.uint8, bool)
    tensors = {np.dtype(dtype).name: np.abs(weights).astype(dtype) for dtype in dtypes}
    tensors |= {"scalar": np.array(2, np.float32), "empty": np.zeros((0,), np.float32)}
    save_file(tensors, tmp_path / "m.safetensors", {"format": "pt"})
    model = pyquant.load(tmp_path / "m.safetensors", mmap=mmap)
    assert model.metadata == {"format": "pt"} and model.keys() == tensors.keys()
    for name, array in tensors.items():
        assert model[name].dtype == array.dtype and np.array_equal(model[name], array)


@pytest.mark.parametrize("mmap", [False, True])
def test_safetensors_with_an_odd_header_length(tmp_path, weights, mmap):
    entry = {"w": {"dtype": "F32", "shape": weights.shape, "data_offsets": [0, weights.nbytes]}}
    text = json.dumps(entry).encode().ljust(101)
    (path := tmp_path / "odd").write_bytes(struct.pack("<Q", 101) + text + weights.tobytes())
    read = pyquant.load(path, mmap=mmap)["w"]
    np.testing.assert_array_equal(read, weights)
    np.testing.assert_array_equal(pyquant.quantize(read, "q4_0").data, pyquant.quantize(weights, "q4_0").data)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        pyquant.load(path)


def test_safetensors_shards(tmp_path, weights):
    tensors = {"a": weights, "b": -weights}
    homes = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for name, home in homes.items():
        save_file({name: tensors[name]}, tmp_path / home)
    np.testing.assert_equal(dict(pyquant.load(tmp_path)), tensors)

    save_file(tensors, tmp_path / "consolidated.safetensors")
    with pytest.raises(ValueError, match="several models"):
        pyquant.load(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}), "utf-8-sig")
    for path in (index, tmp_path):
        np.testing.assert_equal(dict(pyquant.load(path)), tensors)

    for wrong, cause in (({"c": homes["a"]}, "lists tensor 'c'"), ({"a": "../x"}, "outside"), ([], "index")):
        index.write_text(json.dumps({"weight_map": wrong}))
        with pytest.raises(ValueError, match=cause):
            pyquant.load(index)
    index.write_text(json.dumps({"weight_map": homes}))
    (tmp_path / homes["b"]).unlink()
    with pytest.raises(FileNotFoundError, match=homes["b"]):
        pyquant.load(tmp_path)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_numpy_files(tmp_path, weights, target, write):
    arrays = {"plain": weights, "fortran": np.asfortranarray(weights), "swapped": weights.astype(">f4")}
    write(tmp_path / "all.npz", **arrays)
    (folder := tmp_path / "each").mkdir()
    for name, array in arrays.items():
        np.save(folder / name, array)
    np.testing.assert_equal(dict(pyquant.load(folder / "plain.npy")), {"plain": weights})
    for source in (tmp_path / "all.npz", folder):
        np.testing.assert_equal(dict(pyquant.load(source)), arrays)
        pyquant.quantize_file(source, target, "q4_0")
        for name in arrays:
            np.testing.assert_array_equal(
                pyquant.load(target)[name].data, pyquant.quantize(weights, "q4_0").data
            )


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    (tmp_path / "old.pt").write_bytes(pickle.dumps({"w": 1}))
    (folder := tmp_path / "checkpoint").mkdir()
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    for path in tmp_path.rglob("*"):
        with pytest.raises(ValueError, match="could run code"):
            pyquant.load(path)


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', b'fortran_order': False, 'shape': (1,)}",
        "{'descr': (), 'fortran_order': False, 'shape': (1,)}",
        "{'descr': [1], 'fortran_order': False, 'shape': (1,)}",
        "{[]: 1}",
    ],
)
def test_an_npy_header_that_holds_the_wrong_things_is_refused(header, tmp_path):
    path = tmp_path / "odd.npy"
    path.write_bytes(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + bytes(4))
    with pytest.raises(ValueError, match=r"cannot read .*odd\.npy"):
        pyquant.load(path)


@pytest.mark.parametrize(
    "names",
    [
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
        ["model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors"],
        ["model-00001-of-000002.safetensors", "model-00002-of-000002.safetensors"],
        ["model-1-of-2.fp16.safetensors", "model-2-of-2.fp16.safetensors"],
        ["layers.safetensors", "head.safetensors"],
    ],
)
def test_any_shard_opens_the_whole_model(tmp_path, weights, names):
    homes = dict(zip("ab", names, strict=True))
    for name, home in homes.items():
        save_file({name: weights}, tmp_path / home)
    if "-of-" not in names[0]:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for home in names:
        assert sorted(pyquant.load(tmp_path / home)) == ["a", "b"]


def test_a_shard_alone_is_refused(tmp_path, weights):
    save_file({"a": weights}, shard := tmp_path / "model-00001-of-00003.safetensors")
    with pytest.raises(FileNotFoundError, match="00002-of-00003"):
        pyquant.load(shard)


def test_a_folder_opens_what_transformers_would_and_names_the_rest(tmp_path, weights, target, cli):
    for stem in ("consolidated", "model"):
        save_file({stem: weights}, tmp_path / f"{stem}-1.safetensors")
        index = {"weight_map": {stem: f"{stem}-1.safetensors"}}
        (tmp_path / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "dumps").mkdir()
    np.save(tmp_path / "dumps" / "x.npy", weights)
    model = pyquant.load(tmp_path)
    assert list(model) == ["model"]
    assert model.unread == [tmp_path / "consolidated-1.safetensors", tmp_path / "dumps" / "x.npy"]
    for words in (("inspect", tmp_path), ("quantize", tmp_path, target, "q4_0")):
        assert "2 files (consolidated-1.safetensors, " in cli(*words).out
    (tmp_path / "config.json").write_text('{"transformers_weights": "consolidated.safetensors.index.json"}')
    assert list(pyquant.load(tmp_path)) == ["consolidated"]


def test_every_numpy_file_of_a_folder_is_loaded(tmp_path, weights):
    np.savez(tmp_path / "inputs.npz", x=weights)
    np.save(tmp_path / "y.npy", weights)
    assert list(pyquant.load(tmp_path)) == ["x", "y"]
    np.savez(tmp_path / "outputs.npz", x=-weights)
    np.testing.assert_equal(
        dict(pyquant.load(tmp_path)), {"inputs.x": weights, "outputs.x": -weights, "y": weights}
    )


@pytest.mark.skipif(os.name != "posix", reason="needs ulimit -n")
def test_more_dumps_than_file_descriptors(tmp_path, fresh_python):
    for index in range(300):
        np.save(tmp_path / f"{index}.npy", np.int32(index))
    assert fresh_python("""
        import os, resource, pyquant
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        models = pyquant.load("."), pyquant.load(".", mmap=True), *map(pyquant.load, os.listdir())
        os.chdir("/")
        print(sum(int(model[name]) for model in models for name in model))
    """) == str(3 * sum(range(300)))


def write_by_hand(path, entries, data):
    header = {
        name: dict(zip(("dtype", "shape", "data_offsets"), entries[name], strict=True)) for name in entries
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def test_safetensors_types_that_numpy_lacks(tmp_path):
    entries = {"exponent": ("F8_E8M0", [1], [0, 1]), "amd": ("F8_E4M3FNUZ", [1], [1, 2])}
    entries |= {
        "wide": ("F8_E5M2FNUZ", [1], [2, 3]),
        "four": ("F4", [1, 2], [3, 4]),
        "new": ("F3", [8], [4, 7]),
    }
    model = pyquant.load(write_by_hand(tmp_path / "m.safetensors", entries, b"\x81\x40\x40\x21abc"))
    assert [float(model[name][0]) for name in ("exponent", "amd", "wide")] == [4, 1, 1]
    assert (model["four"].format, model["four"].shape, model["four"].data.tolist()) == ("f4", (1, 2), [0x21])
    assert model["new"].data.tobytes() == b"abc"
    with pytest.raises(TypeError, match="'four' is f4, which GGUF has no type for"):
        pyquant.save(tmp_path / "out.gguf", {"four": model["four"]})


@pytest.mark.parametrize(
    "second, cause",
    [
        (("U8", [2], [1, 3]), "overlap"),
        (("U8", [1], [3, 4]), "gap"),
        (("U8", [1], [2, 3]), "belong to no tensor"),
        (("F32", [2], [2, 4]), "do not agree"),
        (("U8", [2.0], [2, 4]), "do not agree"),
        (("U8", [4], [2, 6]), "cut short"),
    ],
)
def test_a_safetensors_header_that_contradicts_itself(tmp_path, second, cause):
    with pytest.raises(ValueError, match=cause):
        pyquant.load(write_by_hand(tmp_path / "m", {"a": ("U8", [2], [0, 2]), "b": second}, bytes(4)))
