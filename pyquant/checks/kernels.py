"""Naming kernels, and choosing some of them. The lists come from the tables that dispatch uses."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from .._native import ffi, lib
from ..core.registry import ALL_ISAS, FORMATS, FormatLike, find_format

OPERATIONS: dict[str, int] = {
    name.removeprefix("PQ_OP_").lower(): op for op, name in sorted(ffi.typeof("pq_op").elements.items())
}
ANY_FORMAT = "any"
ON_FLOATS = ("convert", "sum_pair", "attention")  # these have one kernel, whatever the format

Names = str | Iterable[str] | None
Formats = FormatLike | Iterable[FormatLike] | None


class Kernel(NamedTuple):
    format: str
    operation: str

    def __str__(self) -> str:
        return self.operation if self.format == ANY_FORMAT else f"{self.operation} {self.format}"

    @property
    def format_id(self) -> int:
        return 0 if self.format == ANY_FORMAT else FORMATS[self.format].id

    def owner(self, isa: str) -> str:
        """The ISA whose code runs when a runnable `isa` is asked for this kernel."""
        index = lib.pq_kernel_owner(ALL_ISAS.index(isa), self.format_id, OPERATIONS[self.operation])
        return str(ALL_ISAS[index])


def scalar_only_formats(isa: str) -> list[str]:
    """The formats for which a runnable `isa` has no vector kernel at all, as in a partial build."""
    operations = [operation for operation in OPERATIONS if operation not in ON_FLOATS]
    return [
        f for f in FORMATS if all(Kernel(f, operation).owner(isa) == "scalar" for operation in operations)
    ]


def choose(names: Names, choices: Iterable[str], what: str) -> list[str]:
    """Those of `choices` that are named, in their own order; all of them for None."""
    known = list(choices)
    if names is None:
        return known
    wanted = [str(name).lower() for name in ([names] if isinstance(names, str) else names)]
    for name in wanted or [""]:
        if name not in known:
            fault = f"unknown {what} {name!r}" if wanted else f"no {what} was named"
            raise ValueError(f"{fault}; choose from {', '.join(known)}")
    return [name for name in known if name in wanted]


def choose_kernels(formats: Formats, operations: Names) -> list[Kernel]:
    if formats is not None:
        formats = [find_format(f).name for f in ([formats] if isinstance(formats, str | Enum) else formats)]
    names = choose(formats, FORMATS, "format")
    return [
        Kernel(format, operation)
        for operation in choose(operations, OPERATIONS, "operation")
        for format in ([ANY_FORMAT] if operation in ON_FLOATS else names)
    ]
