"""Logits and probabilities, compared as distributions along the last axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array
from .operands import Operand, as_float64
from .scan import chunk_pairs

_CHUNK = 1 << 15  # values; the float64 temporaries stay in cache


@dataclass(frozen=True)
class Agreement:
    rows: int = 0
    argmax_agrees: int = 0
    max_probability_diff: float = 0.0
    mean_kl: float = 0.0  # KL(expected || actual), in nats
    max_kl: float = 0.0

    def __add__(self, other: Agreement) -> Agreement:
        rows = self.rows + other.rows
        return Agreement(
            rows,
            self.argmax_agrees + other.argmax_agrees,
            float(np.maximum(self.max_probability_diff, other.max_probability_diff)),  # keeps a NaN
            (self.mean_kl * self.rows + other.mean_kl * other.rows) / max(rows, 1),
            float(np.maximum(self.max_kl, other.max_kl)),
        )

    def __str__(self) -> str:
        return (
            f"argmax agrees {self.argmax_agrees:,} of {self.rows:,}; largest probability difference "
            f"{self.max_probability_diff:.3g}; KL divergence {self.mean_kl:.3g} (at most {self.max_kl:.3g})"
        )


def _distribution(x: Array, logits: bool) -> tuple[Array, Array]:
    """Probabilities, and the logarithms of their shares of each row's sum."""
    if not logits:
        return x, np.log(x / x.sum(axis=1, keepdims=True))  # 16-bit probabilities do not add up to 1
    x = x - x.max(axis=1, keepdims=True)
    powers = np.exp(x)
    total = powers.sum(axis=1, keepdims=True)
    return np.divide(powers, total, out=powers), np.subtract(x, np.log(total), out=x)


def agreement(a: Operand, b: Operand, logits: bool) -> Agreement:
    total, columns = Agreement(), a.shape[-1] if a.shape else 1
    for pair in chunk_pairs(a, b, max(_CHUNK, columns)):
        with np.errstate(all="ignore"):
            x, y = (as_float64(side).reshape(-1, columns) for side in pair)
            (p, log_p), (q, log_q) = _distribution(x, logits), _distribution(y, logits)
            gaps = np.where(p == 0, 0, log_p - log_q)
            kl = np.maximum(np.einsum("ij,ij->i", p, gaps) / p.sum(axis=1), 0)
            agrees = (x.argmax(axis=1) == y.argmax(axis=1)) & ~np.isnan(kl)
            largest = float(np.abs(p - q).max())
            total += Agreement(len(x), int(agrees.sum()), largest, float(kl.mean()), float(kl.max()))
    return total
