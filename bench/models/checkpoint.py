"""Times checkpoint to GGUF as whole processes, beside llama.cpp's converter and llama-quantize.

python -m bench.models.checkpoint HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM2-1.7B-Instruct

The targets for those two models are 7x (floor) and 12x (goal) in time, and 300 MB and 150 MB in memory.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..peer import FOLDER, SOURCE


def measure(*words: object) -> tuple[float, float]:
    """Seconds, and peak MB."""
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"failed: {child.args}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", help="hub names or folders")
    parser.add_argument("--type", default="q4_k_m")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=3, help="of pyquant; the peer runs once")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    for source in args.sources:
        # In a child, because a child's peak memory starts from its parent's.
        locate = "import sys, pyquant.models; print(pyquant.models.locate(sys.argv[1]))"
        folder = subprocess.check_output([sys.executable, "-c", locate, source], text=True).strip()
        with tempfile.TemporaryDirectory() as scratch:
            out, between, runs = Path(scratch, "out.gguf"), Path(scratch, "16-bit.gguf"), []
            for _ in range(args.rounds + 1):  # the first fills the file cache
                runs.append(
                    measure(sys.executable, "-m", "pyquant", "quantize", folder, out, args.type, args.threads)
                )
                out.unlink()
            ours, memory = statistics.median(run[0] for run in runs[1:]), max(run[1] for run in runs)
            print(f"{source}: pyquant {ours:.2f} s, {memory:.0f} MB", flush=True)
            if not args.no_peer:
                first = measure(
                    sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outfile", between
                )
                second = measure(FOLDER / "native/bin/llama-quantize", between, out, args.type, args.threads)
                line = "  converter {:.1f} s, {:.0f} MB; llama-quantize {:.1f} s, {:.0f} MB; {:.1f}x"
                print(line.format(*first, *second, (first[0] + second[0]) / ours), flush=True)


if __name__ == "__main__":
    main()
