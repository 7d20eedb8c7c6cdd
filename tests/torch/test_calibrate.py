import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import pyquant
from pyquant.torch import (
    bfloat16,
    calibrate,
    load_scales,
    quantize_model,
)
from pyquant.torch.gguf_names import row_order
from pyquant.torch.matrices import linear_layers


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_every_layer_is_seen_and_named(make_model, tokens, kind):
    model = make_model(kind)
    seen = calibrate(model, tokens, chunks=3)
    assert seen.layers.keys() == seen.tensors.keys() == linear_layers(model).keys()
    assert {"blk.1.ffn_down.weight", "blk.0.attn_output.weight", "output.weight"} < set(seen.tensors.values())
    with torch.no_grad():
        last = model.base_model(tokens[:192].view(3, 64)).last_hidden_state
    np.testing.assert_allclose(seen.importance["lm_head"], last.square().mean((0, 1)), rtol=1e-4)


def test_the_output_is_an_importance_matrix_with_scales(cli, tmp_path):
    out = tmp_path / "imatrix.gguf"
    status, printed, _ = cli("calibrate", "llama", "--text", "text.txt", "--chunks", 4, "-o", out, "--json")
    layers = json.loads(printed)["layers"]
    assert status == 0
    assert load_scales(out) == pytest.approx({name: layer["scale"] for name, layer in layers.items()})
    reader = gguf.GGUFReader(out)
    counts = {tensor.name: tensor.data.item(0) for tensor in reader.tensors}
    assert counts["blk.1.attn_k.weight.counts"] == 256
    assert reader.fields["pyquant.activations.max_abs.mean"].contents() == pytest.approx(
        [layer["max_abs"]["mean"] for layer in layers.values()]
    )
    report = pyquant.quantize_file("llama.gguf", tmp_path / "q.gguf", "q4_0", imatrix=out)
    assert sum(choice.has_importance for choice in report.tensors.values()) == 14

    words = ["perplexity", "llama", "--text", "text.txt", "--chunks", "2", "--type", "q8_0", "--json"]
    dynamic, static = (
        json.loads(cli(*words, *more)[1])["results"][1]["kl"] for more in ([], ["--scales", out])
    )
    assert dynamic < static < 0.01


def test_the_command_says_what_it_wrote(cli, tmp_path):
    words = "calibrate", "llama.gguf", "--text", "text.txt", "--chunks", 2
    printed = cli(*words, "-o", tmp_path / "out.gguf")[1]
    assert f"Wrote {tmp_path / 'out.gguf'}: an importance matrix for 15 tensors" in printed
    assert "q_proj" not in printed
    printed = cli(*words, "--layers")[1]
    assert "Wrote nothing" in printed and "model.layers.1.self_attn.q_proj" in printed


def test_bfloat16_weights_multiply_as_they_are(make_model, tokens, monkeypatch):
    monkeypatch.setattr(bfloat16, "working_dtype", lambda: torch.bfloat16)
    model = make_model(hidden_size=512, initializer_range=0.02, attention_bias=True)
    assert bfloat16.multiply_in_bfloat16(model) == 0
    exact = calibrate(model.bfloat16().float(), tokens, chunks=2).importance
    assert bfloat16.multiply_in_bfloat16(model) == 12  # the two down projections are narrow
    for name, values in calibrate(model, tokens, chunks=2).importance.items():
        assert np.linalg.norm(values - exact[name]) < 0.005 * np.linalg.norm(exact[name])


def test_an_importance_matrix_is_whole_or_refused(cli, make_model, tokens, tokenizer, tmp_path):
    entries = calibrate(make_model("gpt_bigcode"), tokens, chunks=1).entries()
    assert {f"blk.1.{name}.weight" for name in ("attn_qkv", "attn_output", "ffn_up", "ffn_down")} < set(
        entries
    )
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    make_model("deepseek_v2", **sizes).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    words = "calibrate", tmp_path, "--text", "text.txt", "--chunks", 1, "-o", tmp_path / "out.gguf"
    status, _, errors = cli(*words)
    assert (status, (tmp_path / "out.gguf").exists()) == (2, False)
    assert "kv_b_proj" in errors
    assert cli(*words, "--scales-only")[0] == 0
    assert "model.layers.0.self_attn.kv_b_proj" in load_scales(tmp_path / "out.gguf")


def test_experts_importance_suits_quantize_model(make_model, tokens):
    model = make_model("mixtral", num_local_experts=4)
    seen = calibrate(model, tokens, chunks=2)
    assert seen.experts["model.layers.0.mlp.experts.down_proj"].counts.sum() == 2 * 64 * 2
    plain = quantize_model(make_model("mixtral", num_local_experts=4), "q4_0")
    quantize_model(model, "q4_0", importance=seen.importance, activation_scales=seen.scales)
    assert not torch.equal(*(each.model.layers[0].mlp.experts.down_proj.blocks for each in (model, plain)))


def test_scales_from_the_first_release_open():
    path = Path(__file__).parents[1] / "released" / "calibration.gguf"
    scales = load_scales(path)
    assert len(scales) == 15
    assert scales["lm_head"] == pytest.approx(31.532438)
    assert pyquant.files.imatrix.read(path).importance["blk.1.ffn_down.weight"].shape == (1, 96)


def test_the_output_cannot_be_an_input(cli):
    for output in ("llama.gguf", "text.txt"):
        status, _, errors = cli("calibrate", "llama.gguf", "--text", "text.txt", "-o", output)
        assert status == 2
        assert "would be lost" in errors


def test_rows_are_matched_by_their_contents(normal, rng):
    loaded = normal(20, 8)
    loaded[5] = loaded[11]
    stored = rng.permutation(loaded)
    order = row_order(stored, loaded)
    assert sorted(order) == list(range(20))
    assert np.array_equal(loaded[order], stored)
    stored[3, 3] += 1
    assert row_order(stored, loaded) is None
