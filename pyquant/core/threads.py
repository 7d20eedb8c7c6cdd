"""How many threads a call uses, and how long it stays in C."""

import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")

MAX_THREADS = 256

# Work is counted in nanoseconds on one fast core, roughly. Waking a thread takes tens of microseconds.
WORTH_A_THREAD = 40_000
WORTH_TWO_THREADS = 2.0 * WORTH_A_THREAD
# A call returns to Python this often, so that Ctrl-C is seen within a second on a far slower core too.
BETWEEN_SIGNALS = 4e7
# A Python thread reserves a stack and a malloc arena of 64 MiB, and glibc briefly maps twice that.
_ADDRESS_SPACE_PER_THREAD = 1 << 28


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


_limit = ContextVar("thread_limit", default=MAX_THREADS)


@contextmanager
def thread_limit(count: int) -> Iterator[None]:
    """Caps the default for this thread's calls, where it is itself one of several workers."""
    token = _limit.set(count)
    try:
        yield
    finally:
        _limit.reset(token)


def default_threads() -> int:
    """PYQUANT_NUM_THREADS, or the CPUs that affinity and the cgroup quota allow."""
    if setting := os.environ.get("PYQUANT_NUM_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"PYQUANT_NUM_THREADS must be a whole number of 1 or more, not {setting!r}")
        return min(int(setting), _limit.get())
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cpus, _quota(), _limit.get()))


def thread_count(threads: int | None, work: float) -> int:
    """The threads for `work` nanoseconds of work, given the caller's `threads=`."""
    if threads is None:
        return 1 if work < WORTH_TWO_THREADS else min(default_threads(), int(work / WORTH_A_THREAD))
    if not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be a whole number or None, not {type(threads).__name__}")
    if threads < 1:
        raise ValueError(f"threads must be 1 or more, or None for the default, not {threads}")
    return int(threads) if threads < MAX_THREADS else MAX_THREADS


def chunks(count: int, work: float, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Cuts `count` equal items, `work` in all, into (first, count) runs short enough for Ctrl-C."""
    step = math.ceil(count * min(1, BETWEEN_SIGNALS / max(work, 1)) / multiple) * multiple
    for first in range(0, count, max(step, 1)):
        yield first, min(step, count - first)


def _threads_that_fit(threads: int) -> int:
    """Under `ulimit -v`, threads that start can leave no memory for the work."""
    if sys.platform == "win32":
        return threads
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return threads if limit == resource.RLIM_INFINITY else min(threads, limit // _ADDRESS_SPACE_PER_THREAD)


def for_each(
    work: Callable[[Item], None],
    items: Iterable[Item],
    threads: int,
    between: Callable[[], None] = lambda: None,
) -> None:
    """Does `work` on every item, on the caller's thread and as many of the others as the system grants.

    Items are taken as threads become free, so only one for each is in memory. The caller's thread
    calls `between` after each of its own. The first error stops every thread, and is raised.
    """
    from concurrent.futures import ThreadPoolExecutor

    remaining, taking = iter(items), threading.Lock()
    errors: list[BaseException] = []  # not read from the futures: a submit that fails may still run

    def drain(between: Callable[[], None] = lambda: None) -> None:
        try:
            while not errors:
                with taking:
                    item = next(remaining, None)
                if item is None:
                    return
                work(item)
                between()
        except BaseException as error:
            errors.append(error)

    with ThreadPoolExecutor(max(threads - 1, 1)) as pool:
        try:
            for _ in range(_threads_that_fit(threads) - 1):
                pool.submit(drain)
        except RuntimeError:  # "can't start new thread"
            pass
        except BaseException as error:
            errors.append(error)
        drain(between)
    if errors:
        raise errors[0]
