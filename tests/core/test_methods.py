"""Each way of choosing a scale keeps its rule and its promises."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyquant import dequantize, methods, quantize
from pyquant.core.registry import FORMATS

# Format -> the level that full range sends the extreme to, and the largest level on the other side.
ENDS = {
    "q2_0": (2, -1),
    "q3_0": (-4, 3),
    "q4_0": (-8, 7),
    "q4_2": (-8, 7),
    "q5_0": (-16, 15),
    "q8_0": (-128, 127),
}
TOPS = {"q4_1": 15, "q4_3": 15, "q5_1": 31}
centred = pytest.mark.parametrize("format", ENDS)
with_offset = pytest.mark.parametrize("format", TOPS)


@pytest.fixture
def blocks(format, rng):
    """One block to a row."""
    return rng.standard_t(5, (100, FORMATS[format].block_size)).astype(np.float32)


@pytest.fixture
def round_trip(blocks, format, isa):
    return lambda method, **options: dequantize(quantize(blocks, format, method=method, isa=isa, **options))


def extreme(x):
    return np.take_along_axis(x, np.abs(x).argmax(axis=1)[:, None], axis=1)


def stored(scale):
    return scale.astype(np.float16).astype(np.float32)


def on_grid(x, scale, ends):
    return np.clip(np.rint(x / scale), min(ends), max(ends)) * stored(scale)


def loss(x, decoded, method="rmse", importance=1):
    miss = np.abs(decoded.astype(np.float64) - x)
    return (importance * {"rmse": miss**2, "mad": miss, "weighted": (miss * x) ** 2}[method]).sum(axis=-1)


def at_most(errors, limits):
    """In every block, but for the rounding of the kernels' float32 sums."""
    return (errors <= limits * (1 + 1e-4)).all()


def test_the_choices(format):
    expected = set() if format in ("q4_2", "q4_3", "q3_0") else {"ggml"}
    if format in ENDS:
        expected |= {"full_range", "symmetric", "tie_break", "best_of_two", "rmse", "mad", "weighted"}
    if format in TOPS:
        expected |= {"min_max", "rmse", "weighted"}
    if FORMATS[format].has_grid:
        expected |= {"rmse"}
    assert set(methods(format)) == expected


def test_the_default(format, blocks):
    others = {"q2_0": "best_of_two", "q3_0": "full_range", "q4_2": "full_range", "q4_3": "min_max"}
    default = others.get(format, "ggml")
    assert methods(format)[0] == default
    assert_array_equal(quantize(blocks, format).data, quantize(blocks, format, method=default).data)


def test_every_method_writes_the_same_bytes_on_every_isa(isa, format, blocks, rng):
    for importance in (None, rng.gamma(0.5, 1, blocks.shape[1])):
        for method in methods(format, importance=importance is not None):
            options = {"method": method, "importance": importance}
            ours, reference = (quantize(blocks[:19], format, isa=on, **options) for on in (isa, "scalar"))
            assert_array_equal(ours.data, reference.data, method)


@centred
def test_full_range_sends_the_signed_extreme_to_the_far_end(format, blocks, round_trip):
    far = ENDS[format][0]
    assert_array_equal(round_trip("full_range"), on_grid(blocks, extreme(blocks) / far, ENDS[format]))
    for divisor in (far * 61 / 64 + 2**-10, far * 67 / 64):
        expected = on_grid(blocks, extreme(blocks) / divisor, ENDS[format])
        assert_array_equal(round_trip("full_range", divisor=abs(divisor)), expected)


@centred
def test_symmetric_never_uses_the_far_end(format, blocks, round_trip):
    near = abs(ENDS[format][1])
    assert_array_equal(round_trip("symmetric"), on_grid(blocks, abs(extreme(blocks)) / near, (-near, near)))


@centred
@pytest.mark.parametrize("threshold", [None, 8])
def test_tie_break_is_symmetric_where_the_extremes_nearly_tie(blocks, round_trip, threshold):
    high, low = blocks.max(axis=1, keepdims=True), blocks.min(axis=1, keepdims=True)
    tied = abs(high + low) < (high - low) / (threshold or 64)
    assert tied.any() and not tied.all()
    expected = np.where(tied, round_trip("symmetric"), round_trip("full_range"))
    assert_array_equal(round_trip("tie_break", threshold=threshold), expected)


@centred
def test_best_of_two_takes_the_one_with_less_error(blocks, round_trip, rng):
    two = np.stack([round_trip("full_range"), round_trip("symmetric")])
    importance = rng.gamma(0.5, 1, blocks.shape[1])
    for weights, chosen in [
        (1, round_trip("best_of_two")),
        (importance, round_trip("best_of_two", importance=importance)),
    ]:
        assert (two == chosen).all(axis=2).any(axis=0).all()
        assert at_most(loss(blocks, chosen, "rmse", weights), loss(blocks, two, "rmse", weights).min(axis=0))


def test_q2_0_keeps_ggmls_bytes_for_ternary_weights(isa, rng):
    x = rng.integers(-1, 2, (20, 64)) * 0.375
    x[0], x[1] = 0, abs(x[1])  # here both rules are exact
    assert_array_equal(quantize(x, "q2_0", isa=isa).data, quantize(x, "q2_0", method="ggml", isa=isa).data)


@with_offset
def test_min_max_sends_the_extremes_to_the_end_codes(format, blocks, round_trip):
    low = blocks.min(axis=1, keepdims=True)
    scale = (blocks.max(axis=1, keepdims=True) - low) / TOPS[format]
    assert_array_equal(round_trip("min_max"), on_grid(blocks - low, scale, (0, TOPS[format])) + stored(low))


@pytest.mark.parametrize(
    ("format", "method"),
    [
        (name, method)
        for name in (*ENDS, *TOPS)
        for method in ("rmse", "mad", "weighted")
        if method in methods(name)
    ],
)
@pytest.mark.parametrize("has_importance", [False, True])
class TestSearches:
    @pytest.fixture
    def measure(self, method, has_importance, blocks, rng):
        """The options for quantize, and the loss per block that they should minimise."""
        importance = rng.gamma(1, 1, blocks.shape[1]) if has_importance else None
        weights = importance if has_importance else 1
        return {"importance": importance}, lambda x, decoded: loss(x, decoded, method, weights)

    def test_never_worse_than_the_simple_rules(self, format, method, blocks, round_trip, measure):
        options, error = measure
        found = error(blocks, round_trip(method, **options))
        for simple in ("full_range", "symmetric") if format in ENDS else ("min_max",):
            assert at_most(found, error(blocks, round_trip(simple)))

    def test_close_to_brute_force(self, format, method, blocks, measure):
        (options, error), x = measure, blocks[:24]
        found = error(x, dequantize(quantize(x, format, method=method, **options)))
        if format in ENDS:
            factors = (
                np.geomspace(0.25, 2.5, 700, dtype=np.float32)
                if format != "q8_0"
                else np.linspace(0.95, 1.4, 700)
            )
            scales = stored(np.r_[factors, -factors][:, None, None] * extreme(x) / ENDS[format][0])
            tries = on_grid(x, scales, ENDS[format])
        else:
            low, top = x.min(axis=1, keepdims=True), TOPS[format]
            step = (x.max(axis=1, keepdims=True) - low) / top
            scales = stored(np.linspace(0.7, 1.15, 50)[:, None, None, None] * step)
            offsets = stored(low + np.linspace(-1, 2, 30)[:, None, None] * step)
            tries = (on_grid(x - offsets, scales, (0, top)) + offsets).reshape(-1, *x.shape)
        ratio = found.sum() / error(x, tries).min(axis=0).sum()
        # Squared error in one scale is searched all but exactly; the other searches are coarser.
        assert ratio < (1.03 if format in ENDS and method != "mad" else 1.1)


@pytest.mark.parametrize("format", ["q4_0", "q4_1"])
@pytest.mark.parametrize("unit", [2.0**-80, 2.0**40])
def test_the_unit_of_importance_does_not_matter(blocks, round_trip, rng, unit):
    importance = rng.gamma(1, 1, blocks.shape[1])
    errors = [
        loss(blocks, round_trip("rmse", importance=importance * u), "rmse", importance) for u in (unit, 1)
    ]
    assert_allclose(errors[0].sum(), errors[1].sum(), rtol=1e-3)


def test_each_expert_has_its_own_importance(isa, format, normal, rng):
    x, importance = normal(3, 2, 256), rng.gamma(0.5, 1, (3, 256))
    apart = [quantize(x[i], format, importance=importance[i], isa=isa).data for i in range(3)]
    assert_array_equal(quantize(x, format, importance=importance, isa=isa).data, apart)


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("q4_k", {"method": "rmse"}, ValueError, "not a method for q4_k; choose from ggml$"),
        ("q4_1", {"method": "mad"}, ValueError, "choose from ggml, min_max, rmse, weighted"),
        ("q4_2", {"method": "ggml"}, ValueError, "not a method for q4_2"),
        ("q4_0", {"method": 3}, TypeError, "method is a name"),
        ("q4_0", {"method": ["rmse"]}, TypeError, "method is a name"),
        (
            "q4_0",
            {"method": "symmetric", "importance": np.ones(256)},
            ValueError,
            "cannot use importance; choose",
        ),
        ("q4_0", {"method": "rmse", "divisor": 8}, ValueError, "divisor= belongs to"),
        ("q4_0", {"threshold": 8}, ValueError, "threshold= belongs to"),
        ("q4_0", {"divisor": 0}, ValueError, "divisor"),
        ("q4_0", {"divisor": np.nan}, ValueError, "divisor"),
        ("q4_0", {"divisor": "8"}, TypeError, "divisor"),
        ("q4_0", {"divisor": [7.5, 8]}, TypeError, "divisor"),
        ("q4_0", {"method": "tie_break", "threshold": -1}, ValueError, "threshold"),
        ("q4_0", {"importance": np.ones(255)}, ValueError, r"must have shape \(256,\)"),
        ("q4_0", {"importance": np.ones((2, 256))}, ValueError, r"must have shape \(256,\)"),
        ("q4_0", {"importance": np.r_[np.ones(255), np.nan]}, ValueError, r"importance\[255\] is nan"),
        ("q4_0", {"importance": np.r_[1, -1, np.ones(254)]}, ValueError, r"importance\[1\] is -1"),
        ("q4_0", {"importance": "imatrix.dat"}, TypeError, "importance must be numbers"),
        ("q4_9", {}, ValueError, "unknown format 'q4_9'; choose from q4_0, "),
        (2, {}, TypeError, "a format is a name"),
    ],
)
def test_wrong_options_are_refused(format, options, error, message):
    with pytest.raises(error, match=message):
        quantize(np.ones((2, 256)), format, **options)
