"""Rewrites the figures in docs/speed.md, and its chart, from the JSON of `python -m bench.targets`."""

import argparse
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from pyquant.plotting import figure

from .contests import Case
from .ggml import GGML_FORMATS
from .goals import COMMON, REGIMES, TARGETS, Target
from .peer import ROOT
from .results import Record, Result, digits, mean_ratio

# The titles of the targets that get a column in the table by format.
OPERATIONS = ["quantize", "quantize with importance", "dequantize", "dot", *(r.title for r in REGIMES)]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _ratio(record: Record, operation: str, format: str) -> float | None:
    found = record.results.get(operation, {}).items()
    results = [result for case, result in found if (case.format, case.build) == (format, "native")]
    return mean_ratio(results) if results else None


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x"


def machine(record: Record) -> str:
    rows = dict(record.machine)
    for name, regime in (("Read speed", REGIMES[0]), ("int8 peak", REGIMES[-1])):
        if results := list(record.results.get(regime.title, {}).values()):
            limit = statistics.median(result.figure(min(result.limits.values())) for result in results)
            rows[name] = f"{digits(limit)} {results[0].unit}"
    return _table(list(rows), [list(rows.values())])


def formats(record: Record) -> str:
    rows = ([name, *(_times(_ratio(record, op, name)) for op in OPERATIONS)] for name in GGML_FORMATS)
    return _table(["", *OPERATIONS], rows)


def rivals(record: Record) -> str:
    found = record.results.get("against the fastest rival", {})
    times = [({"**pyquant**": result.ours, **result.peers}, result) for result in found.values()]
    names = dict.fromkeys(name for seconds, _ in times for name in seconds)
    rows = ([name, *(digits(result.figure(seconds[name])) for seconds, result in times)] for name in names)
    return _table(["GOP/s", *(f"batch {case.batch}" for case in found)], rows)


def _target_row(target: Target, found: dict[Case, Result]) -> list[str]:
    title = target.title + ", `avx2`" * (target.build == "avx2")
    timed = dict.fromkeys([case.format for case in found] or target.formats)
    formats = " ".join(timed) if len(timed) <= 5 else f"{len(timed)} formats"
    if not found:
        return [title, formats, "", "", _times(target.floor), _times(target.goal), "not measured"]
    unit = next(iter(found.values())).unit
    ratios = [result.ratio for result in found.values()]
    speeds = [result.figure(result.ours) for result in found.values()]
    missed = {case: result for case, result in found.items() if result.misses_floor(target)}
    floor, mean = _times(target.floor), mean_ratio(found.values())
    verdict = "goal met" if all(result.meets_goal(target) for result in found.values()) else "floor met"
    if target.mean_floor:
        floor += f"; mean {_times(target.mean_floor)}"
        verdict = verdict if mean >= target.mean_floor else "**mean below its floor**"
    if missed:
        names = ", ".join(dict.fromkeys(case.format for case in missed))
        verdict = f"**{len(missed)} of {len(found)} below the floor**" + f" ({names})" * (len(timed) > 1)
    return [
        title,
        formats,
        " to ".join(dict.fromkeys(map(digits, (min(speeds), max(speeds))))) + f" {unit}",
        _times(mean) + f" ({_times(min(ratios))} to {_times(max(ratios))})" * (len(found) > 1),
        floor,
        _times(target.goal),
        verdict,
    ]


def targets(record: Record) -> str:
    rows = (_target_row(target, record.of(target)) for target in TARGETS if target.floor)
    return _table(["Target", "Formats", "pyquant", "Ratio", "Floor", "Goal", ""], rows)


def chart(record: Record, path: Path) -> None:
    shown = [name for name in OPERATIONS if name not in ("quantize with importance", "linear, one row in L2")]
    with figure(path, 9, 4.4) as canvas:
        cpu = record.machine["CPU"].split(",")[0]
        canvas.suptitle(f"Times faster than ggml (the dashed line), on one {cpu} core", fontweight="bold")
        for axes, operation in zip(canvas.subplots(2, 3, sharey=True).flat, shown, strict=True):
            ratios = [_ratio(record, operation, name) for name in COMMON]
            bars = axes.barh(COMMON, [ratio or 0 for ratio in ratios], height=0.65, color="#3274b5")
            backing = {"color": "white", "pad": 0.5}
            axes.bar_label(bars, list(map(_times, ratios)), padding=4, bbox=backing)
            axes.axvline(1, color="#222222", linestyle="--", linewidth=1)
            axes.set_title(operation, loc="left", fontsize=11)
            axes.set(
                xticks=[], xlim=(0, 1.25 * max(1, *filter(None, ratios), 0)), ylim=(len(COMMON) - 0.5, -0.5)
            )
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("json", nargs="?", type=Path, default=ROOT / "bench" / "results.json")
    path = parser.parse_args().json
    if not path.exists():
        parser.error(f"no {path}; write it with `python -m bench.targets --json {path}`")
    record, page = Record(path), ROOT / "docs" / "speed.md"
    sections = {write.__name__: write for write in (machine, formats, rivals, targets)}
    between_markers = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- /\2 -->)", re.DOTALL)
    page.write_text(
        between_markers.sub(lambda m: f"{m[1]}\n{sections[m[2]](record)}\n\n{m[3]}", page.read_text())
    )
    chart(record, page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
