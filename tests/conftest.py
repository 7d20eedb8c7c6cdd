import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import pyquant
from pyquant.core.registry import FORMATS

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=pyquant.isas())
def isa(request):
    """Each ISA that this CPU runs."""
    return request.param


@pytest.fixture(params=[name for name, spec in FORMATS.items() if not spec.needs_importance])
def format(request):
    """Each format that quantizes with no options. core/test_grids.py takes the other three."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def normal(rng):
    """normal(2, 32) is a float32 array of that shape."""
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture
def fresh_python(tmp_path):
    """What code prints in a new interpreter, in an empty folder, with more environment variables."""

    def run(code, **variables):
        ours = {name: value for name, value in os.environ.items() if not name.startswith("PYQUANT_")}
        ours["PYTHONPATH"] = str(Path(pyquant.__file__).parents[1])
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, cwd=tmp_path, env=ours | variables, capture_output=True, timeout=600)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return done.stdout.decode(errors="replace").strip()

    return run
