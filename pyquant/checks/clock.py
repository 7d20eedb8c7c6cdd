"""The one timing harness, for `pyquant bench` and for the benchmarks beside other libraries."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Mapping


class Loop:
    """Something to time. `repeat(calls)` does it that many times, so the loop itself can be in C."""

    def __init__(self, repeat: Callable[[int], object], sample: float) -> None:
        self._repeat, self._sample, self._calls = repeat, sample, 1

    def _time(self) -> float:
        start = time.perf_counter()
        self._repeat(self._calls)
        return time.perf_counter() - start

    def sample(self) -> float:
        """Seconds per call, over about `sample` seconds or one call, whichever is longer."""
        while (seconds := self._time()) < self._sample / 2:
            self._calls = math.ceil(self._calls * self._sample / max(seconds, 1e-7))
        return seconds / self._calls

    def best_of(self, samples: int) -> float:
        """The least of several samples: cold caches and other processes only ever add time."""
        return min(self.sample() for _ in range(samples))


def spread(samples: list[float]) -> float:
    """The distance between the quartiles, over the median."""
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / middle


def race(runs: Mapping[str, Callable[..., object]], rounds: int, sample: float = 0.003) -> dict[str, float]:
    """Median seconds per call. Each round gives every run, in turn, `sample` seconds or so."""
    loops = {name: Loop(timeit.Timer(run).timeit, sample) for name, run in runs.items()}
    times = [{name: loop.sample() for name, loop in loops.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in runs}
