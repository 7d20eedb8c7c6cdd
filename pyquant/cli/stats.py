"""pyquant stats"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from ..analysis.errors import MEASURES, ErrorStats
from ..analysis.patterns import matching
from ..analysis.plots import plot_survey
from ..analysis.survey import Setting, Survey, describe, list_choices, survey
from ..core.registry import FORMATS
from ..core.text import printable
from ..files.scaled import with_scales_applied
from ..plotting import check_plot
from ..testing.opening import lazy_tensors, load_sides
from .output import comma_list, print_json, print_table, progress

_TITLES = ("RMSE", "MSE", "max", "p95", "median", "relative RMSE", "cosine")
_OCTAVES = 16  # of the histogram; smaller errors share its first row
_BAR = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="GGUF, safetensors, .npy or .npz, a model folder or a hub name, in floats")
    add("--type", type=comma_list, action="extend", help="formats, with commas between (default q4_0)")
    add(
        "--method", type=comma_list, action="extend", default=[], help="each is for the formats that it suits"
    )
    add("--include", action="append", default=[], metavar="REGEX", help="only these tensors")
    add("--exclude", action="append", default=[], metavar="REGEX", help="not these tensors")
    add("--histogram", action="store_true", help="also show how the errors are distributed")
    add("--plot", metavar="FILE", help="draw error by layer, its distribution, code use and one tensor")
    add("--plot-tensor", metavar="REGEX", help="the tensor to draw (default: the one with the most error)")
    add("--threads", type=int)


def run(args: argparse.Namespace) -> int:
    settings, notes = list_choices(args.type or ["q4_0"], args.method)
    if args.plot:
        check_plot(args.plot)
    (stored,) = load_sides(args.model)
    scaled = with_scales_applied(stored)
    model, notes = lazy_tensors(scaled, stored), notes + scaled.notes
    drawable = matching(model, args.plot_tensor or "", "--plot-tensor", required=True)
    options = {"include": args.include, "exclude": args.exclude, "threads": args.threads}
    with progress("Measuring") as advance:
        result = survey(
            model,
            settings,
            histograms=args.histogram,
            count_codes=bool(args.plot),
            progress=advance,
            **options,
        )
    reasons = [f"{count:,} left out: {reason}" for reason, count in Counter(result.skipped.values()).items()]
    if not result.tensors:
        raise ValueError("; ".join(["there is no tensor to measure", *reasons]))
    if args.json:
        print_json(_as_dict(result, notes, args.histogram))
    else:
        _print(result, args.histogram)
        print("", *map(printable, notes + reasons), sep="\n", end="\n" if notes or reasons else "")
    if args.plot:
        errors = {name: max(s["relative_rmse"] for s in own.values()) for name, own in result.tensors.items()}
        name = max(sorted(drawable & errors.keys()), key=errors.__getitem__, default=None)
        if name is None:
            raise ValueError(f"--plot-tensor {args.plot_tensor!r} matches no tensor that was measured")
        plot_survey(result, name, model[name](), args.plot)
    return 0


def _as_dict(result: Survey, notes: list[str], histogram: bool) -> dict[str, Any]:
    def labelled(setting: Setting, stats: Mapping[str, Any]) -> dict[str, Any]:
        return {"type": setting.format, "method": setting.method, **stats}

    def totals(found: Mapping[Setting, ErrorStats]) -> list[dict[str, Any]]:
        return [labelled(c, describe(found[c], histogram)) for c in result.settings if c in found]

    tensors = {
        name: {"shape": result.shapes[name], "errors": [labelled(*item) for item in own.items()]}
        for name, own in result.tensors.items()
    }
    overview = {"total": totals(result.totals), "common": totals(result.common), "notes": notes}
    return {**overview, "skipped": result.skipped, "tensors": tensors}


def _cells(stats: Mapping[str, Any]) -> list[str]:
    return [f"{stats[name]:.6f}" if name == "cosine" else f"{stats[name]:.3e}" for name in MEASURES]


def _print(result: Survey, histogram: bool) -> None:
    rows = [
        (name, *setting, *_cells(stats))
        for name, own in result.tensors.items()
        for setting, stats in own.items()
    ]
    print_table(("tensor", "type", "method", *_TITLES), rows, left=3)
    taken = Counter(setting for own in result.tensors.values() for setting in own)
    shared = sum(len(own) == len(result.settings) for own in result.tensors.values())
    totals = [(f"all {taken[c]:,}", c, result.totals[c]) for c in result.settings if taken[c]]
    if 0 < shared < len(result.tensors):  # totals over different tensors cannot be set against each other
        totals += [(f"the {shared:,} in common", c, stats) for c, stats in result.common.items()]
    rows = [
        (label, *c, f"{FORMATS[c.format].bits_per_weight:g}", *_cells(s.to_dict())) for label, c, s in totals
    ]
    print()
    print_table(("tensors", "type", "method", "bits", *_TITLES), rows, left=3)
    if histogram:
        print()
        _print_histogram(result.totals)


def _print_histogram(totals: Mapping[Setting, ErrorStats]) -> None:
    bins = {setting: stats.histogram() for setting, stats in totals.items()}
    ends = sorted({end for _, edges in bins.values() for end in edges[1:]})[-_OCTAVES:]
    shares: dict[tuple[float, Setting], float] = defaultdict(float)
    for setting, (counts, edges) in bins.items():
        for count, end in zip(counts, edges[1:], strict=True):
            shares[max(end, ends[0]), setting] += count / totals[setting].count
    scale = _BAR / max(shares.values())
    rows = [
        (f"{end:.2e}", *(f"{shares[end, c]:7.2%} {'#' * round(shares[end, c] * scale)}" for c in totals))
        for end in ends
    ]
    print_table(("error under", *map(str, totals)), rows, left=len(totals) + 1)
