"""pyquant calibrate"""

import argparse
from pathlib import Path

from ..analysis.activations import DEVIATIONS, STATISTICS, check_deviations
from ..files.disk import check_not_among
from .output import print_json, print_table, progress
from .perplexity import add_model_and_text


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_and_text(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="write the importance matrix and scales here")
    parser.add_argument(
        "--deviations",
        type=float,
        default=DEVIATIONS,
        help="a scale is 127 / (the batches' mean maximum + this many deviations); default: %(default)s",
    )


def run(args: argparse.Namespace) -> int:
    check_deviations(args.deviations)
    if args.output is not None:
        check_not_among(args.output, args.text, args.model, *Path(args.model).glob("*.safetensors"))
    from ..torch import calibrate, load_model, load_tokenizer
    from ..torch.text import read_text

    text, tokenizer = read_text(args.text), load_tokenizer(args.model)
    with progress("Calibrating") as advance:
        options = {"context": args.context, "chunks": args.chunks, "deviations": args.deviations}
        seen = calibrate(load_model(args.model), text, tokenizer, progress=advance, **options)
    if args.output is not None:
        seen.save(args.output, [Path(args.text).name])

    scales, clipped = seen.scales, seen.clipped
    summaries = {name: stats.summary() for name, stats in seen.layers.items()}
    if args.json:
        layers = {
            name: {
                "tensor": seen.tensors.get(name),
                **summaries[name],
                "scale": scales[name],
                "clipped": clipped[name],
                "batches": stats.batches,
            }
            for name, stats in seen.layers.items()
        }
        settings = {"chunks": seen.chunks, "context": seen.context, "deviations": seen.deviations}
        print_json({"output": args.output, **settings, "layers": layers})
        return 0
    rows = [
        (
            name,
            *(f"{across['mean']:.4g} +- {across['std']:.2g}" for across in summary.values()),
            f"{scales[name]:.4g}",
            f"{clipped[name]:.5%}",
        )
        for name, summary in summaries.items()
    ]
    print_table(("layer", *STATISTICS, "int8 scale", "clipped"), rows)
    print(f"Mean +- deviation across {seen.chunks} batches of {seen.context} tokens.")
    return 0
