"""`pyquant quantize --size` and `--calibrate`: running a model a block at a time."""

from .jobs import Outcome, quantize_calibrated, quantize_to_size

__all__ = ["Outcome", "quantize_calibrated", "quantize_to_size"]
