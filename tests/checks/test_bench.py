"""`pyquant bench`: what it reports, never how fast anything is."""

import json
from pathlib import Path

import pytest

from pyquant.checks.changes import EarlierRun, with_changes
from pyquant.checks.kernels import OPERATIONS
from pyquant.checks.timer import Timing, Timings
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


def test_a_format_that_needs_importance_is_timed(best, capsys):
    assert (
        main(["bench", "--json", "--format", "iq2_xxs", "--op", "quantize", "--size", "l1", "--isa", best])
        == 0
    )
    (timing,) = json.loads(capsys.readouterr().out)["timings"]
    assert timing["variant"] == "ggml"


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


def test_a_file_from_the_first_release_is_compared_and_plotted(capsys, tmp_path):
    released = Path(__file__).parents[1] / "released" / "bench.json"
    words = ["--op", "dequantize", "--isa", "scalar", "--against", str(released)]
    (timing,) = bench(capsys, *words, "--plot", str(tmp_path / "plot.svg"))["timings"]
    before = next(t for t in json.loads(released.read_text())["timings"] if t["isa"] == "scalar")
    assert 1 + timing["change"] == pytest.approx(timing["ns_per_block"] / before["ns_per_block"])
    assert "speed, after / before" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("size", "ns", "spread", "yardstick", "read", "marked"),
    [
        ("l1", 1.04, 0, 1, 1, False),
        ("l1", 1.1, 0.02, 1, 1, True),
        ("l1", 0.9, 0.02, 1, 1, True),
        ("l1", 1.1, 0.2, 1, 1, False),
        ("l1", 1.2, 0, 1.2, 1, False),  # the whole core is slower
        ("l1", 1, 0, 0.9, 1, True),  # the core is faster, and the kernel is not
        ("memory", 1.1, 0.02, 1, 1, True),
        ("memory", 1.2, 0, 1, 0.8, False),  # something else is using the memory
        ("memory", 1, 0, 0.8, 1, False),
    ],
)
def test_a_change_is_marked_only_beyond_the_noise(size, ns, spread, yardstick, read, marked):
    before = Timing("pack", "", "q4_0", size, "scalar", 1, 1, 1, 1, 0.01, 1, "read")
    now = Timings(
        [before._replace(ns_per_block=ns, spread=spread)], {"memory": {"read": read}}, yardstick, None
    )
    (timing,) = with_changes(now, EarlierRun({before.key: before}, {"read": 1}, 1)).timings
    assert timing.beyond_noise == marked


@pytest.mark.parametrize("text", ["", "[]", '{"timings": [{}]}', '{"timings": 3}'])
def test_against_refuses_other_files(text, tmp_path, capsys):
    (tmp_path / "other.json").write_text(text)
    assert main([*SMALL, "--against", str(tmp_path / "other.json")]) == 2
    assert "is not the output of `pyquant bench --json`" in capsys.readouterr().err
