import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import pyquant
from pyquant.torch import QuantizedEmbedding, QuantizedLinear, load_model, quantize_model
from pyquant.torch.matrices import linear_layers, weight_of

IDS = torch.arange(40).view(2, 20)


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_it_computes_what_torch_does_with_the_decoded_weights(make_model, kind, tied):
    expected = make_model(kind, tie_word_embeddings=tied)
    ends = expected.get_input_embeddings().weight.detach(), expected.lm_head.weight.detach()
    for weight in ends[tied:]:
        weight.copy_(torch.from_numpy(np.asarray(pyquant.quantize(weight, "q8_0"))))
    for weight in map(weight_of, linear_layers(expected.base_model).values()):
        weight.copy_(torch.from_numpy(np.asarray(pyquant.quantize(weight, "q4_0"))))
    model = quantize_model(make_model(kind, tie_word_embeddings=tied), "q4_0", activations="float32")
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=1e-4)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    options = {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(IDS, **options), expected.generate(IDS, **options))


def test_the_float_weights_are_freed(make_model):
    model = make_model()
    matrices = [weakref.ref(weight) for weight in model.parameters() if weight.ndim == 2]
    quantize_model(model, "q4_0")
    gc.collect()
    assert matrices and not any(matrix() is not None for matrix in matrices)


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": False}, {"activations": "float32"}),
        ("llama", {}, {"embedding_type": None, "activation_scales": {"model.layers.0.mlp.up_proj": 30.1}}),
        ("gpt2", {}, {"skip": ["transformer.h.1.mlp.c_fc"]}),
        ("gpt_neox", {"tie_word_embeddings": False}, {}),
        ("gemma2", {"head_dim": 16}, {}),
    ],
)
def test_it_saves_and_loads(make_model, tmp_path, kind, changes, options):
    model = quantize_model(make_model(kind, **changes), "q3_0", **options)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    other = quantize_model(make_model(kind, **changes), "q5_1", **options | {"activation_scales": None})
    other.load_state_dict(model.state_dict())
    for twin in (load_model(tmp_path), other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))


def test_a_model_from_a_gguf_saves_and_loads(files, tmp_path):
    model = quantize_model(load_model(files / "llama.gguf"), "q4_0")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(model))


def test_bfloat16_models_stay_bfloat16(make_model, tmp_path):
    model = quantize_model(make_model().bfloat16(), "q8_0")
    assert logits(model).dtype == torch.bfloat16
    torch.testing.assert_close(logits(model).float(), logits(make_model()), atol=0.2, rtol=0)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(load_model(tmp_path)), logits(model), atol=0.1, rtol=0)


def test_a_static_scale_rounds_and_clips(normal):
    w, x = pyquant.quantize(normal(8, 64), "q4_0"), normal(3, 64)
    expected = np.clip(np.rint(x * 100), -127, 127) / 100 @ np.asarray(w).T
    actual = QuantizedLinear(w, activation_scale=100)(torch.from_numpy(x))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_gradients_pass_through(normal):
    w, x = pyquant.quantize(normal(8, 64), "q4_0"), torch.ones(3, 64, requires_grad=True)
    QuantizedLinear(w)(x).sum().backward()
    np.testing.assert_allclose(x.grad[0], np.asarray(w).sum(axis=0), atol=1e-5)


def test_torch_has_one_thread_inside_and_its_own_after_an_error(make_model):
    model, inside = quantize_model(make_model(), "q4_0"), []
    model.model.norm.register_forward_hook(lambda *_: inside.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    logits(model)
    with pytest.raises(IndexError):
        model(torch.tensor([[9999]]))
    after = torch.get_num_threads()
    torch.set_num_threads(1)
    assert (inside, after) == ([1], 2)


def test_an_error_names_the_layer_and_changes_nothing(make_model):
    model = make_model()
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj.*importance"):
        quantize_model(model, "q4_0", importance={"model.layers.1.mlp.down_proj": np.ones(5)})
    with pytest.raises(ValueError, match="no linear layer 'typo'"):
        quantize_model(model, "q4_0", skip=["typo"])
    assert torch.equal(logits(model), logits(make_model()))


def test_negative_tokens_are_refused(normal):
    with pytest.raises(IndexError, match="out of range"):
        QuantizedEmbedding(pyquant.quantize(normal(4, 32), "q8_0"))(torch.tensor([-1]))
