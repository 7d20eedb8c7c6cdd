"""Times pyquant's commands as whole processes, each beside what a user would otherwise run.

python -m bench.models.speed LLAMA_CPP/bin gpt2-f16.gguf q4_k_m q3_k_s
python -m bench.models.speed LLAMA_CPP/bin smol-f16.gguf q4_0 --command stats,compare --blocks 1,30,300
"""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyquant
from pyquant.cli.output import comma_list

COMMANDS = ["quantize", "inspect", "stats", "compare", "perplexity", "calibrate"]
PYTHON = [sys.executable, "-m"]


def resized(model: Path, blocks: int, target: Path) -> Path:
    """The model with its blocks cut short, or repeated."""
    source = pyquant.load(model, mmap=True)
    key = f"{source.metadata['general.architecture']}.block_count"
    tensors = {name: source[name] for name in source if not name.startswith("blk.")}
    parts = [match[1] for name in source if (match := re.fullmatch(r"blk\.0\.(.*)", name))]
    for block, part in itertools.product(range(blocks), parts):
        tensors[f"blk.{block}.{part}"] = source[f"blk.{block % source.metadata[key]}.{part}"]
    pyquant.save(target, tensors, {**source.metadata, key: blocks})
    return target


def sides(command: str, kind: str, model: Path, quantized: Path, out: Path, args: argparse.Namespace) -> dict:
    """Our command line, then the alternative's, then any limit's."""
    ours, by_hand = [*PYTHON, "pyquant", command], [*PYTHON, "bench.models.by_hand", command]
    text = ["--text", args.text, "--chunks", args.chunks]
    their_text = ["-f", args.text, "--chunks", args.chunks, "-c", "512", "-t", args.threads]
    job = [*(["--imatrix", args.imatrix] if args.imatrix else []), model, out, kind, args.threads]
    return {
        "quantize": {
            "pyquant": [*ours, *job],
            "llama-quantize": [args.binaries / "llama-quantize", *job],
            "cp": ["cp", model, out],
        },
        "inspect": {
            "pyquant": [*ours, quantized],
            "gguf-dump": [*PYTHON, "gguf.scripts.gguf_dump", quantized],
        },
        "stats": {"pyquant": [*ours, model, "--type", kind], "gguf and NumPy": [*by_hand, model, kind]},
        "compare": {"pyquant": [*ours, model, quantized], "gguf and NumPy": [*by_hand, model, quantized]},
        "perplexity": {
            "pyquant": [*ours, quantized, *text],
            "llama-perplexity": [args.binaries / "llama-perplexity", "-m", quantized, *their_text],
        },
        "calibrate": {
            "pyquant": [*ours, model, *text, "-o", out],
            "llama-imatrix": [
                args.binaries / "llama-imatrix",
                "-m",
                model,
                *their_text,
                "-o",
                out,
                "--no-ppl",
            ],
        },
    }[command]


def seconds(words: list, out: Path, replace: bool) -> float:
    out.unlink(missing_ok=True)
    if replace:
        out.write_bytes(b"an earlier output")
    start = time.perf_counter()
    subprocess.run(words, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("binaries", type=Path, help="the folder that holds llama-quantize")
    add("model", type=Path, help="a 16- or 32-bit GGUF")
    add("types", nargs="+")
    add("--command", type=comma_list, default=COMMANDS[:1], help=",".join(COMMANDS))
    add("--blocks", type=comma_list, default=[None], help="cut the model to so many blocks, or repeat them")
    add("--imatrix", help="for quantize")
    add("--text", help="for perplexity and calibrate")
    add("--chunks", default="16", help="of the text")
    add("--threads", default="2")
    add("--rounds", type=int, default=5)
    add("--replace", action="store_true", help="write over an existing file, not a new one")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        quantized, out = Path(scratch, "quantized.gguf"), Path(scratch, "out.gguf")
        for blocks in args.blocks:
            model = resized(args.model, int(blocks), Path(scratch, "resized.gguf")) if blocks else args.model
            for kind, command in itertools.product(args.types, args.command):
                pyquant.quantize_file(
                    model, quantized, kind, imatrix=args.imatrix
                )  # fills the file cache too
                lines = sides(command, kind, model, quantized, out, args)
                rounds = [
                    [seconds(line, out, args.replace) for line in lines.values()] for _ in range(args.rounds)
                ]
                medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
                listed = ", ".join(
                    f"{name} {median:.3f} s" for name, median in zip(lines, medians, strict=True)
                )
                size = f"{model.stat().st_size / 1e6:.0f} MB"
                print(f"{command} {kind}, {size}: {listed}; {medians[1] / medians[0]:.1f}x", flush=True)


if __name__ == "__main__":
    main()
