"""The cases for the kernels that sum: the dots and linear."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from .._native import ffi, lib
from ..core.arrays import Array, Bytes, Floats
from ..core.registry import FORMATS, Format, activation_format_for
from ..core.tensor import QTensor
from . import inputs, model
from .case import C_TYPES, TAILS, Case, Cases, against
from .codec_cases import matrix, packed
from .judge import Bound, dot_term_sizes, sum_of_terms, term_sizes
from .memory import Buffers

_DOT_PIECE = 65536  # columns; longer dots are summed in pieces
# Kernels have up to 16 rows a panel, and up to 4 panels and 12 tokens a tile. They change to another tile by
# 32 tokens, or on some CPUs by 64, and work on up to 2048 columns and 1024 tokens at a time.
_ROWS, _TOKENS, _MANY, _K_BLOCK, _M_BLOCK = 127, 48, 69, 2048, 1024

_MakeBlocks = Callable[[Generator, Format, int, int], Bytes]


def _tensor(spec: Format, data: Bytes) -> QTensor:
    return QTensor(data, spec.name, (len(data), data.shape[1] // spec.block_bytes * spec.block_size))


def _sizes(spec: Format, data: Bytes) -> Array:
    return term_sizes(_tensor(spec, data))


def _dot(spec: Format, a: Bytes, other: Format | None, b: Array, kind: str) -> Case:
    """`a` and `b` are matrices of one row. `b` is floats where `other` is None."""
    if other:
        b = inputs.with_true_sums(other, b)

    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        left, right = matrix(spec, buffers.put(a), a), buffers.put(b)
        if other is None:
            return np.array([[lib.pq_dot_float(isa, left, right)]])
        return np.array([[lib.pq_dot(isa, left, matrix(other, right, b))]])

    def by_numpy() -> Array:
        total = model.product(model.decode(other.name, b) if other else b, model.decode(spec.name, a))
        return total + model.q8_1_correction(spec.name, a, b) if other and other.name == "q8_1" else total

    sizes, b_sizes = (
        dot_term_sizes(_tensor(spec, a), _tensor(other, b)) if other else (_sizes(spec, a), np.abs(b))
    )
    judge = Bound.of(sum_of_terms(b_sizes, sizes), sizes.size, other is None).judge
    label = f"{sizes.size} columns{f' of {other.name}' if other and other.is_for_activations else ''}, {kind}"
    return Case(label, call, judge, against(judge, by_numpy))


def _dots(rng: Generator, spec: Format, other: Format | None) -> Cases:
    unit = max(spec.block_size, other.block_size if other else 0)

    def row(format: Format | None, columns: int, make: _MakeBlocks = inputs.finite_blocks) -> Array:
        if format is None:
            return rng.standard_normal((1, columns), np.float32)
        return make(rng, format, 1, columns // format.block_size)

    for columns in (unit * count for count in TAILS):
        yield _dot(spec, row(spec, columns), other, row(other, columns), "arbitrary codes")
    lengths = inputs.long_lengths(rng, unit)
    for columns in (*lengths, _DOT_PIECE + lengths[0]):
        a, b = row(spec, columns), row(other, columns)
        # The bound is wide here. With terms of one sign, a few lost columns still show.
        yield _dot(spec, a, other, b if other else np.copysign(b, model.decode(spec.name, a)), "a long row")

    lefts = inputs.extreme_blocks(rng, spec, 9 * unit // spec.block_size)
    rights: Array = inputs.activations(rng, 2, 9 * unit).astype(np.float32)
    if other:
        rights = inputs.extreme_blocks(rng, other, 9 * unit // other.block_size)
    for a, b in itertools.product(lefts, rights):
        yield _dot(spec, a[None], other, b[None], "extreme codes")

    for columns in range(unit, 9 * unit, unit):
        a, b = (row(format, columns, inputs.random_blocks) for format in (spec, other))
        yield _dot(spec, a, other, b, "arbitrary bytes")
        if other is None:
            b = row(None, columns)
            b[0, rng.integers(columns)] = rng.choice([np.nan, np.inf])
            yield _dot(spec, row(spec, columns), None, b, "one value not finite")


def dot_q8_0(rng: Generator, spec: Format) -> Cases:
    """Also the activation format that has a kernel for these weights, if one does."""
    yield from _dots(rng, spec, FORMATS["q8_0"])
    if other := activation_format_for(spec):
        yield from _dots(rng, spec, other)


def dot_self(rng: Generator, spec: Format) -> Cases:
    return _dots(rng, spec, spec)


def dot_float(rng: Generator, spec: Format) -> Cases:
    return _dots(rng, spec, None)


@dataclass
class _LinearCall:
    """One call of linear. Any of its first rows by any of its first tokens make a smaller one."""

    spec: Format
    w: Bytes
    x: Array
    float_type: str
    mode: int  # a pq_activations
    static_scale: float
    bias: Floats | None

    @cached_property
    def _activations(self) -> Floats:
        x = model.widen(self.x)
        if self.mode == lib.PQ_KEEP_FLOAT:
            return x
        return model.quantize_activations(x, self.spec, self.mode == lib.PQ_INT8_PER_32, self.static_scale)

    @cached_property
    def _bound(self) -> Bound:
        total = sum_of_terms(np.abs(self._activations), _sizes(self.spec, self.w))
        total += 0 if self.bias is None else np.abs(self.bias)
        return Bound.of(total, self.x.shape[1], self.mode == lib.PQ_KEEP_FLOAT)

    def _by_numpy(self) -> Array:
        y = model.product(self._activations, model.decode(self.spec.name, self.w))
        return y if self.bias is None else y + self.bias

    def _case(self, rows: int, tokens: int, pack: bool) -> Case:
        spec, data, x = self.spec, self.w[:rows], self.x[:tokens]

        def call(isa: int, buffers: Buffers, threads: int) -> Array:
            w = packed(spec, data, isa, buffers, threads) if pack else matrix(spec, buffers.put(data), data)
            bias = ffi.NULL if self.bias is None else buffers.put(self.bias[:rows])
            given = buffers.put(x), C_TYPES[self.float_type], tokens, self.mode, self.static_scale
            if not lib.pq_linear(isa, w, *given, bias, buffers.output(tokens * rows, np.float32), threads):
                raise MemoryError("no memory for the quantized activations")
            return buffers.result().reshape(tokens, rows)

        def microkernels(isa: int) -> str:
            w, names = matrix(spec, ffi.NULL, data, lib.pq_pack_lanes(isa) * pack), ffi.new("char[]", 512)
            lib.pq_linear_microkernels(isa, w, tokens, self.mode, names, len(names))
            return " and ".join(ffi.string(names).decode().split())

        label = f"{tokens} {self.float_type} tokens by {rows} x {x.shape[1]}"
        label += (", packed" if pack else "") + ("" if self.bias is None else ", bias")
        label += ", a scale per 32" if self.mode == lib.PQ_INT8_PER_32 else ""
        label += f", static scale {self.static_scale:g}" if self.static_scale else ""
        return Case(label, call, Bound(self._bound.allowed[:tokens, :rows]).judge, microkernels=microkernels)

    def unpacked_case(self) -> Cases:
        yield self._case(len(self.w), len(self.x), False)

    def cases(self, *parts: tuple[int, int]) -> Cases:
        """The whole, and then each (rows, tokens) of `parts`, in both layouts, from one reference."""
        shape = len(self.w), len(self.x)
        whole = replace(self._case(*shape, False), threaded=True)
        whole.audit = against(whole.judge, self._by_numpy)
        yield whole
        yield replace(self._case(*shape, True), threaded=True, part_of_reference=whole.reference)
        for (rows, tokens), pack in itertools.product(parts, (False, True)):
            part = self._case(rows, tokens, pack)
            part.part_of_reference = whole.reference[:tokens, :rows]
            yield part


def _linear(rng: Generator, spec: Format, int8: bool) -> Cases:
    float_types, biased = itertools.cycle(C_TYPES), itertools.cycle([True, False, True])

    def product(w: Bytes, x: Array, static_scale: float = 0) -> _LinearCall:
        mode = lib.PQ_INT8_STATIC if static_scale else lib.PQ_INT8_PER_BLOCK
        float_type = next(float_types)
        bias = rng.normal(0, 1e-3, len(w)).astype(np.float32) if next(biased) else None
        x = model.narrow(x, float_type)
        return _LinearCall(spec, w, x, float_type, mode if int8 else lib.PQ_KEEP_FLOAT, static_scale, bias)

    def sized(rows: int, tokens: int, blocks: int, static_scale: float = 0) -> _LinearCall:
        x = inputs.activations(rng, tokens, blocks * spec.block_size)
        return product(inputs.finite_blocks(rng, spec, rows, blocks), x, static_scale)

    # 127 rows are whole tiles, the most panels left over, and the most rows left over, at any width.
    few = 3 if spec.block_size < 64 else 1
    every_token = [(_ROWS, tokens) for tokens in range(1, _TOKENS)]
    every_row = [(rows, int(_TOKENS ** rng.random())) for rows in range(1, 66)]
    yield from sized(_ROWS, _TOKENS, few).cases(*every_token, *every_row)
    for blocks in range(1, 10 if spec.block_size < 256 else 4):
        yield from sized(17, 5, blocks).cases((17, 1))
    # A token or two may go along the rows as a dot does, or take several tiles of panels at once.
    for blocks in range(10, 560 // spec.block_size + 1):
        yield from sized(3, 1, blocks).cases()
    yield from sized(209, 4, few).cases((209, 1), (192, 2), (144, 3))
    lengths = [columns // spec.block_size for columns in inputs.long_lengths(rng, spec.block_size)]
    for blocks in lengths:
        yield from sized(2, 1, blocks).unpacked_case()
    past_k_block = _K_BLOCK // spec.block_size + int(rng.integers(1, 512 // spec.block_size + 1))
    yield from sized(33, _MANY if int8 and not spec.has_sub_scales else 34, past_k_block).cases(
        (33, 1), (33, 2), (32, 7), (17, 13)
    )
    yield from sized(65, 2, lengths[0]).cases((65, 1))
    yield from sized(2, _M_BLOCK + 9, 1).cases()

    columns = 3 * spec.block_size
    level = np.ones((_MANY, columns)) * rng.choice([-1, 1], (_MANY, 1)) * 2048
    level[:2] = [[1], [-1]]
    extremes = np.tile(inputs.extreme_blocks(rng, spec, 3), (5, 1))
    yield from product(extremes, level).cases((35, 1), (35, 4))
    if int8 and spec.has_sub_scales:  # only these have other kernels for a scale per 32
        for whole in sized(35, 11, 2), product(extremes, level[:7]):
            yield from replace(whole, mode=lib.PQ_INT8_PER_32).cases((35, 1), (35, 2), (32, 4))
    for most_tokens in (2, 8, 2 * _TOKENS):
        rows, tokens, blocks = rng.integers(1, (70, most_tokens + 1, 1024 // spec.block_size))
        x = inputs.activations(rng, tokens, blocks * spec.block_size)
        yield from product(inputs.random_blocks(rng, spec, rows, blocks), x).cases()
    # Rows whose scales are NaN must not spoil their neighbours.
    w = inputs.finite_blocks(rng, spec, 4, 512 // spec.block_size + 1)
    w[1::2] = 0xFF
    yield from product(w, inputs.activations(rng, 1, 512 + spec.block_size)).cases()
    scales = [16.0, 10 ** rng.uniform(-1, 3)] if int8 else []
    for static_scale in scales:
        yield from sized(19, 34, 3, static_scale).cases((19, 1))
    for static_scale in [0, *scales[:1]]:
        x = rng.standard_normal((6, columns))
        x[[0, 2, 5], rng.integers(columns, size=3)] = np.nan, np.inf, -np.inf
        yield from product(inputs.finite_blocks(rng, spec, 17, 3), x, static_scale).cases((17, 1))


def linear(rng: Generator, spec: Format) -> Cases:
    return _linear(rng, spec, True)


def linear_float(rng: Generator, spec: Format) -> Cases:
    return _linear(rng, spec, False)
