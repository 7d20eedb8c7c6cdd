"""`compare` and `assert_matches`, for tensors in memory or in files."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..analysis.metadata import MetadataDifference
from ..analysis.operands import as_operand
from ..analysis.order import WhichNumber
from ..analysis.pair import Criteria, PairReport, check_number, compare_pair
from ..analysis.patterns import Patterns
from ..analysis.set_report import SetReport
from ..analysis.sets import Inventory, Renaming, compare_sets, is_set, name_tensors

__all__ = ["PairReport", "SetReport", "assert_matches", "compare"]


def compare(
    expected: Any,
    actual: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    min_correlation: float | None = None,
    exact: bool | Patterns = False,
    equal_nan: bool = False,
    logits: bool | Patterns = False,
    probabilities: bool | Patterns = False,
    rename: Renaming = (),
    dropped: Patterns = (),
    ignore: Patterns = (),
    step: WhichNumber = None,
    layer: WhichNumber = None,
    threshold: float = 1e-3,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> PairReport | SetReport:
    """Says whether two tensors, or two sets of them, match, and if not where they first differ.

    Each side is an array, a QTensor, a torch tensor, a mapping or list of those, or a path that
    `pyquant.load` reads. The tolerance follows from the coarser side's type, unless `rtol`, `atol`,
    `min_correlation` or `exact` say otherwise. `logits` and `probabilities` add KL divergence and argmax
    agreement.

    A block format is held against what honest quantizing of the other side gives. For two model files,
    metadata that changes the network or the tokenizer must agree too.

    For sets, `exact`, `logits` and `probabilities` may be patterns of names. `rename` maps patterns in the
    expected names to replacements, `dropped` names may be absent from `actual`, and `ignore` leaves names
    out altogether. `step` and `layer` say which numbers in the names give the order of execution, by the word
    before them or by position. The summary counts maximum differences over `threshold`.
    """
    check_number("threshold", threshold, 0, math.inf)
    switches = {"exact": exact, "logits": logits, "probabilities": probabilities}
    by_name = {name: given for name, given in switches.items() if given and not isinstance(given, int)}
    on = [bool(given) and name not in by_name for name, given in switches.items()]
    criteria = Criteria(rtol, atol, min_correlation, equal_nan, on[0], on[1], on[2], threads)
    a, b = expected, actual
    differences: list[MetadataDifference] = []
    if any(isinstance(side, str | os.PathLike) or hasattr(side, "raw_metadata") for side in (a, b)):
        from .opening import open_sides  # only files need the layers that read them

        a, b, differences, is_calibrated = open_sides(a, b)
        criteria = replace(criteria, is_calibrated=is_calibrated)
    if (is_set(a) and _holds_many(b)) or (is_set(b) and _holds_many(a)):
        names: dict[str, Any] = {"rename": rename, "dropped": dropped, "ignore": ignore}
        names |= {"step": step, "layer": layer, "threshold": threshold, "progress": progress}
        return compare_sets(_inventory(a), _inventory(b), differences, criteria, by_name, **names)
    if any(isinstance(side, Mapping | Inventory) for side in (a, b)):
        raise TypeError("one side is a set of tensors and the other a single tensor; pick one by its name")
    if by_name:
        raise TypeError(
            f"a single tensor has no name for a pattern to match; pass {next(iter(by_name))}=True"
        )
    return compare_pair(as_operand(a, "expected"), as_operand(b, "actual"), criteria)


def assert_matches(expected: Any, actual: Any, **options: Any) -> None:
    """Raises AssertionError, with the report as its message, unless `compare` passes with these options."""
    __tracebackhide__ = True  # pytest then points at the caller
    report = compare(expected, actual, **options)
    if not report.ok:
        raise AssertionError(str(report))


def _holds_many(x: object) -> bool:
    return isinstance(x, Mapping | list | tuple | Inventory)


def _inventory(x: Any) -> Inventory:
    return x if isinstance(x, Inventory) else Inventory(name_tensors(x), [])
