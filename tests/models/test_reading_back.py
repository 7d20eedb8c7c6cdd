"""GGUF to transformers' model, which must be the one that transformers makes of the checkpoint."""

import numpy as np
import pytest

import pyquant
from pyquant import models
from pyquant.files import Model
from pyquant.models.families import FAMILIES

from . import tiny

FLOATS = [name for name in tiny.CASES | tiny.BEYOND_THE_CONVERTER if not name.endswith(("fp8", "mxfp4"))]


def parameters(model, network):
    return {
        name: models.to_parameter([(link, model.stored[link.tensor].float32()) for link in links])
        for name, links in network.parameters.items()
    }


@pytest.mark.parametrize("case", FLOATS)
def test_tensors_and_settings_go_round(checkpoints, case):
    model = models.load(checkpoints(case))
    network = models.from_gguf(model)
    for name, values in parameters(model, network).items():
        for link in network.parameters[name]:
            assert np.allclose(link.to_tensor(values), model.stored[link.tensor].float32(), rtol=1e-6, atol=0)
        if not network.parameters[name][0].per_expert:
            assert np.allclose(values, tiny.weights(name, values.shape), rtol=0, atol=1e-6)
    assert models.from_config(network.config).config == network.config


@pytest.mark.parametrize("case", FLOATS)
def test_transformers_computes_the_same_from_the_gguf(checkpoints, tmp_path, case):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pyquant.quantize_file(checkpoints(case), tmp_path / "out.gguf", "f32")
    file = pyquant.load(tmp_path / "out.gguf")
    network = models.from_gguf(file)
    kind = transformers.AutoModel if case == "bert" else transformers.AutoModelForCausalLM
    ours = kind.from_config(transformers.AutoConfig.for_model(**network.config), attn_implementation="eager")
    state = {name: torch.from_numpy(values) for name, values in parameters(file, network).items()}
    missing, unexpected = ours.eval().load_state_dict(state, strict=False)
    assert not unexpected and set(missing) <= {"lm_head.weight", "pooler.dense.weight", "pooler.dense.bias"}
    tokens = torch.arange(3, 99)[None]
    with torch.no_grad():
        wanted = tiny.in_transformers(checkpoints(case))(tokens)[0]
        assert (ours(tokens)[0] - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("case", FLOATS)
def test_a_model_converts_the_same_after_transformers_has_saved_it(checkpoints, tmp_path, case):
    pytest.importorskip("transformers")
    tiny.in_transformers(checkpoints(case)).save_pretrained(
        tmp_path, save_original_format=case in ("mixtral", "qwen35moe")
    )
    before, after = (models.load(folder, tokenizer=False) for folder in (checkpoints(case), tmp_path))
    first, second = models.from_gguf(before), models.from_gguf(after)
    assert first.config | {"mtp_num_hidden_layers": 0} == second.config | {"mtp_num_hidden_layers": 0}
    for name in (name for name, link in first.links.items() if not link.idle):
        assert np.array_equal(before.stored[name].float32(), after.stored[name].float32())


# Fields of transformers' configs that do not change what a network computes from text.
NO_EFFECT = "dropout|pdrop|_token_id|initializer_range|use_cache|pretraining_tp|router_|summary_|_and_upcast"
READ_BY_HAND = {
    "qwen2": {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"},
    "qwen3": {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"},
    "qwen3_moe": {"use_sliding_window", "sliding_window"},
    "gemma4_text": {"use_bidirectional_attention"},
    "gemma4_unified_text": {"use_bidirectional_attention"},
    "phi3": {"sliding_window"},
    "gpt_oss": {"hidden_act"},  # which its experts never read
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_in_transformers_is_known_and_has_its_default(family):
    theirs = pytest.importorskip("transformers").CONFIG_MAPPING[family.model_type]
    defaults = {name: theirs.__dataclass_fields__[name].default for name in theirs.__annotations__}
    known = {name for base in family.__mro__ for name in vars(base).get("__annotations__", ())}
    known |= family.fixed.keys() | READ_BY_HAND.get(family.model_type, set())
    assert [n for n in defaults.keys() - known if not any(word in n for word in NO_EFFECT.split("|"))] == []
    ours = {name: getattr(family, name) or None for name in defaults if hasattr(family, name)}
    assert ours == {name: defaults[name] or None for name in ours}


def edited(model, keys, tensors=()):
    stored = {name: tensor for name, tensor in (model.stored | dict(tensors)).items() if tensor}
    metadata = {key: value for key, value in (model.metadata | keys).items() if value is not None}
    return Model(model.path, stored, metadata, files=(), container="gguf")


def test_absent_and_older_keys_mean_what_they_do_to_llama_cpp(checkpoints):
    keys = {"llama.rope.freq_base": None, "llama.rope.scale_linear": 2.0, "llama.expert_count": 0}
    config = models.from_gguf(edited(models.load(checkpoints("mistral")), keys)).config
    assert config["rope_parameters"] == {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}


def test_what_would_go_unused_is_refused(checkpoints):
    model = models.load(checkpoints("qwen3"))
    norm = model.stored["blk.0.attn_q_norm.weight"]
    for keys, tensors, message in [
        ({"qwen3.attention.scale": 0.5}, {}, "qwen3.attention.scale of 0.5 would go unused"),
        ({"qwen3.attention.causal": False}, {}, "attention.causal"),
        ({"qwen3.attention.value_length": 64}, {}, "value_length"),
        ({"qwen3.rope.dimension_count": 64}, {}, "partial_rotary_factor"),
        ({"qwen3.feed_forward_length": 256}, {}, "ffn_gate.weight' has shape"),
        ({}, {"rope_freqs.weight": norm}, r"rope_freqs.weight\) would go unused"),
        ({}, {"output_norm.weight": None}, "lacks 1 tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.from_gguf(edited(model, keys, tensors))
    with pytest.raises(models.UnknownArchitecture):
        models.from_gguf(edited(model, {"general.architecture": "bloom"}))
