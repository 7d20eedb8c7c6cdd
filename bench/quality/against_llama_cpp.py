"""KL divergence of `pyquant quantize --size` beside llama-quantize's mixes, judged by llama-perplexity.

Each mix gets an importance matrix, and sets the size that pyquant must stay within. Both sides calibrate on
the start of WikiText-2's validation split. The prose and the code come with Python: the language reference,
and argparse.py. Files already in --work are reused. The figures are added to results.json, for chart.py.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from pyquant.cli.output import comma_list, print_table

RESULTS = Path(__file__).with_name("results.json")
CALIBRATION_CHARACTERS = 90_000  # a little over the 32 chunks that llama-imatrix uses
PEER, SIZE, CALIBRATE = "llama-quantize", "--size", "--size --calibrate"

# How many times lower the KL must be, on every text: (--size, with --calibrate). The goal is 5.
FLOORS = {
    ("SmolLM2-135M-Instruct", "q4_k_m"): (1.7, 3),
    ("SmolLM2-135M-Instruct", "q3_k_m"): (2.2, 4),
    **{("gpt2", mix): (1.3, 2.5) for mix in ("q4_k_m", "iq3_xxs", "iq2_m")},
}


def run(*words, **environment):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, errors="replace", env=os.environ | environment
    )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def make(path, *words, **environment):
    """Runs a command that writes `path`, unless it is there, and says how much CPU time that took."""
    if not path.exists():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        run(*words, **environment)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{path.name}: {seconds:.0f} s of CPU", file=sys.stderr)
    return path


def write_texts(wikitext, work):
    texts = {
        "calibration": (wikitext / "valid.txt").read_text("utf-8")[:CALIBRATION_CHARACTERS],
        "WikiText": (wikitext / "test.txt").read_text("utf-8")[:200_000],
        "prose": "\n".join(topics[name] for name in sorted(topics))[:200_000],
        "code": Path(argparse.__file__).read_text("utf-8"),
    }
    for name, text in texts.items():
        (work / f"{name}.txt").write_text(text, "utf-8")
    return {name: work / f"{name}.txt" for name in texts}


class Contest:
    def __init__(self, args, work):
        self.args, self.work = args, work
        self.texts = write_texts(args.wikitext, work)
        self.text = self.texts.pop("calibration")
        self.common = ["-c", 512, "-b", 512, "-t", args.threads]

    def mix(self, name):
        args, matrix, file = self.args, self.work / "imatrix.gguf", self.work / f"{name}.gguf"
        measuring = ["-m", args.model, "-f", self.text, "-o", matrix, "--chunks", 32, "--no-ppl"]
        make(matrix, args.peer / "llama-imatrix", *measuring, *self.common)
        return make(file, args.peer / PEER, "--imatrix", matrix, args.model, file, name, args.threads)

    def ours(self, way, size, cache):
        file = self.work / f"{size}{'-calibrated' * (way == CALIBRATE)}.gguf"
        words = [self.args.model, file, "--size", size, "--threads", self.args.threads]
        words += ["--calibrate" if way == CALIBRATE else "--text", self.text]
        return make(file, sys.executable, "-m", "pyquant", "quantize", *words, XDG_CACHE_HOME=cache)

    def judge(self, file):
        args, found = self.args, {"bytes": file.stat().st_size}
        judge = [args.peer / "llama-perplexity", "--chunks", args.chunks, *self.common]
        for name, text in self.texts.items():
            logits = self.work / f"{name}-{args.chunks}.logits"
            make(logits, *judge, "-m", args.model, "-f", text, "--kl-divergence-base", logits)
            log = self.work / f"{file.stem}-{name}-{args.chunks}.log"
            if not log.exists() or log.stat().st_mtime < file.stat().st_mtime:
                log.write_text(
                    run(*judge, "-m", file, "--kl-divergence", "--kl-divergence-base", logits), "utf-8"
                )
            found[name] = float(re.search(r"Mean +KLD: +(\S+)", log.read_text("utf-8"))[1])
        return found


def describe(model, mix, way, ways, texts):
    found = ways[way]
    gains = [ways[PEER][name] / found[name] for name in texts]
    cells = [f"{found[name]:.4f} ({gain:.1f}x)" for name, gain in zip(texts, gains, strict=True)]
    floor = FLOORS.get((model, mix), (0, 0))[way == CALIBRATE] if way != PEER else 0
    is_met = min(gains) >= floor and found["bytes"] <= ways[PEER]["bytes"]
    return [
        mix,
        way,
        f"{found['bytes']:,}",
        *cells,
        f"{floor}x {'met' if is_met else 'MISS'}" if floor else "",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a 16-bit GGUF, named as in gpt2-f16.gguf")
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder with valid.txt and test.txt")
    parser.add_argument("--work", type=Path, required=True, help="a folder for about 2 GB of files")
    parser.add_argument("--mixes", type=comma_list, default="q4_k_m,q3_k_m")
    parser.add_argument(
        "--ways", type=comma_list, default="size,calibrate", help="or none, for the mixes alone"
    )
    parser.add_argument("--chunks", type=int, default=10, help="of each text, to judge on")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    model = args.model.stem.removesuffix("-f16")
    (args.work / model).mkdir(parents=True, exist_ok=True)
    contest, measured = Contest(args, args.work / model), {}
    with tempfile.TemporaryDirectory() as cache:  # the sizes share a measurement, but no earlier run's
        for mix in args.mixes:
            ways = measured[mix] = {PEER: contest.judge(contest.mix(mix))}
            for name, way in (("size", SIZE), ("calibrate", CALIBRATE)):
                if name in args.ways:
                    ways[way] = contest.judge(contest.ours(way, ways[PEER]["bytes"], cache))

    rows = [describe(model, mix, way, ways, contest.texts) for mix, ways in measured.items() for way in ways]
    print_table([model, "", "bytes", *contest.texts, "floor"], rows, left=2)
    results = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}
    for mix, ways in measured.items():
        results.setdefault(model, {}).setdefault(mix, {}).update(ways)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
