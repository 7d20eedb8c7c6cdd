"""Choosing each tensor's type, so that a file of a given size loses as little as it can."""

from .budgets import Budget, parse_size
from .measurement import Measurement, Sensitivity
from .menu import Menu

__all__ = ["Budget", "Measurement", "Menu", "Sensitivity", "parse_size"]
