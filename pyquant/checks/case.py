"""One call of a kernel, and how its result is judged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from .._native import lib
from ..core.arrays import Array
from ..core.registry import SCALAR
from .memory import Buffers, Placement
from .model import FLOAT_TYPES

C_TYPES = {name: getattr(lib, f"PQ_{name.upper()}") for name in FLOAT_TYPES}
TAILS = range(1, 35)  # past two of the widest vectors, at a block or a value to a lane


@dataclass
class Case:
    label: str
    call: Callable[[int, Buffers, int], Array]  # of the ISA's id, its buffers and the threads
    judge: Callable[[Array, Array], str | None]  # of the expected and the actual result
    audit: Callable[[Array], str | None] | None = None  # judges the reference's own result
    threaded: bool = False  # large enough to be shared out, so it is run that way too
    part_of_reference: Array | None = None  # where a larger case has worked the result out already
    microkernels: Callable[[int], str] | None = None  # names those that the call runs, given the ISA's id

    def describe(self, isa: int) -> str:
        names = self.microkernels and self.microkernels(isa)
        return f"{self.label}, run by {names}" if names else self.label

    @cached_property
    def reference(self) -> Array:
        if self.part_of_reference is not None:
            return self.part_of_reference
        return self.call(SCALAR, Buffers(Placement.END), 1)


Cases = Iterator[Case]


def against(
    judge: Callable[[Array, Array], str | None], model: Callable[[], Array]
) -> Callable[[Array], str | None]:
    """An audit that holds the reference to what NumPy makes of the same input."""
    return lambda result: judge(model(), result)
