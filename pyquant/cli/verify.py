"""pyquant verify"""

import argparse
from pathlib import Path

from ..checks import verify
from ..checks.kernels import OPERATIONS
from .output import comma_list, print_json, print_table, progress


def add_names(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, type=comma_list, action="extend", metavar="A,B", help=help)


def add_filters(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "--isa", "only these ISAs")
    add_names(parser, "--format", "only these formats")
    add_names(parser, "--op", f"only these operations, of {', '.join(OPERATIONS)}")


def configure(parser: argparse.ArgumentParser) -> None:
    add_filters(parser)
    add_names(parser, "--require", "fail unless each of these ISAs ran kernels of its own")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the inputs (default: 0)")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="run with N seeds, from --seed up")
    parser.add_argument("--quick", action="store_true", help="every kernel, but a seventh of its cases")
    parser.add_argument("--each", action="store_true", help="show a row for each format's kernel")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write the results as JUnit XML")
    parser.add_argument(
        "--markdown",
        type=Path,
        metavar="FILE",
        help="append the matrix to a file, such as $GITHUB_STEP_SUMMARY",
    )


def run(args: argparse.Namespace) -> int:
    with progress("verifying") as advance:
        report = verify(
            isas=args.isa,
            formats=args.format,
            operations=args.op,
            seed=args.seed,
            repeat=args.repeat,
            quick=args.quick,
            require=args.require,
            progress=advance,
        )
    if args.json:
        print_json(report.to_dict())
    else:
        header, rows = report.matrix(args.each)
        print_table(header, rows, left=len(header))
        print(f"\n{report}")
    if args.junit:
        args.junit.write_text(report.to_junit(), encoding="utf-8")
    if args.markdown:
        with args.markdown.open("a", encoding="utf-8") as file:
            file.write(report.to_markdown(args.each))
    return 0 if report.ok else 1
