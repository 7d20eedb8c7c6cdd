import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import pyquant
from pyquant.torch import (
    attention,
    calibrate,
    chunks,
    load_model,
    load_tokenizer,
    onednn,
    perplexity,
    quantize_model,
)
from pyquant.torch import text as text_module
from pyquant.torch.swapping import torch_threads
from pyquant.torch.text import cut_chunks

from ..models import tiny


def test_it_matches_torchs_own_losses(make_model, tokens):
    reference, model = make_model(), quantize_model(make_model(), "q4_0")
    result = perplexity(model, tokens, reference=reference, context=32, chunks=3)
    rows = tokens[:96].view(3, 32)
    with torch.no_grad():
        p, q = (each(rows).logits[:, 16:31].log_softmax(-1) for each in (reference, model))
    losses = -q.gather(2, rows[:, 17:, None])
    assert result.tokens == 45
    assert result.running == pytest.approx([float(losses[:n].mean().exp()) for n in (1, 2, 3)], rel=1e-3)
    assert result.error == pytest.approx(result.perplexity * float(losses.std()) / 45**0.5, rel=1e-2)
    assert result.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-2)
    assert result.top_agreement == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))


def test_dropout_is_off_meanwhile(make_model, tokens):
    model = make_model("gpt2").train()
    assert perplexity(model, tokens, chunks=1) == perplexity(make_model("gpt2"), tokens, chunks=1)
    assert model.training


def test_chunks_begin_with_bos_where_the_file_asks_for_it(make_model, files, tokenizer, text, tmp_path):
    file = pyquant.load(files / "llama.gguf")
    pyquant.save(tmp_path / "bos.gguf", file, file.metadata | {"tokenizer.ggml.add_bos_token": True})
    adding = load_tokenizer(tmp_path / "bos.gguf")
    plain, marked = (cut_chunks(make_model(), "<|endoftext|>" + text, t, 16, 3) for t in (tokenizer, adding))
    assert 257 not in plain
    assert marked[:, 0].tolist() == [257] * 3
    assert torch.equal(marked[:, 1:], plain[:, :-1])


def test_a_folder_and_its_gguf_agree(cli):
    words = [
        "--text",
        "text.txt",
        "--chunks",
        "4",
        "--type",
        "q4_0,q4_1",
        "--method",
        "symmetric,rmse",
        "--json",
    ]
    folder, gguf = (json.loads(cli("perplexity", model, *words)[1]) for model in ("llama", "llama.gguf"))
    rows = [(row["type"], row["method"]) for row in folder["results"]]
    assert rows == [
        ("as given", None),
        ("q4_0", "symmetric"),
        ("q4_0", "rmse"),
        ("q4_1", "ggml"),
        ("q4_1", "rmse"),
    ]
    assert "symmetric" in folder["notes"][0]
    assert folder["results"][1]["kl"] > folder["results"][4]["kl"] > 0
    for ours, theirs in zip(folder["results"], gguf["results"], strict=True):
        assert ours["perplexity"] == pytest.approx(theirs["perplexity"], rel=1e-4)


def test_windows_text_scores_the_same(cli, text, tmp_path):
    (tmp_path / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, windows = (
        cli("perplexity", "llama", "--chunks", 3, "--text", file)
        for file in ("text.txt", tmp_path / "windows.txt")
    )
    assert clean == windows
    assert "[3/3]" in clean[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.gguf --text text.txt", "No such model"),
        ("text.txt --text text.txt", "not GGUF"),
        ("llama/model.safetensors --text text.txt", "give the model's folder"),
        (". --text text.txt", "has no tokenizer"),
        ("llama --text llama.gguf", "not UTF-8"),
        ("llama --text text.txt --context 65", "the model's 64"),
        ("llama --text text.txt --chunks 0", "1 or more"),
        ("llama --text text.txt --type q4_0 --method best", "choose from"),
        ("llama --text text.txt --method rmse", "need a --type"),
        ("llama --text text.txt --type q9_k", "choose from"),
        ("llama --text text.txt --activations float32", "a quantized MODEL"),
        ("llama llama.gguf --text text.txt --type q4_0", "one MODEL"),
        ("llama --text text.txt --plot kl.png", "needs --reference"),
    ],
)
def test_bad_input_is_named(cli, words, cause):
    status, _, errors = cli("perplexity", *words.split())
    assert status == 2
    assert cause in errors


def test_too_little_text_is_refused(make_model, tokenizer):
    with pytest.raises(ValueError, match="has 0 tokens, and one chunk needs 64"):
        perplexity(make_model(), "", tokenizer)


def table(cli, *words):
    status, printed, errors = cli("perplexity", *words, "--text", "text.txt", "--chunks", 4, "--json")
    assert status == 0, errors
    return json.loads(printed)


def test_a_mixs_row_is_that_of_the_file_that_quantize_writes(cli, tmp_path):
    imatrix, files = (
        tmp_path / "imatrix.gguf",
        {kind: tmp_path / f"{kind}.gguf" for kind in ("q4_k_m", "q4_0")},
    )
    cli("calibrate", "llama.gguf", "--text", "text.txt", "--chunks", 2, "-o", imatrix)
    for kind, path in files.items():
        pyquant.quantize_file("llama.gguf", path, kind, imatrix=imatrix)
    mixes = table(cli, "llama.gguf", "--type", "q4_k_m,q4_0", "--imatrix", imatrix)["results"]
    given = table(cli, *files.values(), "--reference", "llama.gguf", "--plot", tmp_path / "kl.svg")["results"]
    for key in ("nbytes", "bits_per_weight", "perplexity", "kl", "top_agreement"):
        assert [row[key] for row in mixes] == [row[key] for row in given]
    assert [row["nbytes"] for row in given[1:]] == [path.stat().st_size for path in files.values()]
    assert (
        0 < given[1]["kl"] < given[2]["kl"] != table(cli, "llama.gguf", "--type", "q4_0")["results"][1]["kl"]
    )
    assert "q4_k_m.gguf" in (tmp_path / "kl.svg").read_text()


def test_rows_that_a_format_does_not_divide_fall_back(cli):
    wanted, fallback = table(cli, "llama", "--type", "q4_k,q5_0", "--pure")["results"][1:]
    assert (wanted["type"], wanted["perplexity"]) == ("q4_k", fallback["perplexity"])


def test_an_architecture_without_a_description_is_quantized_by_layers(cli, make_model, tokenizer, tmp_path):
    model = make_model("gpt_neox")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    cli("calibrate", tmp_path, "--text", "text.txt", "--chunks", 4, "-o", tmp_path / "imatrix.gguf")
    report = table(cli, tmp_path, "--type", "q4_0", "--imatrix", tmp_path / "imatrix.gguf")
    given = Path("text.txt"), tokenizer
    quantize_model(model, "q4_0", importance=calibrate(model, *given, chunks=4).importance)
    assert report["results"][1]["perplexity"] == pytest.approx(
        perplexity(model, *given, chunks=4).perplexity, 1e-3
    )
    assert "in floats" in report["notes"][0]
    assert (
        "needs a model that pyquant converts"
        in cli("perplexity", tmp_path, "--text", "text.txt", "--type", "q4_k_m")[2]
    )


def test_float_activations_give_the_decoded_models_perplexity(cli, tmp_path, tokenizer):
    pyquant.quantize_file("llama.gguf", tmp_path / "q.gguf", "q4_0")
    decoded = perplexity(load_model(tmp_path / "q.gguf", decode=True), Path("text.txt"), tokenizer, chunks=4)
    exact, rounded = (
        table(cli, tmp_path / "q.gguf", "--activations", kind)["results"][0] for kind in ("float32", "int8")
    )
    assert exact["perplexity"] == pytest.approx(decoded.perplexity, 1e-5) != rounded["perplexity"]


def test_a_gguf_quantizes_activations_as_ggml_does_and_saving_keeps_that(tmp_path):
    pyquant.quantize_file(
        tiny.write_checkpoint(tmp_path / "float", "llama3"), tmp_path / "q.gguf", "q4_k", pure=True
    )
    gguf = load_model(tmp_path / "q.gguf")
    gguf.save_pretrained(tmp_path / "saved")
    coarse, fine = (
        quantize_model(load_model(tmp_path / "float"), "q4_k", embedding_type="q4_k", **options)
        for options in ({"activations": "int8"}, {})
    )
    x, models = torch.randn(3, 256), (gguf, load_model(tmp_path / "saved"), coarse, fine)
    with torch.no_grad():
        results = [model.model.layers[0].mlp.up_proj(x) for model in models]
    assert [torch.equal(results[0], each) for each in results] == [True, True, True, False]


@pytest.mark.parametrize("case", ["qwen35", "qwen3-fp8"])
def test_a_multimodal_or_fp8_checkpoint_scores_as_its_gguf(cli, tmp_path, case):
    folder = tiny.write_checkpoint(tmp_path / case, case)
    reference, converted = table(cli, folder, "--type", "f32", "--context", 32)["results"]
    assert converted["perplexity"] == pytest.approx(reference["perplexity"], 1e-5)


def test_a_nan_fails(cli, tmp_path):
    file = pyquant.load("llama.gguf")
    pyquant.save(
        tmp_path / "nan.gguf", {**file, "output_norm.weight": np.full(64, np.nan, "f4")}, file.metadata
    )
    status, printed, _ = cli(
        "perplexity", tmp_path / "nan.gguf", "--text", "text.txt", "--reference", "llama"
    )
    assert status == 1
    assert "nan.gguf is broken" in printed


def test_models_must_share_their_tokens(cli, tmp_path, vocabulary):
    file = pyquant.load("llama.gguf")
    pyquant.save(tmp_path / "other.gguf", file, file.metadata | {"tokenizer.ggml.tokens": vocabulary[::-1]})
    status, _, errors = cli("perplexity", "llama.gguf", tmp_path / "other.gguf", "--text", "text.txt")
    assert status == 2
    assert "another vocabulary" in errors


@pytest.mark.parametrize("filler", ["the cat, then ", "th", " ", "\n"])
def test_a_text_in_pieces_gives_the_tokens_of_the_whole(make_model, tokenizer, text, monkeypatch, filler):
    monkeypatch.setattr(text_module, "_PIECE", 301)
    whole = text + filler * 999 + text + "end"
    found = cut_chunks(make_model(), whole, tokenizer, 4, None).flatten().tolist()
    expected = tokenizer(whole).input_ids
    assert found == expected[: len(expected) // 4 * 4]


def test_memory_holds_a_texts_tokens_and_little_more(make_model, tokenizer, text, tmp_path):
    model, _ = make_model(), (tmp_path / "long.txt").write_text(text * 200, "utf-8")
    tracemalloc.start()
    rows = cut_chunks(model, tmp_path / "long.txt", tokenizer, None, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes + 3e6


def test_chunks_side_by_side_give_the_same_results(make_model, tokens, monkeypatch):
    model, reference = quantize_model(make_model(), "q8_0"), make_model()
    alone = (
        perplexity(model, tokens, reference=reference, chunks=9),
        calibrate(model, tokens, chunks=9).scales,
    )
    monkeypatch.setenv("PYQUANT_NUM_THREADS", "3")
    with torch_threads(3):
        assert chunks.count_workers([model, reference], tokens[:576].view(9, 64)) == 3
        assert perplexity(model, tokens, reference=reference, chunks=9) == alone[0]
        assert calibrate(model, tokens, chunks=9).scales == alone[1]
        model.lm_head.register_forward_hook(lambda *_: None)
        assert chunks.count_workers([model], tokens[:576].view(9, 64)) == 1


@pytest.mark.skipif(not onednn._HAS_BOTH, reason="this torch has no choice of libraries")
@pytest.mark.parametrize("shape", [(16,), (5, 16), (2, 5, 16)])
def test_float_layers_run_on_onednn(shape):
    layer, x = torch.nn.Linear(16, 7), torch.randn(*shape, 2)[..., 0]
    with torch.no_grad(), torch.profiler.profile() as profile, chunks.WholeChunks():
        result = layer(x)
    assert any("mkldnn" in event.name for event in profile.events())
    torch.testing.assert_close(result, (x[..., None, :] * layer.weight).sum(-1) + layer.bias)


@pytest.mark.skipif(pyquant.isas()[0] == "scalar", reason="torch's attention is faster than the reference")
@pytest.mark.parametrize(("batch", "key_heads"), [(1, 2), (3, 4)])
def test_causal_attention_runs_on_the_kernel(monkeypatch, batch, key_heads):
    query, (key, value) = (
        torch.randn(batch, 70, 4, 16).transpose(1, 2),
        torch.randn(2, batch, key_heads, 70, 16),
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(query, key, value, is_causal=True, enable_gqa=True)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", None)
    with chunks.WholeChunks():
        torch.testing.assert_close(attend(query, key, value, is_causal=True, enable_gqa=True), expected)
