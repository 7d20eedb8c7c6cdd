"""`pyquant quantize --size` and `--calibrate`."""

import json
import re

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import pyquant
from pyquant.torch import load_model, perplexity, quantize_calibrated, quantize_to_size
from pyquant.torch.calibration import blocks, fitting, jobs, moments, sensitivity, texts
from pyquant.torch.loading import load_language_model

from ..models import tiny

# Tensors that are no layer of a block: tables for each block, and the block that drafts a further token.
UNUSED = {"gemma4": r"per_layer|blk.\d.attn_[kv]", "qwen35": "blk.2"}
SMALL = {"chunks": 16, "samples": 8}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "pyquant" / "calibration"


@pytest.fixture
def kl_of(files, tokens):
    """By the whole model in transformers, which shares no code with the passes under test."""
    reference = load_model(files / "llama")
    return lambda path: perplexity(load_model(path), tokens[-512:], reference=reference).kl


@pytest.mark.parametrize(
    ("text_file", "dtype"), [("text.txt", torch.float32), ("text.txt", torch.bfloat16), (None, torch.float32)]
)
def test_calibrated_files_are_closer_to_the_float_model(
    files, kl_of, tmp_path, monkeypatch, text_file, dtype
):
    for module in (blocks, sensitivity):
        monkeypatch.setattr(module, "working_dtype", lambda: dtype)
    source, text = files / "llama.gguf", text_file and files / text_file
    plain = pyquant.quantize_file(source, tmp_path / "plain.gguf", "q4_0", pure=True)
    report = quantize_calibrated(
        source, tmp_path / "ours.gguf", "q4_0", text, chunks=16, samples=16, pure=True
    )
    assert sum(choice.method == "calibrated" for choice in report.tensors.values()) == 15
    assert report.bits_per_weight == plain.bits_per_weight
    assert kl_of(report.target) < kl_of(plain.target) * (0.5 if text_file else 0.8)


def test_sizes_are_met_and_beat_a_single_type(files, kl_of, tmp_path):
    source, text = files / "llama", files / "text.txt"
    plain = pyquant.quantize_file(source, tmp_path / "plain.gguf", "q5_0", pure=True)
    sizes = [plain.nbytes, plain.nbytes + 9000]
    outcomes = quantize_to_size(source, tmp_path / "{size}.gguf", sizes, text=text)
    for size, outcome in zip(sizes, outcomes, strict=True):
        assert 0.99 * size <= (tmp_path / f"{size}.gguf").stat().st_size <= size
        actual = kl_of(outcome.report.target)
        assert outcome.kl == pytest.approx(actual, rel=0.3)
        assert outcome.predicted_kl == pytest.approx(actual, rel=0.5)
    (calibrated,) = quantize_to_size(
        source, tmp_path / "c.gguf", sizes[0], text=text, calibrate=True, **SMALL
    )
    assert 0.99 * sizes[0] <= calibrated.report.nbytes <= sizes[0]
    assert kl_of(calibrated.report.target) < kl_of(outcomes[0].report.target) < 0.8 * kl_of(plain.target)


def test_a_size_that_cannot_be_met_is_refused_with_the_least_that_can(cli, tmp_path):
    words = ["quantize", "llama.gguf", tmp_path / "out.gguf", "--text", "text.txt", "--size"]
    status, _, errors = cli(*words, "1kB")
    least = int(re.search(r"least that it can take is (\d+) bytes", errors)[1])
    assert status == cli(*words, least - 1)[0] == 2
    assert not (tmp_path / "out.gguf").exists()
    assert cli(*words, least)[0] == 0
    assert 0.99 * least <= (tmp_path / "out.gguf").stat().st_size <= least


def test_a_dry_run_shows_the_choice_and_its_measurement_is_reused(cli, tmp_path, monkeypatch):
    options = [
        "--bpw",
        "5.5",
        "--text",
        "text.txt",
        "--tensor-type",
        "attn_v=q8_0",
        "--embedding-type",
        "f16",
        "--json",
    ]
    planned = json.loads(cli("quantize", "llama.gguf", "--dry-run", *options[:1], "8", *options[2:])[1])
    assert planned["predicted_kl"] > 0 and planned["kl"] is None
    monkeypatch.delattr(jobs, "measure")
    done = json.loads(
        cli("quantize", "llama.gguf", tmp_path / "out.gguf", *options[:1], "8", *options[2:])[1]
    )
    assert done["tensors"] == planned["tensors"]
    assert 0.99 * 8 <= done["bits_per_weight"] <= 8
    assert done["tensors"]["blk.1.attn_v.weight"]["type"] == "q8_0"
    assert done["tensors"]["token_embd.weight"]["type"] == "f16"
    assert re.match(r"KL divergence .* did not see", done["notes"][-1])


def test_an_interrupted_run_resumes_to_the_same_bytes(files, tmp_path, monkeypatch, cache):
    def run(name, progress=None):
        source, text = files / "llama.gguf", files / "text.txt"
        return quantize_calibrated(source, tmp_path / name, "q4_1", text, progress=progress, **SMALL)

    shares = []
    run("whole.gguf", lambda done, total: shares.append(done / total))
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1)

    def interrupt(*_):
        if list(cache.glob("*/*/1.states")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("resumed.gguf", interrupt)
    assert {path.name for path in tmp_path.iterdir()} == {"cache", "whole.gguf"}
    calibrated, calibrate_block = [], fitting.calibrate_block
    monkeypatch.setattr(
        fitting, "calibrate_block", lambda *args: calibrated.append(args[1]) or calibrate_block(*args)
    )
    run("resumed.gguf")
    assert calibrated == [1]
    assert (tmp_path / "resumed.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert not list(cache.glob("*/*/*"))


def test_spilling_to_disk_changes_no_byte(files, tmp_path, monkeypatch):
    for name in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-{name}"))
        quantize_calibrated(files / "llama.gguf", tmp_path / name, "q4_0", files / "text.txt", **SMALL)
        monkeypatch.setattr(jobs, "_MEMORY", 0)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--size", "80 parsecs"], "is not a size"),
        (["--bpw", "nan"], "not a number of bits"),
        (["--bpw", "1"], "the least that it can take"),
        (["--size", "1MB,2MB"], "put {size} in the target"),
        (["--size", "1MB", "--type", "q4_0"], "give no --type"),
        (["--size", "1MB", "--keep-names"], "no --keep-names"),
        (["--size", "1MB", "--prune-layers", "1"], "pruning"),
        (["--size", "1MB", "--text", "missing.txt"], "missing.txt"),
        (["--type", "q4_0", "--text", "text.txt"], "--text is for"),
        (["--type", "f16", "--calibrate"], "nothing to calibrate"),
    ],
)
def test_bad_requests_are_refused(cli, tmp_path, words, cause):
    status, _, errors = cli("quantize", "llama", tmp_path / "out.gguf", *words)
    assert status == 2 and cause in errors
    assert not (tmp_path / "out.gguf").exists()


def test_moments_are_weighted_sums(normal):
    x, residuals, weights = (torch.from_numpy(normal(*shape)) for shape in ((70, 300), (70, 5), (70,)))
    x, weights, sums = x * 1e-6, weights.abs(), moments.Moments(300)
    for part in (slice(33), slice(33, None)):
        sums.add(x[part], weights[part], residuals[part])
    for actual, expected in ((sums.hessian(), x.T * weights @ x), (sums.cross, residuals.T * weights @ x)):
        assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("tokens", [0, 1, 8, 100, 400])
@pytest.mark.parametrize("correlation", [0, 0.5])
def test_an_expert_that_saw_few_tokens_is_no_worse_than_with_importance(normal, tokens, correlation):
    mixing = (np.eye(256) + correlation * normal(256, 8) @ normal(8, 256) / 16) * np.exp(normal(256) / 2)
    seen, truth, weights = normal(tokens, 256) @ mixing, mixing.T @ mixing, normal(64, 256)
    hessian = torch.tensor(seen.T @ seen, dtype=torch.float32)
    importance = hessian.diagonal().clone().numpy()
    shrunk = moments.shrink_expert(hessian, tokens, torch.tensor(truth.diagonal(), dtype=torch.float32))
    ours, plain = (
        np.asarray(pyquant.quantize(weights, "q4_k", **how)) - weights
        for how in ({"hessian": shrunk}, {"importance": importance})
    )
    assert np.sum(ours @ truth * ours) <= np.sum(plain @ truth * plain)


@pytest.mark.parametrize("case", ["gpt2", "gemma2", "gemma4", "qwen35", "qwen3moe", "gpt-oss"])
def test_every_kind_of_block_is_calibrated(case, tmp_path, monkeypatch):
    """Fused, reordered and transposed matrices, untied outputs, shared keys, recurrences and experts."""
    monkeypatch.setattr(texts, "CONTEXT", 32)
    monkeypatch.setattr(texts, "_MEASURED_TOKENS", 256)
    monkeypatch.setattr(texts, "_JUDGED_TOKENS", 256)
    tiny.write_checkpoint(source := tmp_path / "checkpoint", case)
    plain = pyquant.quantize_file(source, tmp_path / "plain.gguf", "q5_0", pure=True)
    (ours,) = quantize_to_size(source, tmp_path / "ours.gguf", plain.nbytes, calibrate=True, samples=32)
    left = [name for name, choice in ours.report.tensors.items() if choice.method not in (None, "calibrated")]
    assert all(re.match(UNUSED.get(case, "none"), name) for name in left), left

    reference = load_language_model(source)
    tokens = pyquant.load(next(tmp_path.glob("cache/*/*/*/samples.gguf")))["tokens"][-8:]  # those held out
    before, after = (
        perplexity(load_model(report.target), tokens, reference=reference, context=32).kl
        for report in (plain, ours.report)
    )
    assert after < 0.9 * before
    assert ours.kl == pytest.approx(after, rel=0.2)


def test_a_model_that_cannot_run_a_block_at_a_time_is_refused(files, monkeypatch):
    """This one multiplies by a layer's weight itself, as Mamba does."""
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: mlp.down_proj(x @ mlp.up_proj.weight.T))
    with pytest.raises(ValueError, match="cannot calibrate a LlamaForCausalLM"):
        quantize_calibrated(files / "llama.gguf", files / "never.gguf", "q4_0")
