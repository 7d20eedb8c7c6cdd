"""The cases for sum_pair, the float64 loop under `compare` and `error_stats`."""

import itertools
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from .._native import ffi, lib
from ..core.arrays import Array
from . import inputs
from .case import C_TYPES, TAILS, Case, Cases, against
from .judge import same_floats
from .memory import Buffers

_NAMES = ffi.typeof("pq_sum").elements
_RTOL = 0.01
_PADDING = 8  # errors are written in whole vectors


def _sums(a: Array, b: Array) -> Case:
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    d, size = np.abs(wide_a - wide_b), np.abs(wide_a)
    terms = np.stack([wide_a, wide_b, d, wide_a**2, wide_b**2, wide_a * wide_b, d**2, size])
    peaks = np.stack([d, size, d - _RTOL * size]).max(axis=1, initial=0)
    allowed = np.append(np.abs(terms).sum(axis=1) * a.size, [0, 0, peaks[0] + peaks[1]]) * 2.0**-51

    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        given = buffers.put(a), buffers.put(b), C_TYPES[a.dtype.name], a.size, _RTOL
        lib.pq_sum_pair(isa, *given, ffi.NULL, buffers.output(lib.PQ_SUM_COUNT, np.float64))
        return buffers.result()

    def judge(expected: Array, actual: Array) -> str | None:
        for k in np.flatnonzero(~(np.abs(expected - actual) <= allowed)):
            return f"{_NAMES[k]}: expected {expected[k]}, got {actual[k]}"
        return None

    return Case(
        f"sums of {a.size} {a.dtype}", call, judge, against(judge, lambda: np.append(terms.sum(1), peaks))
    )


def _errors(a: Array, b: Array) -> Case:
    def call(isa: int, buffers: Buffers, threads: int) -> Array:
        given = buffers.put(a), buffers.put(b), C_TYPES[a.dtype.name], a.size, 0
        errors = buffers.output(a.size + -a.size % _PADDING, np.float64)
        lib.pq_sum_pair(isa, *given, errors, ffi.new("double[]", lib.PQ_SUM_COUNT))
        return buffers.result()[: a.size]

    judge = partial(same_floats, None)
    audit = against(judge, lambda: np.abs(a.astype(np.float64) - b))
    return Case(f"errors of {a.size} {a.dtype}", call, judge, audit)


def sum_pair(rng: Generator, _: Any) -> Cases:
    for count, dtype in itertools.product(
        [*TAILS, *inputs.long_lengths(rng, 1, 32)], (np.float32, np.float64)
    ):
        a = rng.standard_t(3, count)
        b = a + rng.normal(0, 10 ** rng.uniform(-4, 0), count)
        for case in (_sums, _errors):
            yield case(a.astype(dtype), b.astype(dtype))
