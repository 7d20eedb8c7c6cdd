"""The product as a torch operator: compiled, exported, traced and trained through."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

import pyquant
from pyquant.torch import QuantizedWeight, quantize_model
from pyquant.torch.weight import make_weight

IDS, OTHER_IDS = torch.arange(20).view(2, 10), torch.arange(50, 92).view(3, 14)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.fixture(params=["gpt2", "falcon", "mixtral", "encoder"])
def model(request, make_model):
    torch.manual_seed(0)
    torch.compiler.reset()
    if request.param == "encoder":
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        return quantize_model(
            nn.Sequential(nn.Embedding(100, 32), layer), "q4_0", activations="float32"
        ).eval()
    return Logits(
        quantize_model(make_model(request.param, num_hidden_layers=1), "q4_0", activations="float32")
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_it_compiles_whole(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for ids in (IDS, OTHER_IDS):
        assert_same(compiled(ids), model(ids))


def test_it_exports(model):
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    program, file = torch.export.export(model, (IDS,), dynamic_shapes=(sizes,)), io.BytesIO()
    assert "pyquant.linear" in str(program.graph)
    torch.export.save(program, file)
    for each in (program, torch.export.load(file), program.run_decompositions()):
        assert_same(each.module()(OTHER_IDS), model(OTHER_IDS))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_it_traces(model):
    traced, file = torch.jit.trace(model, IDS), io.BytesIO()
    torch.jit.save(traced, file)
    for each in (traced, torch.jit.load(io.BytesIO(file.getvalue()))):
        assert_same(each(IDS + 30), model(IDS + 30))


def test_a_graph_packed_elsewhere_is_refused():
    blocks = torch.zeros(4, 18, dtype=torch.uint8)
    with pytest.raises(ValueError, match="packed for neon by pyquant"):
        torch.ops.pyquant.linear(
            torch.ones(32), blocks, None, None, "q4_0", "neon by pyquant 0.0", "int8", None
        )


@pytest.mark.parametrize("inputs", [(5, 32), (5, 2, 32)])
def test_gradients_pass_through_experts(inputs):
    torch.manual_seed(0)
    weight = make_weight(pyquant.quantize(torch.randn(4, 8, 32), "q4_0"), activations="float32")
    x, bias = torch.randn(inputs, requires_grad=True), torch.randn(4, 8, requires_grad=True)
    ids, direction = torch.randint(4, (5, 2)), torch.randn(5, 2, 8)
    expected = (weight.dequantize()[ids] @ x.view(5, -1, 32, 1))[..., 0] + bias[ids]
    actual = weight.linear(x, bias, ids)
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(y, (x, bias), direction) for y in (actual, expected)))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "falcon", "mixtral"])
def test_lora_adapters_train_on_top(make_model, tmp_path, kind):
    peft = pytest.importorskip("peft")
    base = quantize_model(make_model(kind), "q4_0")
    fresh, before = copy.deepcopy(base), copy.deepcopy(base.state_dict())
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(8):
        loss = model(IDS, labels=IDS).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    model.save_pretrained(tmp_path)
    assert torch.equal(peft.PeftModel.from_pretrained(fresh, tmp_path)(IDS).logits, model.eval()(IDS).logits)
    with pytest.raises(RuntimeError, match="frozen"):
        model.merge_adapter()
    assert_same(model.unload().state_dict(), before)
    assert isinstance(base.lm_head.weight, QuantizedWeight)


def test_a_classifier_trains_beside_the_adapters(make_model):
    peft = pytest.importorskip("peft")
    base = transformers.LlamaForSequenceClassification(make_model(pad_token_id=0).config)
    model = peft.get_peft_model(quantize_model(base, "q4_0"), peft.LoraConfig(task_type="SEQ_CLS"))
    model(IDS, labels=torch.tensor([0, 1])).loss.backward()
    assert model.score.modules_to_save["default"].weight.grad.abs().sum() > 0
