"""Tables as lines of text."""

import io
from collections.abc import Iterable, Sequence

from .text import printable


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1, encoding: str = "utf-8"
) -> list[str]:
    """The first `left` columns are aligned left and the rest right. Nothing is cut or wrapped."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def text(cell: object) -> Text:
        """Escaped here, and not by the stream, so that the columns line up."""
        return Text(printable(str(cell)).encode(encoding, "backslashreplace").decode(encoding))

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(text(title), justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*map(text, row))
    output = io.StringIO()
    Console(file=output, width=100_000, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in output.getvalue().splitlines()]
