"""Tiny generated models, as transformers saves them and as llama.cpp's converter would."""

from importlib.util import find_spec

import numpy as np
import pytest

import pyquant
from pyquant.cli import main

if find_spec("torch") and find_spec("transformers"):
    import tokenizers
    import torch
    import transformers
else:
    collect_ignore_glob = ["test_*.py"]

WIDTH, HEADS, KEY_HEADS, CONTEXT = 64, 4, 2, 64
PARTS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


@pytest.fixture(scope="session", autouse=True)
def one_torch_thread():
    """These models are too small for more to help."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def vocabulary():
    return [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th", "<|endoftext|>"]


@pytest.fixture(scope="session")
def tokenizer(vocabulary):
    return transformers.GPT2Tokenizer({token: i for i, token in enumerate(vocabulary)}, [("t", "h")])


@pytest.fixture(scope="session")
def make_model(vocabulary):
    def make(kind="llama", **changes):
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS}
        sizes |= {"vocab_size": len(vocabulary), "max_position_embeddings": CONTEXT, "initializer_range": 0.1}
        sizes |= {"tie_word_embeddings": True, "bos_token_id": 257, "eos_token_id": 257, "pad_token_id": None}
        if kind != "gpt2":
            sizes |= {"intermediate_size": 96, "num_key_value_heads": KEY_HEADS}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes | changes)
        )
        for name, bias in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(bias, std=0.1)
        return model.eval()

    return make


@pytest.fixture(scope="session")
def text():
    words = [
        "the",
        "cat",
        "sat",
        "on",
        "a",
        "mat",
        "and",
        "then",
        "ran",
        "off",
        "with",
        "that",
        "café",
        "hat",
    ]
    lines = np.random.default_rng(0).choice(words, (60, 9))
    return "".join(" ".join(line) + "\n" for line in lines)


@pytest.fixture(scope="session")
def tokens(text, tokenizer):
    return torch.tensor(tokenizer(text).input_ids)


@pytest.fixture(scope="session")
def files(tmp_path_factory, make_model, tokenizer, vocabulary, text):
    """A folder with text.txt, and one Llama twice: the folder llama/ and llama.gguf."""
    folder, model = tmp_path_factory.mktemp("models"), make_model()
    (folder / "text.txt").write_text(text, "utf-8")
    model.save_pretrained(folder / "llama")
    tokenizer.save_pretrained(folder / "llama")

    weights = {name: value.numpy() for name, value in model.model.state_dict().items()}
    tensors = {
        "token_embd.weight": weights["embed_tokens.weight"],
        "output_norm.weight": weights["norm.weight"],
    }
    for index in range(2):
        for ours, theirs in PARTS.items():
            w = weights[f"layers.{index}.{ours}.weight"]
            if theirs in ("attn_q", "attn_k"):  # llama.cpp interleaves each head's halves
                w = w.reshape(-1, 2, WIDTH // HEADS // 2, WIDTH).swapaxes(1, 2).reshape(w.shape)
            tensors[f"blk.{index}.{theirs}.weight"] = w
    metadata = {
        "general.architecture": "llama",
        "general.name": "tiny",
        "llama.block_count": 2,
        "llama.context_length": CONTEXT,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": 96,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KEY_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "llama.rope.dimension_count": WIDTH // HEADS,
        "llama.vocab_size": len(vocabulary),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": vocabulary,
        "tokenizer.ggml.token_type": [1] * 257 + [3],
        "tokenizer.ggml.merges": ["t h"],
        "tokenizer.ggml.bos_token_id": 257,
        "tokenizer.ggml.eos_token_id": 257,
    }
    pyquant.save(folder / "llama.gguf", tensors, metadata)
    return folder


@pytest.fixture
def cli(capsys, files, monkeypatch):
    """Runs a command in the folder of `files`. Returns its status, output and errors."""
    monkeypatch.chdir(files)
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())
