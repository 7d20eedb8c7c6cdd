"""`quantize_model` on the ways in which modules hold and use their weights."""

import copy
import io
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import pyquant
from pyquant.torch import QuantizedLinear, QuantizedWeight, load_model, quantize_model

RELEASED = Path(__file__).parents[1] / "released" / "torch"
IDS = torch.arange(12).view(1, 12)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_near(actual, expected):
    """As near as q8_0 comes."""
    assert actual.shape == expected.shape and (actual - expected).norm() < 0.03 * expected.norm()


def never_decode(monkeypatch):
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda w: pytest.fail(f"{w} was decoded whole"))


# ---- A weight behaves as a tensor

USES = {
    "linear": lambda w, x: nn.functional.linear(x, weight=w, bias=x[0, 0, :48]),
    "x @ w.T": lambda w, x: x.transpose(0, 1) @ w.T,
    "w @ x": lambda w, x: w @ x.mT,
    "w @ vector": lambda w, x: w @ x[0, 0],
    "addmm": lambda w, x: torch.addmm(x[0, :, :48], x[0], w.t()),
    "scaled addmm": lambda w, x: torch.addmm(x[0, :, :48], x[0], w.t(), alpha=2),
    "x @ w": lambda w, x: x[..., :48] @ w,
    "w.T @ x": lambda w, x: w.T @ x[0, 0, :48],
    "w @ w.T": lambda w, x: w @ w.T,
    "einsum": lambda w, x: torch.einsum("btk,nk->btn", x, w),
    "row": lambda w, x: w[3] + w[-1],
    "rows": lambda w, x: x @ w[5:20:2].T,
    "columns": lambda w, x: w[:, 3:9] * 1,
    "listed rows": lambda w, x: w[torch.tensor([[1, 7], [0, -1]])],
    "index_select": lambda w, x: w.index_select(0, torch.tensor([4, 2])),
    "chunk": lambda w, x: x @ w.chunk(3)[1].T,
    "heads": lambda w, x: x @ w.view(2, 24, 64).mT,
    "flat": lambda w, x: w.reshape(-1)[:100] + 0,
    "cat": lambda w, x: torch.cat([w, w.data]),
    "normalize": lambda w, x: nn.functional.normalize(w),
    "double": lambda w, x: x.double() @ w.double().T,
    "clone": lambda w, x: w.clone().add_(1),
    "like": lambda w, x: torch.ones_like(w) + w.new_ones(64),
    "numpy": lambda w, x: torch.tensor(np.asarray(w) + w.detach().numpy() + w.tolist()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.Linear, nn.Embedding])
def test_any_use_of_a_weight_gives_what_its_values_would(kind, mode):
    layer = nn.Linear(64, 48) if kind is nn.Linear else nn.Embedding(48, 64)
    values = torch.from_numpy(pyquant.dequantize(pyquant.quantize(layer.weight, "q8_0")))
    weight, x = quantize_model(layer, "q8_0", activations="float32").weight, torch.randn(2, 5, 64)
    for name, use in USES.items():
        with mode():
            torch.testing.assert_close(use(weight, x), use(values, x), atol=1e-4, rtol=1e-4, msg=name)


def test_a_weight_refuses_changes_that_it_would_lose():
    layer = quantize_model(nn.Linear(32, 8), "q8_0")
    before, ones = layer.weight.dequantize(), torch.ones(8, 32)
    changes = [
        lambda w: w.add_(1),
        lambda w: w.data.mul_(2),
        lambda w: w.data.copy_(ones),
        lambda w: w.__setitem__(0, 1),
        lambda w: w[0].zero_(),
        lambda w: w.view(-1).zero_(),
        lambda w: w.data[:, :3].zero_(),
        lambda w: setattr(w, "data", ones),
        lambda w: torch.add(ones, 1, out=w),
        nn.init.xavier_uniform_,
        lambda w: w.requires_grad_(),
        lambda w: setattr(w, "requires_grad", True),
    ]
    for change in changes:
        with pytest.raises(RuntimeError, match="frozen"):
            change(layer.weight)
    with pytest.raises(RuntimeError, match="no format"):
        layer.load_state_dict(nn.Linear(32, 8).state_dict())
    assert torch.equal(layer.weight.dequantize(), before)


def test_a_model_changes_dtype_and_shares_memory(make_model):
    model = quantize_model(make_model(), "q8_0")
    expected = model(IDS).logits
    assert model.to(torch.bfloat16)(IDS).logits.dtype == model.lm_head.weight.dtype == torch.bfloat16
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_near(model.float().cpu().share_memory()(IDS).logits, expected)
    with pytest.raises(ValueError, match="CPU"):
        model.to("meta")


# ---- Kinds of modules


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torchs_own_transformer_runs_on_the_kernels(mode, monkeypatch):
    model = nn.Transformer(64, 4, 1, 1, 96, batch_first=True).eval()
    inputs, mask = (torch.randn(2, 7, 64), torch.randn(2, 5, 64)), torch.arange(7) >= torch.tensor([[7], [4]])
    masks = {"src_key_padding_mask": mask, "memory_key_padding_mask": mask}
    expected = model(*inputs, **masks)
    assert quantize_model(model, "q8_0").quantization_report.floats == {}
    never_decode(monkeypatch)
    with mode():
        assert_near(model(*inputs, **masks), expected)


def test_subclasses_keep_their_own_forward_and_share_one_copy(monkeypatch):
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 3

    class Negated(nn.Linear):
        def forward(self, x):
            return -(x @ self.weight.T)

    model = nn.Sequential(Scaled(40, 32), Negated(32, 32), Negated(32, 40))
    model[2].weight = model[0].weight
    expected = model(IDS)
    quantize_model(model, "q8_0")
    never_decode(monkeypatch)
    assert_near(model(IDS), expected)
    assert model[2].weight is model[0].weight and model.quantization_report.floats == {}


def test_hooks_and_references_stay_good():
    layer = nn.Linear(32, 8)
    model, x = nn.Sequential(layer), torch.randn(3, 32)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    handle = layer.register_forward_hook(lambda _, inputs, output: output * 2)
    expected = model(x)
    assert quantize_model(model, "q8_0")[0] is layer and isinstance(layer, QuantizedLinear)
    assert_near(model(x), expected)
    handle.remove()
    assert_near(model(x), expected / 2)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights_are_taken_as_they_now_are(wrap):
    trained, model = (nn.Sequential(wrap(nn.Linear(32, 8))).eval() for _ in range(2))
    model.load_state_dict(trained.state_dict())
    x = torch.randn(3, 32)
    assert_near(quantize_model(model, "q8_0")(x), trained(x))
    assert set(model.state_dict()) == {"0.weight", "0.format", "0.bias"}


def test_experts_that_stay_in_floats_run_beside_quantized_ones(make_model):
    model = make_model("mixtral", intermediate_size=48)
    expected = model(IDS).logits
    report = quantize_model(model, "q8_0").quantization_report
    assert report.formats["model.layers.0.mlp.experts.gate_up_proj"] == "q8_0"
    assert "rows of 48" in report.floats["model.layers.0.mlp.experts.down_proj"]
    assert_near(model(IDS).logits, expected)


def test_each_expert_takes_its_own_importance(make_model):
    model, name = make_model("mixtral"), "model.layers.0.mlp.experts.down_proj"
    importance = np.random.default_rng(0).exponential(size=(8, 96))
    expected = pyquant.quantize(model.get_parameter(name), "q4_0", importance=importance)
    quantize_model(model, "q4_0", importance={name: importance})
    np.testing.assert_array_equal(model.state_dict()[name], expected.data)


# ---- The report


def test_what_falls_back_or_stays_in_floats_is_reported(caplog):
    widths = {"fits": 256, "falls": 384, "stays": 50, "skipped": 256}
    model = nn.ModuleDict({name: nn.Linear(width, 8, bias=False) for name, width in widths.items()})
    model["conv"] = nn.Conv1d(8, 8, 3, bias=False)
    with caplog.at_level(logging.WARNING):
        report = quantize_model(model, "q4_k", skip=["skipped"]).quantization_report
    assert report.formats == {"fits": "q4_k", "falls": "q5_0"} and model["falls"].weight.format == "q5_0"
    assert report.notes == [
        "falls fell back: q4_k's blocks of 256 do not divide rows of 384, so q5_0 is used.",
        "stays stayed in floats: q4_k's blocks of 256 do not divide rows of 50.",
        "skipped stayed in floats: named in skip.",
        "conv stayed in floats: there is no kernel for convolutions.",
    ]
    assert (report.float_weights, report.nbytes) == (8 * 330, 8 * (144 + 264 + 4 * 330))
    assert str(report) in caplog.text


def test_a_second_call_quantizes_what_the_first_skipped(make_model):
    model = quantize_model(make_model(), "q4_0", skip=["model.layers.1"])
    formats = quantize_model(model, "q8_0").quantization_report.formats
    assert [formats[f"model.layers.{index}.mlp.up_proj"] for index in range(2)] == ["q4_0", "q8_0"]
    with pytest.raises(ValueError, match="already quantized"):
        quantize_model(model, "q8_0")


# ---- Saving


@pytest.mark.parametrize("quantized_last", [True, False])
@pytest.mark.parametrize("sharded_last", [True, False])
def test_the_last_save_in_a_folder_is_the_one_loaded(make_model, tmp_path, quantized_last, sharded_last):
    models, sizes = [make_model(), quantize_model(make_model(), "q4_0")], ["1GB", "30KB"]
    models[not quantized_last].save_pretrained(tmp_path, max_shard_size=sizes[not sharded_last])
    models[quantized_last].save_pretrained(tmp_path, max_shard_size=sizes[sharded_last])
    assert torch.equal(load_model(tmp_path)(IDS).logits, models[quantized_last](IDS).logits)


def test_a_float_model_loads_as_the_class_that_was_saved(tmp_path):
    config = transformers.BertConfig(vocab_size=16, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    transformers.BertModel(config).save_pretrained(tmp_path)
    assert type(load_model(tmp_path)) is transformers.BertModel


@pytest.mark.parametrize("lost", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_missing_weight_is_named(make_model, tmp_path, lost):
    model = quantize_model(make_model(), "q4_0")
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k != lost})
    with pytest.raises(ValueError, match=f"no weights for {lost}"):
        load_model(tmp_path)


def test_a_model_that_was_quantized_in_part_saves(make_model, tmp_path):
    model = make_model("mixtral")
    quantize_model(model.model.layers[1], "q4_0")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="save_original_format=False"):
        load_model(tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert torch.equal(load_model(tmp_path)(IDS).logits, model(IDS).logits)


def test_a_loaded_model_does_not_change_with_its_file(make_model, tmp_path):
    quantize_model(make_model(), "q4_0").save_pretrained(tmp_path)
    model, path = load_model(tmp_path), tmp_path / "model.safetensors"
    expected = model(IDS).logits
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(model(IDS).logits, expected)


def test_copies_of_a_mixture_of_experts_stand_alone(make_model):
    model, file = quantize_model(make_model("mixtral"), "q4_0"), io.BytesIO()
    torch.save(model, file)
    twins = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected = model(IDS).logits
    model.load_state_dict(quantize_model(make_model("mixtral"), "q2_0").state_dict())
    assert not torch.equal(model(IDS).logits, expected)
    assert all(torch.equal(twin(IDS).logits, expected) for twin in twins)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "sequential"])
def test_models_saved_by_the_first_release_load(name):
    if name == "sequential":
        actual = pickle.loads((RELEASED / "sequential.pickle").read_bytes())(IDS)
    else:
        actual = load_model(RELEASED / name)(IDS).logits
    torch.testing.assert_close(
        actual, load_file(RELEASED / "outputs.safetensors")[name], atol=1e-3, rtol=1e-3
    )


def test_compare_judges_a_quantized_weight_by_its_format():
    layer = nn.Linear(256, 64)
    floats = layer.weight.detach().clone()
    weight = quantize_model(layer, "q4_0").weight
    report = pyquant.compare(floats, weight)
    assert report.ok and report.actual.type == "q4_0"
    assert not pyquant.compare(2 * floats, weight).ok
