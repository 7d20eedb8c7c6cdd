"""pyquant bench"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ..checks.chart import plot_timings
from ..checks.loops import SIZES
from ..checks.timer import Timing, Timings, time_kernels
from ..plotting import check_plot
from .output import print_json, print_table, progress
from .verify import add_filters, add_names


def configure(parser: argparse.ArgumentParser) -> None:
    add_filters(parser)
    add_names(parser, "--size", f"only these sizes, of {', '.join(SIZES)}")
    parser.add_argument("--method", help="the method that quantize uses (default: each format's own)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the timings, as .png, .svg or .pdf")
    parser.add_argument("--against", type=Path, metavar="FILE", help="flag changes since an earlier --json")


def _read_earlier(path: Path) -> dict[tuple[Any, ...], Timing]:
    try:
        timings = [Timing(**fields) for fields in json.loads(path.read_bytes())["timings"]]
        if not all(t.ns_per_block > 0 and t.spread >= 0 for t in timings):
            raise ValueError("a time is not positive")
        return {timing.key: timing for timing in timings}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} is not the output of `pyquant bench --json`: {error!r}") from None


def _change(t: Timing) -> str:
    if t.change is None:
        return "new"
    return f"{t.change:+.0%}" + ("" if not t.beyond_noise else " SLOWER" if t.change > 0 else " faster")


def _print(result: Timings, compared: bool) -> None:
    header = ["kernel", "format", "size", "ISA", "ns/block", "GB/s", "speed-up", "spread", "of limit", "time"]
    rows = [
        [
            *(f"{t.operation} {t.variant}".strip(), t.format, t.size, t.isa),
            *(f"{t.ns_per_block:.3f}", f"{t.gb_per_s:.2f}", f"{t.speedup:.1f}x", f"{t.spread:.0%}"),
            *(f"{t.share_of_limit:.0%} {t.limit:<7}", _change(t)),
        ]
        for t in result.timings
    ]
    shown = len(header) if compared else -1
    print_table(header[:shown], [row[:shown] for row in rows], left=4)
    print()
    for where, rates in result.limits.items():
        unit = "GB/s" if where in SIZES else "G multiply-adds/s"
        print(
            f"Limits of {where}, in {unit}:", ", ".join(f"{kind} {rate:.0f}" for kind, rate in rates.items())
        )
    if compared:
        changes = [t.change for t in result.timings if t.change and t.beyond_noise]
        slower = sum(change > 0 for change in changes)
        print(f"Beyond the noise: {slower} slower, {len(changes) - slower} faster")


def run(args: argparse.Namespace) -> int:
    earlier = _read_earlier(args.against) if args.against else {}
    if args.plot:
        check_plot(args.plot)
    with progress("timing") as advance:
        result = time_kernels(
            isas=args.isa,
            formats=args.format,
            operations=args.op,
            sizes=args.size,
            method=args.method,
            progress=advance,
        )
    result = result._replace(timings=[timing.against(earlier.get(timing.key)) for timing in result.timings])
    if args.json:
        print_json(result.to_dict())
    else:
        _print(result, args.against is not None)
    for problem in result.verification.problems:
        print(f"Not timed: {problem}", file=sys.stderr)
    if args.plot and result.timings:
        plot_timings(result.timings, args.plot)
    return 0 if result.verification.ok else 1
