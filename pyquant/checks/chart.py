"""The plot of `pyquant bench`: a panel for each operation and size, with a mark for each format and ISA."""

from ..core.registry import ALL_ISAS
from ..plotting import PlotPath, figure
from .timer import Timing


def _title(timing: Timing) -> str:
    return (
        timing.operation if timing.operation == "quantize" else f"{timing.operation} {timing.variant}".strip()
    )


def plot_timings(timings: list[Timing], path: PlotPath) -> None:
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
                    style = {"marker": "osD^v<>"[index % 7], "color": f"C{index}", "s": 18}
                    marks[isa] = axes.scatter(
                        [t.format for t in own], [t.weights_per_ns for t in own], **style
                    )
                axes.set(title=f"{title}, {size}", yscale="log", ylabel="weights per ns")
                axes.tick_params(axis="x", rotation=90)
                axes.tick_params(axis="y", which="both", labelleft=True)
                axes.grid(alpha=0.3)
        drawing.legend(
            marks.values(), marks.keys(), loc="outside upper center", ncols=min(len(isas), 2 * len(sizes))
        )
