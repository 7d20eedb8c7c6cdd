"""Times whole processes: pyquant quantize, llama-quantize, and a plain copy of the source.

python -m bench.models.speed LLAMA_CPP/bin gpt2-f16.gguf q4_k_m q3_k_s
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binaries", type=Path, help="the folder that holds llama-quantize")
    parser.add_argument("model", type=Path, help="a 16- or 32-bit GGUF")
    parser.add_argument("types", nargs="+")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--replace", action="store_true", help="write over an existing file, not a new one")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "out.gguf")
        for kind in args.types:
            words = [args.model, target, kind, args.threads]
            commands = {
                "pyquant": [sys.executable, "-m", "pyquant", "quantize", *words],
                "llama-quantize": [args.binaries / "llama-quantize", *words],
                "cp": ["cp", args.model, target],
            }
            times: dict[str, list[float]] = {name: [] for name in commands}
            subprocess.run(commands["pyquant"], check=True, capture_output=True)  # fills the file cache
            for _ in range(args.rounds):
                for name, command in commands.items():
                    target.unlink()
                    if args.replace:
                        target.write_bytes(b"an earlier output")
                    start = time.perf_counter()
                    subprocess.run(command, check=True, capture_output=True)
                    times[name].append(time.perf_counter() - start)
            medians = {name: statistics.median(each) for name, each in times.items()}
            listed = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in medians.items())
            print(
                f"{args.model.name} {kind}: {listed}; {medians['llama-quantize'] / medians['pyquant']:.1f}x"
            )


if __name__ == "__main__":
    main()
