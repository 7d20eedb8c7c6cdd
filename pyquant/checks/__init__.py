"""Checking the kernels against the scalar reference, and timing them."""

from .live import check_every_call
from .report import Verification
from .verifier import verify

__all__ = ["Verification", "check_every_call", "verify"]
