"""Quantizing a whole model: which type each tensor gets, and writing the GGUF."""

from .options import TARGETS, Options
from .planning import Choice, Planner
from .report import Report
from .whole_file import open_source, plan, quantize_file, quantized

__all__ = [
    "TARGETS",
    "Choice",
    "Options",
    "Planner",
    "Report",
    "open_source",
    "plan",
    "quantize_file",
    "quantized",
]
