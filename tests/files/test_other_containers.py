"""safetensors, .npy and .npz."""

import json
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
