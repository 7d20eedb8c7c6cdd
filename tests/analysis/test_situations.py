"""Three things that happen to people who port and convert models, from Python and from the command line."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from pyquant.cli import main
from pyquant.testing import assert_matches, compare

BF16 = ml_dtypes.bfloat16


def drifting_port(name="token{token}.layer{layer}.{kind}"):
    """16 layers by 30 tokens of hidden states, and 396 caches. Layer 0's cache breaks at token 2."""
    rng, expected, actual = np.random.default_rng(0), {}, {}
    for token in range(1, 31):
        for layer in range(16):
            rounding = 4e-6 * (0.08 / 4e-6) ** (layer / 15)
            errors = {"hidden": rounding if token < 3 else 235 * (layer + 1) / 16}
            if (layer % 8 != 7 and token < 29) or (token, layer % 4) == (29, 0):
                errors["cache"] = 0.75 * rounding if token == 1 else 1.8
            for kind, error in errors.items():
                key = name.format(token=token, layer=layer, kind=kind)
                x, noise = rng.standard_normal((2, 4, 32))
                expected[key] = x.astype(np.float32)
                actual[key] = (x + error * noise / np.abs(noise).max()).astype(np.float32)
    actual[name.format(token=1, layer=3, kind="cache")] = np.zeros((3, 32), np.float32)
    return dict(sorted(expected.items())), actual


def test_a_port_that_drifts():
    report = compare(*drifting_port())
    lines = str(report).splitlines()
    assert len(report.pairs) == 876 and len(lines) <= 24
    assert lines[0] == "First divergence: token2.layer0.cache"
    assert "in token1.layer0.cache to 1.8" in lines[1]
    assert report.summary.first_failure.startswith("token1.")
    assert f"First past tolerance: {report.summary.first_failure}" in str(report)
    assert list(report.incomparable) == report.shape_mismatches == ["token1.layer3.cache"]
    assert set(report.kinds) == {"token*.layer*.cache", "token*.layer*.hidden"}
    assert report.summary.greatest == pytest.approx(235)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("{kind}_{token}_{layer}", {}),
        ("conv1d_{kind}_L{layer}_T{token}", {}),
        ("{kind}_{layer}_{token}", {"step": 1, "layer": 0}),
        ("{kind}_{layer}_{token}", {"layer": 0}),
        ("depth{layer}/{kind}/frame{token}", {"step": "frame"}),
    ],
)
def test_other_ways_to_name_the_dumps(name, options):
    report = compare(*drifting_port(name), atol=1e-5, **options)
    assert report.first_divergence == name.format(token=2, layer=0, kind="cache")
    moments = [place[:2] for place in report.positions.values()]
    assert moments == sorted(moments) and moments[-1] == (30, 15)


def test_the_drift_from_the_command_line(tmp_path, capsys):
    expected, actual = drifting_port("{kind}$_{{$token{token}_layer{layer}")
    save_file(expected, tmp_path / "a.safetensors")
    np.savez(tmp_path / "b.npz", **actual)
    plot = tmp_path / "drift.png"
    assert main(["compare", f"{tmp_path}/a.safetensors", f"{tmp_path}/b.npz", "--plot", str(plot)]) == 1
    assert capsys.readouterr().out.startswith("First divergence: cache$_{$token2_layer0\n")
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"attention": x}])
def test_a_golden_check_with_garbage(wrap):
    golden = np.random.default_rng(0).standard_normal((1, 8, 64, 128), np.float32)
    output = golden.astype(BF16)
    output[:, :, 60:] = 1e37 * golden[:, :, 60:]
    with pytest.raises(AssertionError) as failure:
        assert_matches(wrap(golden), wrap(output))
    text = str(failure.value)
    assert len(text.splitlines()) < 20
    assert "garbage" in text and "32 of 512 rows: [0, 0:8, 60:64]" in text
    assert "the other rows are within tolerance" in text
    as_json = compare(wrap(golden), wrap(output)).to_json()
    assert '"inf"' not in as_json and '"nan"' not in as_json


def test_a_conversions_acceptance_report():
    rng = np.random.default_rng(0)
    names = [f"model.layers.{n // 3}.{('norm', 'up', 'down')[n % 3]}" for n in range(723)]
    source = {
        name: rng.standard_normal((2, 32), np.float32) for name in names + [f"mtp.{n}" for n in range(15)]
    }
    converted = {
        n.replace("model.layers", "blk"): source[n] if "norm" in n else source[n].astype(BF16) for n in names
    }
    options = {"rename": {r"^model\.layers": "blk"}, "dropped": r"^mtp\.", "exact": "norm"}
    weights = json.loads(compare(source, converted, **options).to_json())
    inventory = weights["inventory"]
    assert weights["ok"] and weights["summary"]["identical"] == 241
    assert (inventory["expected"], len(inventory["dropped"]), inventory["actual"]) == (738, 15, 723)
    converted["blk.7.norm"] = converted["blk.7.norm"].astype(BF16)
    assert compare(source, converted, **options).first_divergence == "blk.7.norm"

    x, w = rng.standard_normal((7, 64)), rng.standard_normal((64, 64)) / 8

    def run(weight_type, compute_type):
        hidden = (x.astype(compute_type).astype(float) @ w.astype(weight_type).astype(float)).astype(
            compute_type
        )
        powers = [np.exp(row[: 2 + n].astype(float)) for n, row in enumerate(hidden)]
        return {"hidden": hidden, "classes": [(p / p.sum()).astype(compute_type) for p in powers]}

    reference = run(float, float)
    for types, rtol in (((np.float32,) * 2, None), ((BF16, BF16), None), ((BF16, np.float32), 0.03)):
        output = run(*types)
        report = json.loads(compare(reference, output, rtol=rtol, probabilities="classes").to_json())
        error = np.abs(reference["hidden"] - output["hidden"].astype(float))
        assert report["ok"] and report["pairs"]["hidden"]["max_abs_diff"] == error.max()
        relative = np.linalg.norm(error) / np.linalg.norm(reference["hidden"])
        assert report["pairs"]["hidden"]["relative_l2"] == pytest.approx(relative)
        agreement = report["summary"]["agreement"]
        assert (agreement["argmax_agrees"], agreement["rows"]) == (7, 7)
        gaps = (
            np.abs(p - q.astype(float)).max()
            for p, q in zip(reference["classes"], output["classes"], strict=True)
        )
        assert agreement["max_probability_diff"] == max(gaps)
