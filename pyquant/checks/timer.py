"""Timing the kernels that pass verification, beside the machine's limits."""

import itertools
import platform
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._native import ffi
from ..core.methods import find_rule
from ..core.registry import FORMATS
from ..version import __version__
from .clock import Loop, spread
from .kernels import Formats, Kernel, Names, choose
from .loops import BATCH, SIZES, Bench, Variant, Work
from .report import PASSED, Verification
from .verifier import verify

ROUNDS = 9
_SAMPLES = 4  # in each round, of which the best counts

_IMPORTANCE = ffi.new("float[]", [1.0] * max(size.columns for size in SIZES.values()))
_FLOAT_BLOCK = 32  # values that count as a block where there is no format
_MULTIPLIES = {"dot_q8_0": "int8", "dot_float": "float32", "linear": "int8", "linear_float": "float32"}


class Timing(NamedTuple):
    operation: str
    variant: str
    format: str
    size: str
    isa: str
    ns_per_block: float  # of weights, for one token
    weights_per_ns: float
    gb_per_s: float
    speedup: float  # over scalar
    spread: float
    share_of_limit: float
    limit: str  # the one that the kernel is nearest to
    change: float | None = None  # in time, since an earlier run
    beyond_noise: bool = False

    @property
    def key(self) -> tuple[Any, ...]:
        return self[:5]


class Timings(NamedTuple):
    timings: list[Timing]
    limits: dict[str, dict[str, float]]  # bytes read and written per ns at each size; products per ns by ISA
    yardstick_ns: float  # of a fixed loop, so that runs at different clock speeds can be compared
    verification: Verification

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "machine": platform.machine(),
            "limits": self.limits,
            "yardstick_ns": self.yardstick_ns,
            "failures": self.verification.problems,
            "timings": [timing._asdict() for timing in self.timings],
        }


def _variants(kernel: Kernel, size: str, method: str | None) -> Iterator[Variant]:
    if kernel.operation == "quantize":
        weighed = FORMATS[kernel.format].needs_importance
        rule = find_rule(kernel.format, method, weighed, None, None)
        if weighed:
            rule.c.importance = _IMPORTANCE
        yield Variant(rule.method, rule)
    elif kernel.operation in ("linear", "linear_float"):
        yield Variant("plain")
        yield Variant("packed", packed=True)
        if size == "memory":  # a batch does not fit in the caches beside its weights
            yield Variant(f"batch {BATCH}", tokens=BATCH, packed=True)
    else:
        yield Variant()


class _Samples(NamedTuple):
    """A loop's seconds per call in each round, and the yardstick's at the same moments."""

    own: list[float]
    yardstick: list[float]

    def at(self, yardstick: float) -> list[float]:
        """The loop's times, had the core's clock been steady."""
        return [seconds * yardstick / then for seconds, then in zip(self.own, self.yardstick, strict=True)]


def time_kernels(
    *,
    isas: Names = None,
    formats: Formats = None,
    operations: Names = None,
    sizes: Names = None,
    method: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Timings:
    """Times each ISA's own kernels, if they pass verification, and scalar's for the speed-up."""
    size_names = choose(sizes, SIZES, "size")
    verification = verify(isas=isas, formats=formats, operations=operations)
    passed: dict[Kernel, list[str]] = {}
    for result in verification.results:
        if result.status == PASSED:
            passed.setdefault(result.kernel, []).append(result.isa)

    bench = Bench(SIZES[size_names[-1]])
    works = {
        (kernel, size, variant): {
            isa: bench.work(kernel, variant, isa, SIZES[size]) for isa in dict.fromkeys([*names, "scalar"])
        }
        for kernel, names in passed.items()
        for size in size_names
        for variant in _variants(kernel, size, method)
    }
    probes = list(bench.probes(size_names, list(dict.fromkeys(itertools.chain(*passed.values())))))
    every_work = [work for group in works.values() for work in group.values()]
    samples: dict[Loop, _Samples] = {work.loop: _Samples([], []) for work in every_work}
    limits: dict[str, dict[str, float]] = {}
    yardstick = bench.yardstick()
    # Each round samples everything, so that the spread takes in the machine's drift as well.
    for round in range(ROUNDS):
        for done, work in enumerate(every_work, round * len(every_work)):
            work.move()
            samples[work.loop].own.append(work.loop.best_of(_SAMPLES))
            samples[work.loop].yardstick.append(yardstick.best_of(_SAMPLES))
            progress(done, ROUNDS * len(every_work))
        for where, kind, loop, amount in probes:
            rates = limits.setdefault(where, {})
            rates[kind] = max(rates.get(kind, 0), amount / loop.best_of(2) / 1e9)
    usual = statistics.median(
        [y for each in samples.values() for y in each.yardstick] or [yardstick.sample()]
    )

    def times(work: Work, size: str) -> list[float]:
        return samples[work.loop].at(usual) if SIZES[size].cached else samples[work.loop].own

    def timing(kernel: Kernel, size: str, variant: Variant, isa: str, work: Work, scalar: Work) -> Timing:
        ns, scalar_ns = (statistics.median(times(each, size)) * 1e9 for each in (work, scalar))
        weights = work.weights * variant.tokens
        block = FORMATS[kernel.format].block_size if kernel.format in FORMATS else _FLOAT_BLOCK
        least_ns = {"read": work.read / limits[size]["read"], "write": work.written / limits[size]["write"]}
        if isa in limits and kernel.operation in _MULTIPLIES:
            kind = _MULTIPLIES[kernel.operation]
            least_ns[kind] = weights / limits[isa][kind]
        limit = max(least_ns, key=least_ns.__getitem__)
        return Timing(
            *(kernel.operation, variant.name, kernel.format, size, isa),
            ns_per_block=ns / weights * block,
            weights_per_ns=weights / ns,
            gb_per_s=(work.read + work.written) / ns,
            speedup=scalar_ns / scalar.weights / (ns / work.weights),
            spread=spread(times(work, size)),
            share_of_limit=least_ns[limit] / ns,
            limit=limit,
        )

    timings = [
        timing(*key, isa, group[isa], group["scalar"])
        for key, group in works.items()
        for isa in passed[key[0]]
    ]
    return Timings(timings, limits, usual * 1e9, verification)
