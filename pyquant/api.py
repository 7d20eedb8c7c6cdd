"""`pyquant.quantize`: the core's quantizer, or GPTQ on top of it."""

from typing import Any

import numpy as np

from .core import encoding
from .core.arrays import Array, as_floats, read_floats
from .core.registry import FormatLike, find_format
from .core.tensor import QTensor, wrap


def quantize(
    x: Any,
    format: FormatLike,
    *,
    method: str | None = None,
    importance: Any = None,
    divisor: float | None = None,
    threshold: float | None = None,
    hessian: Any = None,
    out: Array | QTensor | None = None,
    isa: str | None = None,
    threads: int | None = None,
) -> QTensor:
    """Quantizes `x` in blocks along its last axis.

    `method` chooses the scales (see `pyquant.methods`); `divisor` tunes "full_range" and `threshold`
    "tie_break". `importance` has one weight per column, or per expert and column. With `hessian`, the
    second moments of the layer's inputs, later columns make up for earlier ones' rounding. `out` takes the
    bytes.
    """
    if hessian is None:
        return encoding.quantize(
            x,
            format,
            method=method,
            importance=importance,
            divisor=divisor,
            threshold=threshold,
            out=out,
            isa=isa,
            threads=threads,
        )
    from .core.feedback import quantize_with_feedback

    source, spec = read_floats(x, "x")[0], find_format(format)
    data = (
        np.empty(spec.data_shape(source.shape), np.uint8)
        if out is None
        else encoding.check_target(out, spec, as_floats(x, "x"))
    )
    options = {"method": method, "divisor": divisor, "threshold": threshold}
    quantize_with_feedback(source, spec, hessian, importance, options, data, isa, threads)
    return wrap(data, spec, source.shape)
