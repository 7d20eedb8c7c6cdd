"""Predicting the KL divergence that each type would add, from a sample of a tensor's rows.

To second order, errors E in a weight matrix add half of sum(F * E**2), where F is the Fisher information. F
is taken to be a factor for each row times one for each column. Rows are drawn in proportion to theirs, so a
plain mean over the sample stands for the whole.
"""

from collections.abc import Mapping

import numpy as np

from .. import gptq
from ..core.arrays import Array, Floats
from ..core.decoding import dequantize
from ..core.encoding import quantize
from ..core.registry import FORMATS, Format
from ..files.tensor_types import TYPES
from ..quantizing import TARGETS

# Runs of columns that any format keeps together, so that one Cholesky factor serves them all.
_RUNS = (4, 8, 16, 32, 64, 128, 256)
ACTIVATION_BLOCKS = (32, 256)


def formats_for(columns: int) -> list[Format]:
    return [FORMATS[name] for name in TARGETS if name in FORMATS and not columns % TYPES[name].block_size]


def draw_rows(weights: Array, count: int) -> Array:
    """Evenly spaced along the weights' running total, which varies less than independent draws."""
    totals = np.cumsum(weights.reshape(-1).astype(np.float64) + 1e-300)
    return np.asarray(np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1]))


def with_importance(rows: Floats, importance: Floats, fisher: Floats) -> dict[str, float]:
    """`importance` steers the rounding, and `fisher` prices its errors. Each has a row for each of `rows`."""
    losses = {}
    for spec in formats_for(rows.shape[1]):
        if (importance == importance[0]).all():
            q = quantize(rows, spec.name, importance=importance[0])
        else:
            q = quantize(rows[:, None], spec.name, importance=importance)
        errors = dequantize(q).reshape(rows.shape) - rows
        losses[spec.name] = float(np.sum(np.square(errors) * fisher, dtype=np.float64)) / len(rows) / 2
    return losses


def with_feedback(rows: Floats, damped: Floats, seen: Floats, unseen: Floats) -> dict[str, float]:
    """GPTQ on `damped`, which comes from the Hessian `seen`. `unseen` is from other text.

    On so few tokens GPTQ fits the one too well and the other too badly. With a full calibration's tokens it
    comes near their geometric mean.
    """
    factor = gptq.factorise(damped, tuple(run for run in _RUNS if not len(damped) % run), damping=0)
    losses = {}
    for spec in formats_for(rows.shape[1]):
        errors = dequantize(gptq.round_rows(rows, spec, factor)) - rows
        first, second = (max(0, np.sum(errors @ h * errors, dtype=np.float64)) for h in (seen, unseen))
        losses[spec.name] = float(np.sqrt(first * second)) / len(rows) / 2
    return losses


def with_activations(losses: Mapping[str, float], by_block: Mapping[int, float]) -> dict[str, float]:
    """Each loss, plus what llama.cpp's rounding of the activations adds.

    It gives 256 activations one scale for types whose blocks are that long, and 32 for the rest. Where a few
    inputs are huge, as in GPT-2's output layer, that costs far more than the weights' own errors.
    """
    short, long = ACTIVATION_BLOCKS
    return {
        name: loss + by_block.get(long if FORMATS[name].block_size == long else short, 0)
        for name, loss in losses.items()
    }
