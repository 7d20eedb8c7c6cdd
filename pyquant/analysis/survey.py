"""What quantizing a whole model would cost, for several formats and methods side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.encoding import quantize
from ..core.fields import split
from ..core.methods import METHODS, methods
from ..core.registry import FORMATS, find_format
from .errors import NO_ERRORS, ErrorStats, error_stats
from .operands import FLOATS, cuts, type_name
from .order import execution_order
from .patterns import Patterns, matching


class Choice(NamedTuple):
    format: str
    method: str

    def __str__(self) -> str:
        return f"{self.format} {self.method}"


def list_choices(formats: Iterable[str], wanted: Iterable[str]) -> tuple[list[Choice], list[str]]:
    """Each format with each method that suits it, and a note on each that keeps its default."""
    wanted, choices, notes = [method.lower() for method in wanted], [], []
    for method in wanted:
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    for format in dict.fromkeys(find_format(name).name for name in formats):
        suited = methods(format)
        choices += [
            Choice(format, method if method in suited else suited[0]) for method in wanted or suited[:1]
        ]
        if unsuited := [method for method in wanted if method not in suited]:
            notes.append(f"{format} cannot use {' or '.join(unsuited)}, and keeps its default, {suited[0]}")
    return list(dict.fromkeys(choices)), notes


def _totals() -> dict[Any, ErrorStats]:
    return defaultdict(lambda: NO_ERRORS)


@dataclass
class Survey:
    choices: list[Choice]
    tensors: dict[str, dict[Choice, dict[str, Any]]] = field(default_factory=dict)  # ErrorStats.to_dict()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why, for those that some or all choices missed
    totals: dict[Choice, ErrorStats] = field(default_factory=_totals)
    common: dict[Choice, ErrorStats] = field(default_factory=_totals)  # over tensors that every choice took
    layers: dict[tuple[Choice, int], ErrorStats] = field(default_factory=_totals)
    codes: dict[Choice, Array] = field(default_factory=dict)  # how often each is used


def _measure(x: Array, choice: Choice, codes: Array | None, threads: int | None) -> ErrorStats:
    total = NO_ERRORS
    for index in cuts(x.shape):
        q = quantize(x[index], choice.format, method=choice.method, threads=threads)
        total += error_stats(x[index], q, threads=threads)
        if codes is not None:
            codes += np.bincount(split(q).codes.reshape(-1), minlength=codes.size)
    return total


def _unsuited(x: Any, vectors_too: bool) -> str | None:
    if not isinstance(x, np.ndarray):
        return "already quantized"
    if type_name(x) not in FLOATS:
        return f"of type {type_name(x)}"
    return None if x.size and x.ndim >= (1 if vectors_too else 2) else "not a matrix"


def survey(
    model: Mapping[str, Any],
    choices: list[Choice],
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
    places = execution_order(name for name in model if name in chosen)
    result = Survey(choices)
    if count_codes:
        result.codes = {c: np.zeros(1 << FORMATS[c.format].bits, np.int64) for c in choices}
    for done, (name, place) in enumerate(places.items()):
        if progress:
            progress(done, len(places))
        x, found = model[name], {}
        if reason := _unsuited(x, bool(include) or len(model) == 1):
            result.skipped[name] = reason
            continue
        for choice in choices:
            if x.shape[-1] % (block := FORMATS[choice.format].block_size):
                result.skipped[name] = f"rows of {x.shape[-1]} do not divide into blocks of {block}"
                continue
            try:
                found[choice] = _measure(x, choice, result.codes.get(choice), threads)
            except ValueError as error:
                if not str(error).startswith("x["):  # a weight's place, but only within its chunk
                    raise
                result.skipped[name] = f"a NaN, an infinity or a value too large for {choice.format}"
        for choice, stats in found.items():
            result.shapes[name] = x.shape
            result.tensors.setdefault(name, {})[choice] = describe(stats, histograms)
            result.totals[choice] += stats
            if len(found) == len(choices):
                result.common[choice] += stats
            if place.layer is not None:
                result.layers[choice, place.layer] += stats
    return result


def describe(stats: ErrorStats, histogram: bool) -> dict[str, Any]:
    bins = {"histogram": dict(zip(("counts", "edges"), stats.histogram(), strict=True))} if histogram else {}
    return {**stats.to_dict(), **bins}
