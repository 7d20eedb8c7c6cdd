import json

import numpy as np
import pytest

import pyquant
from pyquant.core.registry import FORMATS


def test_lists_metadata_tensors_and_the_method(cli, model, target):
    written = pyquant.quantize_file(model, target, "q4_0", method="mad")
    lines = [line.split() for line in cli("inspect", target).out.splitlines()]
    assert ["llama.block_count", "2"] in lines and ["Method:", "mad"] in lines
    assert ["blk.0.attn_q.weight", "q4_0", "2", "x", "256", "4.5", "288"] in lines
    report = json.loads(cli("inspect", target, "--json").out)
    assert report["ok"] and report["bits_per_weight"] == written.bits_per_weight
    assert report["metadata"] == pyquant.load(target).metadata


@pytest.mark.parametrize(
    "format, at",
    [("q4_0", 0), ("q4_1", 2), ("q4_k", 2), ("q6_k", 208), ("iq3_s", 0), ("tq2_0", 64), ("q1_0", 0)],
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_finds_non_finite_scales(cli, target, weights, format, at, value):
    q = pyquant.quantize(weights, format)
    q.data[5, at : at + 2] = np.array([value], np.float16).view(np.uint8)
    pyquant.save(target, {"w": q})
    first = 5 * 256 // FORMATS[format].block_size
    assert (
        f"w has non-finite scales in 1 block(s), from block {first}" in cli("inspect", target, status=1).out
    )
    cli("inspect", target, "--no-check")


def test_spots_q4_0_that_never_uses_minus_8(cli, target, weights):
    tensors = {method: pyquant.quantize(weights, "q4_0", method=method) for method in ("ggml", "symmetric")}
    pyquant.save(target, {**tensors, "zeros": pyquant.quantize(0 * weights, "q4_0")})
    assert "1 tensor (symmetric); quantizing again from the original" in cli("inspect", target).out


def test_a_files_text_stays_text(cli, target, weights):
    text = "[red]\x1b[2J\udcff"
    pyquant.save(target, {text: weights}, {text: [text], "pyquant.method": text, "nan": float("nan")})
    for words in (("inspect", target), ("quantize", target, "q4_0", "--dry-run")):
        printed = cli(*words).out
        assert "\x1b" not in printed and r"[red]\x1b[2J\udcff" in printed
        assert text in json.loads(cli(*words, "--json").out)["tensors"]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_name_that_the_terminal_cannot_show_is_escaped(target, fresh_python, encoding):
    q = pyquant.quantize(np.ones((2, 32)), "q4_0")
    q.data[0, :2] = 255
    pyquant.save(target, {"вес": q})
    code = f"import pyquant.cli; assert pyquant.cli.main(['inspect', {str(target)!r}]) == 1"
    assert fresh_python(code, PYTHONIOENCODING=encoding).count(r"\u0432\u0435\u0441") == 2
