"""Rounding a matrix, given its Hessian or the Cholesky factor of that."""

from typing import Any

import numpy as np

from .._native import ffi, lib
from ..core import encoding
from ..core.arrays import FLOAT32, Array, Floats, address, as_floats
from ..core.decoding import convert, dequantize
from ..core.methods import methods
from ..core.registry import SCALAR, SCALAR_SLOWDOWN, Format, FormatLike, find_format, find_isa
from ..core.tensor import QTensor
from ..core.threads import chunks, thread_count
from .cholesky import Factor, factorise
from .trials import trials_for

_PANEL_ROWS = 16
_OCTET = 8  # weights that a grid format rounds together

_TRIAL_NS, _GRID_TRIAL_NS, _FEEDBACK_NS = (
    0.4,
    10,
    0.004,
)  # for a weight and a trial; for a weight and a column


def runs_of(spec: Format) -> tuple[int, ...]:
    """The lengths of the runs of columns that must be rounded together."""
    return (_OCTET, spec.group_size) if spec.has_grid else (spec.group_size,)


def limited(changes: Floats, weights: Floats) -> Floats:
    """Each row of `changes`, cut down to half the length of its row of `weights`."""
    lengths, limits = np.linalg.norm(changes, axis=1), np.linalg.norm(weights, axis=1) / 2
    shares: Floats = np.divide(limits, lengths, out=np.ones_like(lengths), where=lengths > limits)
    return changes * shares[:, None]


def round_rows(
    x: Array,
    spec: Format,
    factor: Factor,
    *,
    out: Array | QTensor | None = None,
    isa: str | None = None,
    threads: int | None = None,
    **rule: Any,
) -> QTensor:
    """With a `rule` (method, divisor or threshold), its scales are kept. Otherwise they are searched for."""
    searches = all(value is None for value in rule.values())
    is_weighted = searches or str(rule.get("method")).lower() in methods(spec.name, importance=True)
    importance = factor.costs_by_column() if is_weighted and x.size else None
    if searches and spec.has_grid:
        rule = {"method": "rmse"}  # only the blocks' scales are kept, and this finds them fastest
    q = encoding.quantize(x, spec.name, importance=importance, out=out, isa=isa, threads=threads, **rule)
    if not x.size:
        return q

    columns, isa_id = x.shape[-1], find_isa(isa)
    trials = trials_for(spec)[: None if searches else 0]
    arrays = ffi.from_buffer("int[]", factor.order), *(ffi.from_buffer("float[]", a) for a in factor[1:3])
    kept_trials = ffi.from_buffer("float[]", trials)
    plan = ffi.new("pq_gptq_plan *", (spec.id, columns, *arrays, len(trials), kept_trials))

    rows, blocks = x.reshape(-1, columns), q._bytes.reshape(x.size // columns, -1)
    work = x.size * (
        (len(trials) + 1) * (_GRID_TRIAL_NS if spec.has_grid else _TRIAL_NS) + columns * _FEEDBACK_NS
    )
    work *= SCALAR_SLOWDOWN if isa_id == SCALAR else 1
    count = thread_count(threads, work)
    for first, length in chunks(len(rows), work / count, _PANEL_ROWS * count):
        floats = np.require(convert(rows[first : first + length], FLOAT32), requirements=["C", "A"])
        part = blocks[first : first + length]
        plain = part.copy()
        if not lib.pq_gptq(isa_id, plan, ffi.from_buffer("float[]", floats), length, address(part), count):
            raise MemoryError(f"no memory to round rows of {columns}")
        # Feedback can run away, and weights that are mostly error would suit the calibration's inputs alone.
        errors = dequantize(QTensor(part, spec.name, floats.shape), isa=isa, threads=1) - floats
        has_run_away = np.einsum("ij,ij->i", errors, errors) > np.einsum("ij,ij->i", floats, floats)
        part[has_run_away] = plain[has_run_away]
    return q


def quantize(x: Any, format: FormatLike, hessian: Any, *, importance: Any = None, **options: Any) -> QTensor:
    """`pyquant.quantize` with a Hessian."""
    if importance is not None:
        raise ValueError("give hessian or importance, not both: importance is the hessian's diagonal")
    source, spec, h = as_floats(x, "x"), find_format(format), as_floats(hessian, "hessian")
    spec.data_shape(source.shape)  # refuses rows that the blocks do not divide
    shape = (source.shape[-1],) * 2
    if h.shape != shape:
        raise ValueError(f"hessian must have shape {shape}, as x.T @ x has, not {h.shape}")
    # With few levels and one scale, the errors fed back are as large as the weights, and would feed on
    # themselves.
    damping = (0.2, 0.3) if spec.bits <= 2 and spec.group_size >= 64 else ()
    return round_rows(source, spec, factorise(h, runs_of(spec), *damping), **options)
