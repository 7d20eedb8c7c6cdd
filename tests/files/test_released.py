"""Files that version 0.1.0 wrote open whole. The digests are of the values that it read from them."""

import hashlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import pyquant
from pyquant.files import imatrix

RELEASED = Path(__file__).parents[1] / "released"


def digest(tensors):
    return hashlib.sha256(b"".join(np.asarray(tensor).tobytes() for tensor in tensors)).hexdigest()[:16]


def test_a_quantized_model(target, cli):
    model = pyquant.load(RELEASED / "quantized.gguf")
    assert digest(model.values()) == "8d11e8c87afcc05a"
    assert model.metadata["pyquant.methods_by_type"] == ["q4_0=calibrated", "q4_0=rmse", "q6_k=ggml"]
    assert "Method: calibrated" in cli("inspect", model.path).out
    pyquant.save(target, model)
    assert target.read_bytes() == model.path.read_bytes()


def test_an_importance_matrix():
    importance, metadata = imatrix.read(RELEASED / "importance.gguf")
    expected = {"blk.0.attn_q.weight": [range(1, 257)], "blk.0.ffn_up_exps.weight": [[2] * 256, [1] * 256]}
    np.testing.assert_equal(importance, {name: np.array(rows) for name, rows in expected.items()})
    assert metadata["imatrix.datasets"] == ["notes.txt"]


@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 2 pickled the arrays")
def test_pickled_tensors(target):
    tensors = pickle.loads((RELEASED / "tensors.pickle").read_bytes())
    opaque = tensors.pop("opaque")
    assert digest(tensors.values()) == "f3ef2d6b2334a855" and type(tensors["packed"]) is pyquant.PackedTensor
    pyquant.save(target, {"w": opaque})
    saved = pyquant.load(target)["w"]
    assert (saved.format, saved.data.tobytes()) == ("iq2_xxs", bytes(range(66)))
