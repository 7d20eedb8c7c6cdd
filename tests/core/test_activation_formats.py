"""q8_1 and q8_k: rows for vec_dot. test_ggml.py checks their bytes."""

import numpy as np
import pytest

import pyquant
from pyquant import QTensor, dequantize, quantize, vec_dot

pytestmark = pytest.mark.parametrize("row_format", ["q8_1", "q8_k"])


def test_it_decodes_to_near_its_input(isa, row_format, normal):
    x = normal(3, 512)
    stored = QTensor(quantize(x, row_format, isa=isa).data.tobytes(), row_format, x.shape)
    assert np.linalg.norm(dequantize(stored, isa=isa) - x) < 0.01 * np.linalg.norm(x)


def test_vec_dot_takes_it_beside_any_format(isa, format, row_format, normal):
    x, y = normal(2, 2304)
    a, b = quantize(x, format), quantize(y, row_format)
    left, right = dequantize(a).astype(np.float64), dequantize(b)
    result = vec_dot(a, b, isa=isa)
    # q8_1's sums are float16.
    assert abs(result - left @ right) <= (1e-4 if row_format == "q8_1" else 2e-6) * (abs(left) @ abs(right))
    assert vec_dot(a, b.data.tobytes(), isa=isa) == result


def test_it_is_not_a_format_for_weights(row_format, normal):
    assert row_format not in pyquant.formats()
    with pytest.raises(ValueError, match="not for weights"):
        quantize(normal(2, 256), row_format, hessian=np.eye(256))
    with pytest.raises(ValueError, match="cannot use importance"):
        quantize(normal(2, 256), row_format, importance=np.ones(256))


def test_a_value_that_is_not_finite_is_refused(isa, row_format, normal):
    x = normal(512)
    x[300] = np.nan
    with pytest.raises(ValueError, match="300"):
        quantize(x, row_format, isa=isa)
