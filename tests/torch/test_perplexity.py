import json

import pytest
import torch

import pyquant
from pyquant.torch import load_tokenizer, perplexity, quantize_model
from pyquant.torch.onednn import OneDnnLinear
from pyquant.torch.text import cut_chunks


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
        ("llama --text llama.gguf", "not UTF-8"),
        ("llama --text text.txt --context 65", "the model's 64"),
        ("llama --text text.txt --chunks 0", "1 or more"),
        ("llama --text text.txt --type q4_0 --method best", "choose from"),
        ("llama --text text.txt --method rmse", "need a --type"),
    ],
)
def test_bad_input_is_named(cli, words, cause):
    status, _, errors = cli("perplexity", *words.split())
    assert status == 2
    assert cause in errors


def test_too_little_text_is_refused(make_model, tokenizer):
    with pytest.raises(ValueError, match="has 0 tokens, and one chunk needs 64"):
        perplexity(make_model(), "", tokenizer)


@pytest.mark.parametrize("shape", [(16,), (0, 16), (5, 16), (2, 5, 16)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_scoring_leaves_a_float_layers_results_as_they_were(shape, dtype):
    layer, x = torch.nn.Linear(16, 7, dtype=dtype), torch.randn(*shape, 2, dtype=dtype)[..., 0]
    with torch.no_grad():
        expected = layer(x)
        with OneDnnLinear():
            torch.testing.assert_close(layer(x), expected)
