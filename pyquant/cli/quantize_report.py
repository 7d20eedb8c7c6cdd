"""Printing what `pyquant quantize` did."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..quantizing import Report
from .output import print_json, print_table, printable

_warned: set[str] = set()


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints each warning once, as it comes, and keeps `show` from repeating it as a note."""

    def warn(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in _warned:
            _warned.add(str(message))
            print("Warning:", printable(str(message)), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = warn
        try:
            yield
        finally:
            _warned.clear()


def as_dict(report: Report) -> dict[str, object]:
    tensors = {name: choice._asdict() for name, choice in report.tensors.items()}
    return {**report._asdict(), "tensors": tensors, "fallbacks": list(report.fallbacks)}


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(as_dict(report))
        return
    choices = report.tensors.values()
    if report.target is None:
        rows = [
            (name, c.source, c.type, c.method or "", c.reason, " x ".join(map(str, c.shape)), f"{c.nbytes:,}")
            for name, c in report.tensors.items()
        ]
        print_table(("tensor", "from", "to", "method", "why", "shape", "bytes"), rows, left=5)
        print()
    print(
        f"{f'Wrote {printable(report.target)}' if report.target else 'Would write'}: {report.type}, "
        f"{report.nbytes / 1e6:,.1f} MB from {report.source_nbytes / 1e6:,.1f} MB, "
        f"{report.bits_per_weight:.2f} bits per weight"
    )
    kinds = Counter(c.type + (f" ({c.method})" if c.method else "") for c in choices)
    print("Tensors:", ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()) or "none")
    for (kind, reason), count in Counter((c.type, c.reason) for c in report.fallbacks.values()).items():
        print(f"Fallback: {count} to {kind}, as {reason}")
    for note in report.notes:
        if note not in _warned:
            print("Note:", printable(note))
