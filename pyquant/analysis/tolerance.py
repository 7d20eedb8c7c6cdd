"""How far apart two tensors may be, given their types. docs/compare.md gives the reasons."""

from typing import NamedTuple

import numpy as np

from ..core.tensor import QTensor
from .operands import Operand, type_name

# Relative L2 errors, by bits per code. The first, for a tensor, is about the worst that rounding can do: one
# outlier in each block, and the rest half a step from their codes. The second, for a row, also allows for an
# importance matrix, which gives up the weights that matter least.
_OF_FORMATS = {8: (0.03, 0.06), 6: (0.1, 0.4), 5: (0.25, 0.45), 4: (0.4, 0.5), 3: (0.7, 0.8), 2: (0.9, 0.95)}
_OF_Q2_K = 0.6, 0.8
# These leave room for arithmetic, and not for one rounding alone.
_OF_FLOATS = {"float64": 1e-10, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}


class Precision(NamedTuple):
    share: float
    of_row: float  # 0 for floats
    floor: float  # what underflow alone can cost
    name: str


def precision(x: Operand) -> Precision:
    name = type_name(x)
    if isinstance(x, QTensor):
        spec = x._spec
        # A float16 scale that underflows is up to 2**-25 off, and the codes multiply that.
        reach = (128 if spec.levels else 1 << spec.bits) * (64 if spec.has_sub_scales else 1)
        return Precision(*(_OF_Q2_K if name == "q2_k" else _OF_FORMATS[spec.bits]), reach * 2.0**-25, name)
    if "float" not in name:
        return Precision(0.0, 0.0, 0.0, name)
    if x.dtype.kind == "f" and "float8" not in name:
        floor = float(np.finfo(x.dtype.type).smallest_subnormal)
        return Precision(_OF_FLOATS.get(name, _OF_FLOATS["float64"]), 0.0, floor, name)
    import ml_dtypes  # the array's type came from it

    limits = ml_dtypes.finfo(x.dtype.type)  # type: ignore[no-untyped-call]
    return Precision(_OF_FLOATS.get(name, float(limits.eps)), 0.0, float(limits.smallest_subnormal), name)


def coarser(a: Operand, b: Operand) -> Precision:
    first, second = precision(a), precision(b)
    return max(first, second)._replace(floor=max(first.floor, second.floor))


class Tolerance(NamedTuple):
    """The fields of pq_tolerance, and a limit on the whole tensor's relative L2 error."""

    text: str
    atol: float = 0.0
    rtol: float = 0.0
    of_mean: float = 0.0
    of_row: float = 0.0
    of_tensor: float | None = None


def find_tolerance(coarse: Precision, rtol: float | None, atol: float | None) -> Tolerance:
    if atol is not None or rtol == 0:
        return Tolerance(
            f"atol={atol or 0:g}" + (f", rtol={rtol:g}" if rtol else ""), atol or 0.0, rtol or 0.0
        )
    share, of_row = (coarse.share, coarse.of_row) if rtol is None else (rtol, rtol)
    text = f"{of_row or share:g}, the default for {coarse.name}" if rtol is None else f"rtol={rtol:g}"
    if coarse.of_row:
        return Tolerance(text, coarse.floor, of_row=of_row, of_tensor=share)
    return Tolerance(text, coarse.floor, share, share)


def noise(x: Operand, share: float) -> float:
    """What float32 arithmetic leaves in a row that should have cancelled to zero, judging by the others."""
    if isinstance(x, QTensor):
        return 0.0
    places = np.unravel_index(np.arange(min(x.size, 256)) * 2654435761 % x.size, x.shape or (1,))
    with np.errstate(invalid="ignore"):
        sample = np.unique(np.abs(np.atleast_1d(x)[places].astype(np.float64)))  # so that masks count once
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return min(share, 1e-6) * float(sample[(sample.size - 1) // 2]) if sample.size > 2 else 0.0
