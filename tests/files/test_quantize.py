"""quantize_file and the quantize command."""

import json
import pickle
import tracemalloc
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import pyquant
from pyquant.files import plan
from pyquant.quantizing import TARGETS, converting, quantized

from . import generated

# What llama-quantize wrote; `python -m bench.models.same_bytes BIN --record` makes it again.
PEER = json.loads(Path(__file__).with_name("llama_quantize.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


@pytest.mark.parametrize("case", generated.CASES)
def test_writes_what_llama_quantize_wrote(cli, folder, target, case):
    cli("quantize", *generated.for_pyquant(generated.arguments(case, folder, target)))
    assert generated.digest(pyquant.load(generated.written(target))) == PEER[case]


@pytest.mark.parametrize("case", generated.PLANS)
def test_chooses_the_types_that_llama_quantize_chose(cli, folder, target, case):
    tensors = json.loads(cli("quantize", "--json", *generated.arguments(case, folder, target)).out)["tensors"]
    assert generated.digest_of_types({name: tensors[name]["type"] for name in tensors}) == PEER[case]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_pieces_add_up_to_the_whole(tmp_path, target, monkeypatch, threads, weighted):
    monkeypatch.setattr(converting, "PIECE_WEIGHTS", 1024)
    rng = np.random.default_rng(1)
    experts = rng.standard_normal((3, 37, 96), np.float32).astype(ml_dtypes.bfloat16)
    importance = rng.random((3, 96), np.float32) if weighted else None
    pyquant.save(source := tmp_path / "in.gguf", {"w": experts})
    seen, options = [], {"imatrix": {"w": importance}} if weighted else {}
    pyquant.quantize_file(
        source, target, "q4_0", threads=threads, progress=lambda *at: seen.append(at), **options
    )
    expected = pyquant.quantize(experts, "q4_0", importance=importance)
    np.testing.assert_array_equal(pyquant.load(target)["w"].data, expected.data)
    assert seen == sorted(seen) and seen[-1] == (expected.nbytes, expected.nbytes)


def test_memory_does_not_follow_the_tensor(tmp_path, target):
    np.lib.format.open_memmap(tmp_path / "w.npy", "w+", np.float32, (2, 2**23))
    tracemalloc.start()
    try:
        pyquant.quantize_file(tmp_path / "w.npy", target, "q8_0", threads=2)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_the_report_and_the_record(model, target):
    dry = pyquant.quantize_file(model, target, "Q4_0", method="rmse", dry_run=True)
    assert not target.exists()
    report = pyquant.quantize_file(model, target, gguf.GGMLQuantizationType.Q4_0, method="rmse")
    assert report == dry._replace(target=str(target)) and report.tensors == plan(model, "q4_0", method="rmse")
    tensors = gguf.GGUFReader(target).tensors
    assert report.nbytes == target.stat().st_size
    assert report.bits_per_weight == 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
    assert report.notes == ["the method rmse does not suit q6_k, which keeps its default"]
    source, written = pyquant.load(model), pyquant.load(target)
    assert written.metadata == {
        **source.metadata,
        "general.file_type": 2,
        "general.quantization_version": 2,
        "pyquant.version": pyquant.__version__,
        "pyquant.method": "rmse",
        "pyquant.methods_by_type": ["q4_0=rmse", "q6_k=ggml"],
    }
    name = "blk.0.attn_q.weight"
    np.testing.assert_array_equal(
        written[name].data, pyquant.quantize(source[name], "q4_0", method="rmse").data
    )


def test_the_command_reports_fallbacks(cli, folder, target):
    words = generated.arguments("tied q4_k", folder, target)
    assert "to q5_0, as q4_k's blocks of 256 do not divide rows of 288" in cli("quantize", *words, 2).out
    report = json.loads(cli("quantize", words[0], "--type", "q4_k", "--dry-run", "--json").out)
    assert report["type"] == "q4_k_m" and report["nbytes"] == target.stat().st_size
    assert report["tensors"]["blk.0.ffn_down.weight"]["type"] == "f16"
    assert "blk.0.ffn_down.weight" in report["fallbacks"]
    assert "which is the embedding too" in cli("quantize", "--dry-run", words[0], "q4_k").out


@pytest.mark.parametrize(
    "words, cause",
    [
        ("OUT", "give a --type"),
        ("out.safetensors q4_0", "writes only GGUF"),
        ("OUT q8_k", "cannot write the type 'q8_k'"),
        ("OUT q4_0 --type q8_0", "one word too many"),
        ("OUT q4_0 --method best", "unknown method"),
        ("OUT q4_0 --embedding-type q4_k_m", "not a type for one tensor"),
        ("OUT q4_0 --tensor-type (=q8_0", "not a regular expression"),
        ("OUT q4_0 --tensor-type [[:digits:]]=q8_0", "no class is called"),
        ("OUT q4_0 --prune-layers 2", "no layer 2"),
        ("OUT q4_0 --prune-layers 0,1", "every layer"),
        ("OUT q4_0 --include-weights a", "entries of an --imatrix"),
        ("OUT q4_0 --include-weights a --exclude-weights b", "not both"),
        ("OUT q4_0 --max-buffer-size 0", "1 MiB or more"),
        ("OUT q4_0 --calibrate importance.gguf", "matrix with --imatrix"),
        ("OUT q4_0 --imatrix absent.gguf", "quantize: absent.gguf: No such file"),
        ("OUT 4", "cannot write the type '4'"),
        ("OUT q4_0 --threads -1", "threads must be"),
    ],
)
def test_bad_arguments(cli, model, target, words, cause):
    words = [target if word == "OUT" else word for word in words.split()]
    assert cause in cli("quantize", model, *words, status=2).err
    assert not target.exists()


def test_what_is_no_model_is_named_for_what_it_is(cli, model, target):
    config = model.with_name("config.json")
    config.write_text("{}")
    for source, advice in [
        ("https://huggingface.co/owner/name", "hub name"),
        (config, "name its folder"),
        (model.with_suffix(".imatrix"), "give it as --imatrix"),
    ]:
        assert advice in cli("quantize", source, target, "q4_0", status=2).err
    assert "pyquant calibrate" in cli("quantize", model, target, "q4_0", "--imatrix", model, status=2).err


def test_a_pattern_that_matches_nothing_is_reported(model, target):
    with pytest.warns(UserWarning, match="no tensor's name matches attn_x"):
        pyquant.quantize_file(model, target, "q4_0", tensor_types={"attn_x": "q8_0"})


def test_a_matrix_left_out_for_its_name_is_reported(write_with_gguf, weights, target):
    report = pyquant.quantize_file(write_with_gguf({"table": weights}), target, "q4_0")
    assert report.tensors["table"].type == "f32" and "1 tensor (table)" in report.notes[0]


def test_requantizing_needs_permission(model, target, cli):
    again, name = target.with_name("again.gguf"), "blk.1.attn_q.weight"
    pyquant.quantize_file(model, target, "q8_0")
    assert "--allow-requantize" in cli("quantize", target, again, "q4_0", status=2).err
    cli("quantize", target, again, "q4_0", "--allow-requantize")
    expected = pyquant.quantize(np.asarray(pyquant.load(target)[name]), "q4_0")
    np.testing.assert_array_equal(pyquant.load(again)[name].data, expected.data)


@pytest.mark.parametrize("value, kind", [(np.nan, "q4_0"), (-np.inf, "bf16"), (6e5, "q4_0"), (7e4, "f16")])
def test_a_weight_that_cannot_be_converted_is_named(tmp_path, target, weights, monkeypatch, value, kind):
    monkeypatch.setattr(converting, "PIECE_WEIGHTS", 256)
    weights[4, 77] = value
    pyquant.save(source := tmp_path / "in.gguf", {"w": weights})
    with pytest.raises(ValueError, match=rf"'w' holds {value:g} at \[4, 77\]"):
        pyquant.quantize_file(source, target, kind, threads=2)
    assert list(tmp_path.iterdir()) == [source]


def test_from_safetensors(tmp_path, target, weights, cli):
    expected = {"model.embed_tokens.weight": "q4_k", "lm_head.weight": "q6_k", "model.wpe.weight": "f32"}
    parts = {
        "self_attn.v_proj": "q6_k",
        "self_attn.q_proj": "q4_k",
        "mlp.down_proj": "q6_k",
        "mlp.gate": "f32",
    }
    expected |= {f"model.layers.0.{part}.weight": kind for part, kind in parts.items()}
    tensors = {**dict.fromkeys(expected, weights), "mask": np.tri(32, dtype=bool)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert "tensors keep their names" in cli("quantize", tmp_path, target, "--type", "q4_k_m").out
    written = {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(target).tensors}
    assert written == {**expected, "mask": "i8"}
    np.testing.assert_array_equal(pyquant.load(target)["mask"], tensors["mask"])


def test_encoded_tensors_are_written_as_given(model, target, weights):
    name, given = "blk.0.attn_q.weight", pyquant.quantize(weights[:2], "q4_0")
    report = pyquant.quantize_file(model, target, "q4_0", encoded={name: given})
    written = pyquant.load(target)
    np.testing.assert_array_equal(written[name].data, given.data)
    assert written.metadata["pyquant.method"] == report.tensors[name].method == "calibrated"
    for encoded in ({name: given[:1]}, {"output.weight": given}, {"absent": given}):
        with pytest.raises(ValueError, match="encoded"):
            pyquant.quantize_file(model, target, "q4_0", encoded=encoded)


def test_edits_to_the_metadata_are_kept(model, target):
    loaded = pyquant.load(model)
    loaded.metadata["general.name"] = "renamed"
    del loaded.metadata["llama.vocab_size"]
    for source in (loaded, pickle.loads(pickle.dumps(loaded))):
        pyquant.quantize_file(source, target, "q4_0")
        written = pyquant.load(target).metadata
        assert written["general.name"] == "renamed" and "llama.vocab_size" not in written


@pytest.mark.parametrize("metadata, kind", [({}, "bf16"), ({"general.architecture": "llama"}, "f16")])
def test_bf16_that_fits_no_block_is_rounded_only_where_llama_quantize_would(
    tmp_path, weights, metadata, kind
):
    pyquant.save(
        source := tmp_path / "in.gguf", {"a.weight": weights[:, :40].astype(ml_dtypes.bfloat16)}, metadata
    )
    choice = plan(source, "q4_k_m")["a.weight"]
    assert (choice.type, choice.fallback_from) == (kind, "q4_k")


def test_bf16_is_quantized_without_ml_dtypes(tmp_path, weights, fresh_python):
    tensors = dict.fromkeys(
        ("a.weight", "b.weight", "c.weight", "a.bias"), weights.astype(ml_dtypes.bfloat16)
    )
    save_file(tensors, tmp_path / "in.safetensors")
    fresh_python("""
        import sys, pyquant.cli
        words = "quantize in.safetensors out.gguf q4_0 --tensor-type ^b=f16 --tensor-type ^c=bf16".split()
        assert pyquant.cli.main(words) == 0 and "ml_dtypes" not in sys.modules
    """)
    np.testing.assert_array_equal(
        pyquant.load(tmp_path / "out.gguf")["b.weight"], tensors["b.weight"].astype("f2")
    )


@pytest.mark.parametrize("kind", ["q4_0", "f16"])
def test_a_bad_bf16_weight_is_named(tmp_path, target, weights, kind):
    weights[2, 5] = np.nan
    pyquant.save(source := tmp_path / "in.gguf", {"w": weights.astype(ml_dtypes.bfloat16)})
    with pytest.raises(ValueError, match=r"'w' holds nan at \[2, 5\]"):
        pyquant.quantize_file(source, target, kind)


@pytest.mark.parametrize(
    "kind, name", [("q4_k_m", "Q4_K_M"), ("15", "Q4_K"), ("7", "Q8_0"), ("copy", "COPY")]
)
def test_with_no_target_it_writes_where_llama_quantize_does(model, cli, kind, name):
    cli("quantize", model, kind, "2")
    assert len(pyquant.load(model.with_name(f"ggml-model-{name}.gguf"))) == len(pyquant.load(model))


def test_a_type_that_needs_importance_says_how_to_get_it(model, target, cli):
    assert "`pyquant calibrate" in cli("quantize", model, target, "q2_k_s", status=2).err
    assert "needs importance" in cli("quantize", model, "q2_k_s", "--dry-run").out
    words = "--imatrix", model.with_suffix(".imatrix"), "--exclude-weights", "blk.1.attn_k"
    assert "1 tensor (blk.1.attn_k.weight)" in cli("quantize", model, target, "q2_k_s", *words, status=2).err


def test_pruning_shortens_what_is_listed_by_layer(model, target):
    loaded = pyquant.load(model)
    loaded.metadata["llama.attention.head_count_kv"] = [4, 2]
    report = pyquant.quantize_file(loaded, target, "f16", prune_layers=[0])
    written = pyquant.load(target)
    assert written.metadata["llama.attention.head_count_kv"] == [2] and "pruned: 8 tensors" in report.notes[0]
    np.testing.assert_array_equal(written["blk.0.attn_q.weight"], loaded["blk.1.attn_q.weight"])


def test_assigned_types_replace_the_mix_and_yield_to_options(model):
    assigned = {f"blk.0.attn_{part}.weight": "q5_k" for part in "qkv"} | {"output.weight": "q4_0"}
    report = pyquant.quantize_file(
        model, None, None, assigned=assigned, tensor_types={"attn_k": "f16"}, dry_run=True
    )
    assert report.type == "q5_k_m"
    assert [report.tensors[name].type for name in assigned] == ["q5_k", "f16", "q5_k", "q4_0"]


def test_quantized_is_the_file_without_the_file(model, target):
    report = pyquant.quantize_file(model, target, "q3_k_m")
    lazy, planned = quantized(model, "q3_k_m")
    pyquant.save(again := target.with_name("again.gguf"), dict(lazy), lazy.metadata)
    assert again.read_bytes() == target.read_bytes() and planned == report._replace(target=None)


@pytest.mark.parametrize("kind", [kind for kind in TARGETS if kind in pyquant.formats()])
def test_every_type_is_inspected_and_requantized(tmp_path, target, weights, cli, kind):
    q = pyquant.quantize(weights, kind, importance=np.ones(256))
    pyquant.save(source := tmp_path / "in.gguf", {"a.weight": q})
    report = json.loads(cli("inspect", source, "--json").out)
    assert report["types"] == {kind: 1} and report["tensors"]["a.weight"]["bad_blocks"] == 0
    cli("quantize", source, target, "f32", "--allow-requantize")
    np.testing.assert_array_equal(pyquant.load(target)["a.weight"], pyquant.dequantize(q), strict=True)


def test_a_grid_needs_no_importance_with_our_method_or_where_none_is_measured(model, target):
    report = pyquant.quantize_file(model, target, "q8_0", embedding_type="iq2_xs")
    assert report.tensors["token_embd.weight"].method == "rmse"
    assert pyquant.quantize_file(model, target, "iq2_xs", method="rmse").method == "rmse"
