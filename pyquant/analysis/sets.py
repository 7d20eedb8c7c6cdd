"""Comparing two sets of tensors: pairing their names, and comparing each pair whatever befalls the others."""

import errno
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from ..core.threads import for_each, thread_count
from .metadata import MetadataDifference
from .operands import as_operand
from .order import WhichNumber, execution_order, find_divergence
from .pair import Criteria, PairReport, Side, compare_pair
from .patterns import Patterns, compile_pattern, matching
from .set_report import SetReport

Tensors = dict[str, Callable[[], Any]]  # each is read only when its turn comes
_MAX_WORKERS = 8  # each holds a chunk of both sides
_OUT_OF_RESOURCES = errno.ENOMEM, errno.EMFILE, errno.ENFILE
Renaming = Mapping[str, str] | Iterable[tuple[str, str]]


@dataclass(frozen=True)
class Inventory:
    """One side of a comparison."""

    tensors: Tensors
    unread: list[str]  # files beside them that may hold tensors too
    is_in_files: bool = False  # which any thread may read


def is_set(x: object) -> bool:
    """Mappings are sets. So are lists of tensors, and lists of lists that differ in length."""
    if not isinstance(x, list | tuple):
        return isinstance(x, Mapping | Inventory)
    if not x or np.isscalar(x[0]):
        return False
    lengths = {len(item) if isinstance(item, list | tuple) else None for item in x}
    return None in lengths or len(lengths) > 1


def name_tensors(x: Any, prefix: str = "") -> Tensors:
    """A set's tensors by name. Nested sets give names such as "cache.3.keys"."""
    tensors: Tensors = {}
    # Any mapping but a dict could read a file to look a value up, so only a dict's values are looked at.
    seen = x if isinstance(x, dict) else dict.fromkeys(x) if isinstance(x, Mapping) else dict(enumerate(x))
    for key, value in seen.items():
        name = f"{prefix}{key}"
        found = name_tensors(value, f"{name}.") if is_set(value) else {name: partial(getitem, x, key)}
        for twice in found.keys() & tensors.keys():
            raise ValueError(f"two tensors are both named {twice!r}")
        tensors.update(found)
    return tensors


def _rename(names: Iterable[str], renaming: Renaming) -> dict[str, str]:
    """New name to old."""
    if isinstance(renaming, str) or not isinstance(renaming, Iterable):
        raise TypeError(f"rename maps patterns to replacements; it cannot be a {type(renaming).__name__}")
    pairs = renaming.items() if isinstance(renaming, Mapping) else renaming
    rules = [(compile_pattern(pattern, "rename"), replacement) for pattern, replacement in pairs]
    origins: dict[str, str] = {}
    for old in names:
        new = old
        for pattern, replacement in rules:
            try:
                new = pattern.sub(replacement, new)
            except (re.error, IndexError) as error:
                raise ValueError(f"rename: cannot replace with {replacement!r} ({error})") from None
        if origins.setdefault(new, old) != old:
            raise ValueError(f"rename turns both {origins[new]!r} and {old!r} into {new!r}")
    return origins


def _compare_bytes(a: Any, b: Any) -> PairReport | None:
    """A block format that pyquant cannot decode passes if its bytes are the same."""
    blocks = all(hasattr(x, "format") and getattr(x, "nbytes", 0) for x in (a, b))
    if blocks and (a.format, a.shape) == (b.format, b.shape):
        report = compare_pair(a.data, b.data, Criteria(exact=True))
        if report.identical:
            sides = Side(a.format, a.shape), Side(b.format, b.shape)
            return PairReport(*sides, identical=True, max_abs_diff=0.0, mean_abs_diff=0.0, relative_l2=0.0)
    return None


def _compare(expected: Callable[[], Any], actual: Callable[[], Any], criteria: Criteria) -> PairReport:
    a = b = None
    try:
        a, b = expected(), actual()
        operands = as_operand(a, "expected"), as_operand(b, "actual")
    except Exception as error:  # a lazy mapping, or another library's tensor, may raise anything
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _OUT_OF_RESOURCES:
            raise  # which says nothing about the tensors
        return _compare_bytes(a, b) or PairReport(comparable=False, faults=[str(error) or repr(error)])
    return compare_pair(*operands, criteria)


def compare_sets(
    first: Inventory,
    second: Inventory,
    metadata: list[MetadataDifference],
    criteria: Criteria,
    by_name: Mapping[str, Patterns],
    *,
    rename: Renaming,
    dropped: Patterns,
    ignore: Patterns,
    step: WhichNumber,
    layer: WhichNumber,
    threshold: float,
    progress: Callable[[int, int], None] | None,
) -> SetReport:
    """`by_name` gives the names for which each of the criteria's switches is on."""
    expected, actual = first.tensors, second.tensors
    origins = _rename(expected, rename)
    excused = matching((difference.key for difference in metadata), ignore, "ignore")

    def chosen(patterns: Patterns, option: str, required: bool = False) -> set[str]:
        found = matching([*origins, *expected, *actual], patterns, option, required=required)
        return found | {new for new, old in origins.items() if old in found}

    ignored, on_purpose = chosen(ignore, "ignore"), chosen(dropped, "dropped")
    switches = {option: chosen(patterns, option, True) for option, patterns in by_name.items()}
    absent = [name for name in origins if name not in actual and name not in ignored]
    positions = execution_order(
        [name for name in origins if name in actual and name not in ignored], step, layer
    )
    found: dict[str, PairReport] = {}
    # Reading takes as long as comparing, so files are compared several pairs at a time.
    threads = thread_count(criteria.threads, 1e18) if first.is_in_files and second.is_in_files else 1
    workers = max(1, min(threads, len(positions) // 2, _MAX_WORKERS))
    if workers > 1:
        criteria = replace(criteria, threads=threads // workers)

    def compare_one(name: str) -> None:
        own: dict[str, Any] = {option: name in names for option, names in switches.items()}
        found[name] = _compare(expected[origins[name]], actual[name], replace(criteria, **own))

    for_each(
        compare_one, positions, workers, lambda: progress(len(found), len(positions)) if progress else None
    )
    pairs = {name: found[name] for name in positions}
    return SetReport(
        pairs=pairs,
        positions=positions,
        expected_count=len(expected),
        actual_count=len(actual),
        missing=[name for name in absent if name not in on_purpose],
        unexpected=[name for name in actual if name not in origins and name not in ignored],
        dropped=[origins[name] for name in absent if name in on_purpose],
        ignored=[name for name in {**origins, **actual} if name in ignored],
        divergence=find_divergence(pairs, positions),
        threshold=threshold,
        metadata=[replace(d, fails=False) if d.key in excused else d for d in metadata],
        unread=first.unread + second.unread,
    )
