"""Sets of tensors: the inventory, the order, files, and `pyquant compare`."""

import json

import gguf
import numpy as np
import pytest

import pyquant
from pyquant.cli import main
from pyquant.testing import compare

X = np.random.default_rng(0).standard_normal((4, 256), np.float32)


def test_inventory_and_summary():
    expected = {"a": X, "b": X, "c": X, "text": "!", "gone": X, "spare": X, "shape": X}
    actual = {"a": X, "b": X.astype(np.float16), "c": X + 1, "text": "?", "new": X, "shape": X[0], "rope": X}
    report = compare(expected, actual, dropped="spare", ignore="^rope", threshold=1e-4)
    assert (report.missing, report.unexpected, report.dropped) == (["gone"], ["new"], ["spare"])
    assert list(report.incomparable) == ["text", "shape"]
    assert (report.type_mismatches, report.shape_mismatches) == (["b"], ["shape"])
    s, half = report.summary, np.abs(X - X.astype(np.float16)).max()
    assert (s.compared, s.passed, s.failed, s.incomparable, s.identical, s.over_threshold) == (
        3,
        2,
        1,
        2,
        1,
        2,
    )
    assert (s.least, s.median, s.mean, s.greatest) == pytest.approx((0, half, (1 + half) / 3, 1))


@pytest.mark.parametrize(
    ("expected", "actual"),
    [({"a": X, "b": X}, {"a": X}), ({"a": X}, {"a": X, "b": X}), ({"a": X}, {"a": X.T}), ({}, {})],
)
def test_an_incomplete_comparison_fails(expected, actual):
    report = compare(expected, actual)
    assert not report.ok and str(report).startswith("FAILED")


def test_a_pair_that_cannot_be_read_stops_nothing():
    class Flaky(dict):
        def __getitem__(self, name):
            if name == "a":
                raise OSError("the disk is gone")
            return X

    report = compare({"a": X, "b": X}, Flaky(a=X, b=X))
    assert report.incomparable == {"a": "the disk is gone"} and report.pairs["b"].identical


def test_order():
    ordered = ["embed", "h.2.ln_1", "h.2.attn", "h.2.ln_2", "h.10.expert.2", "h.10.expert.10", "head"]
    given = [ordered[at] for at in (6, 5, 4, 1, 2, 3, 0)]
    assert list(compare(dict.fromkeys(given, X), dict.fromkeys(given, X)).pairs) == ordered


def test_with_no_jump_the_first_failure_is_blamed():
    expected = {f"layer{n}": X for n in range(12)}
    actual = {f"layer{n}": X * np.float32(1 + 1e-6 * 3**n) for n in range(12)}
    report = compare(expected, actual, rtol=1e-4, atol=0)
    assert (report.first_divergence, report.divergence.jumped) == ("layer5", False)
    actual["layer7"] = X * np.nan
    assert compare(expected, actual).first_divergence == "layer7"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rename": {r"\d": ""}}, "both 'a1' and 'a2'"),
        ({"rename": {"a": r"\1"}}, "cannot replace"),
        ({"dropped": "*.bias"}, "not a regular expression"),
        ({"exact": "nrom"}, "matches no tensor"),
        ({"step": "token"}, "picks no number"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        compare({"a1": X, "a2": X}, {"a1": X, "a2": X}, **options)


def test_names_stay_text():
    name = "\x1b[2J{0}\nOK"
    report = compare({name: X, "b": X}, {name: -X, "b": X})
    assert "\x1b" not in str(report) and "\nOK" not in str(report)
    assert json.loads(report.to_json())["first_divergence"] == name


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "test")
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def test_files(tmp_path, capsys):
    q4_0 = gguf.quants.quantize(X, gguf.GGMLQuantizationType.Q4_0)
    opaque = X.view(np.uint8)[:, :292].copy()
    a = write_gguf(tmp_path / "a.gguf", {"w": (X, "F32"), "t": (opaque, "Q8_K")})
    b = write_gguf(tmp_path / "b.gguf", {"w": (q4_0, "Q4_0"), "t": (opaque, "Q8_K")})
    c = write_gguf(tmp_path / "c.gguf", {"w": (q4_0, "Q4_0"), "t": (opaque[::-1].copy(), "Q8_K")})
    assert main(["compare", a, b, "--json", "--exact-for", "^t"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["pairs"]["t"]["identical"]
    assert main(["compare", "--exact", a, b]) == 1
    assert main(["compare", a, c, "--all"]) == 1
    assert "no kernels for q8_k" in capsys.readouterr().out
    assert main(["compare", a, c, "--ignore", "t"]) == 0
    assert main(["compare", a, str(tmp_path / "absent")]) == 2
    assert main(["compare", a, b, "--plot", str(tmp_path / "plot")]) == 2
    assert compare({"v": X}, tmp_path / "b.gguf", rename={"v": "w"}, ignore="t").ok


def test_npy_files_pair_up_whatever_their_names(tmp_path):
    np.save(tmp_path / "golden.npy", X)
    np.save(tmp_path / "output.npy", X.astype(np.float16))
    assert compare(tmp_path / "golden.npy", pyquant.quantize(X, "q8_0")).ok
    files = [str(tmp_path / name) for name in ("golden.npy", "output.npy", "plot.svg")]
    assert main(["compare", *files[:2], "--plot", files[2]]) == 0
    assert compare(tmp_path, {"golden": X, "output": X}).ok
