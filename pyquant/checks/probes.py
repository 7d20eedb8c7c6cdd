"""The machine's limits: C loops that do nothing but read, write or multiply. Each takes a number of calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._native import lib
from ..core.registry import ALL_ISAS

Repeat = Callable[[int], Any]


def readers(pointer: Any, size: int) -> dict[int, Repeat]:
    """By their number of streams, loops that load a word of every cache line. The fastest is the limit."""
    return {streams: partial(lib.pq_repeat_read, pointer, size, streams) for streams in (1, 4, 8)}


def writer(pointer: Any, size: int) -> Repeat:
    return partial(lib.pq_repeat_write, pointer, size)


def multiplier(isa: str, floats: bool) -> tuple[Repeat, float]:
    """The ISA's multiply-add, in int8 or float32, and the products of one call: 0 if it has no such loop."""
    repeat = partial(lib.pq_repeat_multiply, ALL_ISAS.index(isa), floats)
    return repeat, repeat(1)
