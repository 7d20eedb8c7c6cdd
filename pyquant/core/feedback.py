"""Rounding with error feedback: later columns make up for the rounding of earlier ones.

A row's error e costs e H e', where H holds the second moments of the layer's inputs. With H = U D U' for a
unit upper triangular U, that is the sum of D[j] (e[j] + e[:j] U[:j, j])**2. So each column in turn is rounded
to make its own term small. This is GPTQ, in the form that needs one Cholesky factorisation and no inverse.
"""

from typing import Any

import numpy as np

from .._native import ffi, lib
from .arrays import Array, Bytes, Floats, address, as_floats
from .encoding import quantize
from .methods import methods
from .registry import Format
from .threads import spells, thread_count

_DAMPING = 0.01  # of each diagonal entry, so that one huge input does not drown the others
_SEARCH_NS = 100  # per weight
_STRIP = 128  # columns of the Hessian at a time, so that a wide layer still sees Ctrl-C


def _checked(hessian: Any, columns: int) -> tuple[Array, float]:
    """The Hessian, and the size of its largest entry."""
    h = as_floats(hessian, "hessian")
    if h.shape != (columns, columns):
        raise ValueError(f"hessian must have shape {(columns, columns)}, as x.T @ x has, not {h.shape}")
    sizes = [np.abs(h[at : at + _STRIP].astype(np.float64)).max() for at in range(0, columns, _STRIP)]
    if not np.isfinite(sizes).all():
        raise ValueError("hessian holds a NaN or an infinity")
    return h, float(max(sizes, default=0)) or 1


def _column_order(energy: Array, group_size: int) -> Array:
    """Groups, and columns in each, by falling energy: the weightiest have most others to correct them."""
    group_energy = np.repeat(energy.reshape(-1, group_size).sum(axis=1), group_size)
    return np.lexsort((-energy, np.arange(energy.size) // group_size, -group_energy))


def _factorise(h: Array, largest: float, energy: Array, order: Array) -> tuple[Floats, Floats]:
    """U and D of h / largest, made symmetric, with `energy` on its diagonal and its columns in `order`."""
    order = order[::-1]  # Cholesky's factor is lower triangular, and upper once it is reversed
    root, carry = np.zeros(h.shape, order="F"), np.zeros(h.shape, np.float32, order="F")
    for start in range(0, len(h), _STRIP):
        strip, rest = slice(start, start + _STRIP), slice(start, None)
        halves = h[np.ix_(order[rest], order[strip])], h[np.ix_(order[strip], order[rest])].T
        panel = (halves[0].astype(np.float64) / largest + halves[1].astype(np.float64) / largest) / 2
        np.fill_diagonal(panel, energy[order[strip]])
        panel -= root[rest, :start] @ root[strip, :start].T
        try:
            corner = np.linalg.cholesky(panel[:_STRIP])
        except np.linalg.LinAlgError:
            raise ValueError("hessian is not positive semi-definite; give x.T @ x of the inputs") from None
        root[rest, strip] = np.vstack([corner, panel[_STRIP:] @ np.linalg.inv(corner).T])
        carry[::-1, ::-1][rest, strip] = root[rest, strip] / corner.diagonal()
    return carry, (root.diagonal()[::-1] ** 2).astype(np.float32)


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
    h, largest = _checked(hessian, columns)
    if not x.size:
        return
    # The floor is for inputs that were never active, which get plain rounding.
    energy = h.diagonal().astype(np.float64) / largest * (1 + _DAMPING) + 1e-12
    order = _column_order(energy, n)
    carry, costs = _factorise(h, largest, energy, order)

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
