"""From a hub name to three GGUFs, and a table for their model card. Needs the torch extra.

python examples/publish.py HuggingFaceTB/SmolLM2-135M-Instruct 80MB 95MB 110MB
"""

import argparse
from pathlib import Path

from pyquant.torch import quantize_to_size

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub name, a checkpoint's folder or a 16-bit GGUF")
parser.add_argument("sizes", nargs="+", help="such as 80MB or 2GiB")
parser.add_argument("--text", help="a file to calibrate on; by default the model writes its own")
parser.add_argument("--quick", action="store_true", help="choose the types, but do not calibrate the codes")
args = parser.parse_args()

# The model is measured once, for all the sizes. After an interruption, the same command resumes.
target = Path(args.model).name.removesuffix(".gguf") + "-{size}.gguf"
outcomes = quantize_to_size(args.model, target, args.sizes, text=args.text, calibrate=not args.quick)

print("| File | Size | Bits per weight | KL divergence on held-out text |")
print("| --- | ---: | ---: | ---: |")
for report, _, kl in outcomes:
    print(f"| {report.target} | {report.nbytes / 1e6:,.1f} MB | {report.bits_per_weight:.2f} | {kl:.4f} |")
