"""pyquant inspect"""

import argparse
from collections import Counter
from typing import Any

from ..core.text import some
from ..files import Model
from ..files.gguf import beyond_ggml
from ..files.inspection import examine
from ..quantizing import open_source
from .output import print_json, print_table, printable, progress

_SHOWN_CHARACTERS, _SHOWN_ITEMS = 72, 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a hub name, or anything that pyquant.load opens")
    parser.add_argument("--no-check", action="store_true", help="read the header alone, and not the blocks")


def _describe_tensors(model: Model, check: bool) -> dict[str, dict[str, Any]]:
    tensors = {}
    with progress("Checking") as advance:
        for done, (name, stored) in enumerate(model.stored.items()):
            kind, shape, nbytes = stored.layout
            bits = 8 * nbytes / max(stored.layout.size, 1)
            tensors[name] = {"type": kind.name, "shape": shape, "nbytes": nbytes, "bits_per_weight": bits}
            if check and kind.has_kernels:
                tensors[name].update(examine(stored)._asdict())
            advance(done + 1, len(model))
    return tensors


def _notes(model: Model, tensors: dict[str, dict[str, Any]]) -> list[str]:
    layouts = {name: stored.layout for name, stored in model.stored.items()}
    notes = model.notes + (beyond_ggml(layouts, model.raw_metadata) if model.container == "gguf" else [])
    if names := [name for name, layout in layouts.items() if layout.type.is_opaque]:
        notes.append(f"not checked, as pyquant has no kernels for their types: {some(names)}")
    if names := [name for name, tensor in tensors.items() if tensor.get("never_uses_minus_8")]:
        notes.append(
            f"q4_0 that never uses -8, and so wastes one of its 16 codes: {some(names)}; quantizing again "
            "from the original weights would cut the error"
        )
    return notes


def _brief(value: Any) -> str:
    if isinstance(value, list):
        more = f", ... {len(value):,} in all" if len(value) > _SHOWN_ITEMS else ""
        return f"[{', '.join(map(_brief, value[:_SHOWN_ITEMS]))}{more}]"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _print_report(report: dict[str, Any]) -> None:
    tensors = report["tensors"]
    if report["metadata"]:
        print_table(
            ("metadata", "value"), [(key, _brief(v)) for key, v in report["metadata"].items()], left=2
        )
        print()
    rows = [
        (name, t["type"], " x ".join(map(str, t["shape"])), f"{t['bits_per_weight']:.4g}", f"{t['nbytes']:,}")
        for name, t in tensors.items()
    ]
    print_table(("tensor", "type", "shape", "bits per weight", "bytes"), rows, left=2)
    print(
        f"\n{report['weights']:,} weights in {report['nbytes'] / 1e6:,.1f} MB, "
        f"{report['bits_per_weight']:.2f} bits per weight"
    )
    print("Tensors:", ", ".join(f"{count} {kind}" for kind, count in report["types"].items()) or "none")
    print("Method:", printable(_brief(report["method"] or "not recorded")))
    for note in report["notes"]:
        print("Note:", printable(note))
    for name, tensor in tensors.items():
        if tensor.get("bad_blocks"):
            count, first = tensor["bad_blocks"], tensor["first_bad_block"]
            print(
                f"FAILED: {printable(name)} has non-finite scales in {count:,} block(s), from block {first}"
            )
    if report["ok"] and any("bad_blocks" in tensor for tensor in tensors.values()):
        print("Every scale checked is finite")


def run(args: argparse.Namespace) -> int:
    model = open_source(args.file, keep_names=True)
    tensors = _describe_tensors(model, not args.no_check)
    weights = sum(stored.layout.size for stored in model.stored.values())
    nbytes = sum(tensor["nbytes"] for tensor in tensors.values())
    report = {
        "ok": not any(tensor.get("bad_blocks") for tensor in tensors.values()),
        "files": [str(file.path) for file in model.files],
        "method": model.metadata.get("pyquant.method"),
        "weights": weights,
        "nbytes": nbytes,
        "bits_per_weight": 8 * nbytes / max(weights, 1),
        "types": dict(Counter(tensor["type"] for tensor in tensors.values()).most_common()),
        "notes": _notes(model, tensors),
        "tensors": tensors,
        "metadata": model.metadata,
    }
    (print_json if args.json else _print_report)(report)
    return 0 if report["ok"] else 1
