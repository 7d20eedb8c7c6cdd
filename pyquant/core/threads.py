"""How many threads a call uses, and how long it stays in C."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 256

# Work is counted in nanoseconds on one fast core, roughly. Waking a thread takes tens of microseconds.
WORTH_A_THREAD = 40_000
_WORTH_TWO = 2.0 * WORTH_A_THREAD
# A call returns to Python this often, so that Ctrl-C is seen within a second on a far slower core too.
BETWEEN_SIGNALS = 4e7


def cgroup_cpus(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest CPU quota on this process's cgroup and those above it, in CPUs; infinite if none."""
    least = math.inf
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller and keeps both numbers in one file.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            try:
                texts = [(root / ("cpu" if controllers else "") / folder / n).read_text() for n in names]
            except OSError:
                continue
            quota, period = " ".join(texts).split()
            if quota not in ("max", "-1"):
                least = min(least, int(quota) / int(period))
    return least


_quota = functools.cache(cgroup_cpus)


def default_threads() -> int:
    """PYQUANT_NUM_THREADS, or the CPUs that affinity and the cgroup quota allow."""
    if setting := os.environ.get("PYQUANT_NUM_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"PYQUANT_NUM_THREADS must be a whole number of 1 or more, not {setting!r}")
        return min(int(setting), MAX_THREADS)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cpus, _quota(), MAX_THREADS))


def thread_count(threads: int | None, work: float) -> int:
    """The threads for `work` nanoseconds of work, given the caller's `threads=`."""
    if threads is None:
        return 1 if work < _WORTH_TWO else min(default_threads(), int(work / WORTH_A_THREAD))
    if not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be a whole number or None, not {type(threads).__name__}")
    if threads < 1:
        raise ValueError(f"threads must be 1 or more, or None for the default, not {threads}")
    return int(threads) if threads < MAX_THREADS else MAX_THREADS


def spells(count: int, work: float, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Cuts `count` equal items, `work` in all, into (first, count) runs short enough for Ctrl-C."""
    step = math.ceil(count * min(1, BETWEEN_SIGNALS / max(work, 1)) / multiple) * multiple
    for first in range(0, count, max(step, 1)):
        yield first, min(step, count - first)
