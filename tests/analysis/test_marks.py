"""Block formats: honest quantizing passes however it was done, and each fault is named by its mark."""

import functools

import numpy as np
import pytest

import pyquant
from pyquant.core.registry import FORMATS
from pyquant.testing import assert_matches, compare

from .damages import DAMAGES, LAYOUTS, damaged

RNG = np.random.default_rng(0)
COLUMNS = 768
# Like a trained layer: heavy tails, rows of unequal size, and inputs that are correlated and unequal too.
X = (0.05 * RNG.standard_t(8, (64, COLUMNS)) * np.exp(0.3 * RNG.standard_normal((64, 1)))).astype(np.float32)
INPUTS = (
    RNG.standard_normal((1024, COLUMNS))
    + RNG.standard_normal((1024, 200)) @ RNG.standard_normal((200, COLUMNS)) / 8
)
INPUTS *= np.exp(0.5 * RNG.standard_normal(COLUMNS))
HESSIAN = INPUTS.T @ INPUTS
WAYS = {"plain": {}, "importance": {"importance": HESSIAN.diagonal()}, "gptq": {"hessian": HESSIAN}}


@functools.cache
def honest(format, way):
    if way == "plain" and FORMATS[format].needs_importance:
        return pyquant.quantize(X, format, importance=np.ones(COLUMNS))
    return pyquant.quantize(X, format, **WAYS[way])


@pytest.mark.parametrize("format", pyquant.formats())
def test_every_honest_way_passes(format):
    for way in WAYS:
        assert_matches(X, honest(format, way))
        assert_matches(honest(format, way), X)
        assert_matches(pyquant.quantize(X, "q8_0"), honest(format, way))
    for method in pyquant.methods(format)[FORMATS[format].needs_importance :]:
        assert_matches(X, pyquant.quantize(X, format, method=method))
    for method in pyquant.methods(format, importance=True):
        assert_matches(X, pyquant.quantize(X, format, method=method, **WAYS["importance"]))


def test_two_quantizations_of_one_source_agree():
    assert_matches(honest("q4_0", "plain"), honest("q4_0", "importance"))
    assert_matches(honest("q4_k", "importance"), honest("iq4_xs", "plain"))
    assert not compare(honest("q4_0", "plain"), damaged(honest("q4_0", "plain"), "scales_too_large"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("format", LAYOUTS)
def test_damage_is_caught_and_named(format, way):
    """Where the honest error is a quarter of the weights, small faults hide in it, or look like others."""
    reports = {name: compare(X, damaged(honest(format, way), name)) for name in DAMAGES}
    missed = [name for name, report in reports.items() if report.ok or not report.marks]
    misnamed = {name: r.marks for name, r in reports.items() if not DAMAGES[name][1] & set(r.marks)}
    if FORMATS[format].bits >= 4:  # a few blocks of noise can hide among GPTQ's errors
        assert misnamed.keys() <= ({"scattered_blocks_of_noise"} if way == "gptq" else set())
    assert len(DAMAGES) - len(missed) >= (12 if way == "gptq" and FORMATS[format].bits <= 2 else 15), missed


def test_the_report_says_what_it_saw():
    q = honest("q4_0", "importance")
    for name, text in {
        "low_bit_lost": "dead codes: 1, 3, 5, 7, 9, 11, 13, 15 should hold",
        "scales_too_large": "wrong gain: the weights are about 1.25 times their source",
        "codes_off_by_one": "shifted mean: the codes are about",
        "last_block_of_every_row_zero": "faulty blocks: 64 found; [0, 736:768] is all zeros",
        "two_rows_swapped": "faulty rows: 2 found; in row [3], the weights are unrelated to their source",
    }.items():
        assert text in str(compare({"w": X}, {"w": damaged(q, name)}))
    assert compare(X, damaged(q, "one_block_zero")).failing_rows.first == [(5,)]


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_k", "iq4_xs"])
def test_faults_before_quantizing(format):
    step = np.sqrt(12) * pyquant.error_stats(X, honest(format, "plain")).rmse
    clipped, without_a_column = np.clip(X, -0.25, 0.25), X * (np.arange(COLUMNS) != 100)
    for changed, mark in (
        (X + step * RNG.standard_normal(X.shape), "too much error"),
        (np.asarray(honest("q3_0", "plain")), "too much error"),
        (X - step / 2, "shifted mean"),
        (X * 1.04, "wrong gain"),
        (clipped, "faulty blocks"),
        (without_a_column, "faulty blocks"),
    ):
        assert mark in compare(X, pyquant.quantize(changed, format)).marks


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_k"])
def test_weights_that_calibration_moved_pass_until_they_are_damaged(format):
    """A least-squares refit moves the weights furthest along the directions that the inputs use least."""
    move = np.linalg.solve(
        HESSIAN, INPUTS.T @ np.random.default_rng(1).standard_normal((len(INPUTS), len(X)))
    ).T
    q = pyquant.quantize(X + 0.42 * move * np.linalg.norm(X) / np.linalg.norm(move), format, hessian=HESSIAN)
    report = compare(X, q)
    assert report.ok and report.correlated_error and report.relative_l2 > 0.4
    assert "as GPTQ and calibration leave it" in str(report) and not compare(X, q, rtol=0.2)
    for name in ("low_bit_lost", "scales_too_large", "last_block_of_every_row_zero", "two_rows_swapped"):
        assert DAMAGES[name][1] & set(compare(X, damaged(q, name)).marks)


def test_one_faulty_expert_among_many():
    experts = np.stack([np.roll(X, shift, axis=0) for shift in range(40)])
    data = pyquant.quantize(experts, "q4_0").data.copy()
    data[17] = damaged(pyquant.quantize(experts[17], "q4_0"), "low_bit_lost").data
    assert compare(experts, pyquant.QTensor(data, "q4_0", experts.shape)).failing_rows.where == "[17, 0:64]"


@pytest.mark.parametrize("shape", [(32,), (1, 64), (3, 32), (0, 32), (5_000_000 // 32 * 32,), (2, 3, 4, 96)])
def test_any_shape(shape):
    x = np.resize(X.ravel()[:-1], shape)
    q = pyquant.quantize(x, "q5_0")
    assert compare(x, q).ok
    if x.size:
        data = q.data.copy()
        data.reshape(-1)[-22:] = 0
        assert not compare(x, pyquant.QTensor(data, "q5_0", shape)).ok


def test_values_that_no_block_can_hold():
    q, huge = honest("q4_0", "plain"), X.astype(np.float64)
    for factor in (1e9, 1e30, 1e300):
        assert not compare(huge * factor, q).ok
    data = q.data.copy()
    data[7, :2] = 255  # a scale of NaN
    assert compare(X, pyquant.QTensor(data, "q4_0", X.shape)).garbage_rows.first == [(7,)]
    assert compare(0 * X, pyquant.quantize(0 * X, "q4_0")).ok and not compare(0 * X, q).ok
