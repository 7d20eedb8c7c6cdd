import numpy as np
import pytest

import pyquant
from pyquant import gptq
from pyquant.core.fields import split
from pyquant.core.registry import FORMATS

EVERY_FORMAT = pytest.mark.parametrize("format", pyquant.formats())


@pytest.fixture
def hessian(normal):
    """Of inputs that are correlated, and of unequal sizes."""
    x = (normal(2000, 32) @ normal(32, 512) + 2 * normal(2000, 512)) * np.exp(normal(512) / 2)
    return x.T @ x


def cost(w, q, hessian):
    error = np.asarray(q, np.float64) - w
    return np.sum(error @ hessian * error)


@EVERY_FORMAT
def test_feedback_beats_importance(format, normal, hessian):
    w = normal(8, 512)
    method = pyquant.methods(format, importance=True)[0]
    weighted = pyquant.quantize(w, format, importance=hessian.diagonal(), method=method)
    kept = pyquant.quantize(w, format, hessian=hessian, method=method)
    searched = pyquant.quantize(w, format, hessian=hessian)
    assert cost(w, searched, hessian) <= cost(w, kept, hessian) < 0.7 * cost(w, weighted, hessian)


def test_with_a_method_it_is_gptq_on_that_methods_scales(normal, hessian):
    """GPTQ as its paper has it: the inverse Hessian loses one column at a time."""
    w, h = normal(4, 64).astype(np.float64), hessian[:64, :64].astype(np.float64)
    energy = np.geomspace(4, 1, 64)  # falling, so that columns are taken in order
    h *= np.outer(*[np.sqrt(energy / h.diagonal())] * 2)
    actual = pyquant.quantize(w, "q4_0", hessian=h, method="full_range")
    scales = split(pyquant.quantize(w, "q4_0", method="full_range")).scales
    inverse = np.linalg.inv(h + 0.01 * np.diag(energy))
    for j in range(64):
        rounded = np.clip(np.rint(w[:, j] / scales[:, j // 32]), -8, 7) * scales[:, j // 32]
        w -= np.outer((w[:, j] - rounded) / inverse[j, j], inverse[j])
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    np.testing.assert_allclose(np.asarray(actual), w, atol=1e-6)


@pytest.mark.parametrize("format", ["q4_k", "iq4_nl", "nvfp4", "iq1_m", "iq2_xxs", "iq3_s"])
def test_threads_layout_and_the_hessians_size_change_no_byte(isa, format, normal, hessian):
    w = normal(2, 17, 512).astype(np.float16)
    expected = pyquant.quantize(w.astype(np.float32), format, hessian=hessian, threads=1, isa="scalar")
    actual = pyquant.quantize(np.asfortranarray(w), format, hessian=hessian * 2.0**40, threads=3, isa=isa)
    assert np.array_equal(actual.data, expected.data)


@EVERY_FORMAT
def test_degenerate_input_gives_sane_weights(format, normal):
    w = normal(4, 256) * np.float32([[1], [0], [1e-30], [500]])
    few = normal(3, 256) * (np.arange(256) > 40)  # dead inputs, and fewer tokens than columns
    plain = np.linalg.norm(np.asarray(pyquant.quantize(w, format, importance=np.ones(256))) - w, axis=1)
    for hessian in (np.zeros((256, 256)), few.T @ few):
        errors = np.linalg.norm(np.asarray(pyquant.quantize(w, format, hessian=hessian)) - w, axis=1)
        assert (errors <= 3 * plain + 1e-6).all()
    assert pyquant.quantize(w[:0], format, hessian=np.eye(256)).shape == (0, 256)


@pytest.mark.parametrize("format", ["q1_0", "tq2_0", "q2_0"])
def test_feedback_never_leaves_more_error_than_weight(format, normal):
    x = normal(600, 8) @ normal(8, 256) + 0.01 * normal(600, 256)
    x[:, 5] *= 1000
    w = normal(32, 256)
    w[:, 5] *= 8
    errors = np.asarray(pyquant.quantize(w, format, hessian=x.T @ x)) - w
    assert (np.linalg.norm(errors, axis=1) <= np.linalg.norm(w, axis=1)).all()


def test_feedback_across_rows_lowers_the_two_sided_cost(normal, hessian):
    w, spec = normal(32, 512), FORMATS["q4_0"]
    gradients = normal(2, 200, 3) @ normal(2, 3, 16) + 0.3 * normal(2, 200, 16)
    heads, factor = gradients.swapaxes(1, 2) @ gradients, gptq.factorise(hessian, gptq.runs_of(spec))
    both, columns = (
        (np.asarray(q) - w).reshape(2, 16, 512)
        for q in (
            gptq.round_heads(w, spec, factor, *gptq.factorise_heads(heads)),
            gptq.round_rows(w, spec, factor),
        )
    )
    share = np.sum(heads @ both @ hessian * both) / np.sum(heads @ columns @ hessian * columns)
    assert share < 0.5
    assert share == pytest.approx(np.mean([gptq.share_left(head, head) for head in heads]), rel=0.3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hessian": np.eye(64)}, r"shape \(32, 32\)"),
        ({"hessian": np.full((32, 32), np.nan)}, "NaN"),
        ({"hessian": -np.eye(32)}, "positive semi-definite"),
        ({"hessian": np.eye(32), "importance": np.ones(32)}, "not both"),
        ({"hessian": np.eye(32), "x": np.full((1, 32), np.inf)}, r"x\[0, 0\] is inf"),
    ],
)
def test_bad_input_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        pyquant.quantize(**{"x": np.ones((1, 32)), "format": "q4_0"} | options)
