"""The plots of `pyquant bench`: a panel for each operation and size, with a mark for each format and ISA."""

from collections.abc import Callable

from ..core.registry import ALL_ISAS
from ..plotting import PlotPath, figure
from .timer import Timing


def _title(timing: Timing) -> str:
    return (
        timing.operation if timing.operation == "quantize" else f"{timing.operation} {timing.variant}".strip()
    )


def plot_timings(timings: list[Timing], path: PlotPath) -> None:
    _plot(timings, path, "weights per ns", lambda timing: timing.weights_per_ns, ratios=False)


def plot_changes(timings: list[Timing], path: PlotPath) -> None:
    """Each kernel's speed as a ratio to its earlier speed. A mark is hollow where that may be noise."""
    compared = [timing for timing in timings if timing.change is not None]
    if not compared:
        raise ValueError("there are no ratios to plot: the earlier run timed none of these kernels")
    _plot(compared, path, "speed, after / before", lambda timing: 1 / (1 + (timing.change or 0)), ratios=True)


def _plot(
    timings: list[Timing], path: PlotPath, label: str, value: Callable[[Timing], float], ratios: bool
) -> None:
    titles, sizes = list(dict.fromkeys(map(_title, timings))), list(dict.fromkeys(t.size for t in timings))
    isas = sorted({t.isa for t in timings}, key=ALL_ISAS.index)
    formats = len({t.format for t in timings})
    with figure(path, 1 + len(sizes) * max(3, formats / 4), 0.6 + 2.3 * len(titles)) as drawing:
        grid, marks = drawing.subplots(len(titles), len(sizes), sharey="row", squeeze=False), {}
        for title, row in zip(titles, grid, strict=True):
            for size, axes in zip(sizes, row, strict=True):
                panel = [t for t in timings if (_title(t), t.size) == (title, size)]
                if not panel:
                    axes.set_axis_off()
                    continue
                for index, isa in enumerate(isas):
                    own = [t for t in panel if t.isa == isa]
                    fills = ["none" if ratios and not t.beyond_noise else f"C{index}" for t in own]
                    marks[isa] = axes.scatter(
                        [t.format for t in own],
                        [value(t) for t in own],
                        s=18,
                        marker="osD^v<>"[index % 7],
                        edgecolors=f"C{index}",
                        facecolors=fills or "none",
                    )
                axes.set(title=f"{title}, {size}", yscale="linear" if ratios else "log", ylabel=label)
                if ratios:
                    axes.axhline(1, color="black", linewidth=0.8)
                    axes.axhspan(1 / 1.1, 1.1, color="grey", alpha=0.1)
                axes.margins(x=0.5 / formats)
                axes.tick_params(axis="x", rotation=90)
                axes.tick_params(axis="y", which="both", labelleft=True)
                axes.grid(alpha=0.3)
        drawing.legend(
            marks.values(),
            marks.keys(),
            loc="outside upper center",
            ncols=min(len(isas), 2 * len(sizes)),
            title="hollow: within the noise; grey: within 10%" if ratios else None,
        )
