"""The cases for the kernels whose results are exact: quantize, dequantize, convert and pack."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from .._native import ffi, lib
from ..core.arrays import Array, Bytes, Floats
from ..core.methods import Rule, find_rule, methods, prepare_importance
from ..core.registry import Format
from . import answers, inputs, model
from .case import C_TYPES, TAILS, Case, Cases, against
from .judge import same_blocks, same_floats
from .memory import Buffers

_THREADED = 40_000  # weights: enough for three threads


def _quantize(spec: Format, rule: Rule, x: Array, float_type: str, importance: Floats | None = None) -> Case:
    """Its result is the bytes, or the number of the block that was refused."""
    given, (rows, columns) = model.narrow(x, float_type), x.shape

    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        weights = ffi.NULL if importance is None else ffi.cast("float *", buffers.put(importance, 4))
        c_rule = ffi.new("pq_rule *", (rule.c.method, rule.c.parameter, weights))
        source = buffers.put(given)
        out = buffers.output(x.size // spec.block_size * spec.block_bytes, np.uint8)
        bad = lib.pq_quantize(isa, spec.id, c_rule, source, C_TYPES[float_type], rows, columns, out, threads)
        data = buffers.result()
        return data if bad < 0 else np.array(bad)

    def judge(expected: Array, actual: Array) -> str | None:
        if expected.ndim and actual.ndim:
            return same_blocks(spec, expected, actual)
        want, got = ("no refusal" if a.ndim else f"a refusal of block {a}" for a in (expected, actual))
        return None if want == got else f"expected {want}, got {got}"

    how = rule.method + (f" ({rule.c.parameter:g})" if rule.c.parameter else "")
    how += "" if importance is None else " with importance"
    return Case(f"{how}, {rows} x {columns} {float_type}", call, judge)


def _rules(rng: Generator, spec: Format, weighed: bool) -> Iterator[Rule]:
    """Every method, the default first, and again with another parameter where it takes one."""
    for method in methods(spec.name, importance=weighed):
        if method == "ggml" and spec.needs_importance and not weighed:
            continue
        yield find_rule(spec.name, method, weighed, None, None)
        if method == "full_range":
            yield find_rule(spec.name, method, weighed, 2 ** (spec.bits - 1) * rng.uniform(0.9, 1.1), None)
        elif method == "tie_break":
            yield find_rule(spec.name, method, weighed, None, rng.uniform(2, 32))


def _known_answers(spec: Format) -> Cases:
    for method, x, importance, audit in answers.for_quantize(spec):
        rule = find_rule(spec.name, method, importance is not None, None, None)
        yield replace(_quantize(spec, rule, x, "float32", importance), audit=audit)


def quantize(rng: Generator, spec: Format) -> Cases:
    yield from _known_answers(spec)
    pool = inputs.weights(rng, spec, _THREADED // spec.block_size + int(rng.integers(48)))
    float_types = itertools.cycle(C_TYPES)

    def draw(rows: int, blocks: int) -> Array:
        return pool[rng.integers(len(pool), size=rows * blocks)].reshape(rows, -1)

    def case(rule: Rule, weighed: bool, x: Array, float_type: str | None = None) -> Case:
        given = inputs.importance(rng, x.shape[1])
        importance = prepare_importance(given, spec, x.shape)[0] if weighed else None
        return _quantize(spec, rule, x, float_type or next(float_types), importance)

    for weighed in (False,) if spec.is_for_activations else (False, True):
        rules = list(_rules(rng, spec, weighed))
        whole = pool[: len(pool) // 3 * 3].reshape(-1, 3 * spec.block_size)
        yield replace(case(rules[0], weighed, whole, "float32"), threaded=True)
        for count in TAILS:
            yield case(rules[0], weighed, draw(count, 1))
            if weighed and count * spec.block_size < 1300:  # only importance ties a block to its row
                yield case(rules[0], weighed, draw(1 + count % 2, count))
        # Blocks go a vector's worth at a time, so a long row can end anywhere in such a batch.
        yield case(rules[0], weighed, draw(1, 2048 // spec.block_size + int(rng.integers(1, 17))))
        for rule in rules:
            if rule is not rules[0]:
                yield case(rule, weighed, draw(67, 3), "float32")
            for _ in C_TYPES:
                yield case(rule, weighed, draw(*rng.integers(1, (10, 4))))
            # What must be refused, and what only some formats have a scale for.
            for value in (np.nan, np.inf, 10 ** rng.uniform(4.5, 7.5), 10 ** rng.uniform(7.5, 38)):
                x = draw(int(rng.integers(1, 10 + 1280 // spec.block_size)), 2)
                x.flat[rng.integers(x.size, size=rng.integers(1, 3))] = value * rng.choice([-1, 1])
                yield case(rule, weighed, x)


def _dequantize(spec: Format, data: Bytes, float_type: str) -> Case:
    blocks = data.size // spec.block_bytes

    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        source = buffers.put(data)
        out = buffers.output(blocks * spec.block_size, model.FLOAT_TYPES[float_type])
        lib.pq_dequantize(isa, spec.id, source, blocks, out, C_TYPES[float_type], threads)
        return buffers.result()

    judge = partial(same_floats, spec)
    audit = against(judge, lambda: model.narrow(model.decode(spec.name, data), float_type))
    return Case(f"{blocks} blocks to {float_type}", call, judge, audit, blocks * spec.block_size >= _THREADED)


def dequantize(rng: Generator, spec: Format) -> Cases:
    lengths = [columns // spec.block_size for columns in inputs.long_lengths(rng, spec.block_size)]
    for float_type in C_TYPES:
        blocks = _THREADED // spec.block_size + rng.choice(lengths)
        yield _dequantize(spec, inputs.random_blocks(rng, spec, 1, blocks), float_type)
    for blocks in (*TAILS, *lengths):
        yield _dequantize(spec, inputs.random_blocks(rng, spec, 1, blocks), "float32")
    yield _dequantize(spec, inputs.extreme_blocks(rng, spec, 3), "float32")
    for fill in (0x00, 0x80, 0xFC, 0xFF):  # scales too
        yield _dequantize(spec, np.full((1, 3 * spec.block_bytes), fill, np.uint8), "float32")


def _convert(x: Array, source_type: str, target_type: str) -> Case:
    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        source, out = buffers.put(x), buffers.output(x.size, model.FLOAT_TYPES[target_type])
        lib.pq_convert(isa, source, C_TYPES[source_type], x.size, out, C_TYPES[target_type], threads)
        return buffers.result()

    judge = partial(same_floats, None)
    audit = against(judge, lambda: model.narrow(model.widen(x), target_type))
    return Case(f"{x.size} {source_type} to {target_type}", call, judge, audit, x.size >= _THREADED)


def convert(rng: Generator, _: Any) -> Cases:
    for source_type in C_TYPES:
        patterns = inputs.float_patterns(rng, source_type)
        for target_type in C_TYPES:
            yield _convert(patterns, source_type, target_type)
            for count in (*TAILS, *inputs.long_lengths(rng, 1, 32)):
                yield _convert(rng.choice(patterns, count), source_type, target_type)


def matrix(spec: Format, pointer: Any, data: Bytes, lanes: int = 0) -> Any:
    """The pq_matrix for a copy of `data` at `pointer`."""
    columns = data.shape[1] // spec.block_bytes * spec.block_size
    return ffi.new("pq_matrix *", (pointer, len(data), columns, spec.id, lanes))


def packed(spec: Format, data: Bytes, isa: int, buffers: Buffers, threads: int) -> Any:
    """The pq_matrix of `data` as `isa` packs it."""
    plain, out = matrix(spec, buffers.put(data), data), buffers.output(data.size, np.uint8)
    lib.pq_pack(isa, plain, out, threads)
    buffers.result()
    return matrix(spec, out, data, lib.pq_pack_lanes(isa))


def _pack(spec: Format, data: Bytes) -> Case:
    """There and back. The layout in between is the ISA's own affair, and `linear`'s cases read it."""

    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        w = packed(spec, data, isa, buffers, threads)
        lib.pq_unpack(isa, w, buffers.output(data.size, np.uint8), threads)
        return buffers.result()

    judge = partial(same_blocks, spec)
    label = f"{len(data)} rows of {data.shape[1] // spec.block_bytes} blocks, packed and unpacked"
    return Case(label, call, judge, against(judge, data.ravel), len(data) > 48)


def pack(rng: Generator, spec: Format) -> Cases:
    shapes = [(rows, 1 + rows % 3) for rows in TAILS] + [(16, n) for n in range(1, 10)] + [(80, 5)]
    shapes += [(17, columns // spec.block_size) for columns in inputs.long_lengths(rng, spec.block_size)]
    for rows, blocks in shapes:
        yield _pack(spec, inputs.random_blocks(rng, spec, rows, blocks))
