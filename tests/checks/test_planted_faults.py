"""Planting the faults takes minutes. This says at once when an edit to a kernel has unseated one."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("setuptools")
PROJECT = Path(__file__).parents[2]
FAULTS = runpy.run_path(str(PROJECT / "tools/plant_faults.py"))["FAULTS"]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_each_fault_still_has_its_place(fault):
    source = (PROJECT / "csrc" / fault.file).read_text()
    assert fault.planted(source) != source
