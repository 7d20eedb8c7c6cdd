"""`pyquant.quantize`: the core's quantizer, or GPTQ on top of it."""

from typing import Any

from .core import encoding
from .core.arrays import Array
from .core.registry import FormatLike
from .core.tensor import QTensor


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
    from . import gptq

    rule = {"method": method, "divisor": divisor, "threshold": threshold}
    return gptq.quantize(x, format, hessian, importance=importance, out=out, isa=isa, threads=threads, **rule)
