"""Our bytes against ggml_quantize_chunk's, on real weights."""

import numpy as np
import pytest

import pyquant
from bench.ggml import GGML_FORMATS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = [
    f"model.layers.{n}.{part}.weight" for n in (0, 11, 29) for part in ("self_attn.k_proj", "mlp.down_proj")
]
COLUMNS = 1536  # a multiple of every block size


@pytest.fixture(scope="module")
def model():
    return pyquant.load(pytest.importorskip("huggingface_hub").hf_hub_download(MODEL, "model.safetensors"))


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "importance"])
@pytest.mark.parametrize("format", GGML_FORMATS)
def test_every_isa_writes_ggmls_bytes(peer, model, format, weighted):
    x = np.concatenate([model[name].reshape(-1, COLUMNS)[:64] for name in LAYERS])
    # Real mean squares, as uneven as an importance matrix's.
    importance = np.square(model[LAYERS[-1]][:4].astype(np.float32)).mean(axis=0) if weighted else None
    expected = peer.quantizer(x.astype(np.float32), format, importance)()
    for isa in pyquant.isas():
        ours = pyquant.quantize(x, format, method="ggml", importance=importance, isa=isa)
        np.testing.assert_array_equal(ours.data, expected, err_msg=isa)
