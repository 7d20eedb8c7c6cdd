"""pyquant bench"""

import argparse
import sys
from pathlib import Path

from ..checks.changes import EarlierRun, clock_drift, read_run, with_changes
from ..checks.chart import plot_changes, plot_timings
from ..checks.loops import SIZES
from ..checks.timer import Timing, Timings, time_kernels
from ..plotting import check_plot
from .output import print_json, print_table, progress
from .verify import add_filters, add_names


def configure(parser: argparse.ArgumentParser) -> None:
    add_filters(parser)
    add_names(parser, "--size", f"only these sizes, of {', '.join(SIZES)}")
    parser.add_argument("--method", help="the method that quantize uses (default: each format's own)")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the timings, or with --against the ratios"
    )
    parser.add_argument("--against", type=Path, metavar="FILE", help="flag changes since an earlier --json")


def _change(t: Timing) -> str:
    if t.change is None:
        return "new"
    return f"{t.change:+.0%}" + ("" if not t.beyond_noise else " SLOWER" if t.change > 0 else " faster")


def _print(result: Timings, earlier: EarlierRun | None) -> None:
    header = ["kernel", "format", "size", "ISA", "ns/block", "GB/s", "speed-up", "spread", "of limit", "time"]
    rows = [
        [
            *(f"{t.operation} {t.variant}".strip(), t.format, t.size, t.isa),
            *(f"{t.ns_per_block:.3f}", f"{t.gb_per_s:.2f}", f"{t.speedup:.1f}x", f"{t.spread:.0%}"),
            *(f"{t.share_of_limit:.0%} {t.limit:<7}", _change(t)),
        ]
        for t in result.timings
    ]
    shown = len(header) if earlier else -1
    print_table(header[:shown], [row[:shown] for row in rows], left=4)
    print()
    for where, rates in result.limits.items():
        unit = "GB/s" if where in SIZES else "G multiply-adds/s"
        print(
            f"Limits of {where}, in {unit}:", ", ".join(f"{kind} {rate:.0f}" for kind, rate in rates.items())
        )
    if earlier:
        if earlier.yardstick_ns:
            drift = clock_drift(result, earlier) - 1
            print(f"A fixed loop changed by {drift:+.1%}, which is divided out of the changes in l1 and l2")
        changes = [t.change for t in result.timings if t.change and t.beyond_noise]
        slower = sum(change > 0 for change in changes)
        print(f"Beyond the noise: {slower} slower, {len(changes) - slower} faster")


def run(args: argparse.Namespace) -> int:
    earlier = read_run(args.against) if args.against else None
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
    if earlier:
        result = with_changes(result, earlier)
    if args.json:
        print_json(result.to_dict())
    else:
        _print(result, earlier)
    for problem in result.verification.problems:
        print(f"Not timed: {problem}", file=sys.stderr)
    if args.plot and result.timings:
        (plot_changes if earlier else plot_timings)(result.timings, args.plot)
    return 0 if result.verification.ok else 1
