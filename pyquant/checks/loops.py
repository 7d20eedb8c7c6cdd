"""The C loops that `pyquant bench` times, and the memory that they run over."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._native import ffi, lib
from ..core.arrays import FLOAT32, UINT8, address, empty
from ..core.methods import Rule
from ..core.registry import ALL_ISAS, FORMATS
from . import probes
from .clock import Loop
from .kernels import ON_FLOATS, OPERATIONS, Kernel


class Size(NamedTuple):
    bytes: int  # that a loop goes through, inputs and outputs together
    columns: int
    cached: bool = True


SIZES = {"l1": Size(20 << 10, 1024), "l2": Size(192 << 10, 4096), "memory": Size(300 << 20, 4096, False)}
BATCH = 64  # tokens

# Samples are short, so that most fit between a busy machine's switches of task.
_SAMPLE = 0.0001  # seconds
_CALL_NS = 500_000  # slow kernels get fewer rows
_LARGEST_MATRIX = 8 << 20  # bytes
_PANEL = 16  # rows, which every ISA's panels divide
_PAGE, _SPARE_PAGES = 4096, 2048  # room for a cached loop to move about in


class Variant(NamedTuple):
    name: str = ""
    rule: Rule | None = None
    tokens: int = 1
    packed: bool = False


class Work(NamedTuple):
    """A kernel's loop, and what one call does."""

    loop: Loop
    move: Callable[[], None]  # to other addresses, since some pairs of buffers collide in the caches
    weights: int
    read: int  # bytes
    written: int


class Probe(NamedTuple):
    """A loop that does nothing but reach one of the machine's limits."""

    where: str  # a size, or an ISA
    kind: str
    loop: Loop
    amount: float  # bytes or products a call


def _rough_ns_per_weight(variant: Variant, isa: str) -> float:
    """A guess and not a measurement, so that two runs time matrices of the same shape."""
    if variant.rule:
        return variant.rule.cost * (10 if isa == "scalar" else 1)
    return variant.tokens * (2 if isa == "scalar" else 0.003)


class Bench:
    """Buffers that all the loops share. Each is made on first use."""

    def __init__(self, largest: Size) -> None:
        self._bytes = max(largest.bytes, BATCH * 4 * largest.columns) + _PAGE * _SPARE_PAGES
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

    def _somewhere_in(self, buffer: Any) -> Any:
        """A place at the same offset from a page as all the others, wherever the buffer begins."""
        to_page = -int(ffi.cast("uintptr_t", buffer)) % _PAGE
        return buffer + to_page + _PAGE * int(self._rng.integers(_SPARE_PAGES - 1))

    def yardstick(self) -> Loop:
        """The C library's memset in L1, whose speed follows the core's clock and no change to a kernel."""
        return Loop(probes.writer(self._somewhere_in(self._out), 4 * _PAGE), _SAMPLE / 4)

    def probes(self, sizes: list[str], isas: list[str]) -> Iterator[Probe]:
        for name in sizes:
            size = SIZES[name].bytes
            for read in probes.readers(self._blocks, size).values():
                yield Probe(name, "read", Loop(read, _SAMPLE), size)
            yield Probe(name, "write", Loop(probes.writer(self._out, size), _SAMPLE), size)
        for isa, kind in itertools.product(isas, ("int8", "float32")):
            multiply, products = probes.multiplier(isa, kind == "float32")
            if products:
                yield Probe(isa, kind, Loop(multiply, _SAMPLE), products)

    def work(self, kernel: Kernel, variant: Variant, isa: str, size: Size) -> Work:
        """`variant` must outlive the result, which points to its rule."""
        operation, columns, isa_id = kernel.operation, size.columns, ALL_ISAS.index(isa)
        row = FORMATS[kernel.format].data_shape((columns,))[0] if kernel.format in FORMATS else 0
        floats_in = operation in ("quantize", *ON_FLOATS)
        read = 4 * columns if floats_in else row
        results = {"quantize": row, "dequantize": 4 * columns, "pack": row, "convert": 2 * columns}
        written = results.get(operation, 0)  # a product's few results stay in one place

        unit = _PANEL if operation in ("linear", "linear_float", "pack") else 1
        affordable = int(_CALL_NS / _rough_ns_per_weight(variant, isa) / columns)
        rows = max(min(min(size.bytes, _LARGEST_MATRIX) // (read + written), affordable) // unit, 1) * unit
        if operation.startswith("dot") or operation in ("sum_pair", "attention"):
            rows = 1

        ring = ffi.new("pq_ring *", {"isa": isa_id, "op": OPERATIONS[operation], "tokens": variant.tokens})
        lanes = lib.pq_pack_lanes(isa_id) if variant.packed else 0
        ring.first = (ffi.NULL, rows, columns, kernel.format_id, lanes)
        ring.rule = variant.rule.c if variant.rule else ffi.NULL
        ring.in_step, ring.out_step = rows * read, rows * written
        ring.length = max(size.bytes // (rows * (read + written)), 1)

        def move() -> None:
            ring.first.data = self._somewhere_in(self._floats if floats_in else self._blocks)
            ring.x = self._somewhere_in(
                self._blocks if operation in ("dot_q8_0", "dot_self") else self._floats
            )
            ring.out = self._somewhere_in(self._out)
            # Loops start far apart, so that none finds in the cache what the one before has read.
            ring.next = int(self._rng.integers(ring.length))

        move()
        loop = Loop(partial(lib.pq_repeat_kernel, ring), _SAMPLE)
        return Work(loop, move, rows * columns, rows * read, rows * written)
