"""Floor 2: error statistics and comparison."""
