"""KL divergence of `pyquant quantize --calibrate` beside llama-quantize's, judged by llama-perplexity.

Both sides calibrate on the start of WikiText-2's validation split. The prose and the code come with Python:
the language reference, and argparse.py. Files already in --work are reused.
"""

import argparse
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

from pyquant.cli.output import comma_list, print_table

CALIBRATION_CHARACTERS = 72_000  # a little over 32 chunks


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def make(path, *words):
    """Runs a command that writes `path`, unless it is there, and says how long that took."""
    if not path.exists():
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        run(*words)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{path.name}: {time.perf_counter() - start:.0f} s, {cpu:.0f} s of CPU", file=sys.stderr)
    return path


def write_texts(wikitext, work):
    texts = {
        "calibration": (wikitext / "valid.txt").read_text("utf-8")[:CALIBRATION_CHARACTERS],
        "wikitext": (wikitext / "test.txt").read_text("utf-8")[:200_000],
        "prose": "\n".join(topics[name] for name in sorted(topics))[:200_000],
        "code": Path(argparse.__file__).read_text("utf-8"),
    }
    for name, text in texts.items():
        (work / f"{name}.txt").write_text(text, "utf-8")
    return {name: work / f"{name}.txt" for name in texts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a 16-bit GGUF")
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder with valid.txt and test.txt")
    parser.add_argument("--work", type=Path, required=True, help="a folder for about 2 GB of files")
    parser.add_argument("--type", default="q4_0")
    parser.add_argument("--chunks", type=int, default=16, help="of each text, to judge on")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--ways", type=comma_list, default="plain,imatrix,calibrated,no_text")
    args = parser.parse_args()
    work = args.work / args.model.stem
    work.mkdir(parents=True, exist_ok=True)
    texts = write_texts(args.wikitext, work)
    text, matrix = texts.pop("calibration"), work / "imatrix.gguf"
    common = ["-c", 512, "-b", 512, "-t", args.threads]
    make(matrix, args.peer / "llama-imatrix", "-m", args.model, "-f", text, "-o", matrix, "--no-ppl", *common)

    theirs, ours = [args.peer / "llama-quantize"], [sys.executable, "-m", "pyquant", "quantize"]
    commands = {
        "plain": theirs,
        "imatrix": [*theirs, "--imatrix", matrix],
        "calibrated": [*ours, "--calibrate", text],
        "no_text": [*ours, "--calibrate"],
    }
    judge, rows = [args.peer / "llama-perplexity", "--chunks", args.chunks, *common], []
    for way in args.ways:
        file = work / f"{args.type}-{way}.gguf"
        options = ["--pure", "--token-embedding-type", "q8_0", args.model, file, args.type, args.threads]
        make(file, *commands[way], *options)
        rows.append([way, f"{file.stat().st_size:,}"])
        for name, path in texts.items():
            logits, log = (
                work / f"{name}-{args.chunks}.logits",
                work / f"{file.stem}-{name}-{args.chunks}.log",
            )
            make(logits, *judge, "-m", args.model, "-f", path, "--kl-divergence-base", logits)
            if not log.exists() or log.stat().st_mtime < file.stat().st_mtime:
                log.write_text(
                    run(*judge, "-m", file, "--kl-divergence", "--kl-divergence-base", logits), "utf-8"
                )
            mean, error = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log.read_text("utf-8")).groups()
            rows[-1].append(f"{float(mean):.4f} ± {float(error):.4f}")
    print_table([args.type, "bytes", *texts], rows)


if __name__ == "__main__":
    main()
