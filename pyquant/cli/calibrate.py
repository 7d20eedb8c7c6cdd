"""pyquant calibrate"""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..analysis.activations import DEVIATIONS, STATISTICS, check_deviations
from ..files.disk import check_not_among
from .output import print_json, print_table, printable, progress
from .perplexity import MODEL_HELP, add_text, import_transformers

_EPILOG = (
    "This command only watches a model, and quantizes nothing: give its output to `pyquant quantize "
    "--imatrix`. `pyquant quantize --calibrate` is another, slower thing, which needs no such file."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog, add = _EPILOG, parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add_text(parser)
    add(
        "-o",
        "--output",
        metavar="IMATRIX",
        help="write the importance matrix here, with the activation scales",
    )
    add("--scales-only", action="store_true", help="write the activation scales, and no importance matrix")
    add("--float32", action="store_true", help="never multiply in bfloat16, which is faster on some CPUs")
    add("--layers", action="store_true", help="print the statistics of every layer")
    add(
        "--deviations",
        type=float,
        default=DEVIATIONS,
        help="a scale is 127 / (the batches' mean maximum + this many deviations); default: %(default)s",
    )


def _report(seen: Any, output: str | None) -> dict[str, Any]:
    tensors, scales, clipped = seen.tensors, seen.scales, seen.clipped
    layers = {
        name: {
            "tensor": tensors.get(name),
            **stats.summary(),
            "scale": scales[name],
            "clipped": clipped[name],
            "batches": stats.batches,
        }
        for name, stats in seen.layers.items()
    }
    settings = {"chunks": seen.chunks, "context": seen.context, "deviations": seen.deviations}
    unreached = {name: (each.counts == 0).nonzero()[0] for name, each in seen.experts.items()}
    return {"output": output, **settings, "layers": layers, "unreached_experts": unreached}


def _print_layers(layers: dict[str, Any]) -> None:
    rows = [
        (
            name,
            *(f"{layer[key]['mean']:.4g} +- {layer[key]['std']:.2g}" for key in STATISTICS),
            f"{layer['scale']:.4g}",
            f"{layer['clipped']:.5%}",
        )
        for name, layer in layers.items()
    ]
    print_table(("layer", *STATISTICS, "int8 scale", "clipped"), rows)
    print("Each statistic is its mean +- its deviation across the chunks.")


def _print_summary(seen: Any, args: argparse.Namespace) -> None:
    watched = f"{len(seen.layers)} linear layers" + f" and {len(seen.experts)} sets of experts" * bool(
        seen.experts
    )
    print(f"Watched {watched} on {seen.chunks} chunks of {seen.context} tokens.")
    if unreached := sum(int((each.counts == 0).sum()) for each in seen.experts.values()):
        print(f"No token reached {unreached} experts' matrices, so they have no importance; give more text.")
    output = printable(args.output or "")
    if args.output is None:
        print("Wrote nothing: -o FILE saves an importance matrix, and --layers prints the statistics.")
    elif args.scales_only:
        print(f"Wrote {output}: activation scales for {len(seen.layers)} layers.")
    else:
        print(
            f"Wrote {output}: an importance matrix for {len(seen.entries())} tensors, and activation scales."
        )
        print(f"Use it with `pyquant quantize SOURCE TARGET --type TYPE --imatrix {output}`.")


def run(args: argparse.Namespace) -> int:
    check_deviations(args.deviations)
    if args.output is None and not (args.layers or args.json):  # before a run that may take hours
        print("Warning: without -o FILE, nothing will be saved", file=sys.stderr)
    if args.output is not None:
        model_path = Path(args.model)
        inputs = model_path.iterdir() if model_path.is_dir() else [model_path]
        check_not_among(
            args.output, args.text, *(p for p in inputs if p == model_path or p.suffix != ".gguf")
        )
    if args.output is None and not (args.layers or args.json):
        print("pyquant calibrate: without -o FILE, nothing will be saved", file=sys.stderr)
    import_transformers()
    from ..torch.bfloat16 import multiply_in_bfloat16
    from ..torch.loading import load_language_model, load_tokenizer, open_gguf
    from ..torch.observing import calibrate
    from ..torch.text import check_text, cut_chunks

    check_text(args.text)
    file = open_gguf(args.model)
    if file is not None and args.output is not None:
        check_not_among(args.output, *(part.path for part in file.files))
    tokenizer, model = load_tokenizer(file or args.model), load_language_model(file or args.model)
    rows = cut_chunks(model, Path(args.text), tokenizer, args.context, args.chunks)
    in_bfloat16 = 0 if args.float32 else multiply_in_bfloat16(model)
    if args.output is not None and not args.scales_only:
        calibrate(model, rows[0, :4], context=4).entries()  # refuses an architecture now, not after the work
    with progress("Watching") as advance:
        seen = calibrate(model, rows, context=rows.shape[1], deviations=args.deviations, progress=advance)
    if args.output is not None:
        seen.save(args.output, [Path(args.text).name], scales_only=args.scales_only)

    if args.json:
        print_json(_report(seen, args.output) | {"bfloat16_layers": in_bfloat16})
        return 0
    if args.layers:
        _print_layers(_report(seen, args.output)["layers"])
    if in_bfloat16:
        print(f"{in_bfloat16} layers multiplied in bfloat16, as their weights are; --float32 is more exact.")
    _print_summary(seen, args)
    return 0
