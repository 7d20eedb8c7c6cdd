"""What every command prints with: text, tables, JSON and progress. Users' text is only ever shown as text."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..core.tables import table_lines
from ..core.text import printable as printable
from ..core.text import to_json


def comma_list(text: str) -> list[str]:
    """An argparse type: "a, b" is ["a", "b"]."""
    names = [word.strip() for word in text.split(",") if word.strip()]
    if not names:
        raise argparse.ArgumentTypeError("expected names with commas between them")
    return names


def print_json(report: Any) -> None:
    print(to_json(report))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> None:
    """The first `left` columns are aligned left and the rest right. Nothing is cut or wrapped."""
    print(*table_lines(header, rows, left=left, encoding=sys.stdout.encoding or "utf-8"), sep="\n")


@contextmanager
def progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yields `report(done, total)`, which draws a bar on standard error if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
