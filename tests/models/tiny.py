"""Small checkpoints of every family, laid out as on the hub, with the same weights on every machine."""

import hashlib
import json
import re
import struct
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from pyquant.models.networks import find_family

VOCABULARY = 320


class Case(NamedTuple):
    config: dict
    tokenizer: str = "bpe"
    dtype: str = "bfloat16"
    renames: tuple = ()  # (pattern, replacement), from transformers' names to the checkpoint's
    extras: tuple = ()  # (name, shape) of tensors that no family describes
    experts: str = "fused"  # or "apart", or "mxfp4"
    shards: int = 1
    fp8: bool = False


def _config(class_name, model_type, **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return {"architectures": [class_name], "model_type": model_type, **sizes, **tokens, **settings}


def _multimodal(class_name, model_type, text, **outer):
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {"architectures": [class_name], "model_type": model_type, "text_config": text, **outer}


ORIGINAL, SLIDING, FULL = "original_max_position_embeddings", "sliding_attention", "full_attention"
_LLAMA = _config("LlamaForCausalLM", "llama")
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    ORIGINAL: 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
_FACTORS = {"short_factor": [1 + i / 8 for i in range(24)], "long_factor": [1.0 + i for i in range(24)]}
_QWEN2 = _config("Qwen2ForCausalLM", "qwen2", sliding_window=32, use_sliding_window=False)
_QWEN3 = _config("Qwen3ForCausalLM", "qwen3", rope_theta=1000000, tie_word_embeddings=True)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN35 = {"head_dim": 128, "layer_types": ["linear_attention", FULL], "mtp_num_hidden_layers": 1}
_QWEN35 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
_QWEN35["rope_parameters"] = {"rope_theta": 1e7, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_QWEN35_MOE = _config("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", **_QWEN35, **_EXPERTS)
_QWEN35_MOE |= {"shared_expert_intermediate_size": 256, "mtp_num_hidden_layers": 0}
del _QWEN35_MOE["intermediate_size"]
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 16}
_GEMMA3 = _config("Gemma3ForCausalLM", "gemma3_text", **_GEMMA)
_GEMMA4 = _config("Gemma4ForCausalLM", "gemma4_text", head_dim=64, global_head_dim=128, sliding_window=16)
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "final_logit_softcapping": 30.0}
_GPT_OSS = _config("GptOssForCausalLM", "gpt_oss", intermediate_size=256, sliding_window=16)
_GPT_OSS |= {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_scaling": _YARN | {"truncate": True}}
_GPT2 = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": VOCABULARY}
_GPT2 |= {"n_embd": 256, "n_head": 4, "n_layer": 2, "n_ctx": 256, "n_positions": 256}
_GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
_BERT = {k: v for k, v in _config("BertModel", "bert").items() if not re.match("num_key|.os_token", k)}
_UNDER_LANGUAGE_MODEL = ((r"^model\.", "model.language_model."),)

CASES = {
    "llama": Case(_LLAMA, "sentencepiece", "float16", shards=3),
    "llama3": Case(_LLAMA | {"rope_theta": 500000, "rope_scaling": _LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": Case(
        _LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 4}},
        dtype="float32",
        extras=(("model.layers.0.self_attn.rotary_emb.inv_freq", (32,)),),
    ),
    "mistral": Case(_config("MistralForCausalLM", "mistral", head_dim=128), "sentencepiece"),
    "llava": Case(
        _multimodal("LlavaForConditionalGeneration", "llava", _LLAMA),
        "sentencepiece",
        renames=((r"^", "language_model."),),
        extras=(("vision_tower.vision_model.post_layernorm.weight", (32,)),),
    ),
    "mixtral": Case(
        _config("MixtralForCausalLM", "mixtral", intermediate_size=256, num_local_experts=8),
        "sentencepiece",
        renames=(
            (r"\.mlp\.", ".block_sparse_moe."),
            ("gate_proj", "w1"),
            ("down_proj", "w2"),
            ("up_proj", "w3"),
        ),
        experts="apart",
    ),
    "qwen2": Case(_QWEN2),
    "qwen2-yarn": Case(_QWEN2 | {"rope_scaling": _YARN}),
    "qwen3": Case(_QWEN3),
    "qwen3-fp8": Case(
        _QWEN3 | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, fp8=True
    ),
    "qwen3moe": Case(
        _config("Qwen3MoeForCausalLM", "qwen3_moe", head_dim=64, norm_topk_prob=True, **_EXPERTS),
        experts="apart",
    ),
    "qwen35": Case(
        _multimodal("Qwen3_5ForConditionalGeneration", "qwen3_5", _config("", "qwen3_5_text", **_QWEN35)),
        renames=_UNDER_LANGUAGE_MODEL,
        extras=(("model.visual.pos_embed.weight", (4, 32)),),
    ),
    "qwen35moe": Case(_QWEN35_MOE),
    "gemma2": Case(_config("Gemma2ForCausalLM", "gemma2", **_GEMMA), "sentencepiece", "float16"),
    "gemma3": Case(
        _multimodal(
            "Gemma3ForConditionalGeneration",
            "gemma3",
            _GEMMA3 | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        "sentencepiece",
        renames=((r"^", "language_model."),),
        extras=(("vision_tower.vision_model.post_layernorm.weight", (32,)),),
    ),
    "gemma4": Case(
        _multimodal(
            "Gemma4ForConditionalGeneration",
            "gemma4",
            _GEMMA4
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "intermediate_size": 256}
            | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCABULARY},
        ),
        "gemma4",
        renames=_UNDER_LANGUAGE_MODEL,
        extras=(("model.embed_vision.embedding_projection.weight", (256, 32)),),
    ),
    "gemma4-moe": Case(
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
        "gemma4",
    ),
    "gemma4-unified": Case(
        _multimodal(
            "Gemma4UnifiedForConditionalGeneration",
            "gemma4_unified",
            _GEMMA4 | {"model_type": "gemma4_unified_text", "moe_intermediate_size": None},
        ),
        "gemma4",
        renames=_UNDER_LANGUAGE_MODEL,
    ),
    "phi3": Case(_config("Phi3ForCausalLM", "phi3"), "sentencepiece"),
    "phi3-longrope": Case(
        _config("Phi3ForCausalLM", "phi3", partial_rotary_factor=0.75, sliding_window=512)
        | {ORIGINAL: 64, "rope_scaling": {"type": "longrope", **_FACTORS}},
        "sentencepiece",
    ),
    "gpt-oss": Case(_GPT_OSS),
    "gpt-oss-mxfp4": Case(_GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, experts="mxfp4"),
    "gpt2": Case(_GPT2, dtype="float32", renames=((r"^transformer\.", ""),)),
    "bert": Case(_BERT, "wordpiece", "float32", extras=(("pooler.dense.weight", (256, 256)),)),
}
# Settings that llama.cpp can run, and that its converter drops or fails on.
BEYOND_THE_CONVERTER = {
    "llama-longrope": Case(
        _LLAMA | {"head_dim": 48, "rope_scaling": {"type": "longrope", ORIGINAL: 64, **_FACTORS}}
    ),
    "qwen2-attention-factor": Case(_QWEN2 | {"rope_scaling": _YARN | {"attention_factor": 1.5}}),
    "gemma2-theta": Case(CASES["gemma2"].config | {"rope_theta": 500.0}, "sentencepiece"),
    "gemma3-pattern": Case(_GEMMA3 | {"sliding_window_pattern": 2}, "sentencepiece"),
    "gpt2-inner": Case(_GPT2 | {"n_inner": 512}, extras=(("transformer.h.0.attn.bias", (1, 1, 256, 256)),)),
}


def _random_bytes(name, shape):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(int(np.prod(shape))), np.uint8).reshape(
        shape
    )


def weights(name, shape):
    """Large enough that a wrong order or scale shows in the logits, and exact in every float type."""
    values = _random_bytes(name, shape).view(np.int8).astype(np.float32) / 128
    if re.search(r"(norm|ln_)\w*\.weight$|scal(e|ar)$", name, re.IGNORECASE):
        return 0.75 + np.round(values * 32) / 128
    return values if name.endswith(("A_log", "dt_bias", "sinks", "conv1d.weight")) else values / 8


def _tensors(case):
    family, settings = find_family(case.config)
    for link in family(settings).links.values():
        name, shape = link.parameter, link.parameter_shape
        if link.per_expert and case.experts == "apart":
            for expert in range(shape[0]):
                each = f"{name.rpartition('.')[0]}.{expert}.{link.per_expert[0]}.weight"
                yield each, weights(each, link.shape[1:]).astype(case.dtype)
        elif len(shape) == 3 and case.experts == "mxfp4":
            blocks = (shape[0], shape[2], shape[1] // 32)
            yield f"{name}_blocks", _random_bytes(name, (*blocks, 16))
            yield f"{name}_scales", _random_bytes(name, blocks) % 3 + 120
        elif case.fp8 and name.endswith("_proj.weight"):
            yield name, (weights(name, shape) * 64).astype(ml_dtypes.float8_e4m3fn)
            yield f"{name}_scale_inv", weights("scale", (shape[0] // 128, shape[1] // 128)) / 50
        else:
            yield name, weights(name, shape).astype(case.dtype)


def _write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _write_tokenizer_json(folder, model, specials, **stages):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": token, "special": True, **flags} for index, token in enumerate(specials)
    ]
    stages = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder")) | stages
    _write_json(
        folder / "tokenizer.json", {"version": "1.0", "added_tokens": added, "model": model, **stages}
    )


def _ids(tokens):
    return {token: index for index, token in enumerate(tokens)}


_SPECIALS, _LETTERS = ["<unk>", "<s>", "</s>"], "abcdefghijklmnopqrstuvwxyz"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_PIECES = ["▁", *_LETTERS, *("▁" + letter for letter in _LETTERS)]


def _field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def _write_tokenizer(folder, kind):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    settings["unk_token"] = "<unk>"
    settings["chat_template"] = "{% for message in messages %}{{ message.content }}{% endfor %}"
    if kind == "sentencepiece":  # a ModelProto, by hand: the pieces, BPE with byte fallback, no normalizer
        types = [2, 3, 3, *[6] * 256, *[1] * len(_PIECES)]
        pieces = [
            _field(1, _field(1, piece.encode()) + struct.pack("<BfBB", 0x15, -index, 0x18, types[index]))
            for index, piece in enumerate(_SPECIALS + _BYTES + _PIECES)
        ]
        specs = _field(2, b"\x18\x02\x98\x02\x01") + _field(3, _field(1, b"identity") + b"\x20\x00")
        (folder / "tokenizer.model").write_bytes(b"".join(pieces) + specs)
        settings["tokenizer_class"] = "LlamaTokenizer"
    elif kind == "gemma4":
        tokens = [*_SPECIALS, *_BYTES, *_PIECES, "\n"]
        tokens += [f"<unused{index}>" for index in range(VOCABULARY - len(tokens))]
        merges = [["▁", letter] for letter in _LETTERS]
        model = {"type": "BPE", "vocab": _ids(tokens), "merges": merges, "byte_fallback": True}
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
        _write_tokenizer_json(folder, model, _SPECIALS, normalizer=spaces, decoder=decoder)
    elif kind == "wordpiece":
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        model = {"type": "WordPiece", "vocab": _ids([*specials, *_LETTERS, *("##" + c for c in _LETTERS)])}
        model |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        flags = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
        stages = {
            "normalizer": {"type": "BertNormalizer", **flags},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
        }
        _write_tokenizer_json(folder, model, specials, **stages)
        settings = {"tokenizer_class": "BertTokenizer", **{f"{s[1:-1].lower()}_token": s for s in specials}}
        steps = [
            {"type": f"sentence_transformers.models.{n}", "path": f"1_{n}"}
            for n in ("Transformer", "Pooling")
        ]
        _write_json(folder / "modules.json", steps)
        _write_json(folder / "1_Pooling" / "config.json", {"pooling_mode_mean_tokens": True})
    else:
        alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
        specials = [*_SPECIALS, "<|endoftext|>"]
        tokens = [*specials, *alphabet, *("Ġ" + letter for letter in _LETTERS)]
        model = {"type": "BPE", "vocab": _ids(tokens), "merges": [["Ġ", letter] for letter in _LETTERS]}
        stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        _write_tokenizer_json(folder, model, specials, pre_tokenizer=stage, decoder=stage)
    _write_json(folder / "tokenizer_config.json", settings)


def write_checkpoint(folder, case):
    """`case` is a Case or the name of one."""
    case = (CASES | BEYOND_THE_CONVERTER)[case] if isinstance(case, str) else case
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: weights(name, shape).astype(case.dtype) for name, shape in case.extras}
    for name, values in _tensors(case):
        for pattern, replacement in case.renames:
            name = re.sub(pattern, replacement, name)
        tensors[name] = values
    shards = [f"model-{index + 1:05}-of-{case.shards:05}.safetensors" for index in range(case.shards)]
    homes = {name: shards[index % case.shards] for index, name in enumerate(tensors)}
    for shard in shards:
        held = {name: values for name, values in tensors.items() if homes[name] == shard}
        save_file(held, folder / (shard if case.shards > 1 else "model.safetensors"), {"format": "pt"})
    if case.shards > 1:
        _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})
    _write_json(folder / "config.json", case.config)
    _write_tokenizer(folder, case.tokenizer)
    return folder


def in_transformers(folder):
    """transformers' own reading of a checkpoint, which must use all of the language model's tensors."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": "float32", "attn_implementation": "eager"}
    if config is not (text := config.get_text_config()):
        names = {r"^language_model\.lm_head": "lm_head", r"^(model\.)?language_model\.(model\.)?": "model."}
        config, options["key_mapping"] = text, names
    if scheme := getattr(config, "quantization_config", None):
        kinds = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}
        options["quantization_config"] = kinds[scheme["quant_method"]](dequantize=True)
    kind = transformers.AutoModel if config.model_type == "bert" else transformers.AutoModelForCausalLM
    model, found = kind.from_pretrained(folder, config=config, output_loading_info=True, **options)
    odd = [*found["missing_keys"], *found["unexpected_keys"]]
    assert all(re.search(r"vis|pooler|attn\.bias$", name) for name in odd), odd
    return model.float()


# Made by exp or pow, whose last bit differs between libraries.
INEXACT = ("ssm_a", "rope_freqs.weight")


def digest(model):
    """Of a GGUF's tensors, and of its network and tokenizer metadata."""
    keys = {k: v for k, v in model.metadata.items() if not k.startswith(("general.", "pyquant."))}
    total = hashlib.sha256(
        json.dumps([model.metadata["general.architecture"], keys], sort_keys=True).encode()
    )
    for name in sorted(model):
        kind, shape, nbytes = model.stored[name].layout
        total.update(f"{name} {kind.name} {shape}".encode())
        if name.endswith(INEXACT):
            total.update(" ".join(f"{value:.3g}" for value in model[name]).encode())
        else:
            total.update(model.stored[name].reader()(0, nbytes).data)
    return total.hexdigest()[:16]
