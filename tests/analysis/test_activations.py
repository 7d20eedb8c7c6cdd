import numpy as np
import pytest

import pyquant


def collect(batches):
    stats = pyquant.ActivationStats()
    for batch in batches:
        stats.update(batch)
    return stats


@pytest.mark.parametrize("size", [1e-15, 1, 1e15])
def test_the_statistics_are_numpys(normal, size):
    x = (normal(6, 2, 50, 64) + 0.3) * np.float32(size)
    stats, flat = collect(x), x.reshape(6, -1).astype(np.float64)
    magnitudes = np.abs(flat)
    expected = {"max_abs": magnitudes.max(1), "mean": flat.mean(1), "std": flat.std(1)}
    expected |= {"mean_abs": magnitudes.mean(1), "std_abs": magnitudes.std(1)}
    for name, values in expected.items():
        np.testing.assert_allclose(stats.batches[name], values)
        np.testing.assert_allclose(list(stats.summary()[name].values()), [values.mean(), values.std()])
    np.testing.assert_allclose(stats.importance, np.square(flat).reshape(-1, 64).mean(0), rtol=1e-6)
    np.testing.assert_allclose(
        stats.scale(), 127 / (expected["max_abs"].mean() + 1.1 * expected["max_abs"].std())
    )


def test_the_clipped_share_is_what_rounding_would_clip(normal):
    x = normal(8, 500, 64) * np.float32([1] * 7 + [9]).reshape(-1, 1, 1)
    stats = collect(x)
    for deviations in (0, 1.1):
        exact = np.mean(np.rint(np.abs(x) * stats.scale(deviations)) > 127)
        assert exact > 0
        assert stats.clipped(deviations) == pytest.approx(exact, rel=0.02)
    assert stats.clipped(9) == collect(x[:1]).clipped() == 0


def test_inputs_of_zero_get_a_usable_scale():
    stats = collect([np.zeros((2, 32), np.float16)])
    assert (stats.scale(), stats.clipped()) == (1, 0)


@pytest.mark.parametrize(
    ("batch", "cause"), [([[np.nan, 1]], "NaN"), ([[1.0, 2, 3]], "3 columns"), (np.zeros((0, 2)), "one row")]
)
def test_a_bad_batch_is_refused_and_leaves_no_trace(batch, cause):
    stats = collect([[[1.0, -2.0]]])
    with pytest.raises(ValueError, match=cause):
        stats.update(batch)
    assert (stats.rows, stats.scale()) == (1, 63.5)


def test_there_is_no_scale_before_a_batch():
    with pytest.raises(ValueError, match="call update"):
        pyquant.ActivationStats().scale()
