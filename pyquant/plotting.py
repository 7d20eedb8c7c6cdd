"""Figures for every command that takes `--plot`. matplotlib is an extra, so it is imported on use."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PlotPath = str | os.PathLike[str]


def check_plot(path: PlotPath) -> None:
    """Raises if a plot could not be saved there. Call it before long work, so that none is wasted."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ImportError("plots need matplotlib, which pyquant's `plot` extra installs") from None
    target, kinds = Path(path), FigureCanvasBase.get_supported_filetypes()
    if target.suffix[1:].lower() not in kinds:
        raise ValueError(f"cannot tell what kind of image {target} is; end its name in .png, .svg or .pdf")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")


@contextmanager
def figure(path: PlotPath, width: float, height: float) -> Iterator[Figure]:
    """Yields a figure of that many inches, and then saves it. Text drawn inside is never read as markup."""
    check_plot(path)
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        drawing = Figure(figsize=(width, height), dpi=110, layout="constrained")
        yield drawing
        _spell_out_log_ticks(drawing)
        drawing.savefig(path)


def _spell_out_log_ticks(drawing: Figure) -> None:
    """Logarithmic axes write their powers as mathtext, which is switched off."""
    from matplotlib.ticker import LogFormatter

    class Plain(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return f"{x:g}" if super().__call__(x, pos) else ""

    for axes in drawing.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), LogFormatter):
                axis.set_major_formatter(Plain())
            if isinstance(axis.get_minor_formatter(), LogFormatter):
                axis.set_minor_formatter(Plain(labelOnlyBase=False))
