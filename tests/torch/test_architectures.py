"""Small random models of many architectures: quantize, run, save and reload."""

import copy

import pytest
import torch
import transformers

from pyquant.torch import QuantizedWeight, load_model, quantize_model

# Each config takes those of these that it has.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 96),
    **dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 32
    ),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    "head_dim": 16,
    "d_kv": 16,
    "num_experts_per_tok": 2,
    "vocab_size": 128,
    "image_size": 32,
    "patch_size": 8,
}
TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
TOWERS = {
    "text_config": TOWER | {"vocab_size": 128},
    "vision_config": TOWER | {"image_size": 32, "patch_size": 8},
}
WAVES = {"conv_dim": [32, 32], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 16}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
LATENT |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}

CAUSAL = {
    **{name: {} for name in ["Llama", "Mistral", "Qwen2", "Qwen3", "Phi", "Phi3", "Olmo2", "Cohere", "OPT"]},
    **{
        name: {}
        for name in ["Gemma", "Gemma2", "Gemma3", "GPTNeoX", "GPTBigCode", "Bloom", "Falcon", "Mamba"]
    },
    **{
        name: {}
        for name in ["Mixtral", "Qwen2Moe", "Qwen3Moe", "Olmoe", "GraniteMoe", "Phimoe", "GptOss", "Llama4"]
    },
    "GPTJ": {"rotary_dim": 8},
    "Mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    "Rwkv": {"attention_hidden_size": 64},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "DeepseekV3": LATENT,
    "Qwen3Next": DELTA_NET,
    "JetMoe": {"kv_channels": 16, "num_key_value_heads": 2, "num_attention_heads": 4},
    "Dbrx": {
        "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
}
TEXT, PAIR, IMAGE = ("input_ids",), ("input_ids", "decoder_input_ids"), ("pixel_values",)
MODELS = {
    **{f"{name}ForCausalLM": (TEXT, changes) for name, changes in CAUSAL.items()},
    "GPT2LMHeadModel": (TEXT, {}),
    "BertForMaskedLM": (TEXT, {}),
    "RobertaForSequenceClassification": (TEXT, {}),
    "DistilBertModel": (TEXT, {"hidden_dim": 96}),
    "AlbertForMaskedLM": (TEXT, {}),
    "DebertaV2ForMaskedLM": (TEXT, {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "ModernBertForMaskedLM": (TEXT, {"cls_token_id": 1, "sep_token_id": 1}),
    "MPNetModel": (TEXT, {}),
    "T5ForConditionalGeneration": (PAIR, {}),
    "BartForConditionalGeneration": (PAIR, {}),
    "MarianMTModel": (PAIR, {"decoder_vocab_size": 128}),
    "SwitchTransformersForConditionalGeneration": (PAIR, {"num_sparse_encoder_layers": 1}),
    "ViTForImageClassification": (IMAGE, {}),
    "Dinov2Model": (IMAGE, {}),
    "BeitModel": (IMAGE, {}),
    "SwinModel": (IMAGE, {"embed_dim": 32, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2}),
    "ConvNextModel": (IMAGE, {"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2, "patch_size": 4}),
    "CLIPModel": (TEXT + IMAGE, TOWERS),
    "SiglipModel": (TEXT + IMAGE, TOWERS),
    "WhisperForConditionalGeneration": (
        ("input_features", "decoder_input_ids"),
        {"max_source_positions": 10},
    ),
    "Wav2Vec2ForCTC": (("input_values",), WAVES),
    "HubertModel": (("input_values",), WAVES),
    "WavLMModel": (("input_values",), WAVES),
    "MoonshineForConditionalGeneration": (("input_values", "decoder_input_ids"), {}),
}


def small_model(name, **changes):
    cls = getattr(transformers, name)
    defaults = cls.config_class()
    stored = {key: defaults.attribute_map.get(key, key) for key in SIZES}
    sizes = {stored[key]: size for key, size in SIZES.items() if stored[key] in vars(defaults)}
    torch.manual_seed(0)
    model = cls(cls.config_class(**sizes | MODELS[name][1] | changes)).eval()
    for key, bias in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.1)
    return model


def run(model):
    torch.manual_seed(0)
    ids = torch.randint(2, 128, (2, 9))
    inputs = {"input_ids": ids, "decoder_input_ids": ids[:, :5], "pixel_values": torch.randn(2, 3, 32, 32)}
    inputs |= {"input_features": torch.randn(2, 80, 20), "input_values": torch.randn(2, 2000)}
    with torch.inference_mode():
        return model(**{key: inputs[key] for key in MODELS[type(model).__name__][0]})[0]


def with_decoded_weights(floats, quantized):
    """The float model, with the values that the quantized one holds."""
    for name, weight in quantized.named_parameters():
        if isinstance(weight, QuantizedWeight):
            was_transposed = type(floats.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            floats.get_parameter(name).data = weight.dequantize().T if was_transposed else weight.dequantize()
    return floats


# These read a matrix in a way that no kernel can: Dbrx sums across its down projection's blocks.
DECODES = {"DbrxForCausalLM"}


@pytest.mark.parametrize("name", MODELS)
def test_quantize_run_save_and_reload(name, tmp_path, monkeypatch):
    floats = small_model(name)
    model = quantize_model(copy.deepcopy(floats), "q4_0", activations="float32")
    expected = run(with_decoded_weights(floats, model))
    if name not in DECODES:
        monkeypatch.setattr(QuantizedWeight, "dequantize", lambda w: pytest.fail(f"{w} was decoded whole"))
    result = run(model)
    torch.testing.assert_close(result, expected, atol=1e-4 * float(expected.abs().max()), rtol=1e-4)

    report = model.quantization_report
    left = [key for key, w in model.named_parameters() if w.ndim > 1 and not isinstance(w, QuantizedWeight)]
    assert {key.removesuffix(".weight") for key in left if "parametrizations" not in key} <= set(
        report.floats
    )
    assert not [key for key in left if "expert" in key and "bias" not in key and "router" not in key]

    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)
    assert type(loaded) is type(model) and torch.equal(run(loaded), result)
    assert sum(each.nbytes for each in loaded.parameters()) == report.nbytes
