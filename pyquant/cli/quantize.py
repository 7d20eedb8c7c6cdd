"""pyquant quantize"""

import argparse
import sys
import warnings
from collections import Counter
from typing import Any

from ..core.methods import METHODS
from ..files import Report, load, quantize_file
from ..files.quantizing import check_not_input
from ..files.recipes import ALIASES, RECIPES
from .output import print_json, print_table, printable, progress


def _pattern_and_type(text: str) -> tuple[str, str]:
    pattern, _, kind = text.rpartition("=")
    if not pattern or not kind:
        raise argparse.ArgumentTypeError("expected REGEX=TYPE, as in attn_v=q8_0")
    return pattern, kind


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a GGUF, a safetensors file or index, a model folder, .npy or .npz")
    add("words", metavar="TARGET [TYPE [THREADS]]", nargs="*", help="the GGUF to write")
    add("-t", "--type", help=", ".join(RECIPES))
    add("--pure", action="store_true", help="no mix: give every matrix the type itself")
    add("--embedding-type", "--token-embedding-type", metavar="TYPE", help="for the token embedding")
    add("--output-type", "--output-tensor-type", metavar="TYPE", help="for the output layer")
    add("--leave-output-tensor", action="store_true", help="copy the output layer as it is")
    add(
        "--tensor-type",
        metavar="REGEX=TYPE",
        type=_pattern_and_type,
        action="append",
        default=[],
        help="for tensors whose names match; may be repeated, and the first match counts",
    )
    add("--imatrix", metavar="FILE", help="an importance matrix, in GGUF or the older .dat form")
    add("--method", help=f"for the formats that it suits: {', '.join(METHODS)}")
    add(
        "--calibrate",
        metavar="TEXT",
        nargs="?",
        default=False,
        help="run the model, on this text file if one is given, and choose codes that keep its outputs",
    )
    add("--allow-requantize", action="store_true", help="accept a source that is already quantized")
    add("--threads", type=int, help="default: the CPUs available")
    add("--dry-run", action="store_true", help="show the plan and the size, and write nothing")


def _read_words(args: argparse.Namespace) -> tuple[str | None, str, int | None]:
    """The target, type and threads. As for llama-quantize, the last two may follow the target."""
    words, kind, threads = list(args.words), args.type, args.threads
    is_type = bool(words) and kind is None and words[0].lower() in (*RECIPES, *ALIASES)
    target = words.pop(0) if words and not is_type else None
    if words and kind is None:
        kind = words.pop(0)
    if words and threads is None and words[0].isdecimal():
        threads = int(words.pop(0))
    if words:
        raise ValueError(f"{words[0]!r} is one word too many; give the type and the threads once each")
    if target is None and not args.dry_run:
        raise ValueError("name the file to write, as in: pyquant quantize SOURCE TARGET --type q4_k_m")
    if kind is None:
        raise ValueError(f"give a --type: {', '.join(RECIPES)}")
    return target, kind, threads or None


def _print_report(report: Report, warned: list[str]) -> None:
    choices = report.tensors.values()
    if report.target is None:
        rows = [
            (name, c.source, c.type, c.method or "", c.reason, " x ".join(map(str, c.shape)), f"{c.nbytes:,}")
            for name, c in report.tensors.items()
        ]
        print_table(("tensor", "from", "to", "method", "why", "shape", "bytes"), rows, left=5)
        print()
    print(
        f"{f'Wrote {printable(report.target)}' if report.target else 'Would write'}: {report.type}, "
        f"{report.nbytes / 1e6:,.1f} MB from {report.source_nbytes / 1e6:,.1f} MB, "
        f"{report.bits_per_weight:.2f} bits per weight"
    )
    kinds = Counter(c.type + (f" ({c.method})" if c.method else "") for c in choices)
    print("Tensors:", ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()) or "none")
    for (kind, reason), count in Counter((c.type, c.reason) for c in report.fallbacks.values()).items():
        print(f"Fallback: {count} to {kind}, as {reason}")
    for note in report.notes:
        if note not in warned:
            print("Note:", printable(note))


def run(args: argparse.Namespace) -> int:
    target, kind, threads = _read_words(args)
    names = ("pure", "embedding_type", "output_type", "leave_output_tensor", "imatrix", "method")
    options: dict[str, Any] = {name: getattr(args, name) for name in (*names, "allow_requantize")}
    options.update(tensor_types=args.tensor_type, threads=threads)
    warned: list[str] = []

    def warn(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in warned:
            warned.append(str(message))
            print("Warning:", printable(str(message)), file=sys.stderr)

    with warnings.catch_warnings(), progress("Quantizing") as advance:
        warnings.showwarning = warn
        if args.calibrate is False or args.dry_run or target is None:
            report = quantize_file(
                args.source, target, kind, dry_run=args.dry_run, progress=advance, **options
            )
        else:
            # Calibration takes minutes, so what would fail at its end should fail now.
            model = load(args.source)
            check_not_input(target, model, args.calibrate)
            quantize_file(model, target, kind, dry_run=True, **options)
            from ..torch import quantize_calibrated

            report = quantize_calibrated(
                args.source, target, kind, args.calibrate, progress=advance, **options
            )
    if args.json:
        tensors = {name: choice._asdict() for name, choice in report.tensors.items()}
        print_json({**report._asdict(), "tensors": tensors, "fallbacks": list(report.fallbacks)})
    else:
        _print_report(report, warned)
    return 0
