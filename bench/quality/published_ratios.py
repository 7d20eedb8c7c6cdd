"""Ratios of RMSE between methods on a model's weights, beside those published for LLaMA 7B.

The published ones are from llama.cpp's pull request 729. Exits with 1 if one is further off than allowed.
"""

import argparse
import math
import sys
from collections import Counter

import pyquant
from pyquant.cli.output import print_table

# format, method, threshold, the format whose symmetric rule it is set against, published ratio, allowance
RATIOS = [
    ("q4_0", "full_range", None, "q4_0", 0.885, 0.02),
    ("q3_0", "full_range", None, "q3_0", 0.778, 0.02),
    ("q2_0", "full_range", None, "q2_0", 0.556, 0.04),  # the published blocks were of another size
    ("q4_1", "min_max", None, "q4_0", 0.804, 0.02),
    ("q4_0", "tie_break", 16, "q4_0", 0.906, 0.02),
    ("q4_0", "tie_break", 32, "q4_0", 0.890, 0.02),
    ("q4_0", "tie_break", 64, "q4_0", 0.885, 0.02),
]


def measure(path):
    """Over all the matrices in the model's blocks."""
    rules = {row[:3] for row in RATIOS} | {(row[3], "symmetric", None) for row in RATIOS}
    squares = Counter()
    for name, w in pyquant.load(path).items():
        for format, method, threshold in rules if name.startswith("blk.") and w.ndim == 2 else ():
            q = pyquant.quantize(w, format, method=method, threshold=threshold)
            squares[format, method, threshold] += pyquant.error_stats(w, q).mse * w.size
    return [math.sqrt(squares[row[:3]] / squares[row[3], "symmetric", None]) for row in RATIOS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="16-bit GGUF files")
    models = parser.parse_args().models
    rows, ok = [], True
    for (format, method, threshold, base, published, allowance), *found in zip(
        RATIOS, *map(measure, models), strict=True
    ):
        rule = f"{format} {method} {threshold or ''}"
        rows.append([rule, f"{base} symmetric", f"{published:.3f}", *(f"{ratio:.3f}" for ratio in found)])
        ok &= all(abs(ratio - published) <= allowance for ratio in found)
    print_table(["rule", "over", "published", *models], rows, left=2)
    return not ok


if __name__ == "__main__":
    sys.exit(main())
