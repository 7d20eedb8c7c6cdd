"""Each method's weight error beside what it does to the model's perplexity and predictions."""

import argparse
import json
import math
import subprocess
import sys

import pyquant
from pyquant.cli.output import print_table
from pyquant.torch import load_model
from pyquant.torch.matrices import linear_layers, weight_of

METHODS = "symmetric,full_range,tie_break,best_of_two,rmse,mad,weighted"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name, a folder or a GGUF")
    parser.add_argument("text")
    parser.add_argument("--chunks", default="16")
    parser.add_argument("--methods", default=METHODS)
    args = parser.parse_args()
    command = [sys.executable, "-m", "pyquant", "perplexity", args.model, "--text", args.text, "--json"]
    command += ["--type", "q4_0,q4_1", "--method", args.methods, "--chunks", args.chunks]
    exact, *results = json.loads(subprocess.check_output(command))["results"]
    weights = [weight_of(layer) for layer in linear_layers(load_model(args.model).base_model).values()]
    rows = [("float32", "", "", f"{exact['perplexity']:.2f} ± {exact['error']:.2f}", "", "")]
    for row in results:
        errors = (
            pyquant.error_stats(w, pyquant.quantize(w, row["type"], method=row["method"])) for w in weights
        )
        squares = sum(error.mse * w.numel() for error, w in zip(errors, weights, strict=True))
        rmse = math.sqrt(squares / sum(w.numel() for w in weights))
        figures = (
            f"{row['perplexity']:.2f} ± {row['error']:.2f}",
            f"{row['kl']:.4f}",
            f"{row['top_agreement']:.1%}",
        )
        rows.append((row["type"], row["method"], f"{rmse:.5f}", *figures))
    print_table(("format", "method", "RMSE", "perplexity", "KL", "same top token"), rows, left=2)


if __name__ == "__main__":
    main()
