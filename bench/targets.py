"""Measures the speed targets beside their peers. Exits with 1 if a floor is missed."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from threadpoolctl import threadpool_limits

import pyquant
from pyquant.checks.clock import race
from pyquant.cli.output import comma_list
from pyquant.core.registry import FORMATS

from . import ggml, machine
from .contests import Case, Contest
from .goals import LINEAR_MEAN_FLOOR, LINEAR_MEAN_GOAL, REGIMES, SECTIONS, TARGETS, Target
from .results import Record, Result, digits, mean_ratio

_LINE = "  {:8}{:9}{:>11}{:>6}{:>9}{:>9} {:12}{:>6}{:>6}{:>5}  {:5}{}"  # printed as each case finishes
_HEADER = _LINE.format(
    *["format", "isa", "shape", "batch", "ours", "peer", "unit", "ratio", "floor", "goal"], "", ""
)


def cases(target: Target, args: argparse.Namespace) -> Iterator[Case]:
    isa = "avx2" if target.build == "avx2" else pyquant.isas()[0]
    if target.section not in args.sections or isa not in set(pyquant.isas()) & set(args.isa or [isa]):
        return
    batches = args.batch if args.batch and target.batches != (1,) else target.batches
    for format in target.formats:
        if format in (args.format or FORMATS):
            shapes = [
                shape for shape in args.shape or target.shapes if shape[1] % FORMATS[format].block_size == 0
            ]
            for shape, batch in itertools.product(
                shapes[:1] if args.quick and not args.shape else shapes, batches
            ):
                yield Case(format, isa, target.build, shape, batch)


def measure(contest: Contest, rounds: int) -> Result:
    runs = {"pyquant": contest.ours, **contest.peers, **contest.limits}
    if contest.self_timed:
        seconds = {name: statistics.median(run() for _ in range(rounds)) for name, run in runs.items()}
    else:
        seconds = race(runs, rounds)
    peers, limits = ({name: seconds[name] for name in group} for group in (contest.peers, contest.limits))
    return Result(contest.unit, contest.work, seconds["pyquant"], peers, limits)


def line(target: Target, case: Case, result: Result) -> str:
    notes = [result.peer]
    notes += [f"{name} {digits(result.figure(s))}" for name, s in result.peers.items() if name != result.peer]
    if result.limits:
        name = min(result.limits, key=result.limits.__getitem__)
        notes.append(f"{result.share:.0%} of {name} ({digits(result.figure(result.limits[name]))})")
    return _LINE.format(
        case.format,
        case.isa,
        "{}x{}".format(*case.shape),
        case.batch,
        digits(result.figure(result.ours)),
        digits(result.figure(result.peers[result.peer])),
        result.unit,
        f"{result.ratio:.2f}",
        digits(target.floor),
        digits(target.goal),
        "MISS" if result.misses_floor(target) else "goal" if result.meets_goal(target) else "",
        "; ".join(notes),
    )


def _shapes(text: str) -> list[tuple[int, int]]:
    return [(int(rows), int(columns)) for rows, columns in (word.split("x") for word in comma_list(text))]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.targets", description=__doc__)
    parser.add_argument("sections", nargs="?", type=comma_list, default=SECTIONS, help=",".join(SECTIONS))
    parser.add_argument("-f", "--format", type=comma_list, help="only these formats")
    parser.add_argument("-i", "--isa", type=comma_list, help="only the default ISA's targets, or avx2's")
    parser.add_argument("-s", "--shape", type=_shapes, help="other shapes, as 576x576,1536x576")
    parser.add_argument(
        "-b", "--batch", type=lambda text: [*map(int, comma_list(text))], help="other batches"
    )
    parser.add_argument("-q", "--quick", action="store_true", help="one shape, and 3 rounds instead of 7")
    parser.add_argument("--json", type=Path, help="merge the results into this file")
    parser.add_argument("--resume", action="store_true", help="skip the cases that the file already holds")
    args = parser.parse_args()
    isas = {pyquant.isas()[0], "avx2"}
    for given, choices in ((args.sections, SECTIONS), (args.format, ggml.GGML_FORMATS), (args.isa, isas)):
        if unknown := set(given or ()) - set(choices):
            parser.error(f"no target has {', '.join(unknown)}; choose from {', '.join(choices)}")
    return args


def main() -> int:
    args = parse()
    record, title, misses = Record(args.json), None, 0
    record.machine = machine.describe() | {"ggml": ggml.load().c.version().decode()}
    print(_HEADER)
    for target in TARGETS:
        for case in cases(target, args):
            if args.resume and case in record.of(target):
                continue
            if title != target.title:
                print(title := target.title)
            result = measure(target.contest(case), 3 if args.quick else 7)
            record.add(target, case, result)
            misses += result.misses_floor(target)
            print(line(target, case, result), flush=True)
    for build in ("native", "avx2") if all(regime.section in args.sections for regime in REGIMES) else ():
        if results := [r for regime in REGIMES for r in record.of(regime._replace(build=build)).values()]:
            mean = mean_ratio(results)
            misses += mean < LINEAR_MEAN_FLOOR
            wanted = f"floor {LINEAR_MEAN_FLOOR}, goal {LINEAR_MEAN_GOAL}"
            print(
                f"linear, {build}: geometric mean {mean:.2f}, {wanted}", "MISS" * (mean < LINEAR_MEAN_FLOOR)
            )
    print(f"{misses} below the floor")
    return int(misses > 0)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
