"""How far apart two tensors may be, given their types. docs/compare.md gives the reasons."""

from typing import NamedTuple

import numpy as np

from ..core.tensor import QTensor
from .operands import Operand, type_name

# By bits per code: just over the worst that rounding can do to a row, which is when one outlier in each block
# leaves the other weights half a step from their codes.
_OF_FORMATS = {8: 0.03, 6: 0.1, 5: 0.25, 4: 0.45, 3: 0.75, 2: 0.95}
_SPECIAL = {"q2_k": 0.7, "mxfp4": 0.45}
# These leave room for arithmetic, and not for one rounding alone.
_OF_FLOATS = {"float64": 1e-10, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}


class Precision(NamedTuple):
    share: float  # of a row's size
    floor: float  # what underflow alone can cost
    quantized: bool
    name: str


def precision(x: Operand) -> Precision:
    name = type_name(x)
    if isinstance(x, QTensor):
        spec = x._spec
        # A float16 scale that underflows is up to 2**-25 off, and the codes multiply that.
        reach = (128 if spec.levels else 1 << spec.bits) * (64 if spec.has_sub_scales else 1)
        return Precision(_SPECIAL.get(name, _OF_FORMATS[spec.bits]), reach * 2.0**-25, True, name)
    if x.dtype.kind in "biu" or "int" in name:
        return Precision(0.0, 0.0, False, name)
    if issubclass(x.dtype.type, np.floating):
        floor = float(np.finfo(x.dtype.type).smallest_subnormal)
        return Precision(_OF_FLOATS.get(name, _OF_FLOATS["float64"]), floor, False, name)
    import ml_dtypes  # the array's type came from it

    limits = ml_dtypes.finfo(x.dtype.type)  # type: ignore[no-untyped-call]
    return Precision(_OF_FLOATS.get(name, float(limits.eps)), float(limits.smallest_subnormal), False, name)


class Tolerance(NamedTuple):
    """The first four are pq_tolerance's."""

    atol: float
    rtol: float
    of_mean: float
    of_row: float
    text: str


def coarser(a: Operand, b: Operand) -> Precision:
    first, second = precision(a), precision(b)
    return max(first, second)._replace(floor=max(first.floor, second.floor))


def find_tolerance(coarse: Precision, rtol: float | None, atol: float | None) -> Tolerance:
    if atol is not None:
        return Tolerance(atol, rtol or 0.0, 0.0, 0.0, f"atol={atol:g}" + (f", rtol={rtol:g}" if rtol else ""))
    share = coarse.share if rtol is None else rtol
    floor = coarse.floor if share else 0.0
    text = f"{share:g}, the default for {coarse.name}" if rtol is None else f"rtol={rtol:g}"
    if coarse.quantized:
        return Tolerance(floor, 0.0, 0.0, share, text)
    return Tolerance(floor, share, share, 0.0, text)


def noise(x: Operand, share: float) -> float:
    """What float32 arithmetic leaves in a row that should have cancelled to zero, judging by the others."""
    if isinstance(x, QTensor):
        return 0.0
    places = np.unravel_index(np.arange(min(x.size, 256)) * 2654435761 % x.size, x.shape or (1,))
    with np.errstate(invalid="ignore"):
        sample = np.unique(np.abs(np.atleast_1d(x)[places].astype(np.float64)))  # so that masks count once
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return min(share, 1e-6) * float(sample[(sample.size - 1) // 2]) if sample.size > 2 else 0.0
