"""pyquant compare"""

import argparse
from pathlib import Path
from typing import Any

from ..analysis.order import execution_order, find_divergence
from ..plotting import check_plot
from ..testing import PairReport, SetReport, compare
from .output import print_json, print_table, progress

_OPTIONS = "rtol atol min_correlation equal_nan rename dropped ignore step layer threshold threads"
_SWITCHES = {
    "exact": "must be bit-identical",
    "logits": "hold logits: also report KL divergence, probability differences and argmax agreement",
    "probabilities": "hold probabilities: likewise",
}


def _rule(text: str) -> tuple[str, str]:
    pattern, equals, replacement = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected REGEX=REPLACEMENT, not {text!r}")
    return pattern, replacement


def _which_number(text: str) -> str | int:
    return int(text) if text.removeprefix("-").isdecimal() else text


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("expected", help="GGUF, safetensors, .npy or .npz, a folder of them, or a hub name")
    add("actual")
    add("--rtol", type=float, help="replaces the tolerance that follows from the types")
    add("--atol", type=float, help="allow each value ATOL + RTOL * |expected|, as NumPy does")
    add("--min-correlation", type=float, metavar="R", help="the least Pearson correlation that passes")
    add("--equal-nan", action="store_true", help="let NaN pass where both sides have it")
    patterns: dict[str, Any] = {"action": "append", "default": [], "metavar": "REGEX"}
    for name, text in _SWITCHES.items():
        add(f"--{name}", action="store_true", help=f"all tensors {text}")
        add(f"--{name}-for", **patterns, help=f"--{name}, for these tensors alone")
    add("--rename", type=_rule, action="append", default=[], metavar="REGEX=NEW", help="of expected names")
    add("--dropped", **patterns, help="tensors that actual lacks on purpose")
    add("--ignore", **patterns, help="tensors, or metadata keys, to leave out on both sides")
    for name in ("step", "layer"):
        text = f"which number in a name is the {name}: the word before it, or its position from 0"
        add(f"--{name}", type=_which_number, metavar="WORD", help=text)
    add("--threshold", type=float, default=1e-3, help="count maximum differences over this (default 0.001)")
    add("--all", action="store_true", help="also list every pair")
    add("--plot", metavar="FILE", help="draw the differences by layer and step")
    add("--threads", type=int)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot(args.plot)
    options = {name: getattr(args, name) for name in _OPTIONS.split()}
    options |= {name: getattr(args, name) or getattr(args, f"{name}_for") for name in _SWITCHES}
    with progress("Comparing") as advance:
        report = compare(args.expected, args.actual, progress=advance, **options)
    if args.json:
        print_json(report.to_dict())
    else:
        print(report)
        if args.all and isinstance(report, SetReport):
            _print_pairs(report)
    if args.plot:
        (report if isinstance(report, SetReport) else _set_of_one(Path(args.actual).stem, report)).plot(
            args.plot
        )
    return 0 if report.ok else 1


def _set_of_one(name: str, pair: PairReport) -> SetReport:
    pairs, positions = {name: pair}, execution_order([name])
    return SetReport(pairs, positions, 1, 1, [], [], [], [], find_divergence(pairs, positions), 0)


def _print_pairs(report: SetReport) -> None:
    rows = []
    for name, pair in report.pairs.items():
        passed = "identical" if pair.identical else "ok"
        verdict = passed if pair.ok else f"failed: {', '.join(pair.marks)}" if pair.marks else "failed"
        errors = (f"{error:.3g}" for error in (pair.max_abs_diff, pair.mean_abs_diff, pair.relative_l2))
        types = pair.expected.type, pair.actual.type
        rows.append(
            (name, verdict if pair.comparable else "incomparable", *types, *errors, f"{pair.cosine:.6f}")
        )
    for verdict in ("missing", "unexpected", "dropped"):
        rows += [(name, verdict) for name in getattr(report, verdict)]
    print()
    header = "tensor", "verdict", "expected", "actual", "max diff", "mean diff", "relative L2", "cosine"
    print_table(header, rows, left=4)
    if report.metadata:
        print()
        print_table(
            ("metadata", "verdict", "expected", "actual"),
            [(d.key, "failed" if d.fails else "ok", d.expected, d.actual) for d in report.metadata],
            left=4,
        )
