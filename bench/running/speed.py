"""Times `perplexity` or `calibrate` beside llama.cpp's tool: whole processes, each chunk, and peak memory.

python -m bench.running.speed LLAMA_CPP/bin perplexity smol-q4_k_m.gguf test.txt --chunks 32
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# How many times faster than llama.cpp: the floor and the goal.
TARGETS = {"whole process": (1.3, 2.0), "each chunk": (1.7, 2.5)}


def measure(words: list[object], threads: int) -> tuple[float, int, str]:
    """The seconds, the peak of resident bytes, and the output."""
    limits = dict.fromkeys(("PYQUANT_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, words)), stdout=output, stderr=output, env=os.environ | limits)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, printed = time.perf_counter() - start, output.seek(0) or output.read()
    if status:
        raise SystemExit(printed)
    return seconds, usage.ru_maxrss * 1024, printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("command", choices=("perplexity", "calibrate"))
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=32)
    parser.add_argument("--fewer", type=int, help="also run so many chunks, to find the time for each")
    parser.add_argument("--threads", type=int, default=2)
    args, seconds = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        ours = [sys.executable, "-m", "pyquant", args.command, args.model, "--text", args.text]
        tool = "llama-perplexity" if args.command == "perplexity" else "llama-imatrix"
        theirs = [args.binaries / tool, "-m", args.model, "-f", args.text, "-c", 512, "-t", args.threads]
        if args.command == "calibrate":
            ours += ["-o", Path(scratch, "ours.gguf")]
            theirs += ["-o", Path(scratch, "theirs.gguf"), "--no-ppl"]
        for chunks in filter(None, (args.chunks, args.fewer)):
            for name, words in {"pyquant": ours, tool: theirs}.items():
                seconds[name, chunks], peak, printed = measure([*words, "--chunks", chunks], args.threads)
                result = "".join(re.findall(r"[\d.]+ \+/?- [\d.]+", printed)[-1:])
                cost = f"{seconds[name, chunks]:6.1f} s {peak / 1e6:6.0f} MB"
                print(f"{name:16} {chunks:3} chunks {cost}  {result}")
    times = {"whole process": [seconds[name, args.chunks] for name in ("pyquant", tool)]}
    if args.fewer:
        more = args.chunks - args.fewer
        times["each chunk"] = [
            (seconds[n, args.chunks] - seconds[n, args.fewer]) / more for n in ("pyquant", tool)
        ]
    for what, (own, peer) in times.items():
        print(f"{what}: {own:.2f} s and {peer:.2f} s, {peer / own:.2f}x; floor and goal {TARGETS[what]}")


if __name__ == "__main__":
    main()
