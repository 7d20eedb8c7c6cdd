import numpy as np
import pytest

from pyquant.checks.attention_cases import attend
from pyquant.core.attention import causal_attention


@pytest.mark.parametrize("tokens", [1, 49, 130])
@pytest.mark.parametrize(("key_size", "value_size", "scale"), [(32, 32, 0.2), (5, 19, 1.0), (16, 3, 20.0)])
def test_it_matches_numpy(normal, isa, tokens, key_size, value_size, scale):
    queries = normal(tokens, 6, key_size).swapaxes(0, 1)
    keys, values = normal(2, tokens, key_size), normal(2, tokens, value_size)
    result = causal_attention(queries, keys, values, scale, isa=isa, threads=1)
    np.testing.assert_allclose(result, attend(queries, keys, values, scale), atol=5e-6 * max(scale, 1))
    assert np.array_equal(result, causal_attention(queries, keys, values, scale, isa=isa, threads=3))


def test_a_nan_key_spoils_only_the_tokens_that_see_it(normal, isa):
    queries, keys, values = normal(3, 1, 100, 8)
    keys[0, 70, 3] = np.nan
    spoiled = np.isnan(causal_attention(queries[:, :, ::-1], keys, values, 1, isa=isa)).any(axis=2)
    assert spoiled[0].tolist() == [False] * 70 + [True] * 30


@pytest.mark.parametrize("shape", [(4, 5, 8), (2, 6, 8), (2, 5, 9), (0, 5, 8), (5, 8)])
def test_shapes_must_fit(normal, shape):
    with pytest.raises(ValueError, match="do not fit"):
        causal_attention(normal(6, 5, 8), normal(*shape), normal(*shape), 1)
