"""Error statistics and comparison."""

from .errors import ErrorStats, error_stats

__all__ = ["ErrorStats", "error_stats"]
