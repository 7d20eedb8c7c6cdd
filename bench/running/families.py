"""Holds `perplexity` and `calibrate` to llama-perplexity and llama-imatrix, on a small model of each family.

python -m bench.running.families LLAMA_CPP/bin [CASE ...] [--type q4_k_m] [--record]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import pyquant
from pyquant.files import imatrix
from pyquant.torch import calibrate, load_model, load_tokenizer, perplexity
from tests.models import tiny
from tests.torch import llama_cpp

# With its default of a 16-bit cache, llama.cpp's own rounding would hide small faults.
EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]


def run_peer(tool: Path, model: Path, text: Path, *more: object) -> str:
    sizes = ["-c", llama_cpp.CONTEXT, "-b", llama_cpp.CONTEXT, "--chunks", llama_cpp.CHUNKS, "-t", 1]
    words = [tool, "-m", model, "-f", text, *sizes, *EXACT, *more]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def hold(binaries: Path, model: Path, text: Path) -> tuple[dict, float, float]:
    """llama.cpp's figures, and how far from them our perplexity and our furthest importance are."""
    # On a busy machine it can exit before its logging thread has printed the result.
    runs = (run_peer(binaries / "llama-perplexity", model, text) for _ in range(9))
    expected = float(next(found for printed in runs for found in re.findall(r"PPL = ([\d.]+)", printed)))
    ours, theirs = model.with_suffix(".ours.gguf"), model.with_suffix(".theirs.gguf")
    run_peer(binaries / "llama-imatrix", model, text, "-o", theirs, "--no-ppl")

    given = load_model(model), text, load_tokenizer(model)
    sizes = {"context": llama_cpp.CONTEXT, "chunks": llama_cpp.CHUNKS}
    calibrate(*given, **sizes).save(ours)
    a, b = (imatrix.read(path).importance for path in (ours, theirs))
    if missing := b.keys() - a.keys():
        print(f"no importance for {sorted(missing)}")
    gaps = [np.linalg.norm(a.get(name, 0) - b[name], axis=1) / np.linalg.norm(b[name], axis=1) for name in b]
    figures = {"perplexity": expected, "importance": llama_cpp.fingerprints(b)}
    return figures, perplexity(*given, **sizes).perplexity / expected - 1, max(map(np.max, gaps))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("cases", nargs="*", help="cases of tests/models/tiny.py, or GGUFs")
    parser.add_argument("--type", default="f32")
    parser.add_argument("--record", action="store_true", help="keep llama.cpp's figures for the tests")
    args, record, worst = parser.parse_intermixed_args(), {}, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text(llama_cpp.TEXT)
        for case in args.cases or [case for case in tiny.CASES if case != "bert"]:
            source = case if case.endswith(".gguf") else tiny.write_checkpoint(Path(scratch, case), case)
            model = Path(scratch, "model.gguf")
            pyquant.quantize_file(source, model, args.type, allow_requantize=True)
            record[case], gap, importance_gap = hold(args.binaries, model, text)
            print(f"{case:16} perplexity {gap:+.4%}   importance {importance_gap:.4%}", flush=True)
            worst = max(worst, abs(gap))
    if args.record:
        lines = (f"{json.dumps(case)}: {json.dumps(figures)}" for case, figures in record.items())
        llama_cpp.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return int(not worst <= 0.002)


if __name__ == "__main__":
    sys.exit(main())
