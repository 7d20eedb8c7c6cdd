"""Rewrites the figures in docs/speed.md and bench/README.md, and the chart, from bench/results.json."""

import argparse
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pyquant.plotting import figure

from .contests import Case
from .ggml import GGML_FORMATS
from .goals import COMMON, REGIMES, TARGETS, Target
from .peer import ROOT
from .results import Record, Result, digits, mean_ratio

BUILDS = "native", "avx2"
# The titles of the targets that get a column in the table by format, and a row in the table of other calls.
OPERATIONS = ["quantize", "quantize with importance", "dequantize", "dot", *(r.title for r in REGIMES)]
CALLS = {
    "vec_dot with a q8_0 row": "`np.dot`",
    "vec_dot with floats": "`np.dot`",
    "one row of float32 activations": "NumPy, from memory",
    "experts": "`ggml_mul_mat_id`",
    "unpacked weights": "ggml's plain layout",
    "two threads, against one": "itself",
}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _results(record: Record, title: str, build: str, format: str | None = None) -> list[Result]:
    found = record.results.get(title, {}).items()
    return [result for case, result in found if case.build == build and format in (None, case.format)]


def _ratio(record: Record, title: str, build: str, format: str) -> float | None:
    results = _results(record, title, build, format)
    return mean_ratio(results) if results else None


def _number(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}"


def _times(ratio: float | None) -> str:
    return _number(ratio) and f"{_number(ratio)}x"


def _range(results: Sequence[Result]) -> str:
    ratios = sorted(result.ratio for result in results)
    return " to ".join(dict.fromkeys(map(_times, ratios[:1] + ratios[-1:])))


def _limit(record: Record, regime: Target, build: str) -> str:
    results = _results(record, regime.title, build)
    limit = statistics.median(result.figure(min(result.limits.values())) for result in results)
    return f"{digits(limit)} {results[0].unit}"


def machine(record: Record) -> str:
    rows = {**record.machine, "Read speed": _limit(record, REGIMES[0], "native")}
    rows["int8 peak"] = _limit(record, REGIMES[-1], "native")
    rows["`avx2`'s"] = _limit(record, REGIMES[-1], "avx2")
    return _table(list(rows), [list(rows.values())])


def formats(record: Record) -> str:
    def cell(title: str, format: str) -> str:
        return "/".join(filter(None, (_number(_ratio(record, title, build, format)) for build in BUILDS)))

    return _table(
        ["", *OPERATIONS], ([name, *(cell(op, name) for op in OPERATIONS)] for name in GGML_FORMATS)
    )


def calls(record: Record) -> str:
    rows = (
        [title, peer, *(_range(_results(record, title, b)) for b in BUILDS)] for title, peer in CALLS.items()
    )
    return _table(["Call", "Beside", f"`{record.machine['ISA']}`", "`avx2`"], rows)


def rivals(record: Record) -> str:
    found = record.results.get("against the fastest rival", {})
    times = [({"**pyquant**": result.ours, **result.peers}, result) for result in found.values()]
    names = dict.fromkeys(name for seconds, _ in times for name in seconds if not name.endswith("plain"))
    rows = ([name, *(digits(result.figure(seconds[name])) for seconds, result in times)] for name in names)
    return _table(["GOP/s", *(f"batch {case.batch}" for case in found)], rows)


def _target_row(target: Target, found: dict[Case, Result]) -> list[str]:
    formats = " ".join(target.formats) if len(target.formats) <= 5 else f"{len(target.formats)} formats"
    start, results = [target.title + ", `avx2`" * (target.build == "avx2"), formats], list(found.values())
    if not results:
        return [*start, "", "", _times(target.floor), _times(target.goal), "not measured"]
    speeds = sorted(result.figure(result.ours) for result in results)
    speed = " to ".join(dict.fromkeys(map(digits, (speeds[0], speeds[-1])))) + f" {results[0].unit}"
    verdict = "goal met" if all(result.meets_goal(target) for result in results) else "floor met"
    if missed := [case.format for case, result in found.items() if result.misses_floor(target)]:
        verdict = f"**{len(missed)} of {len(found)} below the floor** ({', '.join(dict.fromkeys(missed))})"
    if target.section == "allowances":
        return [
            *start,
            speed,
            "",
            f"{digits(results[0].figure(results[0].peers['allowed']))} at most",
            "",
            verdict,
        ]
    ratio = _times(mean_ratio(results)) + f" ({_range(results)})" * (len(results) > 1)
    return [*start, speed, ratio, _times(target.floor), _times(target.goal), verdict]


def targets(record: Record) -> str:
    rows = (_target_row(target, record.of(target)) for target in TARGETS if target.floor)
    return _table(["Target", "Formats", "pyquant", "Ratio", "Floor", "Goal", ""], rows)


def chart(record: Record, path: Path) -> None:
    shown = [name for name in OPERATIONS if name not in ("quantize with importance", "dequantize")]
    with figure(path, 9, 5) as canvas:
        cpu = record.machine["CPU"].split(",")[0]
        canvas.suptitle(f"Times faster than the best peer (dashed), on one {cpu} core", fontweight="bold")
        for axes, operation in zip(canvas.subplots(2, 3, sharey=True).flat, shown, strict=True):
            for build, shift, colour in zip(BUILDS, (-0.2, 0.2), ("#3274b5", "#e08a2e"), strict=True):
                ratios = [_ratio(record, operation, build, name) for name in COMMON]
                places = np.arange(len(COMMON)) + shift
                bars = axes.barh(places, [ratio or 0 for ratio in ratios], height=0.36, color=colour)
                backing = {"color": "white", "pad": 0.5}
                axes.bar_label(bars, list(map(_times, ratios)), padding=4, bbox=backing, fontsize=9)
            axes.axvline(1, color="#222222", linestyle="--", linewidth=1)
            axes.set_title(operation, loc="left", fontsize=11)
            axes.margins(x=0.25)
            axes.set(xticks=[], yticks=range(len(COMMON)), yticklabels=COMMON, ylim=(len(COMMON) - 0.5, -0.5))
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        labels = [record.machine["ISA"], "avx2, against peers built for AVX2"]
        canvas.legend(axes.containers, labels, loc="outside lower center", ncols=2, frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("json", nargs="?", type=Path, default=ROOT / "bench" / "results.json")
    path = parser.parse_args().json
    if not path.exists():
        parser.error(f"no {path}; write it with `python -m bench.targets --json {path}`")
    record = Record(path)
    sections = {write.__name__: write for write in (machine, formats, calls, rivals, targets)}
    between_markers = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- /\2 -->)", re.DOTALL)
    for page in ROOT / "docs" / "speed.md", ROOT / "bench" / "README.md":
        text = page.read_text()
        page.write_text(between_markers.sub(lambda m: f"{m[1]}\n{sections[m[2]](record)}\n\n{m[3]}", text))
    chart(record, ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
