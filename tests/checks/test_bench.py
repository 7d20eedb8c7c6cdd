"""`pyquant bench`: what it reports, never how fast anything is."""

import json

import pytest

from pyquant.checks.kernels import OPERATIONS
from pyquant.checks.timer import Timing
from pyquant.cli import main

SMALL = ["bench", "--format", "q4_0", "--size", "l1"]


def bench(capsys, *words, status=0):
    assert main([*SMALL, "--json", *words]) == status
    return json.loads(capsys.readouterr().out)


def test_every_operation_is_timed_and_the_figures_agree(best, capsys, tmp_path):
    timings = bench(capsys, "--isa", f"{best},scalar", "--plot", str(tmp_path / "plot.png"))["timings"]
    assert {t["operation"] for t in timings} == set(OPERATIONS)
    scalar = {(t["operation"], t["variant"]): t for t in timings if t["isa"] == "scalar"}
    for t in timings:
        assert t["speedup"] * t["ns_per_block"] == pytest.approx(
            scalar[t["operation"], t["variant"]]["ns_per_block"]
        )
    decode = scalar["dequantize", ""]
    assert decode["gb_per_s"] * decode["ns_per_block"] == pytest.approx(18 + 32 * 4)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_kernel_that_fails_verification_is_not_timed(best, sabotage, capsys):
    sabotage(best, "pq_dot_float", lambda result, a, b: result + 1)
    report = bench(capsys, "--op", "dot_float", status=1)
    assert best not in {t["isa"] for t in report["timings"]} and report["timings"]
    assert report["failures"][0].startswith(f"dot_float q4_0 on {best}")


def test_against_an_earlier_run(capsys, tmp_path):
    earlier = bench(capsys, "--op", "dequantize", "--isa", "scalar")
    earlier["timings"][0]["ns_per_block"] /= 1e9
    (tmp_path / "earlier.json").write_text(json.dumps(earlier), encoding="utf-16")  # as PowerShell's > does
    words = ["--op", "dequantize,pack", "--isa", "scalar", "--against", str(tmp_path / "earlier.json")]
    assert main([*SMALL, *words]) == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert lines[1].endswith("SLOWER") and lines[2].endswith("new")
    assert lines[-1] == "Beyond the noise: 1 slower, 0 faster"


@pytest.mark.parametrize(
    ("ns", "spread", "flagged"), [(1.05, 0, False), (1.2, 0, True), (1.2, 0.2, False), (0.8, 0, True)]
)
def test_the_noise_follows_the_spread(ns, spread, flagged):
    earlier = Timing("pack", "", "q4_0", "l1", "scalar", 1, 1, 1, 1, 0.01, 1, "read")
    assert earlier._replace(ns_per_block=ns, spread=spread).against(earlier).beyond_noise == flagged


@pytest.mark.parametrize("text", ["", "[]", '{"timings": [{}]}', '{"timings": 3}'])
def test_against_refuses_other_files(text, tmp_path, capsys):
    (tmp_path / "other.json").write_text(text)
    assert main([*SMALL, "--against", str(tmp_path / "other.json")]) == 2
    assert "is not the output of `pyquant bench --json`" in capsys.readouterr().err
