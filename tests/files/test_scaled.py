"""Checkpoints that are quantized already."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import pyquant
from pyquant.quantizing import converting

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.fixture
def checkpoint(tmp_path):
    def write(tensors, **settings):
        save_file(tensors, tmp_path / "model.safetensors")
        if settings:
            (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
        return tmp_path

    return write


@pytest.mark.parametrize(
    "shape, grid, block, name, settings",
    [
        ((70, 96), (), (70, 96), "weight_scale", {}),
        ((70, 96), (1,), (70, 96), "scale_weight", {}),
        ((70, 96), (70,), (1, 96), "weight_scale", {}),
        ((70, 96), (70, 1), (1, 96), "qscale_weight", {}),
        ((70, 96), (70, 3), (1, 32), "scale", {}),
        ((192, 320), (2, 3), (128, 128), "weight_scale_inv", {}),
        ((192, 320), (2, 4), (96, 96), "weight_scale_inv", {"weight_block_size": [96, 96]}),
        ((3, 20, 64), (3,), (1, 20, 64), "weight_scale", {}),
        ((3, 20, 64), (3, 1, 64), (1, 20, 1), "weight_scale", {}),
        ((3, 20, 64), (3, 2, 4), (1, 16, 16), "weight_scale_inv", {"weight_block_size": [16, 16]}),
    ],
)
def test_fp8_scales_are_applied(checkpoint, target, rng, monkeypatch, shape, grid, block, name, settings):
    monkeypatch.setattr(converting, "PIECE_WEIGHTS", 2048)
    codes = (rng.standard_normal(shape) * 50).astype(E4M3 if grid else E5M2)
    scales = np.asarray(rng.uniform(1e-4, 1e-3, grid), ml_dtypes.bfloat16 if settings else np.float32)
    padded = scales.reshape(grid + (1,) * (len(shape) - len(grid))).astype(np.float32)
    expected = (
        codes.astype(np.float32) * np.kron(padded, np.ones(block, np.float32))[tuple(map(slice, shape))]
    )
    tensors = {"a.weight": codes, f"a.{name}": scales, "a.input_scale": np.ones(1, np.float32)}
    source, options = checkpoint(tensors, **settings), {"keep_names": True, "allow_requantize": True}

    report = pyquant.quantize_file(source, target, "f32", **options)
    np.testing.assert_equal(dict(pyquant.load(target)), {"a.weight": expected})
    assert "scales applied: 1 tensor" in report.notes[0] and "a.input_scale" in report.notes[1]
    pyquant.quantize_file(source, target, "q8_0", **options)
    np.testing.assert_array_equal(
        pyquant.load(target)["a.weight"].data, pyquant.quantize(expected, "q8_0").data
    )


def test_fp8_that_no_mix_quantizes_is_scaled_too(checkpoint, target):
    tensors = {"mlp.gate.weight": np.full((2, 32), 3, E4M3), "mlp.gate.weight_scale": np.array(0.5, "f4")}
    pyquant.quantize_file(checkpoint(tensors), target, "q4_0")
    np.testing.assert_equal(dict(pyquant.load(target)), {"mlp.gate.weight": np.full((2, 32), 1.5)})


@pytest.mark.parametrize(
    "others, settings, cause",
    [
        ({"a.weight_scale": np.ones(3, "f4")}, {}, "not floats for the tensor, each row or each block"),
        ({"a.weight_scale": np.ones((6, 1), "u1")}, {}, "has u8 scales"),
        ({"a.weight_scale": np.ones(1, "f4"), "a.weight_zero_point": np.ones(1, "f4")}, {}, "zero point"),
        ({"a.w_scale_factor": np.ones(1, "f4")}, {}, "does not know how 'a.w_scale_factor' scales it"),
        ({}, {"quant_method": "fp8"}, "it has no scale"),
    ],
)
def test_fp8_that_cannot_be_decoded_is_refused(checkpoint, target, others, settings, cause):
    source = checkpoint({"a.weight": np.ones((6, 32), E4M3), **others}, **settings)
    with pytest.raises(ValueError, match=cause):
        pyquant.quantize_file(source, target, "q8_0", allow_requantize=True, keep_names=True)


@pytest.mark.parametrize(
    "dtypes, settings, scheme",
    [
        ({"weight": "u1", "weight.absmax": "f4"}, {}, "bitsandbytes"),
        ({"weight": "f2", "weight.quant_state.bitsandbytes__nf4": "u1"}, {}, "bitsandbytes"),
        ({"weight": "i1", "SCB": "f4"}, {}, "bitsandbytes"),
        ({"qweight": "i4", "qzeros": "i4", "scales": "f2", "g_idx": "i4"}, {}, "GPTQ,"),
        ({"qweight": "i4", "qzeros": "i4", "scales": "f2"}, {"quant_method": "awq"}, "AWQ"),
        ({"weight_packed": "i4", "weight_scale": "f2"}, {}, "compressed-tensors"),
        ({"weight": "u4", "scales": "f2", "biases": "f2"}, {}, "MLX"),
        ({"down_proj_blocks": "u1", "down_proj_scales": "u1"}, {}, "MXFP4"),
        ({"weight": "u1", "weight_scale": "f4"}, {"quant_method": "bitnet"}, "bitnet"),
        ({"weight": "i1"}, {}, "i8 weights"),
    ],
)
def test_packed_integers_are_refused_by_scheme(checkpoint, target, cli, dtypes, settings, scheme):
    source = checkpoint({f"a.{name}": np.ones((4, 32), dtype) for name, dtype in dtypes.items()}, **settings)
    words = "q4_k_m", "--keep-names", "--allow-requantize"
    assert scheme in cli("quantize", source, target, *words, status=2).err and not target.exists()


def test_integers_that_are_not_weights_are_no_scheme(checkpoint, target, weights):
    tensors = {"a.weight": weights, "a.scales": weights[0], "position_ids": np.ones((2, 8), np.int64)}
    assert pyquant.quantize_file(checkpoint(tensors), target, "q4_0").tensors["a.weight"].type == "q4_0"
