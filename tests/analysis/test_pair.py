"""One pair: its measures against NumPy's, and its verdict."""

import json

import ml_dtypes
import numpy as np
import pytest

import pyquant
from pyquant.analysis.honest import quantize_plainly
from pyquant.core.registry import FORMATS, ISA_IDS, find_isa
from pyquant.testing import assert_matches, compare

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def rounded(x, kind):
    return quantize_plainly(x, FORMATS[kind]) if isinstance(kind, str) else x.astype(kind)


def check_measures(a, b):
    report = compare(a, b)
    x, y = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
    d = np.abs(x - y)
    row = np.unravel_index(d.sum(axis=-1).argmax(), d.shape[:-1])
    assert report.max_at == np.unravel_index(d.argmax(), d.shape)
    assert (report.max_abs_diff, report.worst_row) == (d.max(), row)
    for side, values in ((report.expected, x), (report.actual, y)):
        assert side.at_max == values[report.max_at]
        wanted = values.sum(), values.mean(), values[row].sum()
        assert (side.sum, side.mean, side.worst_row_sum) == pytest.approx(wanted, rel=1e-10)
    x, y, norm = x.ravel(), y.ravel(), np.linalg.norm
    assert report.mean_abs_diff == pytest.approx(d.mean(), rel=1e-10)
    assert report.relative_l2 == pytest.approx(norm(x - y) / norm(x), rel=1e-10)
    assert report.cosine == pytest.approx(x @ y / norm(x) / norm(y), rel=1e-10)
    assert report.correlation == pytest.approx(np.corrcoef(x, y)[0, 1], rel=1e-8)


@pytest.mark.parametrize(
    "shape", [(5,), (3000,), (2500, 1), (700, 3), (70, 17), (2, 3, 40, 100), (3, 1024), (3, 1025), (2, 5000)]
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16, ">f2", np.int16])
def test_measures(shape, dtype):
    a = 100 * normal(*shape) + 20
    check_measures(a.astype(np.float32), (a + 30 * normal(*shape, seed=1)).astype(dtype))


def test_every_isa(isa, monkeypatch):
    monkeypatch.setitem(ISA_IDS, None, find_isa(isa))
    a, b = normal(5, 1061), normal(5, 1061, seed=1)
    for dtype in (np.float32, np.float64):
        x, y = a.astype(dtype), b.astype(dtype)
        check_measures(x, y)
        assert compare(x, x.astype(np.float16)).ok and compare(x, y).failing_rows.count == 5
        assert pyquant.error_stats(x, y).median == pytest.approx(np.median(np.abs(a - b)), rel=0.008)


def test_measures_of_views_and_quantized_tensors():
    a = normal(512, 40)
    check_measures(a.T[::-2], pyquant.quantize(a.T[::-2], "q4_k"))
    check_measures(pyquant.quantize(a.T, "q8_0"), pyquant.quantize(a.T, "q4_2"))
    check_measures(np.broadcast_to(a[0], a.shape), a)
    assert compare(pyquant.quantize(a.T, "q4_0"), pyquant.pack(pyquant.quantize(a.T, "q4_0"))).identical


@pytest.mark.parametrize("shape", [(1100, 4096), (1, 4_400_000), (2, 2200, 1024)])
def test_tensors_of_several_chunks(shape):
    a = np.resize(normal(4099).astype(np.float32), shape)
    b = a.copy()
    b.reshape(-1)[[5, -7]] += (1, 2)
    report = compare(a, b, threads=3)
    assert report.max_at == np.unravel_index(a.size - 7, shape)
    assert report.worst_row == report.max_at[:-1] == report.failing_rows.first[-1]
    assert report.failing_rows.count == min(2, a.size // shape[-1])
    assert report.actual.sum == pytest.approx(b.sum(dtype=np.float64), rel=1e-10)
    assert report.to_dict() == compare(a, b, threads=1).to_dict()


def test_float64_keeps_its_digits():
    a = normal(100)
    check_measures(a, a + 1e-13 * normal(100, seed=1))
    check_measures(a + 1e9, normal(100, seed=1) + a + 1e9)
    assert not compare(a, a.astype(np.float32).astype(np.float64)).ok


@pytest.mark.parametrize("scale", [2.0**-800, 2.0**1015])
def test_no_measure_overflows_or_vanishes(scale):
    a, b = normal(40, 50) + 3, normal(40, 50, seed=1) + 3
    usual, report = compare(a, b), compare(a * scale, b * scale)
    assert not report.ok
    for name in ("relative_l2", "cosine", "correlation"):
        assert getattr(report, name) == pytest.approx(getattr(usual, name))
    assert report.mean_abs_diff / scale == pytest.approx(usual.mean_abs_diff)
    assert report.actual.mean / scale == pytest.approx(usual.actual.mean)


@pytest.mark.parametrize("kind", FLOATS + pyquant.formats(), ids=str)
def test_honest_rounding_passes_and_faults_fail(kind):
    x = normal(200, 256)
    swapped, garbage = x.copy(), x.copy()
    swapped[[3, 150]] = x[[150, 3]]
    garbage[-3:] = normal(3, 256, seed=1)
    assert compare(x, rounded(x, kind)).ok and compare(rounded(x, kind), x).ok
    assert compare(x, rounded(swapped, kind)).failing_rows.first == [(3,), (150,)]
    assert compare(x, rounded(garbage, kind)).failing_rows.where == "[197:200]"
    assert not compare(x, rounded(2 * x, kind)).ok and not compare(x, rounded(x / 2, kind)).ok
    holed = x.copy()
    holed[7, 9] = np.nan
    assert compare(holed, rounded(x, kind)).garbage_rows.first == [(7,)]


@pytest.mark.parametrize("kind", FLOATS[:3] + pyquant.formats(), ids=str)
def test_awkward_weights_pass(kind):
    rng = np.random.default_rng(2)
    rows = [rng.standard_t(2, (20, 256)), rng.random((20, 256)), normal(20, 256) ** 3, np.zeros((2, 256))]
    x = np.concatenate([*rows, normal(40, 256) * np.logspace(-12, 2, 40)[:, None]])
    assert_matches(x, rounded(x, kind))


@pytest.mark.parametrize("format", ["q4_0", "q5_0", "q2_k", "q4_k", "q6_k", "iq4_xs"])
def test_weights_given_up_for_importance_pass(format):
    x = np.random.default_rng(3).standard_t(4, (100, 512))
    importance = np.exp(2 * normal(512))
    assert_matches(x, pyquant.quantize(x, format, importance=importance))


def test_error_in_every_row_adds_up():
    x = normal(50, 256)
    report = compare(x, pyquant.quantize(x + 0.2 * normal(50, 256, seed=1), "q6_k"))
    assert not report.failing_rows.count and report.marks == ["too much error"]


@pytest.mark.parametrize("columns", [1, 4, 64])
def test_arithmetic_in_the_coarser_type_passes(columns):
    x, w = normal(500, 256), normal(256, columns, seed=1)
    assert_matches(x @ w, x.astype(np.float32) @ w.astype(np.float32))
    x16, w16 = (side.astype(ml_dtypes.bfloat16).astype(np.float32) for side in (x, w))
    assert_matches(x @ w, (x16 @ w16).astype(ml_dtypes.bfloat16))


def test_a_row_that_should_cancel_may_hold_noise():
    a = normal(8, 64).astype(np.float32)
    a[3] = 0
    assert compare(a, a + np.float32(1e-8)).ok
    assert not compare(a, a + np.float32(1e-5)).ok


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min / 2, -np.inf])
def test_masks_hide_nothing(mask):
    a = normal(4, 100).astype(np.float32)
    a[:, 30:] = mask
    b = a.astype(ml_dtypes.bfloat16)
    assert compare(a, b).ok
    b[2, 5] += 1
    assert compare(a, b).failing_rows.first == [(2,)]


def test_nan_and_infinity():
    a = np.array([1, np.nan, np.inf, 4], np.float32)
    report = compare(a, np.array([1, np.nan, np.inf, 4.5], np.float32))
    assert (report.expected.nans, report.actual.infinities, report.actual.sum) == (1, 1, 5.5)
    assert (report.max_abs_diff, report.max_at) == (0.5, (3,))
    assert not compare(a, a).ok and compare(a, a).identical
    assert compare(a, a, equal_nan=True).ok and compare(a, a, exact=True).ok
    assert not compare([np.inf], [-np.inf], atol=np.inf).ok
    json.loads(compare([np.nan], [1.0]).to_json(), parse_constant=pytest.fail)


def test_overrides():
    a = normal(20, 64).astype(np.float32)
    b = a + np.float32(1e-3) * normal(20, 64, seed=1).astype(np.float32)
    assert not compare(a, b).ok
    assert compare(a, b, rtol=1e-2).ok and not compare(a, b, rtol=1e-4).ok
    assert compare(a, 2 * b, min_correlation=0.999).ok and not compare(a, -b, min_correlation=0.999).ok
    assert not compare(a, 2 * b, min_correlation=0.999, atol=0.1).ok
    for rtol in (0, 1e-3, 1e-2, 1):
        for atol in (0, 1e-3, 3e-3, 1e-2):
            close = np.isclose(b.astype(np.float64), a.astype(np.float64), rtol, atol).all(axis=1)
            assert compare(a, b, rtol=rtol, atol=atol).failing_rows.count == np.sum(~close)


def test_exact_means_the_same_bits():
    a = np.array([0, 1, 2], np.float32)
    assert compare(a, a.astype(">f4"), exact=True).ok
    for b in (np.array([-0.0, 1, 2], np.float32), a.astype(np.float16), np.nextafter(a, 3, dtype=np.float32)):
        assert compare(a, b).ok and "not bit-identical" in str(compare(a, b, exact=True))


def test_other_kinds_of_number():
    big = np.array([2**60, 5])
    assert compare(big, big.copy()).identical and compare([1, 2], np.array([1, 2], np.uint8)).ok
    assert (
        not compare(big, big + np.array([1, 0])).ok
        and not compare(big, big + np.array([1, 0]), exact=True).ok
    )
    odd, unsigned = np.array([2**60 + 1, 5]), big.astype(np.uint64)
    assert compare(big, unsigned).ok and "differ in their last digits" in str(compare(odd, unsigned))
    assert not compare(odd, unsigned).ok and compare(odd, unsigned, rtol=1e-9).ok
    assert not compare([-(2**63)], np.array([2**63], np.uint64)).ok
    assert not compare([100000], [100001]).ok and not compare([True, False], [True, True]).ok
    assert compare([1 + 2j], np.array([1 + 2j], np.complex64)).ok and not compare([1 + 2j], [1 - 2j]).ok
    assert compare(1.5, np.float32(1.5)).ok and not compare(1.5, 1.6).ok
    assert compare(np.zeros((0, 32)), np.zeros((0, 32))).ok


def test_torch():
    torch = pytest.importorskip("torch")
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert compare(x, x.bfloat16()).ok and not compare(x, x.bfloat16().float()).ok
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        assert compare(x, x.to(dtype)).ok and not compare(x, (2 * x).to(dtype)).ok
    assert compare((x, x), [x.bfloat16(), 2 * x]).first_divergence == "1"


def test_the_text_names_the_cause():
    a = normal(4, 64)
    assert "actual is about 2 times expected" in str(compare(a, 2 * a))
    assert "about 0.5 times" in str(compare(a, pyquant.quantize(a / 2, "q4_0")))
    assert "times" not in str(compare(a, a[::-1])) + str(compare(a, 0 * a))
    assert "transposing" in str(compare(a, a.T)) and not compare(a, a.T)


@pytest.mark.parametrize("logits", [True, False])
def test_distributions(logits):
    a = 3 * normal(3, 300, 200)
    b = a + 0.5 * normal(3, 300, 200, seed=1)
    a[..., 0] = b[..., 0] = -np.inf
    p, q = (np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True) for x in (a, b))
    found = (compare(a + 1e3, b, logits=True) if logits else compare(p, q, probabilities=True)).agreement
    kl = (p[..., 1:] * np.log(p[..., 1:] / q[..., 1:])).sum(axis=-1)
    assert (found.rows, found.argmax_agrees) == (900, np.sum(p.argmax(axis=-1) == q.argmax(axis=-1)))
    wanted = kl.mean(), kl.max(), np.abs(p - q).max()
    assert (found.mean_kl, found.max_kl, found.max_probability_diff) == pytest.approx(wanted)


@pytest.mark.parametrize("options", [{"rtol": -1}, {"atol": np.nan}, {"min_correlation": 2}, {"threads": 0}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        compare([1.0], [1.0], **options)


@pytest.mark.parametrize("other", [None, ["a"], {"a": [1.0]}])
def test_bad_kinds(other):
    with pytest.raises(TypeError):
        compare(np.ones(1), other)


@pytest.mark.parametrize(
    ("rows", "where"),
    [
        ([(0, 1), (0, 2), (0, 9), (2, 1), (2, 2), (2, 9)], "[(0, 2), (1:3, 9)]"),
        ([(0, 18), (0, 19), (1, 0), (2, 5)], "[0, 18:20], [1, 0], [2, 5]"),
        ([(1, row) for row in range(0, 20, 2)], "[1, (0, 2, 4, 6, 8, 10, ...)]"),
    ],
)
def test_rows_are_named_briefly(rows, where):
    a = normal(3, 20, 16)
    b = a.copy()
    b[tuple(np.transpose(rows))] = 0
    assert compare(a, b).failing_rows.where == where


@pytest.mark.parametrize("seed", range(40))
def test_arbitrary_bits(seed):
    """Any bytes, at any address, in any shape: counts and failing rows are NumPy's, and nothing warns."""
    rng = np.random.default_rng(seed)
    shape = int(rng.integers(1, 40)), int(rng.choice([1, 3, 15, 16, 33, 500, 1024, 1100, 2500]))
    dtypes = [
        np.dtype([np.float16, ml_dtypes.bfloat16, np.float32, np.float64][k]) for k in rng.integers(0, 4, 2)
    ]
    a, b = (np.ndarray(shape, dtype, bytearray(rng.bytes(8 * np.prod(shape) + 1)), 1) for dtype in dtypes)
    with np.errstate(all="ignore"):
        b[::2] = a[::2].astype(np.float64)
        x, y = a.astype(np.float64), b.astype(np.float64)
        wrong = ~np.isclose(y, x, rtol=0.01, atol=1).all(axis=1)
    report = compare(a, b, rtol=0.01, atol=1)
    assert sorted([*report.failing_rows.first, *report.garbage_rows.first]) == list(
        zip(*np.nonzero(wrong), strict=True)
    )
    assert (report.expected.nans, report.actual.infinities) == (np.isnan(x).sum(), np.isinf(y).sum())
    assert np.isfinite([report.cosine, report.correlation, report.expected.mean, report.actual.rms]).all()
    assert str(compare(a, b, logits=True)) and json.loads(report.to_json())["ok"] == (not wrong.any())
