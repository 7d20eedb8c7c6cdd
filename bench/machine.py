"""The C loops that repeat a dot, and the limits of this machine."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_int, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pyquant
from pyquant.checks import probes
from pyquant.core.arrays import Array, address

from .peer import ROOT

Run = Callable[..., Any]  # called with no arguments


@functools.cache
def loops() -> ctypes.CDLL:
    """loops.c, compiled on first use."""
    source = Path(__file__).with_name("loops.c")
    target = ROOT / "build" / f"loops-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        flags = ["-O2", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", target], check=True)
    library = ctypes.CDLL(str(target))
    for repeat in library.repeat_our_dot, library.repeat_ggml_dot:
        repeat.restype, repeat.argtypes = c_double, (c_void_p, c_int, c_void_p, c_void_p, c_size_t)
    return library


def readers(data: Array) -> dict[str, Run]:
    """Reading `data`, as each number of streams."""
    loops = probes.readers(address(data), data.nbytes)
    return {f"read x{streams}": partial(read, 1) for streams, read in loops.items()}


def _multiplying(isa: str, operations: int) -> Run:
    """So many int8 multiplies and adds, with the ISA's best instruction."""
    multiply, products = probes.multiplier(isa, floats=False)
    return partial(multiply, round(operations / 2 / products))


def int8_peak(isa: str, operations: int) -> dict[str, Run]:
    return {"int8 peak": _multiplying(isa, operations)}


def int8_peak_on(isa: str, count: int, operations: int) -> dict[str, Run]:
    """On so many CPUs at once, which shows whether they are really separate cores."""
    multiply = _multiplying(isa, operations // count)

    def share(cpu: int) -> None:
        os.sched_setaffinity(0, {cpu})
        multiply()

    pool, cpus = ThreadPoolExecutor(count), sorted(os.sched_getaffinity(0))[:count]
    return {f"int8 peak on {count} CPUs": lambda: list(pool.map(share, cpus))}


def describe() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "CPU": f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores",
        "ISA": pyquant.isas()[0],
        "Python": platform.python_version(),
        "NumPy": np.__version__,
    }
