"""Checks an installed pyquant, not the checkout's: that it is whole, and that its kernels are right."""

import subprocess
import sys
import sysconfig
from importlib import import_module, metadata
from pathlib import Path

import numpy as np

import pyquant
from pyquant.cli import COMMANDS

package = Path(pyquant.__file__).resolve().parent
assert package.parent == Path(sysconfig.get_path("platlib")).resolve(), f"{package} is not an installed copy"
shipped = {path.name for path in metadata.files("pyquant-kernels") or ()}
assert shipped >= {"py.typed", "_native.pyi", "LICENSE"}, "type information or the licence is missing"

# A plain install, with no extras, has every public name and can describe every command.
for name in pyquant.__all__:
    getattr(pyquant, name)
for command in COMMANDS:
    import_module(f"pyquant.cli.{command}")

# This call reads NumPy's objects in C, and their layout depends on the kind of Python.
ones = np.ones(4096, np.float32)
assert pyquant.vec_dot_q4_0(pyquant.quantize(ones, "q4_0").data, ones) == ones.size

# Every CPU that wheels are built for has a vector path.
best = pyquant.isas()[0]
assert best != "scalar", "no vector kernels were built"
program = Path(sysconfig.get_path("scripts"), "pyquant")
sys.exit(subprocess.call([program, "verify", "--quick", "--require", best]))
