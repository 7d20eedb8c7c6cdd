"""pyquant perplexity"""

import argparse
import gc
import logging
import math
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from ..analysis.survey import list_choices
from ..core.methods import METHODS
from ..core.registry import FORMATS
from ..files.disk import check_not_among
from ..files.tensor_types import type_name
from ..plotting import check_plot, figure
from ..quantizing.options import find_recipe
from .output import comma_list, print_json, print_table, printable, progress

MODEL_HELP = "a Hugging Face name, a model's folder or a GGUF"


def import_transformers() -> None:
    """Hides its million objects from the collector, whose passes over them take 1.5 s, counting the exit."""
    if "transformers" not in sys.modules:
        gc.disable()
        try:
            import_module("..torch", __package__)  # which says what to install
            import_module("transformers.modeling_utils")
            gc.freeze()
        finally:
            gc.enable()


def add_text(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", metavar="FILE", required=True, help="UTF-8 text")
    add("--context", type=int, help="tokens in a chunk; default: 512")
    add("--chunks", type=int, help="use only the first so many; default: all")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help=f"{MODEL_HELP}; each gets a row")
    add_text(parser)
    add(
        "--reference",
        metavar="MODEL",
        help="measure KL divergence from this; with --type, the default is MODEL",
    )
    add("--plot", metavar="IMAGE", help="draw KL divergence against size")
    add(
        "--activations",
        choices=("int8", "int8_per_32", "float32"),
        help="for the quantized layers; default: int8, as in llama.cpp",
    )
    add("--scales", metavar="FILE", help="quantize activations with static scales, from `pyquant calibrate`")
    add = parser.add_argument_group("quantizing MODEL in memory, as `pyquant quantize` would").add_argument
    add("--type", type=comma_list, default=[], help="mixes or formats, as q4_k_m,q4_0; each gets a row")
    add("--imatrix", metavar="FILE", help="an importance matrix, from `pyquant calibrate` or llama-imatrix")
    add("--method", type=comma_list, default=[], help=f"for the formats that they suit: {', '.join(METHODS)}")
    add("--embedding-type", metavar="TYPE", help="for the embedding and the output layer; f32 keeps floats")
    add("--pure", action="store_true", help="give every layer the one type, with no mix")


def _choices(args: argparse.Namespace) -> tuple[list[tuple[str, str | None]], list[str]]:
    """Each type with each method that suits it."""
    names = [name if name in FORMATS else find_recipe(name) for name in map(str.lower, args.type)]
    pairs, notes = list_choices([name for name in names if name in FORMATS], args.method)
    choices: list[tuple[str, str | None]] = []
    for name in dict.fromkeys(names):
        methods = [method for format, method in pairs if format == name] or args.method
        choices += [(name, method) for method in (methods if args.method else [None])]
    return choices, notes


def _check(args: argparse.Namespace) -> None:
    if args.type and len(args.models) > 1:
        raise ValueError("--type quantizes one MODEL, and several were given")
    if not args.type and (args.method or args.imatrix or args.embedding_type or args.pure):
        raise ValueError("--method, --imatrix, --embedding-type and --pure need a --type to quantize to")
    if args.scales and args.activations == "float32":
        raise ValueError("--scales quantizes activations to int8, so it cannot go with --activations float32")
    if args.plot:
        if not args.type and not args.reference:
            raise ValueError("--plot draws KL divergence, which needs --reference or --type")
        check_plot(args.plot)
        check_not_among(args.plot, args.text, args.imatrix, args.scales, args.reference, *args.models)


def _load(args: argparse.Namespace) -> tuple[list[Any], Any, Any, list[str]]:
    """The table's contestants, the reference model, the chunks of tokens, and notes."""
    choices, notes = _choices(args)
    embedding = args.embedding_type and type_name(args.embedding_type)
    import_transformers()
    from ..torch.contestants import Quantizer, as_given, check_same_tokens
    from ..torch.loading import load_model, load_tokenizer
    from ..torch.observing import load_scales
    from ..torch.swapping import set_activations
    from ..torch.text import check_text, cut_chunks
    from ..torch.weight import QuantizedWeight

    logging.getLogger("pyquant.torch").addHandler(logging.NullHandler())  # the notes say what it would
    check_text(args.text)
    first, scales = args.models[0], args.scales and load_scales(args.scales)
    tokenizer, planned = load_tokenizer(first), []
    if choices:  # planned first, so that a wrong option is refused before the slow loading
        options = {"imatrix": args.imatrix, "pure": args.pure, "embedding_type": embedding}
        quantizer = Quantizer(first, options | {"output_type": embedding})
        planned = [quantizer.as_file(*choice) for choice in choices]
    table = [as_given(first)]
    source = table[0].model
    rows = cut_chunks(source, Path(args.text), tokenizer, args.context, args.chunks)
    for other in dict.fromkeys(filter(None, [*args.models, args.reference])):
        if other != first:
            check_same_tokens(other, tokenizer, rows)
    table += map(as_given, args.models[1:])
    for choice, plan in zip(choices, planned, strict=True):
        table.append(
            plan._replace(model=load_model(plan.model)) if plan else quantizer.as_layers(source, *choice)
        )
    if scales or args.activations:
        changed = [each.model for each in (table[1:] if choices else table)]
        if not any(isinstance(weight, QuantizedWeight) for model in changed for weight in model.parameters()):
            raise ValueError("--scales and --activations need a --type, or a quantized MODEL")
        for model in changed:
            set_activations(model, args.activations or "int8", scales)
    if args.reference:
        table.insert(0, as_given(args.reference, "reference"))
    reference = table[0].model if args.reference or choices else None
    return table, reference, rows, notes + (quantizer.notes if choices else [])


def _label(row: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    if row["type"] not in ("as given", "reference"):
        has_rivals = sum(other["type"] == row["type"] for other in rows) > 1
        return f"{row['type']} {row['method']}" if has_rivals else str(row["type"])
    name = Path(row["model"]).name
    is_clear = name and len({other["model"] for other in rows if Path(other["model"]).name == name}) == 1
    return (name if is_clear else str(row["model"])) + (" (reference)" if row["type"] == "reference" else "")


def _print_results(rows: list[dict[str, Any]]) -> None:
    header = ("model", "MB", "bits per weight", "perplexity", "KL divergence", "same top token")
    columns = len(header) if any(row["kl"] is not None for row in rows) else -2
    cells = [
        (
            _label(row, rows),
            f"{row['nbytes'] / 1e6:.1f}",
            f"{row['bits_per_weight']:.2f}",
            f"{row['perplexity']:.4f} +- {row['error']:.4f}",
            *(("", "") if row["kl"] is None else (f"{row['kl']:.5f}", f"{row['top_agreement']:.2%}")),
        )[:columns]
        for row in rows
    ]
    print_table(header[:columns], cells)


def _plot(path: str, rows: list[dict[str, Any]]) -> None:
    points = [row for row in rows if row["kl"] is not None and math.isfinite(row["kl"])]
    with figure(path, 7, 4.5) as drawing:
        axes = drawing.subplots()
        for index, row in enumerate(sorted(points, key=lambda row: row["nbytes"])):
            place, side = (
                (row["nbytes"] / 1e6, row["kl"]),
                1 if index % 2 == 0 else -1,
            )  # keeps neighbours apart
            style: dict[str, Any] = {
                "textcoords": "offset points",
                "fontsize": 8,
                "ha": "center",
                "va": "center",
            }
            axes.plot(*place, "o", color="C0")
            axes.annotate(printable(_label(row, rows)), place, (0, 10 * side), **style)
        if points and all(row["kl"] > 0 for row in points):
            axes.set_yscale("log")
        axes.set(xlabel="size (MB)", ylabel="mean KL divergence (nats)")
        axes.set_title(f"Distance from {printable(Path(rows[0]['model']).name)}; lower is better")
        axes.margins(0.15)
        axes.grid(alpha=0.3, which="both")


def run(args: argparse.Namespace) -> int:
    _check(args)
    table, reference, chunks, notes = _load(args)
    from ..torch.scoring import score_chunks

    with progress("Scoring") as advance:
        for done, results in enumerate(score_chunks([each.model for each in table], chunks, reference), 1):
            advance(done, len(chunks))
            if not args.json:
                print(f"[{done}/{len(chunks)}]", *(f"{each.perplexity:.4f}" for each in results), flush=True)
    rows = [
        {**each._asdict(), "model": each.name, **asdict(result)}
        for each, result in zip(table, results, strict=True)
    ]
    for row in rows:
        del row["name"]
    broken = [row for row in rows if not math.isfinite(row["perplexity"])]
    notes += [f"{_label(row, rows)} is broken: its perplexity is {row['perplexity']}." for row in broken]
    if args.json:
        print_json({"chunks": len(chunks), "context": chunks.shape[1], "results": rows, "notes": notes})
    else:
        _print_results(rows)
        print(f"Scored {results[0].tokens:,} tokens, in {len(chunks)} chunks of {chunks.shape[1]}.")
        for line in "\n".join(notes).splitlines():
            print(printable(line))
    if args.plot:
        _plot(args.plot, rows)
    return 1 if broken else 0
