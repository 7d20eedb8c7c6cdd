"""Floor 2: checking the kernels against the scalar reference, and timing them."""

from .live import check_every_call
from .report import Report
from .verifier import verify

__all__ = ["Report", "check_every_call", "verify"]
