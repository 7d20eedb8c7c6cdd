"""Rounding with error feedback: later columns make up for the rounding of earlier ones.

A row's error e costs e H e', where H holds the second moments of the layer's inputs. With H = U D U' for a
unit upper triangular U, that is the sum of D[j] (e[j] + e[:j] U[:j, j])**2. So each column in turn is rounded
to make its own term small. This is GPTQ, in the form that needs one Cholesky factorisation and no inverse.
"""

from typing import Any

import numpy as np

from .._native import ffi, lib
from .arrays import Array, Bytes, Floats, address, as_floats
from .codec import quantize
from .methods import methods
from .registry import Format
from .threads import spells, thread_count

_DAMPING = 0.01  # of each diagonal entry, so that one huge input does not drown the others
_SEARCH_NS = 100  # per weight


def _checked(hessian: Any, columns: int) -> Array:
    """The Hessian in float64, symmetric, damped, and with a diagonal of 1 at most."""
    given = as_floats(hessian, "hessian")
    if given.shape != (columns, columns):
        raise ValueError(f"hessian must have shape {(columns, columns)}, as x.T @ x has, not {given.shape}")
    h = given.astype(np.float64)
    if not np.isfinite(h).all():
        raise ValueError("hessian holds a NaN or an infinity")
    h /= np.abs(h).max(initial=0) or 1
    h = (h + h.T) / 2
    # The floor is for inputs that were never active, which get plain rounding.
    np.fill_diagonal(h, h.diagonal() * (1 + _DAMPING) + 1e-12)
    return h


def _column_order(energy: Array, group_size: int) -> Array:
    """Groups, and columns in each, by falling energy: the weightiest have most others to correct them."""
    group_energy = np.repeat(energy.reshape(-1, group_size).sum(axis=1), group_size)
    return np.lexsort((-energy, np.arange(energy.size) // group_size, -group_energy))


def _factorise(h: Array) -> tuple[Floats, Floats]:
    """U and D."""
    try:
        root = np.linalg.cholesky(h[::-1, ::-1])[::-1, ::-1]
    except np.linalg.LinAlgError:
        raise ValueError("hessian is not positive semi-definite; give x.T @ x of the inputs") from None
    return (root / root.diagonal()).astype(np.float32), (root.diagonal() ** 2).astype(np.float32)


def quantize_with_feedback(
    x: Array,
    spec: Format,
    hessian: Any,
    importance: Any,
    options: dict[str, Any],
    data: Bytes,
    isa: str | None,
    threads: int | None,
) -> None:
    """Fills `data`. A method named in `options` keeps its scales; otherwise they are searched for."""
    if importance is not None:
        raise ValueError("give hessian or importance, not both: importance is the hessian's diagonal")
    columns, n = x.shape[-1], spec.group_size
    h = _checked(hessian, columns)
    if not x.size:
        return
    order = _column_order(h.diagonal(), n)
    carry, costs = _factorise(h[np.ix_(order, order)])

    search = all(value is None for value in options.values())
    method = (options["method"] or "").lower()
    weighted = search or method in methods(spec.name, importance=True)
    importance = costs[np.argsort(order)] if weighted else None
    quantize(x, spec.name, importance=importance, out=data, isa=isa, threads=threads, **options)

    rows, blocks = x.reshape(-1, columns), data.reshape(-1, data.shape[-1])
    places = (order % n).astype(np.intc)
    count = thread_count(threads, len(rows) * n * _SEARCH_NS)
    for first, length in spells(len(rows), len(rows) * n * _SEARCH_NS):
        errors = np.take(rows[first : first + length], order, axis=1).astype(np.float32)  # once rounded
        for start in range(0, columns, n):
            group = slice(start, start + n)
            weights = errors[:, group].copy()
            goals = weights + errors[:, :start] @ carry[:start, group]
            floats = costs[group], carry[group, group].copy(), goals, weights
            pointers = [
                ffi.from_buffer("int[]", places[group]),
                *(ffi.from_buffer("float[]", a) for a in floats),
            ]
            step = ffi.new("pq_feedback *", (order[start] // n, *pointers, search))
            lib.pq_round_group(spec.id, step, address(blocks[first:]), length, columns, count)
            errors[:, group] = weights
