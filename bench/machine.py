"""The clock, the C loops, and the limits of this machine."""

import ctypes
import functools
import hashlib
import math
import os
import platform
import re
import statistics
import subprocess
import timeit
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_int, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pyquant
from pyquant.core.arrays import Array

from .peer import ROOT

Run = Callable[..., Any]  # called with no arguments


def race(runs: Mapping[str, Run], rounds: int, sample: float = 0.003) -> dict[str, float]:
    """Median seconds per call. Each round gives every run, in turn, `sample` seconds or so."""
    timers = {name: timeit.Timer(run) for name, run in runs.items()}
    calls = dict.fromkeys(runs, 1)
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, timer in timers.items():
            while (seconds := timer.timeit(calls[name])) < sample / 2:
                calls[name] = math.ceil(calls[name] * sample / max(seconds, 1e-7))
            samples[name].append(seconds / calls[name])
    return {name: statistics.median(times) for name, times in samples.items()}


@functools.cache
def loops() -> ctypes.CDLL:
    """loops.c, compiled on first use."""
    source = Path(__file__).with_name("loops.c")
    target = ROOT / "build" / f"loops-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", target], check=True)
    library = ctypes.CDLL(str(target))
    for repeat in library.repeat_our_dot, library.repeat_ggml_dot:
        repeat.restype, repeat.argtypes = c_double, (c_void_p, c_int, c_void_p, c_void_p, c_size_t)
    return library


def readers(data: Array) -> dict[str, Run]:
    """Reading `data`, which starts on a cache line, as 1, 4 and 8 streams."""
    arguments = data.ctypes.data_as(c_void_p), c_size_t(data.nbytes)
    return {f"read x{streams}": partial(loops()[f"read_{streams}"], *arguments) for streams in (1, 4, 8)}


def int8_peak(operations: int) -> dict[str, Run]:
    return {"int8 peak": partial(loops().multiply_int8, c_size_t(operations))}


def int8_peak_on(count: int, operations: int) -> dict[str, Run]:
    """On so many CPUs at once, which shows whether they are really separate cores."""

    def share(cpu: int) -> None:
        os.sched_setaffinity(0, {cpu})
        loops().multiply_int8(c_size_t(operations // count))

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
