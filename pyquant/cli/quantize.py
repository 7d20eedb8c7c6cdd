"""pyquant quantize"""

import argparse
import os
from pathlib import Path
from typing import Any

from ..core.methods import METHODS
from ..quantizing import Options, open_source, quantize_file
from ..quantizing.options import find_recipe
from ..quantizing.recipes import ALIASES, RECIPES
from . import measured
from .output import progress
from .quantize_options import key_and_value, layer_numbers, pattern_and_type, patterns_and_types
from .quantize_report import plain_warnings, show

_NOT_TEXT = (".gguf", ".safetensors", ".imatrix")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a hub name, a checkpoint's folder, a GGUF, safetensors or NumPy files",
    )
    add("words", metavar="[TARGET] [TYPE [THREADS]]", nargs="*", default=[], help="the GGUF to write")
    add("-t", "--type", help=", ".join(RECIPES))
    add(
        "--keep-names",
        action="store_true",
        help="keep a checkpoint's tensor names, which llama.cpp cannot run",
    )
    add("--allow-requantize", action="store_true", help="accept a source that is already quantized")
    add("--dry-run", action="store_true", help="show the plan and the size, and write nothing")
    add("--threads", type=int, help="default: the CPUs available")
    add("--max-buffer-size", metavar="MIB", type=int, help="the most to hold at once; default: 5 a thread")
    measured.configure(parser)

    add = parser.add_argument_group("choosing types").add_argument
    add("--pure", action="store_true", help="no mix: give every matrix the type itself")
    add("--embedding-type", "--token-embedding-type", metavar="TYPE", help="for the token embedding")
    add("--output-type", "--output-tensor-type", metavar="TYPE", help="for the output layer")
    add("--leave-output-tensor", action="store_true", help="copy the output layer as it is")
    add(
        "--tensor-type",
        metavar="REGEX=TYPE",
        dest="tensor_types",
        type=pattern_and_type,
        action="append",
        help="for tensors whose names match; may be repeated, and the first match counts",
    )
    add(
        "--tensor-type-file",
        metavar="FILE",
        dest="tensor_types",
        type=patterns_and_types,
        action="extend",
        help="a list of REGEX=TYPE, with spaces or new lines between them",
    )

    add = parser.add_argument_group("choosing codes").add_argument
    add("--method", help=f"for the formats that it suits: {', '.join(METHODS)}")
    add(
        "--imatrix",
        metavar="FILE",
        help="weigh errors by this importance matrix, from `pyquant calibrate` or llama-imatrix (quick)",
    )
    add("--include-weights", metavar="PART", action="append", help="use importance only for names with this")
    add("--exclude-weights", metavar="PART", action="append", help="use no importance for names with this")

    add = parser.add_argument_group("changing the file").add_argument
    add("--prune-layers", metavar="N,N", type=layer_numbers, action="extend", help="leave these layers out")
    add("--override-kv", metavar="KEY=TYPE:VALUE", type=key_and_value, action="append", help="set metadata")
    add("--keep-split", action="store_true", help="write a shard for each of the source's")


def _read_words(args: argparse.Namespace) -> tuple[str | None, str | None, int | None]:
    """The target, type and threads. As for llama-quantize, the last two may follow the target."""
    words, kind, threads = list(args.words), args.type, args.threads
    is_type = bool(words) and words[0].lower() in (*RECIPES, *ALIASES)
    target = words.pop(0) if words and not is_type else None
    if words and kind is None:
        kind = words.pop(0)
    if words and threads is None and words[0].isdecimal():
        threads = int(words.pop(0))
    if words:
        raise ValueError(f"{words[0]!r} is one word too many; give the type and the threads once each")
    return target, kind, threads or None


def _default_target(source: str, kind: str) -> str:
    """llama-quantize's, beside the source. For a number it takes the first name that it lists."""
    if kind.isdecimal():
        mix = find_recipe(kind)
        kind = next((alias for alias, name in ALIASES.items() if name == mix and not alias.isdecimal()), mix)
    folder = Path(source).parent if Path(source).exists() else Path()
    return str(folder / f"ggml-model-{kind.upper()}.gguf")


def _check_calibration_text(word: str | bool | None) -> None:
    """--calibrate takes the word after it, which may have been meant as the source or for --imatrix."""
    if isinstance(word, str) and (os.path.isdir(word) or word.lower().endswith(_NOT_TEXT)):
        raise ValueError(
            f"--calibrate took {word} as its text. Put SOURCE and TARGET before it, and give an importance "
            "matrix with --imatrix"
        )


def run(args: argparse.Namespace) -> int:
    _check_calibration_text(args.calibrate)
    target, kind, threads = _read_words(args)
    args.override_kv = dict(args.override_kv or ())
    given = {name: getattr(args, name, None) for name in Options.__annotations__}
    options: dict[str, Any] = {name: value for name, value in given.items() if value or value == 0}
    options["threads"] = threads
    if kind is not None:
        find_recipe(kind)  # before any download
        if target is None and not args.dry_run:
            target = _default_target(args.source, kind)
    elif not measured.is_wanted(args):
        raise ValueError(f"give a --type, or a --size. The types are {', '.join(RECIPES)}")

    with plain_warnings():
        model = open_source(args.source, args.keep_names)  # the hub draws its own progress bars
        if measured.is_wanted(args):
            return measured.run(args, model, target, kind, options)
        with progress("Quantizing") as advance:
            report = quantize_file(model, target, kind, dry_run=args.dry_run, progress=advance, **options)
        show(report, args.json)
    return 0
