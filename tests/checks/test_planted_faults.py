"""tools/plant_faults.py. Planting all of its faults takes minutes, so one is planted here."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import pyquant

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module("plant_faults")


@pytest.mark.skipif(sys.platform != "linux", reason="the tool is for Linux")
def test_the_verifier_catches_a_fault_in_the_real_c(tool):
    if tool.ISA not in pyquant.isas():
        pytest.skip(f"needs {tool.ISA}")
    command = [sys.executable, TOOLS / "plant_faults.py", "one tail dropped from a long dot"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "sum: expected" in done.stdout and "1 of 1 faults were caught" in done.stdout


def test_no_edit_to_a_kernel_has_unseated_a_fault(tool):
    for fault in tool.FAULTS:
        source = (TOOLS.parent / "csrc" / fault.file).read_text()
        assert fault.planted(source) != source
