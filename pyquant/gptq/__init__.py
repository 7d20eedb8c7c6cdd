"""GPTQ: rounding with error feedback, in which later columns make up for the rounding of earlier ones."""

from .cholesky import Factor, factorise
from .heads import factorise_heads, round_heads, share_left
from .rounding import limited, quantize, round_rows, runs_of

__all__ = [
    "Factor",
    "factorise",
    "factorise_heads",
    "limited",
    "quantize",
    "round_heads",
    "round_rows",
    "runs_of",
    "share_left",
]
