"""The Cholesky factor of a Hessian, in the order in which GPTQ rounds the columns.

A row's error e costs e H e', where H holds the second moments of the layer's inputs. With H = L' D L for a
unit lower triangular L, that is the sum of D[j] (e[j] + L[j, :j] e[:j])**2. So each column in turn is rounded
towards the target that makes its own term vanish. This form of GPTQ needs one factorisation and no inverse.
"""

from typing import NamedTuple

import numpy as np

from ..core.arrays import Array, Floats

DAMPING = 0.01  # of each diagonal entry, so that one huge input does not drown the others
_STRIP = 128  # rows of the Hessian at a time, so that memory stays small and a wide layer sees Ctrl-C


class Factor(NamedTuple):
    """hessian[order][:, order] = scale * matrix.T @ diag(costs) @ matrix, after damping."""

    order: Array
    matrix: Floats  # unit lower triangular
    costs: Floats
    scale: float

    def costs_by_column(self) -> Floats:
        return self.costs[np.argsort(self.order)]


def _column_order(energy: Array, runs: tuple[int, ...]) -> Array:
    """By falling energy, since the first columns have most others to correct them."""
    keys = [-energy]
    for run in sorted(runs):
        keys += [np.arange(energy.size) // run, -np.repeat(energy.reshape(-1, run).sum(axis=1), run)]
    return np.lexsort(keys).astype(np.intc)


def factorise(hessian: Array, runs: tuple[int, ...], damping: float = DAMPING, floor: float = 0) -> Factor:
    """Each aligned run of columns, of each length in `runs`, stays together in the order.

    Each diagonal entry is raised by `damping` times itself, and `floor` times their median.
    """
    size, starts = len(hessian), range(0, len(hessian), _STRIP)
    largest = [np.abs(hessian[at : at + _STRIP]).max().astype(np.float64) for at in starts]
    if not np.isfinite(largest).all():
        raise ValueError("hessian holds a NaN or an infinity")
    scale = float(max(largest, default=0)) or 1
    # The least energy is for inputs that were never active, which get plain rounding.
    energy = hessian.diagonal().astype(np.float64) / scale
    energy += damping * energy + (floor and size and floor * np.median(energy)) + 1e-12
    order = _column_order(energy, runs)

    root = np.empty((size, size), np.float32)  # becomes sqrt(D) L in place, from the last row up
    for at in starts:
        root[at : at + _STRIP] = hessian[order[at : at + _STRIP]].take(order, axis=1) / np.float64(scale)
    np.fill_diagonal(root, energy[order])
    for start in reversed(starts):
        end = min(start + _STRIP, size)
        strip = (root[start:end, :end] + root[:end, start:end].T) / 2
        strip -= root[end:, start:end].T @ root[end:, :end]
        try:
            corner = np.linalg.cholesky(strip[::-1, start:][:, ::-1].astype(np.float64))[::-1, ::-1].T
        except np.linalg.LinAlgError:
            raise ValueError("hessian is not positive semi-definite; give x.T @ x of the inputs") from None
        root[start:end, :start] = np.linalg.inv(corner).T.astype(np.float32) @ strip[:, :start]
        root[start:end, start:end], root[start:end, end:] = corner, 0
    pivots = root.diagonal().copy()
    root /= pivots[:, None]
    return Factor(order, root, np.square(pivots), scale)
