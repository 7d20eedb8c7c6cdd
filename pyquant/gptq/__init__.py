"""GPTQ: rounding with error feedback, in which later columns make up for the rounding of earlier ones."""

from .cholesky import Factor, factorise
from .rounding import quantize, round_rows

__all__ = ["Factor", "factorise", "quantize", "round_rows"]
