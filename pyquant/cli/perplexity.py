"""pyquant perplexity"""

import argparse
import copy
from dataclasses import asdict
from typing import Any

from ..analysis.survey import list_choices
from ..core.methods import METHODS
from ..core.registry import find_format
from .output import comma_list, print_json, print_table, progress


def add_model_and_text(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a model's folder or a GGUF")
    add("--text", metavar="FILE", required=True, help="UTF-8 text")
    add("--context", type=int, help="tokens in a chunk; default: 512")
    add("--chunks", type=int, help="use only the first so many; default: all")


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_and_text(parser)
    add = parser.add_argument
    add("--type", type=comma_list, default=[], help="formats to quantize the linear layers to, as q4_0,q4_1")
    add("--method", type=comma_list, default=[], help=f"for the formats that they suit: {', '.join(METHODS)}")
    add(
        "--embedding-type", default="q8_0", help="for the embedding and output layer: q8_0 by default, or f32"
    )
    add("--activations", choices=("int8", "float32"), default="int8")
    add("--scales", metavar="FILE", help="round activations with static scales, from `pyquant calibrate`")
    add("--reference", metavar="MODEL", help="measure KL divergence against this model, not against MODEL")


def _print_results(rows: list[dict[str, Any]]) -> None:
    cells = [
        (
            row["type"],
            row["method"] or "",
            f"{row['perplexity']:.4f} +- {row['error']:.4f}",
            *(("", "") if row["kl"] is None else (f"{row['kl']:.5f}", f"{row['top_agreement']:.2%}")),
        )
        for row in rows
    ]
    print_table(("type", "method", "perplexity", "KL divergence", "same top token"), cells, left=2)


def run(args: argparse.Namespace) -> int:
    pairs, notes = list_choices(args.type, args.method)
    if not pairs and (args.method or args.scales or args.activations != "int8"):
        raise ValueError("--method, --scales and --activations need a --type to quantize to")
    embedding_type = None if args.embedding_type.lower() == "f32" else find_format(args.embedding_type).name
    from ..torch import load_model, load_scales, load_tokenizer, quantize_model
    from ..torch.scoring import score_chunks
    from ..torch.text import cut_chunks, read_text

    options = {"embedding_type": embedding_type, "activations": args.activations}
    options["activation_scales"] = args.scales and load_scales(args.scales)
    text, tokenizer, model = read_text(args.text), load_tokenizer(args.model), load_model(args.model)
    chunks = cut_chunks(model, text, tokenizer, args.context, args.chunks)
    reference = load_model(args.reference) if args.reference else model
    models: dict[tuple[str, str | None], Any] = {("reference", None): reference} if args.reference else {}
    models["as given", None] = model
    for format, method in pairs:
        twin = copy.deepcopy(model, {id(weights): weights for weights in model.parameters()})  # shares them
        models[format, method] = quantize_model(twin, format, method=method, **options)

    with progress("Scoring") as advance:
        for done, results in enumerate(score_chunks(list(models.values()), chunks, reference), 1):
            advance(done, len(chunks))
            if not args.json:
                print(f"[{done}/{len(chunks)}]", *(f"{each.perplexity:.4f}" for each in results), flush=True)
    rows = [
        {"type": kind, "method": method, **asdict(result)}
        for (kind, method), result in zip(models, results, strict=True)
    ]
    if args.json:
        print_json({"chunks": len(chunks), "context": chunks.shape[1], "results": rows, "notes": notes})
    else:
        _print_results(rows)
        print(
            f"Scored {results[0].tokens:,} tokens, in {len(chunks)} chunks of {chunks.shape[1]}.",
            *notes,
            sep="\n",
        )
    return 0
