"""What quantizing a whole model would cost, for several formats and methods side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.errors import BadValueError
from ..core.fields import split
from ..core.methods import METHODS, methods
from ..core.registry import FORMATS, find_format
from .errors import NO_ERRORS, ErrorStats, error_stats
from .honest import quantize_plainly
from .operands import FLOATS, LazyTensor, chunks, type_name
from .order import execution_order
from .patterns import Patterns, matching
from .tolerance import SCALED


class Setting(NamedTuple):
    format: str
    method: str

    def __str__(self) -> str:
        return f"{self.format} {self.method}"


def list_choices(formats: Iterable[str], wanted: Iterable[str]) -> tuple[list[Setting], list[str]]:
    """Each format with each method that suits it, and a note on each that keeps its default."""
    wanted, settings, notes = [method.lower() for method in wanted], [], []
    for method in wanted:
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    for format in dict.fromkeys(find_format(name).name for name in formats):
        suited = methods(format)
        settings += [
            Setting(format, method if method in suited else suited[0]) for method in wanted or suited[:1]
        ]
        if FORMATS[format].needs_importance:
            notes.append(
                f"{format} needs an importance matrix, so all columns were taken as equally important"
            )
        if unsuited := [method for method in wanted if method not in suited]:
            notes.append(f"{format} cannot use {' or '.join(unsuited)}, and keeps its default, {suited[0]}")
    return list(dict.fromkeys(settings)), notes


def _totals() -> dict[Any, ErrorStats]:
    return defaultdict(lambda: NO_ERRORS)


@dataclass
class Survey:
    settings: list[Setting]
    tensors: dict[str, dict[Setting, dict[str, Any]]] = field(default_factory=dict)  # ErrorStats.to_dict()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why, for those that some or all settings missed
    totals: dict[Setting, ErrorStats] = field(default_factory=_totals)
    common: dict[Setting, ErrorStats] = field(default_factory=_totals)  # over tensors that every setting took
    layers: dict[tuple[Setting, int], ErrorStats] = field(default_factory=_totals)
    codes: dict[Setting, Array] = field(default_factory=dict)  # how often each is used


def _measure(
    x: Array | LazyTensor, settings: list[Setting], count_codes: bool, threads: int | None
) -> tuple[dict[Setting, ErrorStats], dict[Setting, Array], str | None]:
    """Each setting's errors and use of codes, and why any was left out. `x` is read once."""
    found, codes, reason = {}, {}, None
    for setting in settings:
        if x.shape[-1] % (block := FORMATS[setting.format].block_size):
            reason = f"rows of {x.shape[-1]} do not divide into blocks of {block}"
        else:
            found[setting], codes[setting] = (
                NO_ERRORS,
                np.zeros(len(FORMATS[setting.format].values), np.int64),
            )
    for chunk in chunks(x) if found else ():
        assert isinstance(chunk, np.ndarray)
        for setting in list(found):
            try:
                q = quantize_plainly(chunk, FORMATS[setting.format], setting.method, threads)
            except BadValueError:
                reason = f"a NaN, an infinity or a value too large for {setting.format}"
                del found[setting]
                continue
            found[setting] += error_stats(chunk, q, threads=threads)
            if count_codes:
                codes[setting] += np.bincount(split(q).codes.reshape(-1), minlength=codes[setting].size)
    return found, codes, reason


def _unsuited(x: Any, vectors_too: bool) -> str | None:
    if not isinstance(x, np.ndarray | LazyTensor) or type_name(x) in FORMATS:
        return "already quantized"
    if type_name(x) not in FLOATS and not type_name(x).startswith(SCALED):
        return f"of type {type_name(x)}"
    return None if x.size and len(x.shape) >= (1 if vectors_too else 2) else "not a matrix"


def survey(
    model: Mapping[str, Callable[[], Any]],
    settings: list[Setting],
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    histograms: bool = False,
    count_codes: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Survey:
    """Quantizes each matrix a chunk at a time. Vectors count only if included by name, or alone."""
    chosen = matching(model, include, "include", required=True) if include else set(model)
    chosen -= matching(model, exclude, "exclude")
    positions = execution_order(name for name in model if name in chosen)
    result = Survey(settings)
    for done, (name, position) in enumerate(positions.items()):
        if progress:
            progress(done, len(positions))
        x = model[name]()
        if reason := _unsuited(x, bool(include) or len(model) == 1):
            result.skipped[name] = reason
            continue
        found, codes, reason = _measure(x, settings, count_codes, threads)
        if reason:
            result.skipped[name] = reason
        for setting, stats in found.items():
            result.shapes[name] = x.shape
            result.codes[setting] = codes[setting] + result.codes.get(setting, 0)
            result.tensors.setdefault(name, {})[setting] = describe(stats, histograms)
            result.totals[setting] += stats
            if len(found) == len(settings):
                result.common[setting] += stats
            if position.layer is not None:
                result.layers[setting, position.layer] += stats
    return result


def describe(stats: ErrorStats, histogram: bool) -> dict[str, Any]:
    bins = {"histogram": dict(zip(("counts", "edges"), stats.histogram(), strict=True))} if histogram else {}
    return {**stats.to_dict(), **bins}
