"""Checkpoint to GGUF. The digests are of llama.cpp's files, recorded by bench/models/families.py."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import pyquant
from pyquant import models
from pyquant.cli import main
from pyquant.models.families import MULTIMODAL

from . import tiny

DIGESTS = json.loads(Path(__file__).with_name("converter.json").read_text())
EMBEDDING = tiny.weights("model.embed_tokens.weight", (tiny.VOCABULARY, 256))


@pytest.mark.parametrize("kind", ["f32", "q4_k_m"])
@pytest.mark.parametrize("case", tiny.CASES)
def test_the_file_is_that_of_the_converter_and_llama_quantize(checkpoints, tmp_path, case, kind):
    pyquant.quantize_file(checkpoints(case), tmp_path / "out.gguf", kind)
    assert tiny.digest(pyquant.load(tmp_path / "out.gguf")) == DIGESTS[case][kind]


@pytest.mark.parametrize("case", ["llama", "mixtral", "qwen35", "gpt-oss", "gpt-oss-mxfp4", "gpt2"])
def test_any_part_of_a_tensor_reads_as_it_does_in_the_whole(checkpoints, rng, case):
    for stored in models.load(checkpoints(case)).stored.values():
        read, size = stored.reader(), stored.layout.nbytes
        start, stop = sorted(rng.choice(size + 1, 2, replace=False).tolist())
        assert np.array_equal(read(start, stop - start), read(0, size)[start:stop])


def test_experts_are_stacked_as_they_pass(tmp_path):
    case = tiny.CASES["qwen3moe"]
    case = case._replace(
        config=case.config | {"num_experts": 256, "num_hidden_layers": 1, "hidden_size": 128}
    )
    model = models.load(tiny.write_checkpoint(tmp_path / "model", case))
    tracemalloc.start()
    pyquant.quantize_file(model, tmp_path / "out.gguf", "q8_0", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.stored["blk.0.ffn_up_exps.weight"].layout.nbytes / 2


def test_converting_imports_neither_torch_nor_transformers(checkpoints, fresh_python):
    loaded = fresh_python(f"""
        import sys, pyquant
        pyquant.quantize_file({str(checkpoints("qwen35"))!r}, "out.gguf", "q4_0")
        print(*sys.modules)
    """).split()
    assert "pyquant.models" in loaded and not {"torch", "transformers", "huggingface_hub"} & set(loaded)


def test_names_are_kept_on_request_and_without_a_config(altered, tmp_path):
    folder, target = altered("llama"), tmp_path / "out.gguf"
    for source, words, name in [
        (folder, [], "token_embd.weight"),
        (folder / "model.safetensors", [], "token_embd.weight"),
        (folder, ["--keep-names"], "model.embed_tokens.weight"),
    ]:
        assert main(["quantize", str(source), str(target), "--type", "bf16", *words]) == 0
        assert np.array_equal(pyquant.load(target)[name].astype(np.float32), EMBEDDING)
    (folder / "config.json").unlink()
    assert "model.embed_tokens.weight" in models.load(folder)


def test_a_folder_pairs_with_either_kind_of_gguf_made_from_it(checkpoints, tmp_path):
    folder, target = checkpoints("llama"), tmp_path / "out.gguf"
    for keep_names in (False, True):
        pyquant.quantize_file(folder, target, "q8_0", keep_names=keep_names)
        for first, second in (models.load_pair(folder, target), models.load_pair(target, folder)):
            assert first.keys() == second.keys() and ("output.weight" in first) != keep_names


@pytest.mark.parametrize("wrapper", [name for name, text in MULTIMODAL.items() if "_" not in text])
@pytest.mark.parametrize("root", ["model.language_model.", "model.text_model.", "language_model.model."])
def test_the_language_model_is_taken_from_a_multimodal_one(checkpoints, tmp_path, wrapper, root):
    name = MULTIMODAL[wrapper]
    config = {"model_type": wrapper, "text_config": tiny.CASES[name].config}
    extras = (("model.vision_tower.embed_tokens.weight", (2, 2)),)
    case = tiny.CASES[name]._replace(config=config, renames=((r"^model\.", root),), extras=extras)
    model = models.load(tiny.write_checkpoint(tmp_path / "model", case))
    assert model.notes == ["only the language model was taken; left out: 1 part (vision_tower)"]
    assert tiny.digest(model) == tiny.digest(models.load(checkpoints(name)))


def test_a_config_reads_the_same_however_it_was_saved(altered):
    folder = altered("llama3")
    wanted, path = tiny.digest(models.load(folder)), folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)), "utf-16")
    assert tiny.digest(models.load(folder)) == wanted


def test_an_output_layer_that_is_stored_is_used(altered):
    assert "output.weight" in models.load(altered("qwen3", {"lm_head.weight": -EMBEDDING}))
    assert "output.weight" not in models.load(altered("gemma2", {"lm_head.weight": EMBEDDING}))


def test_what_llama_cpp_runs_differently_or_not_at_all_is_said(altered):
    assert "4,096 tokens" in models.load(altered("mistral", max_position_embeddings=32768)).notes[0]
    assert "pooler.dense.weight" in models.load(altered("bert")).notes[0]


def test_the_name_cannot_change_the_tokenizer_and_sampling_is_carried(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "my-Phi-3-or-phi3", "gemma4-unified")
    (folder / "generation_config.json").write_text(
        '{"top_k": 20, "temperature": 1, "suppress_tokens": [0, 7]}'
    )
    metadata = models.load(folder).metadata
    assert metadata["general.name"] == "my Phi 3 or phi 3"
    assert (metadata["general.sampling.top_k"], metadata["general.sampling.temp"]) == (20, 1.0)
    assert metadata["tokenizer.ggml.suppress_tokens"] == [0, 7]


ONES = np.ones(256, np.float32)
YARN = {"rope_type": "yarn", "factor": 2.0}


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"model_type": "bloom"}, "'bloom'; convert it with llama.cpp's .* or pass --keep-names"),
        ("llama", {"architectures": ["OwnForCausalLM"]}, "architecture 'OwnForCausalLM'"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_scaling": YARN | {"mscale": 0.7}}, "mscale is 0.7"),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast is 16"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"quantization_config": {"quant_method": "bitnet"}}, "quantized with 'bitnet'"),
        ("llama", {"num_hidden_layers": 1}, r"9 tensors \(model.layers.1.* would go unused"),
        ("llama", {"num_hidden_layers": 10**9}, "past llama.cpp's limit of 512"),
        ("llama", {"vocab_size": 2**31 - 1}, "vocab_size is 2,147,483,647, past the limit"),
        ("llama", {"hidden_size": 2**31 - 1, "head_dim": 64}, r"embed_tokens.weight' has shape \(320, 256\)"),
        ("llama", {"num_attention_heads": 2**30, "head_dim": 4096}, "q_proj.weight' has shape"),
        ("llama", {"tensors": {"lm_head.weight": None}}, "no tensor 'lm_head.weight'"),
        ("llama", {"tensors": {"model.layers.0.self_attn.q_norm.weight": ONES}}, "q_norm.* would go unused"),
        ("llama", {"tensors": {"score.weight": ONES}}, "score.weight.* would go unused"),
        ("llama", {"tensors": {"model.norm.weight": ONES.astype(np.int32)}}, "is i32, not floats"),
        ("mistral", {"sliding_window": 16}, "sliding_window is 16"),
        ("mixtral", {"num_local_experts": 7}, "has shape"),
        ("mixtral", {"num_experts_per_tok": 9}, "from 1 to the 8 experts"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_window is 32"),
        ("qwen3", {"rope_scaling": tiny.CASES["llama3"].config["rope_scaling"]}, "rope_type is 'llama3'"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen35moe", {"linear_value_head_dim": 64}, "linear_value_head_dim is 64"),
        ("gemma2", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar is 256, .* would run as 64"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is None"),
        ("gemma2", {"tensors": {"lm_head.weight": -EMBEDDING}}, "is not its embedding"),
        ("gemma4-moe", {"per_layer_config": {"0": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("phi3", {"sliding_window": 16}, "sliding_window is 16"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5,"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"tensors": {"classifier.weight": ONES}}, "classifier.weight.* would go unused"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused_by_name(altered, tmp_path, capsys, case, changes, message):
    assert main(["quantize", str(altered(case, **changes)), str(tmp_path / "out.gguf"), "-t", "q8_0"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line) and not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", '{"model_type": "bert",', "config.json is not JSON"),
        ("config.json", "[" * 10**5, "config.json is not JSON"),
        ("config.json", "[]", "should hold an object"),
        ("adapter_config.json", "{}", "merge the adapter"),
        ("modules.json", '[{"type": "sentence_transformers.models.Dense"}]', "the step 'Dense'"),
        ("1_Pooling/config.json", '{"pooling_mode_max_tokens": true}', "pools by .'max_tokens'"),
    ],
    ids=lambda text: text[:20],
)
def test_other_files_are_checked_too(altered, file, text, message):
    folder = altered("bert")
    (folder / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        models.load(folder)
