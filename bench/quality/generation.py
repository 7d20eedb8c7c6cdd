"""Tokens per second and the weights' memory, in float32 torch and after quantize_model."""

import argparse
import time

import torch

from pyquant.cli.output import print_table
from pyquant.torch import load_model, quantize_model


def best_rate(tokens, work, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return f"{tokens / min(times):.1f}"


@torch.no_grad()
def measure(model, args):
    prompt = torch.arange(100, 100 + args.prompt)[None]
    options = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens, "do_sample": False}
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}  # tied ones once
    return (
        best_rate(args.tokens, lambda: model.generate(prompt[:, :1], **options), args.repeats),
        best_rate(args.prompt, lambda: model(prompt, logits_to_keep=1), args.repeats),
        f"{sum(sizes.values()) / 1e6:.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name, a folder or a GGUF")
    parser.add_argument("--type", default="q4_0")
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    parser.add_argument("--prompt", type=int, default=256, help="tokens to read in one pass")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    model = load_model(args.model)
    rows = [("float32", *measure(model, args))]
    rows.append((args.type, *measure(quantize_model(model, args.type), args)))
    print_table(("weights", "generated per second", "read per second", "MB"), rows)


if __name__ == "__main__":
    main()
