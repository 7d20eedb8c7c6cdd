"""The pictures behind `--plot`, for `pyquant compare` and `pyquant stats`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.registry import FORMATS
from ..core.text import printable
from ..plotting import PlotPath, figure
from .honest import quantize_plainly
from .operands import Operand, as_float64, load, view

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from .pair import PairReport
    from .set_report import SetReport
    from .survey import Survey

_PANELS = 6  # kinds of tensor that get a heat map
_CORNER = 256  # rows and columns of the tensor that is shown; a multiple of every block size
_RANGE = 1e-30, 1e30  # of a logarithmic scale


def _label(text: str) -> str:
    text = printable(text)
    return text if len(text) <= 60 else f"...{text[-57:]}"


def _height(pair: PairReport) -> float:
    return math.inf if pair.garbage_rows.count else pair.max_abs_diff


def _limits(pairs: Mapping[str, PairReport]) -> tuple[float, float]:
    heights = np.clip([h for h in map(_height, pairs.values()) if 0 < h < math.inf] or [1.0], *_RANGE)
    return heights.min() / 2, heights.max() * 2


def plot_comparison(report: SetReport, path: PlotPath) -> None:
    """Layer by step for each kind of tensor that has both; below those, every pair in order."""
    grids: dict[str, dict[tuple[int, int], str]] = {}
    for name, (step, layer, _, kind) in report.positions.items():
        if step is not None and layer is not None:
            grids.setdefault(kind, {}).setdefault((layer, step), name)
    first = report.positions[report.first_divergence].kind if report.first_divergence else None
    kinds = sorted(grids, key=lambda kind: kind != first)[:_PANELS]
    columns = max(1, min(len(kinds), 2))
    rows = math.ceil(len(kinds) / columns)
    with figure(path, 12, 3.5 * (rows + 1)) as drawing:
        layout = drawing.add_gridspec(rows + 1, columns)
        maps = [drawing.add_subplot(layout[divmod(at, columns)]) for at in range(len(kinds))]
        images = [_heat_map(axes, report, kind, grids[kind]) for axes, kind in zip(maps, kinds, strict=True)]
        if images:
            drawing.colorbar(images[0], ax=maps, label="maximum difference (red: garbage)", extend="max")
        _in_order(drawing.add_subplot(layout[-1, :]), report)
        verdict = (
            "No divergence" if first is None else f"First divergence: {_label(report.first_divergence or '')}"
        )
        drawing.suptitle(verdict)


def _heat_map(axes: Axes, report: SetReport, kind: str, cells: Mapping[tuple[int, int], str]) -> Any:
    from matplotlib import colormaps, colors

    layers, steps = ({n: at for at, n in enumerate(sorted(set(axis)))} for axis in zip(*cells, strict=True))
    low, high = _limits(report.pairs)
    grid = np.full((len(layers), len(steps)), np.nan)
    for (layer, step), name in cells.items():
        height = _height(report.pairs[name])
        grid[layers[layer], steps[step]] = 2 * high if height == math.inf else np.clip(height, low, high)
        if name == report.first_divergence:
            axes.plot(steps[step], layers[layer], "o", mfc="none", mec="red", ms=15, mew=2)
    for axis, numbers in ((axes.xaxis, steps), (axes.yaxis, layers)):
        shown = list(numbers)[:: math.ceil(len(numbers) / 16)]
        axis.set_ticks([numbers[n] for n in shown], [str(n) for n in shown])
    axes.set(title=_label(kind), xlabel="step", ylabel="layer")
    shades = colormaps["viridis"].with_extremes(bad="lightgrey", over="red")
    return axes.imshow(grid, shades, colors.LogNorm(low, high), aspect="auto", origin="lower")


def _in_order(axes: Axes, report: SetReport) -> None:
    low, high = _limits(report.pairs)
    heights = np.clip([_height(pair) for pair in report.pairs.values()], low, high)
    passed = np.array([pair.ok for pair in report.pairs.values()], bool)
    for chosen, label, style in ((passed, "passed", "C0."), (~passed, "failed", "C3.")):
        axes.plot(np.flatnonzero(chosen), heights[chosen], style, label=label)
    if report.first_divergence is not None:
        at = list(report.pairs).index(report.first_divergence)
        axes.plot(at, heights[at], "o", mfc="none", mec="red", ms=15, mew=2, label="first divergence")
    axes.set(yscale="log", ylim=(low / 2, high * 2), ylabel="maximum difference")
    axes.set_xlabel("pairs in execution order (no difference is drawn lowest, garbage highest)")
    axes.legend(loc="lower right")


def plot_survey(result: Survey, name: str, x: Operand, path: PlotPath) -> None:
    """Error by layer, its distribution, the use of each code, and a corner of the tensor `x`."""
    with figure(path, 14, 8) as drawing:
        top, bottom = drawing.subfigures(2, squeeze=False)[:, 0]
        by_layer, spread, codes = top.subplots(1, 3)
        for index, setting in enumerate(result.settings):
            if (total := result.totals.get(setting)) is None:
                continue
            style = {"color": f"C{index}", "label": str(setting)}
            if result.layers:
                errors = {n: s.relative_rmse for (c, n), s in result.layers.items() if c == setting}
            else:
                found = enumerate(result.tensors.values())
                errors = {n: own[setting]["relative_rmse"] for n, own in found if setting in own}
            by_layer.plot(*np.reshape(sorted(errors.items()), (-1, 2)).T, ".-", **style)
            counts, edges = total.histogram(4)
            spread.plot(
                (edges[1:-1] + edges[2:]) / 2, counts[1:] / total.count / np.diff(np.log2(edges[1:])), **style
            )
            use = result.codes[setting]
            codes.plot(np.linspace(0, 1, use.size), use / use.mean(), ".-", **style)
        by_layer.set(title="Error", xlabel="layer" if result.layers else "tensor", ylabel="relative RMSE")
        by_layer.set_ylim(0, 1.05 * by_layer.get_ylim()[1])
        by_layer.locator_params("x", integer=True)
        by_layer.legend(ncols=1 + len(result.settings) // 12).set_in_layout(False)
        spread.set(title="Its distribution", xlabel="absolute error", ylabel="share per doubling")
        if typical := [total.p95 for total in result.totals.values() if total.p95]:
            spread.set(xscale="log", xlim=(min(typical) / 300, max(typical) * 10))
        codes.set(title="Use of each code", xlabel="code, lowest to highest", ylabel="times an even share")
        _tensor_images(bottom, result, name, x)


def _tensor_images(drawing: Figure, result: Survey, name: str, x: Operand) -> None:
    matrix = view(x, (0,) * (len(x.shape) - 2))
    first = as_float64(load(view(matrix, (slice(0, min(matrix.shape[0], _CORNER)),))))
    corner = np.atleast_2d(first)[:, :_CORNER].astype(np.float32)
    images = {"weights": corner}
    for setting in list(result.tensors[name])[:3]:
        images[f"error of {setting}"] = (
            np.asarray(quantize_plainly(corner, FORMATS[setting.format], setting.method)) - corner
        )
    sizes = [float(np.percentile(np.abs(image), 99.5)) or 1.0 for image in images.values()]
    for at, (title, image) in enumerate(images.items()):
        limit = max(sizes[1:]) if at else sizes[0]  # the errors share a scale
        axes = drawing.add_subplot(1, len(images), at + 1, title=title)
        drawing.colorbar(axes.imshow(image, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto"))
    drawing.suptitle(
        f"{_label(name)} {x.shape}: its first {corner.shape[0]} rows and {corner.shape[1]} columns"
    )
