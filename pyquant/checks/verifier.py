"""Running every case of every chosen kernel on every chosen ISA."""

import itertools
import operator
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng

from ..core.registry import ACTIVATION_FORMATS, ALL_ISAS, FORMATS, UNAVAILABLE, Format
from ..core.threads import default_threads
from . import attention_cases, codec_cases, product_cases, sum_cases
from .case import Case, Cases
from .child import Job, in_children
from .kernels import Formats, Kernel, Names, choose, choose_kernels
from .memory import Buffers, Placement, StrayWrite
from .report import FAILED, INHERITED, NOT_RUNNABLE, PASSED, Failure, Result, Verification

_MakeCases = Callable[[np.random.Generator, Any], Cases]


def _and_activation_formats(cases: _MakeCases) -> _MakeCases:
    """q8_1 and q8_k have no entries of their own, and are checked with q8_0."""

    def all_cases(rng: np.random.Generator, spec: Format) -> Cases:
        yield from cases(rng, spec)
        for other in ACTIVATION_FORMATS.values() if spec.name == "q8_0" else ():
            yield from (replace(case, label=f"{other.name}, {case.label}") for case in cases(rng, other))

    return all_cases


_CASES: dict[str, _MakeCases] = {
    "quantize": _and_activation_formats(codec_cases.quantize),
    "dequantize": _and_activation_formats(codec_cases.dequantize),
    "dot_q8_0": product_cases.dot_q8_0,
    "dot_self": product_cases.dot_self,
    "dot_float": product_cases.dot_float,
    "linear": product_cases.linear,
    "linear_float": product_cases.linear_float,
    "pack": codec_cases.pack,
    "convert": codec_cases.convert,
    "sum_pair": sum_cases.sum_pair,
    "attention": attention_cases.attention,
}
_THREADS = 3
# Every case ends at a guard page. Cases take turns in twos and fours, so these cycles have odd lengths.
_PLACEMENTS = (
    [Placement.END, Placement.START],
    [Placement.END],
    [Placement.END, Placement.MISALIGNED],
    [Placement.END],
    [Placement.END],
)
_QUICK_STRIDE = 7
_MOST_CHILDREN = 8

Failures = dict[tuple[Kernel, str], Failure]


class Step(NamedTuple):
    """What the child is about to do, so that a crash is blamed on the right kernel; or what it found."""

    round: int  # an index into the pairs of kernel and seed
    isa: str
    case: str
    problem: str | None = None


def _try(case: Case, isa: int, placement: Placement) -> str | None:
    try:
        result = case.call(isa, Buffers(placement), 1)
        problem = case.judge(case.reference, result)
        if not problem and case.threaded and placement is Placement.END:
            shared = case.call(isa, Buffers(placement), _THREADS)
            if not np.array_equal(shared, result, equal_nan=True):
                return (
                    f"{_THREADS} threads and 1 disagree: {case.judge(result, shared) or 'in the last bits'}"
                )
    except StrayWrite as error:
        return str(error)
    return problem


def _check_round(number: int, kernel: Kernel, seed: int, stride: int, isas: list[str]) -> Iterator[Step]:
    """The cases depend on the kernel and the seed alone, so that a narrower run meets the same ones."""
    rng = default_rng([seed, zlib.crc32(str(kernel).encode())])
    yield Step(number, "scalar", "making the cases")
    cases = enumerate(_CASES[kernel.operation](rng, FORMATS.get(kernel.format)))
    for index, case in itertools.islice(cases, 0, None, stride):
        yield Step(number, "scalar", case.label)
        reference = case.reference
        if "scalar" in isas and case.audit and (problem := case.audit(reference)):
            isas.remove("scalar")
            yield Step(number, "scalar", case.label, problem)
        placements = list(Placement) if case.threaded else _PLACEMENTS[index % len(_PLACEMENTS)]
        for isa in [isa for isa in isas if isa != "scalar"]:
            label = case.describe(ALL_ISAS.index(isa))
            for placement in placements:
                step = Step(number, isa, f"{label}, {placement.value}")
                yield step
                if problem := _try(case, ALL_ISAS.index(isa), placement):
                    isas.remove(isa)
                    yield step._replace(problem=problem)
                    break
        yield Step(number, "scalar", "making the cases")


def _check(
    rounds: list[tuple[Kernel, int]], first: int, stride: int, pending: dict[Kernel, list[str]]
) -> Iterator[Step]:
    with np.errstate(all="ignore"):
        for number, (kernel, seed) in enumerate(rounds[first:], first):
            if pending[kernel]:
                yield from _check_round(number, kernel, seed, stride, pending[kernel])


class _Share:
    """One child's kernels, and the first failure of each on each of its ISAs."""

    def __init__(
        self, pending: dict[Kernel, list[str]], seeds: range, stride: int, begin_round: Callable[[], None]
    ) -> None:
        self._pending, self._stride, self._begin_round = pending, stride, begin_round
        self._rounds = [(kernel, seed) for seed in seeds for kernel in pending]
        self._step, self._begun = Step(0, "scalar", "starting"), -1
        self.failures: Failures = {}

    def job(self) -> Job:
        """What is left to check. After a crash, a new child takes the round up."""
        return partial(_check, self._rounds, self._step.round, self._stride, self._pending)

    def _fail(self, isa: str, problem: str) -> None:
        kernel, seed = self._rounds[self._step.round]
        self._pending[kernel].remove(isa)
        self.failures[kernel, isa] = Failure(self._step.case, problem, seed)

    def listen(self, step: Step) -> None:
        self._step = step
        if step.round != self._begun:
            self._begun = step.round
            self._begin_round()
        if step.problem:
            self._fail(step.isa, step.problem)

    def blame(self, crash: str) -> bool:
        """Records a crash as the last step's failure. Returns whether any round is left."""
        if self._step.isa != "scalar":
            self._fail(self._step.isa, crash)
        else:
            for isa in list(self._pending[self._rounds[self._step.round][0]]):
                self._fail(isa, crash if isa == "scalar" else f"there is no reference: {crash}")
            self._step = Step(self._step.round + 1, "scalar", "starting")
        return self._step.round < len(self._rounds)


def _find_failures(
    pending: dict[Kernel, list[str]], seeds: range, stride: int, progress: Callable[[int, int], None]
) -> Failures:
    """Deals the kernels out to a child for each CPU."""
    work = [(kernel, isas) for kernel, isas in pending.items() if isas]
    count, begun = min(default_threads(), _MOST_CHILDREN, len(work)), itertools.count()

    def begin_round() -> None:
        progress(next(begun), len(work) * len(seeds))

    unfinished = shares = [_Share(dict(work[i::count]), seeds, stride, begin_round) for i in range(count)]
    while unfinished:
        crashes = in_children([(share.job(), share.listen) for share in unfinished])
        unfinished = [s for s, crash in zip(unfinished, crashes, strict=True) if crash and s.blame(crash)]
    return {key: failure for share in shares for key, failure in share.failures.items()}


def verify(
    *,
    isas: Names = None,
    formats: Formats = None,
    operations: Names = None,
    seed: int = 0,
    repeat: int = 1,
    quick: bool = False,
    require: Names = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Verification:
    """Checks the kernels against the scalar reference, and that against NumPy and known answers.

    `isas`, `formats` and `operations` narrow the run. It is made `repeat` times, with seeds from `seed` up.
    `quick` takes a seventh of each kernel's cases. The report is not `ok` if a kernel failed, or if an ISA in
    `require` ran no kernel of its own or left a format wholly to the reference.
    """
    names, kernels = choose(isas, ALL_ISAS, "ISA"), choose_kernels(formats, operations)
    required = choose(require, ALL_ISAS, "ISA") if require else []
    if operator.index(seed) < 0 or operator.index(repeat) < 1:
        raise ValueError(f"seed must be 0 or more and repeat 1 or more, not {seed} and {repeat}")
    runnable = [isa for isa in names if isa not in UNAVAILABLE]
    if not runnable and not required:
        raise ValueError(f"{names[0]} cannot run: {UNAVAILABLE[names[0]]}, so there is nothing to check")

    # An inherited kernel is run only if its owner's run is not going to.
    covered, started = {*runnable, "scalar"}, time.perf_counter()
    pending = {k: [isa for isa in runnable if k.owner(isa) not in covered - {isa}] for k in kernels}
    stride = _QUICK_STRIDE if quick else 1
    failures = _find_failures(pending, range(seed, seed + repeat), stride, progress)

    def result(kernel: Kernel, isa: str) -> Result:
        if isa in UNAVAILABLE:
            return Result(isa, kernel, NOT_RUNNABLE, None, None)
        owner, failure = kernel.owner(isa), failures.get((kernel, isa))
        return Result(
            isa, kernel, FAILED if failure else PASSED if owner == isa else INHERITED, owner, failure
        )

    results = [result(kernel, isa) for kernel in kernels for isa in names]
    return Verification(results, required, seed, repeat, time.perf_counter() - started)
