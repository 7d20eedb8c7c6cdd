"""Whole models and folders: their metadata, every file in them, and the limits of the machine."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import pyquant
from pyquant.cli import main
from pyquant.testing import compare

X = np.random.default_rng(0).standard_normal((64, 256), np.float32)
METADATA = {
    "general.architecture": "llama",
    "general.name": "tiny",
    "llama.embedding_length": 256,
    "llama.attention.head_count": 4,
    "llama.rope.freq_base": 100000.0,
    "tokenizer.ggml.tokens": ["a", "b", "c"],
    "tokenizer.ggml.scores": [0.0, -1.0, -2.0],
    "tokenizer.ggml.add_bos_token": True,
}


@pytest.fixture
def changed(tmp_path):
    """The report on two GGUFs whose metadata differs in these keys. None removes one."""

    def run(changes, tensor=X, **options):
        metadata = {key: value for key, value in (METADATA | changes).items() if value is not None}
        pyquant.save(tmp_path / "a.gguf", {"w": X}, METADATA)
        pyquant.save(tmp_path / "b.gguf", {"w": tensor}, metadata)
        return compare(tmp_path / "a.gguf", pyquant.load(tmp_path / "b.gguf"), **options)

    return run


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("llama.rope.freq_base", 10000.0, "100000.0 in expected and 10000.0 in actual"),
        ("llama.rope.freq_base", None, "100000.0 in expected and 10000.0 in actual"),
        ("llama.rope.scaling.type", "linear", "absent in expected and 'linear' in actual"),
        ("llama.attention.head_count_kv", 2, "4 in expected and 2 in actual"),
        ("general.architecture", "qwen2", "'llama' in expected and 'qwen2' in actual"),
        ("tokenizer.ggml.tokens", ["a", "c", "b"], "'b' at [1] in expected and 'c' at [1] in actual"),
        ("tokenizer.ggml.scores", [0.0, -1.0], "3 items in expected and 2 items in actual"),
        ("tokenizer.ggml.add_bos_token", False, "True in expected and False in actual"),
        ("xielu.eps", 0.5, "absent in expected and 0.5 in actual"),
    ],
)
def test_metadata_that_changes_the_model_fails(changed, key, value, text):
    report = changed({key: value})
    assert not report.ok and f"{key} is {text}" in str(report)
    assert key in [entry["key"] for entry in json.loads(report.to_json())["metadata"] if entry["fails"]]
    assert changed({key: value}, ignore=key).ok


def test_metadata_that_describes_is_listed_and_passes(changed):
    report = changed({"general.name": "other", "general.file_type": 2, "my.note": "hello"})
    assert report.ok and "differs: general.name, general.file_type, my.note" in str(report)
    same = {
        "llama.attention.head_count_kv": 4,
        "llama.attention.key_length": 64,
        "llama.embedding_length": np.int64(256),
    }
    assert changed(same).metadata == []


def test_a_calibrated_file_may_have_more_error(changed):
    q = pyquant.quantize(X + 0.15 * np.random.default_rng(1).standard_normal(X.shape), "q4_0")
    assert changed({}, q).pairs["w"].marks == ["too much error"]
    assert "Passed as GPTQ or calibration: 1" in str(changed({"pyquant.method": "calibrated"}, q))


@pytest.fixture
def folders(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


def test_the_configs_of_two_checkpoints(folders):
    for folder, version in zip(folders, "45", strict=True):
        save_file({"w": X}, folder / "model.safetensors")
        config = {"model_type": "new", "rope_theta": 1e5, "transformers_version": version}
        (folder / "config.json").write_text(json.dumps(config))
    assert compare(*folders).ok
    (folders[1] / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4}))
    assert [d.key for d in compare(*folders).metadata if d.fails] == ["config.rope_theta"]


@pytest.mark.parametrize("beside", ["inputs.npz", "model.safetensors"])
def test_every_file_is_compared_or_named(folders, beside):
    for folder, sign in zip(folders, (1, -1), strict=True):
        np.savez(folder / beside, ids=X) if beside.endswith("npz") else save_file({"ids": X}, folder / beside)
        (folder / "step1").mkdir()
        np.save(folder / "out.npy", sign * X)
        np.save(folder / "step1" / "out.npy", sign * X)
        np.savez(folder / "step1" / "cache.npz", keys=X)
        (folder / "state.pt").write_bytes(b"\x80\2")
    np.save(folders[0] / "step1" / "extra.npy", X)
    report = compare(*folders)
    verdicts = {name: pair.ok for name, pair in report.pairs.items()}
    assert verdicts == {"ids": True, "out": False, "step1/out": False, "step1/cache.npz/keys": True}
    assert report.missing == ["step1/extra"] and str(folders[1] / "state.pt") in str(report)


@pytest.mark.parametrize("place", [".", "below"])
def test_more_dumps_than_file_descriptors(folders, fresh_python, place):
    pytest.importorskip("resource")
    for folder in folders:
        (folder / place).mkdir(exist_ok=True)
        np.save(folder / "input.npy", X[0])
        for index in range(150):
            np.save(folder / place / f"layer{index}.npy", X[0])
    assert "OK: 151 compared" in fresh_python("""
        import resource, pyquant
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(pyquant.compare("a", "b"))
    """)


def test_running_out_of_memory_is_no_verdict(tmp_path, monkeypatch):
    def exhausted(*args):
        raise MemoryError

    np.savez(tmp_path / "a.npz", x=X, y=X)
    monkeypatch.setattr("pyquant.testing.opening._lazy_tensor", exhausted)
    assert main(["compare", str(tmp_path / "a.npz"), str(tmp_path / "a.npz")]) == 2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_files_that_are_read_in_parts_give_the_same_report(tmp_path, dtype):
    x = np.resize(X.ravel()[:-1], (3, 1400, 1024)).astype(dtype)
    data = pyquant.quantize(x, "q4_k").data.copy()
    data[2, 1399, :144] = 0
    sides = {"w": x, "v": x[0, :8]}, {"w": pyquant.QTensor(data, "q4_k", x.shape), "v": -x[0, :8]}
    for name, side in zip("ab", sides, strict=True):
        pyquant.save(tmp_path / f"{name}.gguf", side)
    report = compare(tmp_path / "a.gguf", tmp_path / "b.gguf", logits="v")
    assert report.to_json() == compare(*sides, logits="v").to_json()
    assert report.pairs["w"].failing_rows.first == [(2, 1399)]


def test_fp8_is_compared_with_its_scales(folders, capsys):
    scale = np.array([0.001], np.float32)
    save_file({"w.weight": X / 50}, folders[0] / "model.safetensors")
    for factor in (2, 1):
        tensors = {
            "w.weight": (X / 50 / scale).astype(ml_dtypes.float8_e4m3fn),
            "w.weight_scale": factor * scale,
        }
        save_file(tensors, folders[1] / "model.safetensors")
        assert compare(*folders).ok == (factor == 1)
    assert compare(folders[1], folders[1]).summary.identical == 2
    assert main(["stats", str(folders[1]), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["total"][0]["rmse"] == pytest.approx(0.086 / 50, rel=0.05)
