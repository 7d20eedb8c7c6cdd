"""The C loops that time a kernel or one of the machine's limits, and the memory that they run over."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._native import ffi, lib
from ..core.arrays import FLOAT32, UINT8, address, empty
from ..core.methods import Rule
from ..core.registry import ALL_ISAS, FORMATS
from .kernels import ON_FLOATS, OPERATIONS, Kernel


class Size(NamedTuple):
    bytes: int  # that a loop goes through, inputs and outputs together
    columns: int
    cached: bool = True


SIZES = {"l1": Size(20 << 10, 1024), "l2": Size(192 << 10, 4096), "memory": Size(300 << 20, 4096, False)}
BATCH = 64  # tokens

_SAMPLE = 0.001  # seconds, at least
_CALL = 0.002  # seconds, at most: slow kernels get fewer rows
_LARGEST_MATRIX = 8 << 20  # bytes
_PANEL = 16  # rows, which every ISA's panels divide


class Loop:
    """Something that C repeats, and the seconds that one repeat has taken in each sample."""

    def __init__(self, repeat: Callable[[int], object], warm_up: bool) -> None:
        self._repeat, self._warm_up, self._calls = repeat, warm_up, 1
        self.samples: list[float] = []

    def time(self, calls: int) -> float:
        start = time.perf_counter()
        self._repeat(calls)
        return time.perf_counter() - start

    def sample(self) -> None:
        if self._warm_up:
            self._repeat(self._calls // 3 + 1)
        while (seconds := self.time(self._calls)) < _SAMPLE / 2:
            self._calls = math.ceil(self._calls * _SAMPLE / max(seconds, 1e-6))
        self.samples.append(seconds / self._calls)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The distance between the quartiles, over the median."""
        low, middle, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / middle


class Variant(NamedTuple):
    name: str = ""
    rule: Rule | None = None
    tokens: int = 1
    packed: bool = False


class Work(NamedTuple):
    """A kernel's loop, and what one call does."""

    loop: Loop
    weights: int
    read: int  # bytes
    written: int


class Probe(NamedTuple):
    """A loop that does nothing but reach one of the machine's limits."""

    where: str  # a size, or an ISA
    kind: str
    loop: Loop
    amount: float  # bytes or products a call


class Bench:
    """Buffers that all the loops share. Each is made on first use."""

    def __init__(self, largest: Size) -> None:
        self._bytes = max(largest.bytes, BATCH * 4 * largest.columns)
        self._rng = np.random.default_rng(0)

    @cached_property
    def _floats(self) -> Any:
        pattern = self._rng.normal(0, 0.02, 1 << 18)
        floats = empty((self._bytes // 4 // pattern.size + 1, pattern.size), FLOAT32)
        floats[:] = pattern
        return address(floats)

    @cached_property
    def _blocks(self) -> Any:
        """Bytes that make finite, normal scales wherever they fall: in any format, packed or not."""
        pattern = self._rng.integers(0x70, 0x78, 1 << 20, np.uint8)
        blocks = empty((self._bytes // pattern.size + 1, pattern.size), UINT8)
        blocks[:] = pattern
        return address(blocks)

    @cached_property
    def _out(self) -> Any:
        out = empty((self._bytes,), UINT8)
        out.fill(0)
        return address(out)

    def probes(self, sizes: list[str], isas: list[str]) -> Iterator[Probe]:
        for name in sizes:
            size = SIZES[name]
            for streams in (1, 4, 8):
                read = partial(lib.pq_repeat_read, self._blocks, size.bytes, streams)
                yield Probe(name, "read", Loop(read, size.cached), size.bytes)
            write = partial(lib.pq_repeat_write, self._out, size.bytes)
            yield Probe(name, "write", Loop(write, size.cached), size.bytes)
        for isa, kind in itertools.product(isas, ("int8", "float32")):
            multiply = partial(lib.pq_repeat_multiply, ALL_ISAS.index(isa), kind == "float32")
            if products := multiply(1):
                yield Probe(isa, kind, Loop(multiply, True), products)

    def work(self, kernel: Kernel, variant: Variant, isa: str, size: Size) -> Work:
        operation, columns, isa_id = kernel.operation, size.columns, ALL_ISAS.index(isa)
        row = FORMATS[kernel.format].data_shape((columns,))[0] if kernel.format in FORMATS else 0
        floats_in = operation in ("quantize", *ON_FLOATS)
        read = 4 * columns if floats_in else row
        results = {"quantize": row, "dequantize": 4 * columns, "pack": row, "convert": 2 * columns}
        written = results.get(operation, 0)  # a product's few results stay in one place

        ring = ffi.new("pq_ring *", {"isa": isa_id, "op": OPERATIONS[operation], "tokens": variant.tokens})
        lanes = lib.pq_pack_lanes(isa_id) if variant.packed else 0
        ring.first = (self._floats if floats_in else self._blocks, 0, columns, kernel.format_id, lanes)
        ring.rule = variant.rule.c if variant.rule else ffi.NULL
        ring.x = self._blocks if operation in ("dot_q8_0", "dot_self") else self._floats
        ring.out = self._out

        def cut(rows: int) -> Work:
            ring.first.rows, ring.in_step, ring.out_step = rows, rows * read, rows * written
            ring.length = max(size.bytes // (rows * (read + written)), 1)
            # Loops start far apart, so that none finds in the cache what the one before has read.
            ring.next = int(self._rng.integers(ring.length))
            loop = Loop(partial(lib.pq_repeat_kernel, ring), size.cached)
            return Work(loop, rows * columns, rows * read, rows * written)

        if operation.startswith("dot") or operation == "sum_pair":
            return cut(1)
        unit = _PANEL if operation in ("linear", "linear_float", "pack") else 1
        most = max(min(size.bytes, _LARGEST_MATRIX) // (read + written) // unit, 1) * unit
        rows = unit
        while rows < most and min(cut(rows).loop.time(1) for _ in range(2)) < _CALL / 2:
            rows = min(4 * rows, most)
        return cut(rows)
