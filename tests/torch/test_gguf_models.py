"""GGUFs must run as llama.cpp runs them, from their own tensors and metadata alone."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import pyquant
from pyquant.torch import QuantizedWeight, calibrate, load_model, load_tokenizer, perplexity
from pyquant.torch.sources import open_source

from ..models import tiny
from . import llama_cpp

RECORD = json.loads(llama_cpp.RECORD.read_text())
SIZES = {"context": llama_cpp.CONTEXT, "chunks": llama_cpp.CHUNKS}
IDS = torch.arange(3, 43)[None]


def convert(folder, case, type="f32", **options):
    pyquant.quantize_file(
        tiny.write_checkpoint(folder / "checkpoint", case), folder / "m.gguf", type, **options
    )
    return folder / "m.gguf"


def edited(path, target, tensors=None, **keys):
    file = pyquant.load(path)
    pyquant.save(target, {**file, **(tensors or {})}, file.metadata | keys)
    return target


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@pytest.mark.parametrize("case", RECORD)
def test_perplexity_and_importance_are_llama_cpps(tmp_path, case):
    path, expected = convert(tmp_path, case), RECORD[case]
    given = load_model(path), llama_cpp.TEXT, load_tokenizer(path)
    assert perplexity(*given, **SIZES).perplexity == pytest.approx(expected["perplexity"], rel=5e-4)
    entries = calibrate(*given, **SIZES).entries()
    importance = {name: entry.means for name, entry in entries.items() if name.startswith("blk.")}
    assert llama_cpp.fingerprints(importance) == pytest.approx(expected["importance"], abs=0.005)


@pytest.mark.parametrize("case", ["llama3", "mixtral", "qwen35", "gemma4", "gpt-oss-mxfp4", "gpt2"])
def test_the_files_own_tensors_run_in_the_layers(tmp_path, case):
    path = convert(tmp_path, case, "q4_k_m")
    model, expected = load_model(path), logits(load_model(path, decode=True))
    held = sum(each.nbytes for each in model.parameters() if isinstance(each, QuantizedWeight))
    stored = [
        each.layout
        for name, each in pyquant.load(path).stored.items()
        if not name.startswith("blk.2.") or case != "qwen35"
    ]
    assert held == pytest.approx(sum(each.nbytes for each in stored if each.type.block_size > 1), rel=0.1)
    errors = (logits(model) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.05  # a few tokens may go to other experts


def test_reordered_columns_survive_saving(tmp_path):
    path, name = convert(tmp_path, "qwen35", "q4_k_m"), "model.layers.0.linear_attn.out_proj.weight"
    load_model(path).save_pretrained(tmp_path / "saved")
    assert torch.equal(load_model(tmp_path / "saved").get_parameter(name), open_source(path).floats(name))


def test_experts_whose_gate_and_up_differ_in_type(tmp_path):
    path = convert(tmp_path, "qwen3moe", "f32", tensor_types={"gate_exps": "q8_0", "up_exps": "q4_0"})
    torch.testing.assert_close(logits(load_model(path)), logits(load_model(path, decode=True)))


def test_gemma_2_caps_its_attention_scores(tmp_path):
    path = convert(tmp_path, "gemma2")
    capped = edited(path, tmp_path / "capped.gguf", **{"gemma2.attn_logit_softcapping": 0.1})
    assert not torch.allclose(logits(load_model(capped)), logits(load_model(path)), atol=0.01)


def test_bert_gives_the_checkpoints_embeddings(tmp_path):
    hidden = load_model(convert(tmp_path, "bert"))(IDS).last_hidden_state
    reference = transformers.BertModel.from_pretrained(tmp_path / "checkpoint", add_pooling_layer=False)
    torch.testing.assert_close(hidden, reference(IDS).last_hidden_state, atol=0.005, rtol=0)


def test_a_split_file_runs(files, tmp_path):
    file = pyquant.load(files / "llama.gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=12)
    for key, value in file.metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in file.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    split, whole = load_model(tmp_path / "m-00002-of-00002.gguf"), load_model(files / "llama")
    assert torch.equal(logits(split), logits(whole))


def test_a_skeleton_is_filled_a_part_at_a_time(files):
    source = open_source(files / "llama.gguf")
    model = source.skeleton()
    assert all(each.is_meta for each in model.parameters())
    for prefix in ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"):
        source.fill(model.get_submodule(prefix), prefix + ".")
    assert torch.equal(logits(model), logits(load_model(files / "llama")))


@pytest.fixture(scope="module")
def starcoder(files, make_model, tmp_path_factory):
    """An architecture that only transformers reads, which would drop its RoPE base."""
    model = make_model("starcoder2", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "model.layers": "blk"}
    names |= {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attn_output",
    }
    names |= {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
    names |= {"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
    tensors = {}
    for name, value in model.named_parameters():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        tensors[name] = value.detach().numpy()
    keys = {
        k.replace("llama", "starcoder2"): v for k, v in pyquant.load(files / "llama.gguf").metadata.items()
    }
    del keys["starcoder2.attention.layer_norm_rms_epsilon"]
    keys |= {"general.architecture": "starcoder2", "starcoder2.rope.freq_base": 50.0}
    path = tmp_path_factory.mktemp("starcoder") / "m.gguf"
    pyquant.save(path, tensors, keys)
    return path, model


def test_another_architecture_runs_with_all_its_settings(starcoder):
    path, model = starcoder
    torch.testing.assert_close(logits(load_model(path)), logits(model))


@pytest.mark.parametrize("architecture", ["llama", "starcoder2"])
def test_what_would_go_unused_is_refused(files, starcoder, tmp_path, architecture):
    path = files / "llama.gguf" if architecture == "llama" else starcoder[0]
    with pytest.raises(ValueError, match="clamp_kqv"):
        load_model(edited(path, tmp_path / "a.gguf", **{f"{architecture}.attention.clamp_kqv": 8.0}))
    with pytest.raises(ValueError, match="attn_sinks"):
        load_model(edited(path, tmp_path / "b.gguf", {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}))


def test_a_tokenizer_beside_the_file_is_not_read(files, tmp_path):
    tiny.write_checkpoint(tmp_path, "gpt2")
    tokenizer = load_tokenizer(shutil.copy(files / "llama.gguf", tmp_path))
    assert tokenizer("this").input_ids == [256, 72, 82]
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.decode([256, 72, 82])) == (258, 257, "this")


def test_a_folders_tokenizer_splits_text_as_its_tokenizer_json_says(tmp_path, vocabulary):
    """As SmolLM2's does: transformers' GPT2Tokenizer would ignore the split before digits."""
    ids = {token: index for index, token in enumerate([*vocabulary, "ĠĠ"])}
    defined, pre = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("Ġ", "Ġ")])), tokenizers.pre_tokenizers
    defined.pre_tokenizer = pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])
    defined.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert load_tokenizer(tmp_path).tokenize("a  1") == ["a", "ĠĠ", "1"]
