"""pyquant stats"""

import json
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import pyquant
from pyquant.cli import main

SHAPES = {"blk.10.up": (8, 256), "blk.2.up": (8, 256), "blk.2.$down_{$": (2, 8, 96), "blk.2.norm": (256,)}
RNG = np.random.default_rng(0)
TENSORS = {name: RNG.standard_normal(shape).astype(np.float16) for name, shape in SHAPES.items()}


@pytest.fixture
def stats(tmp_path, capsys):
    def run(*words, status=0, tensors=TENSORS):
        save_file(tensors, tmp_path / "model.safetensors")
        assert main(["stats", str(tmp_path), *words]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in words else out

    return run


def test_totals_are_those_of_the_gguf_package(stats):
    report = stats("--type", "q4_0,Q5_1", "--json", "--histogram")
    assert list(report["tensors"])[-1] == "blk.10.up" and report["skipped"] == {"blk.2.norm": "not a matrix"}
    x = np.concatenate([x.ravel() for x in TENSORS.values() if x.ndim > 1]).astype(np.float32)
    for total, kind in zip(report["total"], ("Q4_0", "Q5_1"), strict=True):
        kind = gguf.GGMLQuantizationType[kind]
        errors = np.abs(gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind) - x.astype(np.float64))
        assert (total["mse"], total["max_error"]) == pytest.approx((np.mean(errors**2), errors.max()))
        assert (total["median"], total["p95"]) == pytest.approx(np.percentile(errors, [50, 95]), rel=0.01)
        assert total["histogram"]["counts"] == np.histogram(errors, total["histogram"]["edges"])[0].tolist()


def test_methods_apply_where_they_suit(stats):
    words = "--type", "q4_0,q4_1", "--method", "symmetric,full_range"
    totals = {(t["type"], t["method"]): t["rmse"] for t in stats(*words, "--json")["total"]}
    assert list(totals) == [("q4_0", "symmetric"), ("q4_0", "full_range"), ("q4_1", "ggml")]
    assert totals["q4_0", "full_range"] < totals["q4_0", "symmetric"]
    assert "q4_1 cannot use symmetric or full_range, and keeps its default" in stats(*words, "--histogram")


def test_choices_that_take_different_tensors(stats):
    report = stats("--type", "q4_0,q4_k", "--json")
    assert [total["count"] for total in report["total"] + report["common"]] == [5632, 4096, 4096, 4096]
    assert "rows of 96 do not divide into blocks of 256" in stats("--type", "q4_0,q4_k")


def test_patterns(stats):
    assert set(stats("--include", r"\.2\.", "--exclude", "down", "--json")["tensors"]) == {
        "blk.2.up",
        "blk.2.norm",
    }


def test_a_bad_tensor_stops_nothing(stats):
    report = stats("--json", tensors={**TENSORS, "bad": np.full((2, 32), np.nan, np.float32)})
    assert "NaN" in report["skipped"]["bad"] and len(report["tensors"]) == 3


@pytest.mark.parametrize("tensors", [TENSORS, {"down": np.zeros(32, np.float32)}])
def test_plot(stats, tmp_path, tensors):
    words = "--type", "q4_0,q8_0,q4_k", "--histogram", "--plot-tensor", "down"
    stats(*words, "--plot", str(tmp_path / "p.png"), tensors=tensors)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_plot_without_matplotlib(stats, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "`plot` extra" in stats("--plot", "p.png", status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--type", "q9"], "unknown format"),
        (["--method", "best"], "unknown method"),
        (["--include", "attn"], "matches no tensor"),
        (["--exclude", "up|down"], "1 left out: not a matrix"),
        (["--threads", "0"], "threads must be"),
    ],
)
def test_bad_input(stats, words, cause):
    assert cause in stats(*words, status=2)


def test_every_format(stats, tmp_path):
    report = stats("--type", ",".join(pyquant.formats()), "--json", "--plot", str(tmp_path / "p.png"))
    assert [total["type"] for total in report["total"]] == pyquant.formats()
    assert all(0 < total["relative_rmse"] < 0.85 for total in report["total"])
    assert any(note.startswith("iq1_s needs an importance matrix") for note in report["notes"])
