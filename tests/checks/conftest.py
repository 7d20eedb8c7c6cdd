import sys

import pytest

import pyquant
from pyquant._native import lib
from pyquant.checks import codec_cases, product_cases
from pyquant.core.registry import ALL_ISAS


@pytest.fixture
def best():
    """A vector ISA."""
    if pyquant.isas()[0] == "scalar":
        pytest.skip("needs a vector ISA")
    return pyquant.isas()[0]


@pytest.fixture
def sabotage(monkeypatch):
    """`sabotage(isa, "pq_dot", harm)` puts `harm(result, *arguments)` after the verifier's calls of it."""
    if sys.platform != "linux":
        pytest.skip("only a forked child inherits the patch")

    def plant(isa, name, harm):
        def faulty(isa_id, *arguments):
            result = getattr(lib, name)(isa_id, *arguments)
            return harm(result, *arguments) if ALL_ISAS[isa_id] == isa else result

        patched = type("Lib", (), {key: getattr(lib, key) for key in dir(lib)} | {name: faulty})
        for module in (codec_cases, product_cases):
            monkeypatch.setattr(module, "lib", patched)

    return plant
