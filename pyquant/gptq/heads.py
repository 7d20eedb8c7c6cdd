"""Feedback across rows as well as columns, for queries and keys.

Attention multiplies a head's outputs together, so their errors can cancel. With G the second moments of those
outputs' gradients, errors E cost trace(G E H E'), and rows take on each other's errors just as columns do.
This is YAQA's rounding (Tseng, Sun and De Sa, 2025), with one G for each head.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array, Floats
from ..core.decoding import dequantize
from ..core.registry import Format
from ..core.tensor import QTensor
from .cholesky import Factor, factorise
from .rounding import limited, round_rows

_DAMPING = 0.3


def factorise_heads(hessians: Sequence[Floats]) -> tuple[Array, Floats]:
    """Each head's order of rows, and its Cholesky factor."""
    factors = [factorise(hessian, (), _DAMPING) for hessian in hessians]
    return np.stack([factor.order for factor in factors]), np.stack([factor.matrix for factor in factors])


def share_left(fitted: Floats, actual: Floats) -> float:
    """The share of the loss under `actual` that is left by feedback that assumes `fitted`."""
    order, matrix, *_ = factorise(fitted, (), _DAMPING)
    spread = np.linalg.inv(matrix)  # turns independent rounding errors into the rows' errors
    return float(np.sum(actual[np.ix_(order, order)] @ spread * spread) / max(actual.trace(), 1e-30))


def round_heads(
    x: Floats, spec: Format, factor: Factor, orders: Array, factors: Floats, **options: Any
) -> QTensor:
    """One row of every head at a time."""
    heads, size = orders.shape
    rows = orders + size * np.arange(heads)[:, None]
    errors = np.zeros((heads, size, x.shape[1]), np.float32)
    data = np.empty(spec.data_shape(x.shape), np.uint8)
    for step in range(size):
        weights = x[rows[:, step]]
        targets = weights + limited((factors[:, step, None, :step] @ errors[:, :step])[:, 0], weights)
        q = round_rows(targets, spec, factor, **options)
        data[rows[:, step]], errors[:, step] = q.data, weights - dequantize(q)
    return QTensor(data, spec.name, x.shape)
