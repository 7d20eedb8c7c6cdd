"""How far apart two tensors may be, given their types. docs/compare.md gives the reasons."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .operands import LazyTensor, Operand, as_float64, gather

SCALED = "scaled "  # begins the type of an FP8 tensor whose scales were applied, and which comes as float32

# These leave room for arithmetic, and not for one rounding alone.
_OF_FLOATS = {"float64": 1e-10, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}


class FloatLimits(NamedTuple):
    eps: float
    smallest: float


@cache
def float_limits(name: str) -> FloatLimits:
    """Zeros for integers."""
    if "float" not in name:
        return FloatLimits(0.0, 0.0)
    if name.startswith(SCALED):
        return FloatLimits(float_limits(name.removeprefix(SCALED)).eps, 0.0)
    if name == "bfloat16":  # spares importing ml_dtypes, which is slow
        return FloatLimits(2.0**-7, 2.0**-133)
    if name.startswith("float") and "_" not in name:
        limits = np.finfo(np.dtype(name))
    else:
        import ml_dtypes  # the array's type came from it

        limits = ml_dtypes.finfo(name)  # type: ignore[no-untyped-call]
    return FloatLimits(float(limits.eps), float(limits.smallest_subnormal))


def default_share(name: str) -> float:
    """The default tolerance for a NumPy type."""
    eps = float_limits(name).eps
    return _OF_FLOATS.get(name, eps and max(eps, _OF_FLOATS["float64"]))


class Tolerance(NamedTuple):
    """A description, and the fields of pq_tolerance."""

    text: str
    atol: float = 0.0
    rtol: float = 0.0
    of_mean: float = 0.0
    of_row: float = 0.0


def as_numpy(rtol: float | None, atol: float | None) -> Tolerance:
    return Tolerance(f"atol={atol or 0:g}" + (f", rtol={rtol:g}" if rtol else ""), atol or 0.0, rtol or 0.0)


def for_floats(types: tuple[str, str], rtol: float | None) -> Tolerance:
    coarser = max(types, key=lambda name: (default_share(name), name))
    share = default_share(coarser) if rtol is None else rtol
    text = f"{share:g}, the default for {coarser}" if rtol is None else f"rtol={rtol:g}"
    return Tolerance(text, max(float_limits(name).smallest for name in types), share, share)


def cancellation_noise(x: Operand, share: float) -> float:
    """What float32 arithmetic leaves in a row that should have cancelled to zero, judging by the others."""
    places = np.arange(min(x.size, 256)) * 2654435761 % x.size
    values = gather(x if isinstance(x, LazyTensor) else np.atleast_1d(x), places, 1, 1)
    with np.errstate(invalid="ignore"):
        sample = np.unique(np.abs(as_float64(values)))  # so that masks count once
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return min(share, 1e-6) * float(sample[(sample.size - 1) // 2]) if sample.size > 2 else 0.0
