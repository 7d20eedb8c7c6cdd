"""What has changed since an earlier `pyquant bench --json`, and whether by more than the noise."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from .loops import SIZES
from .timer import Timing, Timings

# What two runs of one build differ by, however steady each was.
_LEAST_NOISE = 0.05


class EarlierRun(NamedTuple):
    timings: dict[tuple[Any, ...], Timing]
    memory_rates: dict[str, float]
    yardstick_ns: float | None  # the first release wrote none


def read_run(path: Path) -> EarlierRun:
    try:
        saved = json.loads(path.read_bytes())
        timings = [Timing(**fields) for fields in saved["timings"]]
        run = EarlierRun(
            {t.key: t for t in timings}, saved["limits"].get("memory", {}), saved.get("yardstick_ns")
        )
        figures = [*(t.ns_per_block for t in timings), *run.memory_rates.values(), run.yardstick_ns or 1]
        if not all(0 < figure < math.inf for figure in figures) or not all(t.spread >= 0 for t in timings):
            raise ValueError("a time is not positive")
        return run
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not the output of `pyquant bench --json`: {error!r}") from None


def clock_drift(run: Timings, earlier: EarlierRun) -> float:
    """How many times longer the same instructions take now than they did then."""
    return run.yardstick_ns / earlier.yardstick_ns if earlier.yardstick_ns else 1


def _gap(ratio: float) -> float:
    return max(ratio, 1 / ratio) - 1


def with_changes(run: Timings, earlier: EarlierRun) -> Timings:
    """`run`, with the change in each timing that `earlier` has too."""
    drift, rates = clock_drift(run, earlier), run.limits.get("memory", {})
    memory_drifts = [rates[kind] / rate for kind, rate in earlier.memory_rates.items() if kind in rates]

    def compared(now: Timing) -> Timing:
        if not (before := earlier.timings.get(now.key)):
            return now
        ratio = now.ns_per_block / before.ns_per_block
        # The median of the rounds is surer than any one of them: its error is under half their spread.
        noise = _LEAST_NOISE + math.hypot(now.spread, before.spread) / 2
        if not earlier.yardstick_ns:  # so the clock's drift is unknown
            noise += _LEAST_NOISE
        if SIZES[now.size].cached:
            ratio /= drift
        else:  # it waits partly for the core and partly for memory, so neither drift can be divided out
            noise += max(map(_gap, [drift, *memory_drifts]))
        return now._replace(change=ratio - 1, beyond_noise=_gap(ratio) > noise)

    return run._replace(timings=[compared(timing) for timing in run.timings])
